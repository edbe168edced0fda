"""Events, rows and keys as JSON. No number is ever rounded, and no two keys get the same text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from cdc.schema import Kind, Schema

Op = Literal[b"c", b"u", b"d", b"r"]
EventParts = tuple[Op, bytes, bytes, bytes, int]  # the op, key, before, after and LSN

NULL = b"null"
VERSION_HEADER = "cdc.version"
VERSION_LIMIT = 2**53  # so that Lua and JavaScript hold a version exactly

FOUND_BY_REFRESH = {"snapshot": "incremental"}  # in the `source` of a delete, if the key may never have had a row


def envelope_template(source: Mapping[str, str], schema_id: int) -> bytes:
    """A template for (before, after, op, now in ms, version, lsn, transaction id, commit time in ms)."""
    names = msgspec.json.encode(source)[:-1].replace(b"%", b"%%")
    return (
        b'{"before":%b,"after":%b,"op":"%b","ts_ms":%d,"version":%d,"source":'
        + names
        + b',"lsn":%%d,"txId":%%d,"ts_ms":%%d,"schema_id":%d}}' % schema_id
    )


class EventSource(Struct, gc=False):
    """The part of an event's `source` that a worker needs."""

    schema_id: int


class Event(Struct, gc=False):
    """The parts of an envelope that a worker needs. The row stays unparsed, so every digit is kept."""

    after: Raw
    op: str
    version: int
    source: EventSource


decode_event = msgspec.json.Decoder(Event).decode


decode_row = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_string = msgspec.json.Decoder(str).decode
_decode_simple_key = msgspec.json.Decoder(dict[str, int | str]).decode
# Most keys: one column, with an integer or a string that has no escape.
_plain_key = re.compile(rb'\{"(\w+)":(?:(-?(?:0|[1-9]\d*))|"([ !#-\[\]-~]*)")\}').fullmatch
_key_part_texts = re.compile(r"((?:[^:\\]|\\.)*+):", re.DOTALL).findall
_unescaped = re.compile(r"\\(.)", re.DOTALL).sub
# NULL, or a string with no escape, a number or a boolean, whose text is its one group.
_PLAIN_VALUE = r'(?:null|"?+((?<=")[^"\\]*+(?=")|(?<!")[-+.\w]++)"?+)'


def text_of(value: Raw, kind: Kind) -> str | None:
    """A value as plain text: a string without its quotes, anything else as JSON. None for NULL."""
    data = bytes(value)
    if data == NULL:
        return None
    # A JSON column keeps its quotes, or "1" and 1 would be the same text.
    return _decode_string(data) if data.startswith(b'"') and kind != "json" else data.decode()


def escape(text: str, separator: str) -> str:
    return text.replace("\\", "\\\\").replace(separator, "\\" + separator)


def field_prefixes(names: Iterable[str]) -> tuple[bytes, ...]:
    """What comes before each value in a compact JSON object of these fields."""
    return tuple(b"%b%b:" % (b"," if at else b"{", msgspec.json.encode(name)) for at, name in enumerate(names))


def has_columns(key: bytes, names: tuple[str, ...]) -> bool:
    """Whether it is a key of these columns, and one that `key_parts` can read."""
    if plain := _plain_key(key):
        return (plain[1].decode(),) == names
    try:
        fields = decode_row(key)
        for value in fields.values():
            text_of(value, "text")
    except (ValueError, msgspec.DecodeError, RecursionError):
        return False
    return tuple(fields) == names


def key_parts(key: bytes, kinds: Sequence[Kind]) -> list[str]:
    if len(kinds) == 1 and kinds[0] != "json" and (plain := _plain_key(key)):
        return [(plain[2] or plain[3]).decode()]
    texts = (text_of(value, kind) for value, kind in zip(decode_row(key).values(), kinds, strict=True))
    return ["null" if text is None else text for text in texts]  # JSON's null is the only one that a key can hold


def joined_key(parts: Sequence[str]) -> str:
    return parts[0] if len(parts) == 1 else ":".join(escape(part, ":") for part in parts)


def key_texts(keys: Sequence[bytes], kinds: Sequence[Kind]) -> list[str]:
    """What `KeyText` gives for each key, and several times sooner if each is one integer or one string."""
    if len(kinds) == 1 and kinds[0] not in ("json", "float"):  # a float's -0 would be read as 0
        with suppress(ValueError, msgspec.DecodeError):
            return [str(value) for [value] in map(dict.values, map(_decode_simple_key, keys))]
    return [joined_key(key_parts(key, kinds)) for key in keys]


def possible_key_texts(key: bytes) -> set[str]:
    """What `KeyText` may give for a key whose schema is not at hand. Only a JSON column's text differs."""
    with suppress(UnicodeError, msgspec.DecodeError, RecursionError):
        count = len(decode_row(key))
        spellings = zip(key_parts(key, ["text"] * count), key_parts(key, ["json"] * count), strict=True)
        return set(map(joined_key, product(*map(set, spellings))))
    return set()


class KeyText:
    """A row's key as one string: `7`, or `7:en` for several columns."""

    def __init__(self, schema: Schema) -> None:
        self._kinds = [kind for _, kind in schema.key_kinds]
        self._names = [msgspec.json.encode(name) for name in schema.key]

    def __call__(self, key: bytes) -> str:
        return joined_key(key_parts(key, self._kinds))

    def key_of(self, text: str) -> bytes | None:
        """The key that has this text, or None if none can."""
        parts = [text] if len(self._kinds) == 1 else [_unescaped(r"\1", each) for each in _key_part_texts(f"{text}:")]
        with suppress(ValueError, msgspec.DecodeError, RecursionError):
            values = (_json_of(*each) for each in zip(parts, self._kinds, strict=True))
            key = b"{%b}" % b",".join(map(b":".join, zip(self._names, values, strict=True)))
            return key if self(key) == text else None
        return None


def _json_of(text: str, kind: Kind) -> bytes:
    is_bare = kind in ("boolean", "integer", "json", "array", "record") or (kind == "float" and text[-1:].isdigit())
    return text.encode() if is_bare else msgspec.json.encode(text)


class RowTexts:
    """Each field of a row as `text_of` gives it, in one step where the row is plain."""

    def __init__(self, schema: Schema) -> None:
        self._kinds = {column.name: column.type.kind for column in schema.columns}
        fields = (re.escape(msgspec.json.encode(name).decode()) + ":" + _PLAIN_VALUE for name in self._kinds)
        nests = schema.open or not {"json", "array", "record"}.isdisjoint(self._kinds.values())
        self._plain = None if nests else re.compile(rf"\{{{','.join(fields)}\}}").fullmatch

    def __call__(self, row: bytes) -> dict[str, str | None]:
        if self._plain and (plain := self._plain(row.decode())):
            return dict(zip(self._kinds, plain.groups(), strict=True))
        return {name: text_of(value, self._kinds.get(name, "text")) for name, value in decode_row(row).items()}


def is_former_key(key: bytes, schema: Schema) -> bool:
    """Whether only an earlier definition of the key can have given it. Its id in a store may be another row's now."""
    if not schema.key_since:
        return False
    try:
        fields = decode_row(key)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return False
    if tuple(fields) != schema.key:
        return True
    return not all(_may_be(bytes(fields[name]), kind) for name, kind in schema.key_kinds)


def _may_be(value: bytes, kind: Kind) -> bool:
    quoted_float = kind == "float" and value in (b'"NaN"', b'"Infinity"', b'"-Infinity"')
    if kind in ("json", "array", "record") or value == NULL or quoted_float:
        return True
    return value.startswith(b'"') != (kind in ("boolean", "integer", "float"))
