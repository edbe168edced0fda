"""The event format: Debezium's envelope without schemas, plus a version."""

from collections.abc import Mapping
from typing import Literal

import msgspec
from msgspec import Raw, Struct

Op = Literal[b"c", b"u", b"d", b"r"]

NULL = b"null"
VERSION_HEADER = "cdc.version"
VERSION_LIMIT = 2**53  # so that Lua and JavaScript hold a version exactly


def envelope_template(source: Mapping[str, str], schema_id: int) -> bytes:
    """A template for (before, after, op, now in ms, version, lsn, transaction id, commit time in ms)."""
    names = msgspec.json.encode(source)[:-1].replace(b"%", b"%%")
    return (
        b'{"before":%b,"after":%b,"op":"%b","ts_ms":%d,"version":%d,"source":'
        + names
        + b',"lsn":%%d,"txId":%%d,"ts_ms":%%d,"schema_id":%d}}' % schema_id
    )


class EventSource(Struct, gc=False):
    schema_id: int


class Event(Struct, gc=False):
    """The parts of an envelope that a worker needs. The row stays unparsed, so every digit is kept."""

    after: Raw
    op: str
    version: int
    source: EventSource


decode_event = msgspec.json.Decoder(Event).decode
