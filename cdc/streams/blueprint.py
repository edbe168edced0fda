"""A stream as it was compiled. It is kept in the checkpoint, and runs unchanged until a rebuild replaces it."""

from typing import Literal

from msgspec import Raw, Struct

from cdc.schema import Column, Schema
from cdc.stored import FORMAT, open_stored
from cdc.streams.calendar import Calendar

Role = Literal[
    "events",  # each row once
    "table",  # the rows as they are now
    "versions",  # the rows as they were at each time
    "rows",  # the rows as they are now, each with its time
]


class Clock(Struct, frozen=True):
    kind: Literal["column", "commit", "processing"]
    column: str  # in Flink's table
    delay_ms: int
    sent: str | None = None
    received: str | None = None

    @property
    def goes_by_arrival(self) -> bool:
        """Whether the row alone does not tell its time."""
        return self.kind != "column" or bool(self.sent and not self.received)


class Input(Struct, frozen=True):
    name: str
    connector: str
    role: Role
    schema: Schema  # with only the columns that are used
    clock: Clock | None
    from_stream: bool
    labels: tuple[str, ...] = ()  # those of its enums that the SQL names
    calendar: Calendar | None = None  # if the gate gives each row its windows
    exact: bool = False  # whether the clock's column keeps its microseconds, and so is not Flink's time attribute
    fine: bool = False  # whether that attribute counts microseconds, and so can only be compared
    ordered: bool = False  # whether SQL sees each row's full time and version
    sorted: bool = False  # whether Flink sorts the events by those two
    gate_only: tuple[str, ...] = ()  # columns of the clock that SQL does not use
    as_text: tuple[str, ...] = ()  # numerics that SQL also sees as text, since Flink's type hides each value's scale

    @property
    def follows(self) -> bool:
        return self.role == "rows" and self.calendar is not None


class Blueprint(Struct, frozen=True):
    definition: str
    inputs: tuple[Input, ...]
    columns: tuple[Column, ...]  # of the results. Their types have Flink's names.
    key: tuple[str, ...]
    plan: str  # Flink's own JSON. Only the same plan is sure to open a checkpoint.
    timed: bool  # whether it acts on the watermark, and so whether an event can be late
    updating: bool  # whether a result can change
    provisional: bool  # whether a result has a `final` column
    hop_ms: int  # how often a window closes, if that is regular and Flink works it out
    lateness_ms: int
    drops: bool

    @property
    def logic(self) -> str:
        """This and `to_follow` are as the settings that it was made from had them."""
        return self.definition.split("\n")[0]

    @property
    def to_follow(self) -> list[str]:
        return self.definition.split("\n")[1:]

    @property
    def calendar(self) -> Calendar | None:
        return self.inputs[0].calendar

    @property
    def follows(self) -> bool:
        """Whether it is a window that every change of its table corrects."""
        return self.inputs[0].follows

    @property
    def timed_inputs(self) -> list[Input]:
        """Those whose times make the watermark."""
        return [each for each in self.inputs if each.follows or (self.timed and each.role == "events")]

    def schema(self, topic: str) -> Schema:
        return Schema(topic, self.columns, self.key)


class Build(Struct, frozen=True):
    """One run of a blueprint over its inputs' history, with topics and checkpoints of its own."""

    id: str
    blueprint: Blueprint
    request: str = ""  # the token of the rebuild that asked for it
    format: int = FORMAT


def open_build(state: bytes | Raw) -> Build:
    return open_stored(state, Build, "A stream's checkpoint")
