"""How far a stream is. It is committed with all that the gate and the relay wrote up to there."""

from msgspec import Raw, Struct, field

from cdc.log.topics import Topic
from cdc.stored import FORMAT, open_stored


class InputPlace(Struct):
    topic: Topic
    offsets: dict[int, int]
    newest_ms: dict[int, int] = {}  # the latest time that an event in each partition had
    snapshot_ends: dict[int, int] | None = None  # where rows stop coming in the order of their keys, once known
    ahead_ms: int | None = None  # the earliest time of its last events, if those were all dated well after their commit


class Counts(Struct):
    counted: int = 0
    corrected: int = 0
    late: int = 0
    unreadable: int = 0
    ignored: int = 0


class Lap(Struct):
    """The stretch of Flink's output that is being relayed."""

    start: int = 0
    done: int = 0
    end: int = 0


class Finality(Struct):
    """Of a window that follows its table."""

    watermark_ms: int | None = None  # as far as it has come through Flink
    first_end_ms: int | None = None  # no result that is not final ends before this


class Declined(Struct, frozen=True):
    """Why these settings were not applied by an automatic rebuild."""

    definition: str
    reason: str


class Position(Struct):
    own_topics: list[Topic] = []
    inputs: dict[str, InputPlace] = {}
    watermark_ms: int | None = None
    held_by: str | None = None
    heard_ms: int | None = None  # the commit time of the last event that was taken
    finality: Finality = field(default_factory=Finality)
    counts: Counts = field(default_factory=Counts)
    lap: Lap = field(default_factory=Lap)
    caught_up: bool = False  # with the history that was there when the build began
    results_lost: bool = False
    restore_point: tuple[int, int] = (0, 0)  # the rank of Flink's newest, as far as we know
    checkpoint_ms: int | None = None
    declined: Declined | None = None
    format: int = FORMAT


def open_position(data: bytes | Raw) -> Position:
    return open_stored(data, Position, "A stream's checkpoint")
