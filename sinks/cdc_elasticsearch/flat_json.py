"""Fits any JSON into a field that indexes all of an object's values. Such a field takes only objects."""

import msgspec
from more_itertools import chunked
from msgspec import Raw

from cdc.rows import decode_row

# A path and its value make one term, which has at most 32766 bytes with the field's own name.
_MAX_TERM_BYTES = 24_000
_MAX_PATH_BYTES = 4000
_PIECE_CHARACTERS = 4000
_NUL = b"\\u0000"  # Elasticsearch refuses it in a key

_encode = msgspec.json.Encoder().encode
_decode_array = msgspec.json.Decoder(list[Raw]).decode


def fitted(value: bytes, skips_long_strings: bool) -> bytes:
    """For any value but an array or null. The same bytes come back if they fit."""
    return _fitted(value if value.startswith(b"{") else b'{"_value":%b}' % value, 0, skips_long_strings)


def _fitted(value: bytes, path_bytes: int, skips_long_strings: bool) -> bytes:
    if path_bytes + len(value) <= _MAX_TERM_BYTES and _NUL not in value:
        return value
    if value.startswith(b"["):
        elements = _decode_array(value)
        made = [Raw(_fitted(bytes(each), path_bytes, skips_long_strings)) for each in elements]
        return value if made == elements else _encode(made)
    if not value.startswith(b"{"):
        return value if skips_long_strings or len(value) <= _MAX_TERM_BYTES else _in_pieces(value)
    members = decode_row(value)
    paths = {key: path_bytes + len(key.encode()) + 1 for key in members}
    if any("\0" in key or size > _MAX_PATH_BYTES for key, size in paths.items()):
        return _in_pieces(value)
    fields = {key: Raw(_fitted(bytes(each), paths[key], skips_long_strings)) for key, each in members.items()}
    return value if fields == members else _encode(fields)


def _in_pieces(value: bytes) -> bytes:
    return _encode({"_json": ["".join(piece) for piece in chunked(value.decode(), _PIECE_CHARACTERS)]})
