"""What a row puts into Redis: its bookkeeping entry, and the values that go with it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, product
from typing import TypeVar, cast

import msgspec

from cdc import Change, Schema
from cdc.rows import RowTexts, decode_row, escape, key_parts, text_of
from cdc_redis.bookkeeping import Argument, RowEntry
from cdc_redis.numbers import amount_of, score_of
from cdc_redis.settings import BOOKKEEPING_PREFIX, RedisViewSettings
from cdc_redis.template import KeyTemplate

T = TypeVar("T")
Texts = Mapping[str, str | None]

_to_json, _to_msgpack = msgspec.json.Encoder().encode, msgspec.msgpack.Encoder().encode


class _Unusable(Exception):
    """Why a row cannot be stored."""


UNUSABLE = (_Unusable, UnicodeError, msgspec.DecodeError, RecursionError)


class Contribution(msgspec.Struct, gc=False):
    key: str
    member: str | None = None
    score: float | None = None
    amounts: dict[str, str] | None = None
    fields: dict[str, str] | None = None
    document: bytes | None = None


def row_id(key_texts: Sequence[str]) -> str:
    """A row's field in the bookkeeping."""
    return key_texts[0] if len(key_texts) == 1 else ":".join(escape(text, ":") for text in key_texts)


def row_ids(key: bytes) -> set[str]:
    """Those that this key may have, where its columns' types are unknown. Only a JSON column's text differs."""
    with suppress(*UNUSABLE):
        count = len(decode_row(key))
        spellings = zip(key_parts(key, ["text"] * count), key_parts(key, ["json"] * count), strict=True)
        return set(map(row_id, product(*map(set, spellings))))
    return set()


class Contributions:
    """Of a view's rows, whatever their schema. Raises one of `UNUSABLE` for a row that cannot be stored."""

    def __init__(self, settings: RedisViewSettings) -> None:
        self._settings = settings
        self._form = settings.form
        self._key = KeyTemplate(settings.key)
        self._member = KeyTemplate(settings.member or "")
        self._used = {*self._key.columns, *self._member.columns, settings.score, *settings.sum.values()}
        self._adopt(Schema("", (), ()))

    def arguments(self, change: Change, generation: str) -> list[Argument]:
        """The script's arguments for one change."""
        key_texts = self._key_texts(change)
        values: list[str] = []
        if made := self._of(change, key_texts):
            score = None if made.score is None else repr(made.score)
            entry = RowEntry(str(change.version), generation, self._form, made.key, made.member, score, made.amounts)
            if made.fields:
                values = list(chain.from_iterable(made.fields.items()))
            elif made.document:
                values = [made.document.decode()]
        else:
            entry = RowEntry(str(change.version), generation)
        return [row_id(key_texts), entry.version, _to_json(entry), _to_msgpack(values)]

    def of(self, change: Change) -> Contribution | None:
        return self._of(change, self._key_texts(change))

    def _adopt(self, schema: Schema) -> None:
        """What is worked out once for a run of rows with one schema."""
        self._schema = schema
        self._kinds = {column.name: column.type.kind for column in schema.usable_columns}
        self._key_kinds = [kind for _, kind in schema.key_kinds]
        self._row_texts = RowTexts(schema)
        self._stored = {column.name for column in schema.columns}

    def _key_texts(self, change: Change) -> list[str]:
        if change.schema is not self._schema:
            self._adopt(change.schema)
        return key_parts(change.key, self._key_kinds)

    def _of(self, change: Change, key_texts: list[str]) -> Contribution | None:
        if change.row is None:
            return None
        form = self._form
        stored = self._row_texts(change.row) if form == "hash" else self._texts(change.row)
        texts = stored | self._texts(change.unstored) if change.unstored else stored.copy()
        # From the key itself: whatever a transform does to these columns, two rows never meet.
        texts.update(zip(self._schema.key, key_texts, strict=True))
        if (key := self._key.fill(texts)) is None:
            return None
        if key.startswith(BOOKKEEPING_PREFIX):
            raise _Unusable(f"Its key would start with {BOOKKEEPING_PREFIX}, which is kept for bookkeeping.")
        if form == "json":
            return Contribution(key, document=change.row)
        if form == "hash":
            return self._hash(key, stored, texts)
        return self._aggregate(key, texts) if form == "aggregate" else self._membership(key, texts)

    def _texts(self, row: bytes) -> dict[str, str | None]:
        kinds, used = self._kinds, self._used
        values = decode_row(row).items()
        return {name: text_of(value, kinds.get(name, "text")) for name, value in values if name in used}

    def _hash(self, key: str, stored: Texts, texts: Texts) -> Contribution | None:
        if stored.keys() == self._stored and None not in stored.values():
            return Contribution(key, fields=cast(dict[str, str], stored))
        known, any_field = self._stored, self._schema.open
        fields = {name: text for name, text in stored.items() if text is not None and (any_field or name in known)}
        for name in self._schema.key:
            if name in stored and texts[name] == "null":
                fields.setdefault(name, "null")  # a key's only null is JSON's
        return Contribution(key, fields=fields) if fields else None  # Redis has no empty hash

    def _membership(self, key: str, texts: Texts) -> Contribution | None:
        if (member := self._member.fill(texts)) is None:
            return None
        if (column := self._settings.score) is None:
            return Contribution(key, member)
        score = _number(score_of, texts, column)
        return None if score is None else Contribution(key, member, score)

    def _aggregate(self, key: str, texts: Texts) -> Contribution | None:
        numbers = ((field, _number(amount_of, texts, column)) for field, column in self._settings.sum.items())
        amounts = {field: amount for field, amount in numbers if amount is not None}
        return Contribution(key, amounts=amounts or None) if amounts or self._settings.count is not None else None


def _number(read: Callable[[str], T], texts: Texts, column: str) -> T | None:
    if (text := texts.get(column)) is None:
        return None
    try:
        return read(text)
    except ValueError as reason:
        raise _Unusable(f"Its {column} {reason}.") from None
