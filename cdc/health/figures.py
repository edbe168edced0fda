"""What is known of a pipeline at one moment. `cdc status --json` prints these structs."""

from collections.abc import Sequence

from msgspec import Struct

from cdc.connector import FailingWrites, Progress, StreamStatus


class TableStatus(Struct):
    """One captured table, document or stream, and its topic."""

    name: str
    topic: str
    refresh: Progress | None
    dead_letters: int
    problem: str | None
    written: int | None = None  # offsets of its topic, over all partitions


class ConnectorStatus(Struct):
    """One connector or stream, as its source and its checkpoint show it."""

    name: str
    reading: bool = False
    behind_bytes: int | None = None
    held_bytes: int | None = None
    checkpoint_ms: int | None = None
    tables: list[TableStatus] = []
    notes: list[str] = []
    problem: str | None = None
    stream: StreamStatus | None = None
    failing_writes: list[FailingWrites] = []


class ViewStatus(Struct):
    """One view, measured by its newest generation."""

    sink: str
    name: str
    topic: str
    generation: str | None = None
    live: bool = False
    lag: int | None = None
    dead_letters: int = 0
    problem: str | None = None
    note: str | None = None
    lag_seconds: float | None = None  # the age of the oldest record that it has not applied
    applied: int | None = None  # offsets that it has passed, over all partitions

    @property
    def label(self) -> str:
        return f"{self.sink}.{self.name}"


class PipelineStatus(Struct):
    """Every connector and view of a pipeline."""

    pipeline: str
    connectors: list[ConnectorStatus]
    views: list[ViewStatus]

    @property
    def healthy(self) -> bool:
        parts: list[TableStatus | ViewStatus] = [*self.views, *(t for each in self.connectors for t in each.tables)]
        readers = all(each.reading and not each.problem for each in self.connectors)
        set_up = all(view.generation for view in self.views)
        return readers and set_up and not any(part.problem or part.dead_letters for part in parts)


class DeadLetterSummary(Struct, frozen=True):
    """A dead letter, as the status page lists it."""

    place: str  # a view's label, or the topic that the row never reached
    key: str
    reason: str
    ts_ms: int


def progress_text(progress: Progress) -> str:
    total = f" of about {progress.total:,}" if progress.total >= progress.rows > 0 else ""
    return f"{progress.rows:,}{total} rows"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_few(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def printable(line: str) -> str:
    """Keeps quoted data on one line, and from steering a terminal, by escapes that Python and YAML share."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
