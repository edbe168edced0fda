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


class Input(Struct, frozen=True):
    name: str
    connector: str
    role: Role
    schema: Schema  # with only the columns that are used
    clock: Clock | None
    from_stream: bool
    labels: tuple[str, ...] = ()  # those of its enums that the SQL names
    calendar: Calendar | None = None  # if the gate gives each row its windows


class Blueprint(Struct, frozen=True):
    definition: str
    inputs: tuple[Input, ...]
    columns: tuple[Column, ...]  # of the results. Their types have Flink's names.
    key: tuple[str, ...]
    plan: str  # Flink's own JSON. Only the same plan is sure to open a checkpoint.
    timed: bool  # whether it acts on the watermark, and so whether an event can be late
    updating: bool  # whether a result can change
    provisional: bool  # whether a result has a `final` column
    hop_ms: int  # how often a window closes, if that is regular
    lateness_ms: int
    drops: bool

    @property
    def calendar(self) -> Calendar | None:
        return self.inputs[0].calendar

    @property
    def follows(self) -> bool:
        """Whether it is a window that every change of its table corrects."""
        return self.calendar is not None and self.inputs[0].role == "rows"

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
