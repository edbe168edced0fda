"""What `cdc why` asks a connector about one row. `Connector.look_up` returns a `RowLookup`."""

from abc import ABC, abstractmethod

from msgspec import Struct


class SourceRow(Struct, frozen=True):
    """One key in the source, now. With no field set, there is no such row."""

    row: bytes | None = None  # in the bytes that an event would carry
    problem: str | None = None  # why the row can become no event
    left_out: str | None = None  # what keeps the row from its topic, such as "the document's `where: {id: 7}`"


class SourcePart(Struct, frozen=True):
    """The rows of one table that go into a document."""

    table: str
    keys: tuple[str, ...] = ()  # as JSON
    more: bool = False  # there are others
    note: str | None = None  # why the list is not exact, or why there is none


class ReaderPlace(Struct, frozen=True):
    """Whether Kafka can have a row as it was first read."""

    reading: bool
    behind_bytes: int | None  # of the source's log, up to that read. None if it is not known.


class RowLookup(ABC):
    """Reads single rows of one topic. It changes nothing, and raises `TransientError` where it would have to wait."""

    hidden: frozenset[str] = frozenset()  # the names of the columns that its tables exclude or mask
    shows_hidden = False  # it reads as the reader does, whose settings may hide less than the file's

    def spell(self, key: bytes) -> bytes:
        """Return a key that a person has typed as the topic spells it. Raise `ValueError` if no row can have it."""
        return key

    @abstractmethod
    def read(self, key: bytes) -> SourceRow: ...

    def parts(self, key: bytes) -> list[SourcePart]:
        """Return a bounded list of the rows that a document is made of."""
        return []

    @abstractmethod
    def reader_place(self, key: bytes) -> ReaderPlace: ...

    @abstractmethod
    def close(self) -> None: ...
