"""What a view's `meta` hash says: its generation, its offsets, and which keys it can make."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, Self, cast

import msgspec

from cdc import Generation, Origin, Schema
from cdc_redis.contributions import BOOKKEEPING_PREFIX, NUMBER, Form, KeyTemplate, relies_on_uniqueness
from cdc_redis.settings import RedisViewSettings

BOOKKEEPING_FORMAT = 1

# A generation is replayed over the one before it. Then it is filling, and at last live. A destroyed view is clearing.
REPLAYING, FILLING, LIVE, CLEARING = b"replaying", b"filling", b"live", b"clearing"

_DATE = r"[+-]?\d{4,}-\d\d-\d\d"
_TIME = r"\d\d:\d\d:\d\d[\d.:+Z-]*"
_PATTERNS = {
    name: re.compile(pattern, re.ASCII)
    for name, pattern in {
        "boolean": "true|false",
        "integer": r"0|-?[1-9]\d*",
        "float": NUMBER,
        "decimal": NUMBER,
        "date": f"{_DATE}|-?infinity",
        "time": _TIME,
        "timestamp": f"{_DATE}T{_TIME}|-?infinity",
        "timestamptz": f"{_DATE}T{_TIME}|-?infinity",
        "uuid": r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}",
    }.items()
}


class KeyLayout(msgspec.Struct, frozen=True, dict=True):
    """Which keys a view can make, by its template and its columns' types. It is stored in the view's meta."""

    key: str
    row_key: tuple[str, ...] = ()
    column_types: dict[str, str] = msgspec.field(default={}, name="spellings")  # where the type limits a key's text
    form: Form | None = msgspec.field(default=None, name="as")

    @classmethod
    def of(cls, settings: RedisViewSettings, schema: Schema) -> Self:
        templated = KeyTemplate(settings.key).columns
        types = {
            column.name: "uuid" if column.type.name == "uuid" else column.type.kind
            for column in schema.usable_columns
            if column.name in templated and (column.name in schema.key or not schema.open)
        }
        known = {name: each for name, each in types.items() if each in _PATTERNS}
        return cls(settings.key, schema.key, known, settings.form)

    @classmethod
    def stored(cls, data: bytes | None) -> Self | None:
        """Decodes a stored layout. Returns None if it is absent or garbled."""
        with suppress(ValueError, msgspec.DecodeError):
            layout = msgspec.json.decode(data or b"", type=cls)
            columns = layout.template.columns
            if all(name in columns and each in _PATTERNS for name, each in layout.column_types.items()):
                return layout
        return None

    @cached_property
    def template(self) -> KeyTemplate:
        return KeyTemplate(self.key)

    @cached_property
    def is_distinctive(self) -> bool:
        """Whether the template has a fixed word. `{sku}` or `{tenant}:{id}` could make nearly any key."""
        return any(map(str.isalnum, "".join(self.template.literals)))

    @cached_property
    def relies_on_uniqueness(self) -> bool:
        return relies_on_uniqueness(self.form, self.template, self.row_key)

    def has_template_of(self, other: Self) -> bool:
        """Whether the two differ in their columns at most."""
        return self.template.literals == other.template.literals

    def may_share_a_type(self, other: Self) -> bool:
        """Whether the keys of both could have one Redis type."""
        forms = {self.form, other.form}
        return len(forms) == 1 or None in forms or forms == {"hash", "aggregate"}

    def values_in(self, key: str) -> dict[str, str] | None:
        """Parses a key into its columns' values. Returns None if no row could make it."""
        if key.startswith(BOOKKEEPING_PREFIX) or (values := self.template.parse(key)) is None:
            return None
        return values if all(_PATTERNS[t].fullmatch(values[name]) for name, t in self.column_types.items()) else None

    def only_value_pattern(self) -> re.Pattern[str]:
        """For a template of one column: matches the keys that `values_in` can parse, with that value as its group."""
        (before, after), [name] = map(re.escape, self.template.literals), self.template.columns
        value = _PATTERNS[self.column_types[name]].pattern if name in self.column_types else ".*"
        return re.compile(f"(?!{BOOKKEEPING_PREFIX}){before}({value}){after}", re.DOTALL | re.ASCII)


class ViewMeta:
    """A view's `meta` hash, any field of which may be absent or garbled. An audit reads thousands, so it is lazy."""

    def __init__(self, fields: Mapping[bytes, bytes]) -> None:
        self._fields = fields
        self.generation_id = fields.get(b"generation", b"")
        self.state = fields.get(b"state", b"")
        self.definition = fields.get(b"next_definition", fields.get(b"definition", b""))
        self.is_redefining = b"next_definition" in fields  # readers still see what an earlier definition wrote
        self.must_list_former = b"unlisted" in fields  # some of that is not yet in the hash `former`
        self.is_rekeyed = b"rekeyed" in fields  # it was written for rows with other ids

    @cached_property
    def origin(self) -> Origin | None:
        return cast(Origin | None, self._decoded(b"origin", Origin))

    @cached_property
    def layout(self) -> KeyLayout | None:
        return KeyLayout.stored(self._fields.get(b"layout"))

    @cached_property
    def untyped_layout(self) -> KeyLayout | None:
        return KeyLayout.stored(self._fields.get(b"definition"))

    @cached_property
    def former_layouts(self) -> list[KeyLayout]:
        former = self._decoded(b"former_layouts", list[msgspec.Raw]) or []
        return [layout for each in former if (layout := KeyLayout.stored(bytes(each)))]

    @property
    def layouts(self) -> list[KeyLayout]:
        """The layouts of all the keys that the view may have, the newest first."""
        return [layout for layout in (self.layout or self.untyped_layout, *self.former_layouts) if layout]

    def generation(self, definition: bytes) -> Generation | None:
        """Returns None if it is absent, garbled or half destroyed, so that a new generation replaces it."""
        fields = self._fields
        with suppress(KeyError, ValueError):
            name, state, created_ms = fields[b"generation"].decode(), fields[b"state"], int(fields[b"created_ms"])
            as_configured = fields.get(b"next_definition", fields[b"definition"]) == definition
            if self.origin and int(fields[b"format"]) == BOOKKEEPING_FORMAT and state in (REPLAYING, FILLING, LIVE):
                return Generation(name, name, self.origin, created_ms, state == LIVE, as_configured)
        return None

    def offsets(self) -> dict[int, int]:
        return {partition: offset for partition, (offset, *_) in self.by_partition(b"offset:").items()}

    def by_partition(self, prefix: bytes) -> dict[int, list[int]]:
        """The numbers in each field such as `offset:0`."""
        fields = (field for field in self._fields if field.startswith(prefix))
        pairs = ((field.removeprefix(prefix), self.numbers(field)) for field in fields)
        return {int(partition): numbers for partition, numbers in pairs if partition.isdigit() and numbers}

    def numbers(self, field: bytes) -> list[int]:
        words = self._fields.get(field, b"").split()
        return list(map(int, words)) if all(map(bytes.isdigit, words)) else []

    def has_template_of(self, layout: KeyLayout) -> bool:
        return any(map(layout.has_template_of, self.layouts))

    def claimed_at(self, layout: KeyLayout) -> float:
        """When the view asked for this template, or infinity if it has not."""
        claim, at = KeyLayout.stored(self._fields.get(b"claim")), self._fields.get(b"claimed_us", b"")
        return int(at) if claim and claim.has_template_of(layout) and at.isdigit() else math.inf

    def _decoded(self, field: bytes, shape: Any) -> Any:
        with suppress(ValueError, msgspec.DecodeError):
            return msgspec.json.decode(self._fields.get(field, b""), type=shape)
