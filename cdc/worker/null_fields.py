"""What a column that was added without a refresh means for a generation that was filled before it."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

from msgspec.structs import replace

from cdc.padding import without_nulls
from cdc.schema import FieldPath, Schema
from cdc.sink import Change, Generation, Inspector, Item, StoredRow


def transform_problem(generation: Generation, shaped: Schema) -> str | None:
    """A transform can make anything of a NULL, so only a rebuild is sure to show it."""
    if not (paths := shaped.null_since(generation.created_ms)):
        return None
    return f"{generation.name} needs a rebuild: its rows were transformed before {'.'.join(paths[0])} came or went."


def allowing_absent_nulls(inspector: Inspector, generation: Generation, shaped: Schema) -> Inspector:
    paths = shaped.null_since(generation.created_ms)
    return cast(Inspector, _NullsLeftOut(inspector, paths)) if paths and not inspector.shared else inspector


class _NullsLeftOut:
    """An inspector whose items lack some fields where those are NULL, since an item from before may lack them."""

    def __init__(self, inspector: Inspector, paths: Sequence[FieldPath]) -> None:
        self._inspector = inspector
        self._paths = paths

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inspector, name)

    def expect(self, changes: Sequence[Change]) -> list[Item | None]:
        return [item and self._stripped(item) for item in self._inspector.expect(changes)]

    def scan(self) -> Iterator[Sequence[Item]]:
        return (list(map(self._stripped, page)) for page in self._inspector.scan())

    def scan_after(self, cursor: bytes, most: int) -> Iterator[tuple[Sequence[Item], bytes]]:
        return ((list(map(self._stripped, page)), after) for page, after in self._inspector.scan_after(cursor, most))

    def fetch(self, ids: Sequence[str]) -> Iterator[Item]:
        return map(self._stripped, self._inspector.fetch(ids))

    def look_up(self, delete: Change, ids: Sequence[str]) -> StoredRow | None:
        stored = self._inspector.look_up(delete, ids)
        return stored and replace(stored, items=list(map(self._stripped, stored.items)))

    def _stripped(self, item: Item) -> Item:
        return replace(item, content=without_nulls(item.content, self._paths))
