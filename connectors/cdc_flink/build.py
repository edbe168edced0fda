"""What a stream stores in Kafka: its compiled form, its position, and the names of its topics."""

from typing import Literal

from msgspec import Raw, Struct, field

from cdc import Column, Schema
from cdc.kafka.topics import Topic
from cdc.stored import open_stored
from cdc.topic_names import topic_name
from cdc_flink.event_time import WindowCalendar

Role = Literal[
    "events",  # each row once
    "table",  # the rows as they are now
    "versions",  # the rows as they were at each time
    "rows",  # the rows as they are now, each with its time
]


class InputClock(Struct, frozen=True):
    """Where the time of an input's events comes from, and how far out of order they may be."""

    kind: Literal["column", "commit", "processing"]
    column: str  # in Flink's table
    delay_ms: int
    sent: str | None = None
    received: str | None = None

    @property
    def goes_by_arrival(self) -> bool:
        """Whether an event's time depends on when it was committed or read, and not on its row alone."""
        return self.kind != "column" or bool(self.sent and not self.received)


class StreamInput(Struct, frozen=True):
    """One input of a stream, and how the gate and the query read it."""

    name: str
    connector: str
    role: Role
    schema: Schema  # with only the columns that are used
    clock: InputClock | None
    from_stream: bool
    labels: tuple[str, ...] = ()  # the enum labels that the SQL names
    calendar: WindowCalendar | None = None  # if the gate gives each row its windows
    keeps_micros: bool = field(default=False, name="exact")  # the time column does, so Flink's time attribute is apart
    micro_clock: bool = field(default=False, name="fine")  # that attribute is in microseconds, only for comparing
    shows_order: bool = field(default=False, name="ordered")  # SQL sees each row's full time and version
    presorted: bool = field(default=False, name="sorted")  # Flink sorts the events by those two before the query
    gate_only: tuple[str, ...] = ()  # columns of the clock that SQL does not use
    as_text: tuple[str, ...] = ()  # numerics that SQL also sees as text, since Flink's type hides each value's scale

    @property
    def follows(self) -> bool:
        return self.role == "rows" and self.calendar is not None


class CompiledStream(Struct, frozen=True):
    """A stream as it was compiled, which runs unchanged until a rebuild replaces it."""

    definition: str
    inputs: tuple[StreamInput, ...]
    columns: tuple[Column, ...]  # the result columns, with Flink's type names
    key: tuple[str, ...]
    plan: str  # Flink's own JSON. Only the same plan is sure to open a checkpoint.
    uses_watermark: bool = field(name="timed")  # if so, an event can be late
    updating: bool  # whether a result can change
    provisional: bool  # whether a result has a `final` column
    hop_ms: int  # how often a window closes, if that is regular and Flink works it out
    lateness_ms: int
    drops: bool  # whether late and unreadable events are only counted

    @property
    def logic(self) -> str:
        """`StreamSettings.logic` as it was at compile time. The rest of `definition` is `to_follow`."""
        return self.definition.split("\n")[0]

    @property
    def to_follow(self) -> list[str]:
        return self.definition.split("\n")[1:]

    @property
    def follows(self) -> bool:
        """Whether it is a window that every change of its table corrects."""
        return self.inputs[0].follows

    @property
    def timed_inputs(self) -> list[StreamInput]:
        """The inputs whose event times drive the watermark."""
        return [each for each in self.inputs if each.follows or (self.uses_watermark and each.role == "events")]

    def schema(self, topic: str) -> Schema:
        return Schema(topic, self.columns, self.key)


class StreamBuild(Struct, frozen=True):
    """One run of a compiled stream over its inputs' history, with topics and Flink checkpoints of its own."""

    id: str
    compiled: CompiledStream = field(name="blueprint")
    request: str = ""  # the token of the rebuild that asked for it
    format: int = 1


def open_build(state: bytes | Raw) -> StreamBuild:
    return open_stored(state, StreamBuild, "A stream's checkpoint")


class InputPosition(Struct):
    """How far the gate has read one input's topic."""

    topic: Topic
    offsets: dict[int, int]
    newest_ms: dict[int, int] = {}  # the latest time that an event in each partition had
    snapshot_ends: dict[int, int] | None = None  # where rows stop coming in the order of their keys, once known
    ahead_ms: int | None = None  # the earliest time of its last events, if those were all dated well after their commit


class EventCounts(Struct):
    """What became of a stream's events, as `cdc status` shows it."""

    counted: int = 0
    corrected: int = 0
    late: int = 0
    unreadable: int = 0
    ignored: int = 0


class OutputRange(Struct):
    """The offsets of Flink's output that are being relayed."""

    start: int = 0
    done: int = 0
    end: int = 0


class WindowFinality(Struct):
    """Which results are final, in a window that follows its table."""

    watermark_ms: int | None = None  # the latest watermark that has passed through Flink
    first_end_ms: int | None = None  # no result that is not final ends before this


class DeclinedRebuild(Struct, frozen=True):
    """Why these settings were not applied by an automatic rebuild."""

    definition: str
    reason: str


class StreamPosition(Struct):
    """How far a stream is, committed in one transaction with all that the gate and the relay wrote."""

    own_topics: list[Topic] = []
    inputs: dict[str, InputPosition] = {}
    watermark_ms: int | None = None
    held_by: str | None = None
    last_commit_ms: int | None = field(default=None, name="heard_ms")  # the commit time of the last accepted event
    finality: WindowFinality = field(default_factory=WindowFinality)
    counts: EventCounts = field(default_factory=EventCounts)
    relayed: OutputRange = field(default_factory=OutputRange, name="lap")
    caught_up: bool = False  # it has processed the history that existed when the build began
    results_lost: bool = False
    restore_point: tuple[int, int] = (0, 0)  # the rank of Flink's newest known checkpoint or savepoint
    checkpoint_ms: int | None = None
    declined: DeclinedRebuild | None = None
    format: int = 1


def open_position(data: bytes | Raw) -> StreamPosition:
    return open_stored(data, StreamPosition, "A stream's checkpoint")


class BuildNames:
    """The names of one build's Flink job and working topics."""

    def __init__(self, prefix: str, build_id: str) -> None:
        self.id = build_id
        self.job = prefix + build_id  # also its consumer group, and the start of its transactional ids
        self.output = f"{self.job}.out"
        self.late = f"{self.job}.late"

    def staged(self, input_name: str) -> str:
        return f"{self.job}.{topic_name('in', input_name)}"


class StreamNames:
    """The names of a stream's topics and of its lock's consumer group."""

    def __init__(self, pipeline: str, stream: str) -> None:
        self.pipeline, self.stream = pipeline, stream
        self.prefix = f"{pipeline}.{stream}"
        self.topic = f"{self.prefix}.results"
        self.requests = f"{self.prefix}._requests"
        self.lock = f"{self.prefix}._lock"
        self.builds = f"{self.prefix}._build-"  # what the names of every build start with
        self.cluster_folder = f"{pipeline}._flink"  # the embedded Flink's, beside the folder of each stream

    def of_build(self, build_id: str) -> BuildNames:
        return BuildNames(self.builds, build_id)
