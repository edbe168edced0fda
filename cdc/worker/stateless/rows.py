"""What a stateless view may be shown of a row that was written under any of its topic's schemas."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from cdc.padding import PaddedSchema, fields_of, padded
from cdc.rows import NULL, decode_row
from cdc.schema import Column, NullField, Schema, Type
from cdc.sink import Change
from cdc.worker.feed import EventFeed, with_comparisons_of
from cdc.worker.shaping import RowShaper

OUTDATED = "The change was written before a column or a label that the view uses was renamed."


class TopicRow(NamedTuple):
    """A row as an event has it."""

    json: bytes
    schema: Schema
    version: int = 0  # of that event, if it is the key's previous one


class Unshown(Enum):
    """Why there is no row to show."""

    ABSENT = auto()  # it does not exist, or the view leaves it out
    UNKNOWN = auto()  # it may have been in the view


class UnshapedRow(Exception):
    """Why a row cannot be shaped."""


class RowPresenter:
    """Shapes rows, after it has taken out the columns that the topic's newest schema no longer shows."""

    def __init__(self, feed: EventFeed, shaper: RowShaper, newest: Schema) -> None:
        self.newest = newest
        self._feed = feed
        self._shaper = shaper
        self._visible: dict[tuple[int, bool], tuple[Schema, set[str]] | None] = {}

    def show(self, key: bytes, row: TopicRow, keeps_renamed: bool) -> TopicRow | Unshown:
        """With `keeps_renamed`, a column that was renamed since is shown, as no later event would make up for it."""
        if (visible := self._visible_part(row.schema, keeps_renamed)) is None:
            raise UnshapedRow(OUTDATED)
        schema, hidden = visible
        data = _encode({n: v for n, v in decode_row(row.json).items() if n not in hidden}) if hidden else row.json
        data = schema.pad(data) if isinstance(schema, PaddedSchema) else data
        shaped, rejections = self._shaper.apply([Change(key, 0, data, schema, 0, 0)])
        if not shaped:
            raise UnshapedRow(rejections[0].reason if rejections else OUTDATED)
        return TopicRow(shaped[0].row, shaped[0].schema) if shaped[0].row else Unshown.ABSENT

    def _visible_part(self, schema: Schema, keeps_renamed: bool) -> tuple[Schema, set[str]] | None:
        if (schema.id, keeps_renamed) not in self._visible:
            hidden = hidden_since(schema, self.newest, keeps_renamed)
            today = padded(with_comparisons_of(self.newest, schema), self.newest)
            visible = replace(today, columns=tuple(each for each in today.columns if each.name not in hidden))
            is_outdated = self._feed.is_outdated(today, self.newest)
            self._visible[schema.id, keeps_renamed] = None if is_outdated else (visible, hidden)
        return self._visible[schema.id, keeps_renamed]


def hidden_since(old: Schema, new: Schema, keeps_renamed: bool) -> set[str]:
    """The columns that may have been excluded or masked since. A schema does not tell an exclusion from a drop."""
    now, names = {each.name: each for each in new.columns}, {each.name for each in old.columns}
    hidden = {each.name for each in old.columns if each.name not in now or _shows_less(each, now[each.name])}
    if keeps_renamed and len(old.columns) == len(new.columns):
        pairs = zip(old.columns, new.columns, strict=True)
        hidden -= {was.name for was, is_ in pairs if is_.name not in names and replace(was, name=is_.name) == is_}
    return hidden - set(old.key)


def has_same_values(old: TopicRow, new: TopicRow, null_fields: tuple[NullField, ...]) -> bool:
    """Whether they agree in each field that both have in one form. A migration changes the others in every row.

    An old row that lacks one of the `null_fields` has NULL in it.
    """
    if old.json == new.json or old.schema.columns == new.schema.columns:
        return old.json == new.json
    old = padded_row(old, replace(new.schema, null_fields=null_fields))
    return _have_same_fields(old.json, new.json, old.schema.columns, new.schema.columns)


def padded_row(row: TopicRow, later: Schema) -> TopicRow:
    schema = padded(row.schema, later)
    return TopicRow(schema.pad(row.json), schema) if isinstance(schema, PaddedSchema) else row


def _have_same_fields(was: bytes, now: bytes, old: Sequence[Column], new: Sequence[Column]) -> bool:
    """Of two records, or two arrays of records. A change in an embed counts, though the embed has gained a field."""
    if was.startswith(b"[") and now.startswith(b"["):
        earlier, later = _decode_array(was), _decode_array(now)
        pairs = zip(map(bytes, earlier), map(bytes, later), strict=True)
        return len(earlier) == len(later) and all(_have_same_fields(*pair, old, new) for pair in pairs)
    if not (was.startswith(b"{") and now.startswith(b"{")):
        return was == now
    values_before, values, columns = decode_row(was), decode_row(now), {each.name: each for each in new}
    for column in (each for each in old if each.name in columns and _has_same_form(each, columns[each.name])):
        before, after = bytes(values_before.get(column.name, NULL)), bytes(values.get(column.name, NULL))
        fields = fields_of(column.type), fields_of(columns[column.name].type)
        if before != after and not (all(fields) and _have_same_fields(before, after, *fields)):
            return False
    return True


def _has_same_form(old: Column, new: Column) -> bool:
    """A wider type or a new label leaves the values as they were, and brings no refresh."""
    if old.labels and new.labels:
        return set(old.labels) <= set(new.labels)
    if any(each.comparison and each.comparison.masked for each in (old, new)):
        return old == new
    return _form(old.type) == _form(new.type)


def _form(of: Type) -> tuple[str, ...]:
    """Its kind, and an array's elements or a number's scale."""
    if of.element:
        return of.kind, *_form(of.element)
    return of.kind, of.name.partition(",")[2] if of.kind == "decimal" else ""


def _shows_less(old: Column, new: Column) -> bool:
    if new.comparison and new.comparison.masked:
        return not (old.comparison and old.comparison.masked)
    # A field of an embed does not say that it is masked, but has another type then.
    return not _fields(old.type) <= _fields(new.type)


def _fields(of: Type) -> set[tuple[str, ...]]:
    """The path and the kind of each field within a record, or within an array's records."""
    if of.element:
        return _fields(of.element)
    return {(each.name, *path) for each in of.fields for path in {(each.type.kind,), *_fields(each.type)}}


_encode = msgspec.json.Encoder().encode
_decode_array = msgspec.json.Decoder(list[msgspec.Raw]).decode
