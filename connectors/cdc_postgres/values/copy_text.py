"""COPY's text format."""

import re

from cdc_postgres import compiled

_ESCAPE = re.compile(rb"\\(.)", re.DOTALL)
_ESCAPED = {b"b": b"\b", b"f": b"\f", b"n": b"\n", b"r": b"\r", b"t": b"\t", b"v": b"\v"}


def split_line(line: bytes | bytearray | memoryview) -> list[bytes | None]:
    """`line` ends with its line feed."""
    if compiled.IN_USE:
        return compiled.decoder.split_copy_line(line, _unescape)
    fields = bytes(line[:-1]).split(b"\t")
    return [None if field == b"\\N" else _unescape(field) if b"\\" in field else field for field in fields]


def _unescape(field: bytes) -> bytes:
    return _ESCAPE.sub(lambda match: _ESCAPED.get(match[1], match[1]), field)
