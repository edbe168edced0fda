"""The fields that an ingest pipeline fills differently each time, such as a timestamp. They cannot be compared."""

import msgspec
from msgspec import Raw

from cdc.rows import decode_row

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class VolatileFields:
    def __init__(self) -> None:
        self._inner: dict[str, VolatileFields] = {}
        self._names: set[str] = set()

    def learn(self, once: bytes, again: bytes) -> None:
        """From two objects that the pipeline made of one row."""
        first, second = decode_row(once), decode_row(again)
        for name in first.keys() | second.keys():
            one, other = bytes(first.get(name, b"")), bytes(second.get(name, b""))
            if one != other and one[:1] == other[:1] == b"{":
                self._inner.setdefault(name, VolatileFields()).learn(one, other)
            elif one != other:
                self._names.add(name)

    def left_out_of(self, source: bytes) -> bytes:
        fields = {name: value for name, value in decode_row(source).items() if name not in self._names}
        for name, inner in self._inner.items():
            if (value := bytes(fields.get(name, b""))).startswith(b"{"):
                fields[name] = Raw(inner.left_out_of(value))
        return _encode_sorted(fields)
