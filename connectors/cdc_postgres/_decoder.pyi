from collections.abc import Callable, Sequence
from enum import IntEnum

from cdc.rows import Op

class Form(IntEnum):
    OTHER = 0
    AS_IS = 1
    QUOTED = 2
    BOOLEAN = 3
    FLOAT = 4
    STRING = 5
    MOMENT = 6
    JSONB = 7

def split_tuple(data: bytes, at: int, unsent: bytes) -> tuple[list[bytes | None], int] | None: ...
def split_copy_line(line: bytes | bytearray | memoryview, unescape: Callable[[bytes], bytes]) -> list[bytes | None]: ...

class ObjectWriter:
    def __init__(
        self, fields: Sequence[tuple[bytes, int, Form, Callable[[bytes], bytes]]], width: int, nullable: bool
    ) -> None: ...
    def write(self, values: Sequence[bytes | None]) -> bytes | None: ...

class ChangeDecoder:
    def __init__(self, row: ObjectWriter, key: ObjectWriter) -> None: ...
    def decode(self, frame: bytes) -> tuple[Op, bytes, bytes, bytes, int] | None: ...
    def decode_line(self, line: memoryview) -> tuple[bytes, bytes, memoryview] | None: ...
