"""Finds what Debezium puts in place of a TOAST value that an update left alone."""

import base64
import hashlib
import uuid

import msgspec

from cdc.rows import decode_row

_TEXT = "__debezium_unavailable_value"
_BINARY = base64.b64encode(_TEXT.encode()).decode()
_NUMBERS = list(_TEXT.encode())
_UUID = str(uuid.UUID(bytes=hashlib.md5(_TEXT.encode(), usedforsecurity=False).digest(), version=3))
_HSTORE = {_TEXT: _TEXT}

_encode = msgspec.json.encode
# Its form depends on the column's type.
_FORMS = {
    _encode(form)
    for form in (_TEXT, [_TEXT], _BINARY, [_BINARY], _NUMBERS, [_UUID], _HSTORE, _encode(_HSTORE).decode())
}
_TRACES = (_TEXT.encode(), _BINARY.encode(), _encode(_NUMBERS), _UUID.encode())


def unavailable_problem(row: bytes) -> str | None:
    """`row` is compact JSON, as Debezium encoded it."""
    if not any(trace in row for trace in _TRACES):
        return None
    columns = [name for name, value in decode_row(row).items() if bytes(value) in _FORMS]
    if not columns:
        return None
    return (
        f"Debezium sent {_TEXT} in place of {', '.join(columns)}, a large value that the update left alone. "
        "Set REPLICA IDENTITY FULL on the table, then update the row or have Debezium snapshot it again."
    )
