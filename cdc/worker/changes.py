"""From a topic's records to the changes that a sink applies."""

from collections.abc import Callable, Iterable

import msgspec

from cdc.event import decode_event
from cdc.log.records import Record
from cdc.schema import Schema
from cdc.sink import Change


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
        if record.value is None:
            version, row, schema_id = record.tombstone_version, None, None
            if version is None:
                unreadable[key] = f"The tombstone at {_place(record)} has no version, so the reader did not write it."
                continue
        else:
            try:
                event = decode_event(record.value)
            except (msgspec.DecodeError, RecursionError) as error:
                unreadable[key] = f"The record at {_place(record)} is not an event: {error}."
                continue
            version, schema_id = event.version, event.source.schema_id
            row = None if event.op == "d" else bytes(event.after)
        if version < key_since:
            continue
        if held := newest.get(key):
            if held.version >= version:
                continue
            del newest[key]
        newest[key] = Change(key, version, row, schema_for(schema_id), record.partition, record.offset)
        if unreadable:
            unreadable.pop(key, None)
    return list(newest.values()), unreadable


def _place(record: Record) -> str:
    return f"partition {record.partition}, offset {record.offset}"
