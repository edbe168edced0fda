"""Compares one item with what it should be, field by field and without ever rounding a number."""

from decimal import Decimal, InvalidOperation
from itertools import zip_longest

import msgspec
from msgspec import Raw

from cdc.rows import decode_row
from cdc.sink import Item
from cdc.verify.report import ABSENT, Difference, Drift, DriftKind

MAX_VALUE_BYTES = 4096
MAX_FIELDS = 200
REJECTED = b"\xff"  # begins the id under which a row that makes no item is tracked. No UTF-8 has this byte.

_decode_array = msgspec.json.Decoder(list[Raw]).decode
_decode_string = msgspec.json.Decoder(str).decode
_UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError, InvalidOperation)
_NUMBER_STARTS = frozenset(b"-0123456789")

_Pair = tuple[str, bytes, bytes]  # a path and both sides' text, which is empty where that side lacks it


def encode_id(item_id: str) -> bytes:
    """Encodes an id as bytes, since SQLite's text must be UTF-8 and a key that someone else wrote need not be."""
    return item_id.encode(errors="surrogatepass")


def decode_id(encoded: bytes) -> str:
    return encoded.decode(errors="surrogatepass")


def has_future_version(found: Item | None, newest_version: int) -> bool:
    """Whether its version is above any that the reader has given, so that it would ignore the row's next changes."""
    return found is not None and found.version is not None and found.version > newest_version


def drift_of(
    item_id: bytes, key: bytes, expected: Item | None, found: Item | None, newest_version: int
) -> Drift | None:
    """Returns None if the item is as it should be. `key` is empty where it is not known."""
    if item_id.startswith(REJECTED):
        return Drift("rejected", key=as_shown(item_id[1:]), reason=expected.content.decode()) if expected else None
    reason = None
    if found and has_future_version(found, newest_version):
        reason = f"Its version, {found.version}, is above any in Kafka, so it would ignore the row's next changes."
    elif (found and found.expired) or (not found and (not expected or expected.expired)):
        return None
    fields = differences(expected.content, found.content) if expected and found and not found.expired else ()
    if expected and found and not (fields or reason):
        return None
    kind: DriftKind = "missing" if found is None else "extra" if expected is None else "different"
    return Drift(kind, decode_id(item_id).encode(errors="backslashreplace").decode(), as_shown(key), fields, reason)


def differences(expected: bytes, found: bytes) -> tuple[Difference, ...]:
    """The innermost fields that differ, in the order of `expected`, and no more than `MAX_FIELDS`."""
    listed: list[Difference] = []
    waiting = [("", expected.strip(), found.strip())]  # not recursion: a document may nest deeper than Python can
    while waiting and len(listed) < MAX_FIELDS:
        path, ours, theirs = waiting.pop()
        try:
            parts = _parts(path, ours, theirs)
        except _UNREADABLE:
            parts = None
        if parts is None:
            listed.append(Difference(path, as_shown(ours), as_shown(theirs)))
        else:
            waiting += [part for part in reversed(parts) if part[1] != part[2]]
    return tuple(listed)


def as_shown(value: bytes) -> Raw:
    """Returns compact JSON that is safe to embed. A value that is too long, or not JSON, becomes a string."""
    if not value:
        return ABSENT
    if len(value) > MAX_VALUE_BYTES:
        text = f"{value[:MAX_VALUE_BYTES].decode(errors='ignore')} [... {len(value)} bytes]"
    else:
        try:
            return Raw(msgspec.json.format(value.decode(), indent=-1))
        except _UNREADABLE:
            text = value.decode(errors="backslashreplace")
    return Raw(msgspec.json.encode(text))


def _parts(path: str, ours: bytes, theirs: bytes) -> list[_Pair] | None:
    """What is left to compare inside two values, or None if they differ as a whole."""
    if ours == theirs:
        return []
    if not ours or not theirs:
        return None
    if ours[0] in _NUMBER_STARTS and theirs[0] in _NUMBER_STARTS:
        return [] if Decimal(ours.decode()) == Decimal(theirs.decode()) else None
    match ours[:1] + theirs[:1]:
        case b'""':
            return [] if _decode_string(ours) == _decode_string(theirs) else None
        case b"{{":
            left, right = decode_row(ours), decode_row(theirs)
            return [
                (_within(path, name), bytes(left.get(name, ABSENT)), bytes(right.get(name, ABSENT)))
                for name in left | right
            ]
        case b"[[":
            pairs = zip_longest(_decode_array(ours), _decode_array(theirs), fillvalue=ABSENT)
            return [(f"{path}[{index}]", bytes(one), bytes(other)) for index, (one, other) in enumerate(pairs)]
    return None


def _within(path: str, name: str) -> str:
    if not name.isidentifier():
        return f"{path}[{msgspec.json.encode(name).decode()}]"
    return f"{path}.{name}" if path else name
