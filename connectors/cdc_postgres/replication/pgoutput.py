"""Parses the messages of pgoutput, protocol version 1. Takes bytes and returns values."""

import struct
from typing import Final

from msgspec import Struct

from cdc_postgres import compiled

POSTGRES_EPOCH_US = 946_684_800_000_000

# Stands for a TOAST value that an update left alone, which Postgres does not send and which is not NULL. The reader
# also puts it in the place of any other value that it must read by key, such as a generated column.
UNCHANGED_TOAST: Final = b"\x00unsent"  # no text from Postgres holds a NUL

Tuple = list[bytes | None]

_int16 = struct.Struct("!H").unpack_from
_int32 = struct.Struct("!I").unpack_from
_begin = struct.Struct("!QqI").unpack_from
_commit = struct.Struct("!xQQ").unpack_from
_column = struct.Struct("!Ii").unpack_from
_TEXT, _NULL, _UNCHANGED, _NEW, _OLD = b"tnuNO"


class PgoutputError(Exception):
    """A message is damaged, or of an unknown type."""


class Begin(Struct, frozen=True, array_like=True):
    """Starts a transaction, which has committed already."""

    lsn: int  # of its commit
    time_us: int
    xid: int


class Commit(Struct, frozen=True):
    """Ends a transaction."""

    end_lsn: int


class RelationColumn(Struct, frozen=True):
    """A column of a `RelationMessage`."""

    name: str
    type_oid: int
    type_modifier: int
    in_identity: bool


class RelationMessage(Struct, frozen=True):
    """A table's name and columns as they were when the changes that follow were made."""

    oid: int
    schema: str
    name: str
    columns: list[RelationColumn]


class RowChange(Struct, frozen=True, gc=False):
    """An insert has only `new`, a delete only `old`. Unless `old_is_whole`, `old` holds only the identity."""

    oid: int
    is_insert: bool
    old: Tuple | None
    old_is_whole: bool
    new: Tuple | None


class Truncate(Struct, frozen=True):
    """A TRUNCATE of these tables."""

    oids: list[int]


class LogicalMessage(Struct, frozen=True):
    """What someone wrote with pg_logical_emit_message."""

    transactional: bool
    prefix: bytes
    content: bytes


PgoutputMessage = Begin | Commit | RelationMessage | RowChange | Truncate | LogicalMessage


def parse(data: bytes, at: int = 0) -> PgoutputMessage | None:
    """Returns None for the messages that name a type or an origin, which tell us nothing that we use."""
    try:
        kind = data[at : at + 1]
        at += 1
        if kind in (b"I", b"U", b"D"):
            return _row_change(data, at, kind)
        if kind == b"B":
            lsn, time_us, xid = _begin(data, at)
            return Begin(lsn, time_us + POSTGRES_EPOCH_US, xid)
        if kind == b"C":
            return Commit(_commit(data, at)[1])
        if kind == b"R":
            return _relation(data, at)
        if kind == b"T":
            return Truncate(list(struct.unpack_from(f"!{_int32(data, at)[0]}I", data, at + 5)))
        if kind == b"M":
            end = data.index(0, at + 9)
            return LogicalMessage(bool(data[at] & 1), data[at + 9 : end], data[end + 5 :])
        if kind in (b"Y", b"O"):
            return None
    except (struct.error, IndexError, ValueError):
        raise PgoutputError(f"A message of type {kind!r} is damaged.") from None
    raise PgoutputError(f"Unknown message type {kind!r}.")


def _row_change(data: bytes, at: int, kind: bytes) -> RowChange:
    (oid,) = _int32(data, at)
    marker = data[at + 4]
    old = new = None
    at += 4
    if marker != _NEW:
        old, at = _tuple(data, at + 1)
    if kind != b"D":
        new, at = _tuple(data, at + 1)
    if at != len(data):
        raise ValueError
    if old and new and UNCHANGED_TOAST in new:
        # The old row may have the values. None of those is NULL, so a NULL there was only not logged.
        new = [was if now == UNCHANGED_TOAST and was is not None else now for was, now in zip(old, new, strict=True)]
    return RowChange(oid, kind == b"I", old, marker == _OLD, new)


def _tuple(data: bytes, at: int) -> tuple[Tuple, int]:
    if compiled.IN_USE:
        split: tuple[Tuple, int] | None = compiled.decoder.split_tuple(data, at, UNCHANGED_TOAST)
        if split:
            return split
    values: Tuple = []
    (count,) = _int16(data, at)
    at += 2
    for _ in range(count):
        form = data[at]
        if form == _TEXT:
            start = at + 5
            at = start + _int32(data, at + 1)[0]
            values.append(data[start:at])
        elif form in (_NULL, _UNCHANGED):
            values.append(None if form == _NULL else UNCHANGED_TOAST)
            at += 1
        else:
            raise ValueError
    return values, at


def _relation(data: bytes, at: int) -> RelationMessage:
    (oid,) = _int32(data, at)
    end = data.index(0, data.index(0, at + 4) + 1)
    schema, name = data[at + 4 : end].decode(errors="replace").split("\0")
    at = end + 2  # past the identity setting
    (count,) = _int16(data, at)
    at += 2
    columns = []
    for _ in range(count):
        end = data.index(0, at + 1)
        type_oid, modifier = _column(data, end + 1)
        column = data[at + 1 : end].decode(errors="replace")
        columns.append(RelationColumn(column, type_oid, modifier, bool(data[at] & 1)))
        at = end + 9
    return RelationMessage(oid, schema, name, columns)
