"""What rows should put into a view: by its own shaping, and its own sink's arithmetic."""

from collections.abc import Iterator, Mapping, Sequence

from cdc.inspection import Inspector, Item
from cdc.schema import Schema
from cdc.shaping import Shape
from cdc.sink import Change
from cdc.verify.spill import pack
from cdc.verify.subject import Subject

# A row that makes no item is tracked under an id of its own, with the reason as content. No UTF-8 has this byte.
REJECTED = b"\xff"
_NO_EVENT = "The row can become no event: it holds text that is not valid in its encoding."

Part = tuple[bytes, bytes, Item]  # a packed id, and the key of a row with what it puts there


class Expectation:
    """For rows of one schema."""

    def __init__(self, subject: Subject, schema: Schema) -> None:
        self.schema = schema
        self._shape = Shape(subject.plan.shape, subject.pipeline.folder)
        self.inspector: Inspector = subject.view.inspect(subject.generation, self._shape.schema(schema))

    def of_rows(self, page: Mapping[bytes, bytes | None]) -> Iterator[Part]:
        schema = self.schema
        changes = [Change(key, 0, row, schema, 0, 0) for key, row in page.items() if row is not None]
        yield from self.of_upserts(changes)
        if len(changes) < len(page):
            yield from (_rejected(key, _NO_EVENT) for key, row in page.items() if row is None)

    def of_upserts(self, changes: Sequence[Change]) -> Iterator[Part]:
        shaped, rejections = self._shape.apply(changes)
        kept = [change for change in shaped if change.row is not None]
        for change, item in zip(kept, self.inspector.expect(kept), strict=True):
            if item is not None:
                yield pack(item.id), change.key, item
            elif reason := self.inspector.why_rejected(change):
                yield _rejected(change.key, reason)
        for rejection in rejections:
            yield _rejected(rejection.change.key, rejection.reason)


def _rejected(key: bytes, reason: str) -> Part:
    return REJECTED + key, key, Item("", reason.encode(errors="backslashreplace"))
