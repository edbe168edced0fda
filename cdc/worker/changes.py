"""From a topic's records to the changes that a sink applies."""

from collections.abc import Callable, Iterable

import msgspec

from cdc.event import VERSION_LIMIT, decode_event
from cdc.log.records import Record
from cdc.rows import has_columns
from cdc.schema import Schema
from cdc.sink import Change

_UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError)


class _NoEvent(Exception):
    """Why a record cannot be the reader's."""


def newest_changes(
    records: Iterable[Record], key_since: int, schema_for: Callable[[int | None], Schema]
) -> tuple[list[Change], dict[bytes, str]]:
    """Each key's newest change in the order read, and why any other record is no event of ours.

    Events from before `key_since` are left out: their keys were defined otherwise, and have all been deleted.
    """
    newest: dict[bytes, Change] = {}
    unreadable: dict[bytes, str] = {}
    for record in records:
        key = record.key
        try:
            version, row, schema_id = _open(record)
            if version < key_since:
                continue
            schema = schema_for(schema_id)
            if key not in newest and not has_columns(key, schema.key):
                raise _NoEvent(f"its key is not a JSON object of {', '.join(schema.key)}")
        except _NoEvent as why:
            unreadable[key] = f"The record at partition {record.partition}, offset {record.offset} is no event: {why}."
            continue
        if held := newest.get(key):
            if held.version >= version:
                continue
            del newest[key]
        newest[key] = Change(key, version, row, schema, record.partition, record.offset)
        if unreadable:
            unreadable.pop(key, None)
    return list(newest.values()), unreadable


def _open(record: Record) -> tuple[int, bytes | None, int | None]:
    """A record's version, row and schema id. What passes here must not be able to fail a whole batch."""
    if record.value is None:
        version, row, schema_id = record.tombstone_version, None, None
    else:
        try:
            event = decode_event(record.value)
        except _UNREADABLE as error:
            raise _NoEvent(error) from None
        version, schema_id = event.version, event.source.schema_id
        row = None if event.op == "d" else bytes(event.after)
        if row is not None and (not row.startswith(b"{") or b"\n" in row):
            raise _NoEvent("its `after` is not a JSON object on one line")
    if version is None or not 0 <= version < VERSION_LIMIT:
        raise _NoEvent("it has no version between 0 and 2^53")
    return version, row, schema_id
