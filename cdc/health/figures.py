"""What is known of a pipeline at one moment. `cdc status --json` and `/status.json` print these structs."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from cdc.connector import FailingWrites, Progress, StreamStatus
from cdc.kafka.failures import LoopFailure
from cdc.kafka.verification import Findings

Step = Literal["source", "reader", "topic", "stream", "view", "store"]  # a change's way, in order
State = Literal[  # the worst comes first
    "stopped",  # it needs a person
    "failing",  # it recovers by itself, once a server or a process is back
    "delayed",
    "unknown",  # it has not been measured
    "starting",
    "waiting",  # for this file's settings to come into force, or for a table or topic to exist
    "rebuilding",
    "filling",  # for the first time, or after its contents were lost
    "refreshing",
    "drifted",  # a comparison has found items that differ from the source
    "incomplete",  # it has dead letters
    "current",
]
Verdict = Literal["attention", "starting", "busy", "healthy"]
Part = Literal["source", "log", "views"]  # the metrics' label `part`, in which "log" is a connector's topics


class Health(Struct, frozen=True):
    """A state, and unless that is "current", the step that causes it."""

    state: State = "current"
    step: Step | None = None
    at: str | None = None  # the connector, topic, stream, view or sink of that step, or "Kafka"
    problem: str | None = None


class Cause(Health, frozen=True):
    """One reason why something is not current, however many parts it reaches."""

    affects: list[str] = []  # the names of connectors and streams, and the labels of views


class Completion(Struct, frozen=True):
    """How far a fill, a rebuild or a refresh is."""

    done: int
    total: int | None  # None if there is no estimate
    unit: Literal["rows", "offsets"]


class Verification(Struct, frozen=True):
    """What the comparisons of a view's live generation with its source have shown."""

    # A view is "unproved" if it has no drift, and yet some of it could not be judged or written.
    state: Literal["equal", "drifted", "unproved", "pending", "unverifiable", "unknown"]
    summary: str
    proved_ms: int | None = None  # when a comparison last proved it equal
    compared_ms: int | None = None  # when one last ended
    findings: Findings | None = None  # of that one, or of the round under way once that has found more drift
    repaired: int = 0  # by that one
    progress: Completion | None = None  # of the round under way
    overdue: bool = False
    problem: str | None = None
    note: str | None = None


class TableStatus(Struct):
    """One captured table, document or stream, and its topic."""

    name: str
    topic: str
    refresh: Progress | None
    dead_letters: int
    problem: str | None
    written: int | None = None  # offsets of its topic, over all partitions
    tables: list[str] = []  # those that a document is made from
    read_by: list[str] = []  # the labels of its views and the names of its streams, whichever instance runs them
    health: Health = Health()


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
    inputs: list[str] = []  # the topics that a stream reads, by the file
    health: Health = Health()


class ViewStatus(Struct):
    """One view, measured by its newest generation."""

    sink: str
    name: str
    topic: str
    generation: str | None = None
    live: bool = False  # readers see that generation. Only `health` says whether it is current.
    lag: int | None = None
    dead_letters: int = 0  # of the live generation, and of any that is being filled
    problem: str | None = None
    note: str | None = None
    lag_seconds: float | None = None  # the age of the oldest record that it has not applied
    applied: int | None = None  # offsets that it has passed, over all partitions
    set_up: bool | None = None  # whether it has a generation to fill, if its store has answered
    progress: Completion | None = None
    health: Health = Health()
    verification: Verification | None = None  # None unless the file has `verify:`

    @property
    def label(self) -> str:
        return f"{self.sink}.{self.name}"


class PipelineStatus(Struct):
    """Every connector and view of a pipeline."""

    pipeline: str
    connectors: list[ConnectorStatus]
    views: list[ViewStatus]
    verdict: Verdict = "starting"
    causes: list[Cause] = []  # the worst comes first

    @property
    def healthy(self) -> bool:
        return self.verdict == "healthy"


class DeadLetterSummary(Struct, frozen=True):
    """A dead letter, as the status page lists it."""

    place: str  # a view's label, or the topic that the row never reached
    key: str
    reason: str
    ts_ms: int
    live: bool = True  # False if it is of a generation that is being rebuilt


class Freshness(Struct, frozen=True):
    """The age of one part's figures, or why they are missing."""

    component: str
    part: Part
    age_seconds: float
    problem: str | None


class TrendPoint(Struct, frozen=True):
    """The whole pipeline in four figures, each of which is None unless all its parts were measured."""

    ts_ms: int
    lag_seconds: float | None  # the longest delay of any view that is not being filled
    write_rate: float | None
    apply_rate: float | None
    held_bytes: float | None


class StatusReport(Struct):
    """A status with its rates and history.

    As it is measured, each `health` holds only what was found at that very step. `cdc.health.model` adds the rest.
    """

    status: PipelineStatus
    freshness: list[Freshness] = []
    write_rates: dict[str, float] = {}  # offsets a second, by topic
    apply_rates: dict[str, float] = {}  # offsets a second, by a view's label
    reader_lags: dict[str, float] = {}  # seconds, by connector
    letters: list[DeadLetterSummary] = []  # the newest few of each place, newest first
    history: list[TrendPoint] = []
    standstills: dict[str, float] = {}  # seconds for which a fill has not moved, by label. Its delay says nothing.
    writers: dict[str, str] = {}  # the connector or stream of each topic that a view or a stream reads
    barriers_ms: dict[str, int] = {}  # when each connector's reader last passed a barrier
    without_worker: list[str] = []  # the views that lag, and whose consumer group is empty
    failures: list[LoopFailure] = []  # what instances with this file's settings have recorded

    def knows(self, component: str, part: Part) -> bool:
        return any((each.component, each.part, each.problem) == (component, part, None) for each in self.freshness)


def progress_text(progress: Progress) -> str:
    total = f" of about {progress.total:,}" if progress.total >= progress.rows > 0 else ""
    return f"{progress.rows:,}{total} rows"


def duration_text(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.1f} s"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_few(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def printable(line: str) -> str:
    """Keeps quoted data on one line, and from steering a terminal, by escapes that Python and YAML share."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
