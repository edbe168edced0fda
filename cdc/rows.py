"""Reads rows and keys for sinks, without ever rounding a number or letting two keys meet."""

from collections.abc import Iterable

import msgspec
from msgspec import Raw

from cdc.event import NULL
from cdc.schema import Kind, Schema

decode_row = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_string = msgspec.json.Decoder(str).decode


def text_of(value: Raw, kind: Kind) -> str | None:
    """A value as plain text: a string without its quotes, anything else as JSON. None for NULL."""
    data = bytes(value)
    if data == NULL:
        return None
    # A JSON column keeps its quotes, or "1" and 1 would be the same text.
    return _decode_string(data) if data.startswith(b'"') and kind != "json" else data.decode()


def escape(text: str, separator: str) -> str:
    return text.replace("\\", "\\\\").replace(separator, "\\" + separator)


def key_parts(key: bytes, kinds: Iterable[Kind]) -> list[str]:
    texts = (text_of(value, kind) for value, kind in zip(decode_row(key).values(), kinds, strict=True))
    return ["null" if text is None else text for text in texts]  # JSON's null is the only one that a key can hold


class KeyText:
    """A row's key as one string: `7`, or `7:en` for several columns."""

    def __init__(self, schema: Schema) -> None:
        self._kinds = [kind for _, kind in schema.key_kinds]

    def __call__(self, key: bytes) -> str:
        parts = key_parts(key, self._kinds)
        return parts[0] if len(parts) == 1 else ":".join(escape(part, ":") for part in parts)
