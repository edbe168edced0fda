"""What the comparison that `cdc run` keeps up has found, and how far it is. Each view has up to three records.

Its round and its repairs are written by one instance, in fenced transactions. Its result is also written by `cdc
verify`. A walk names the result that it follows, so a later result makes it void, whoever wrote that.
"""

from typing import Literal, NamedTuple, Self

import msgspec
from msgspec import Struct

from cdc.kafka.clients import Kafka
from cdc.kafka.records import CompactedTopic
from cdc.topic_names import verify_topic

EXAMPLES = 10

RecordKind = Literal["result", "round", "repairs"]


class DriftedItem(Struct, frozen=True):
    """Says which item drifted, and holds none of its values."""

    kind: str
    name: str  # its row's key, or its id in the store if no one row is known to make it
    fields: tuple[str, ...] = ()  # the first few that differ

    def __str__(self) -> str:
        return f"{self.kind} {self.name}" + (f" ({', '.join(self.fields)})" if self.fields else "")


class Findings(Struct, frozen=True):
    """The items of a view that were not found equal. The first three kinds are drift."""

    missing: int = 0
    extra: int = 0
    different: int = 0
    unwritten: int = 0  # they wait for a row that was rejected or dead-lettered
    too_hot: int = 0
    examples: tuple[DriftedItem, ...] = ()

    @property
    def drift(self) -> int:
        return self.missing + self.extra + self.different

    def __add__(self, other: Self) -> "Findings":
        counts = (getattr(self, name) + getattr(other, name) for name in self.__struct_fields__[:-1])
        return Findings(*counts, examples=(*self.examples, *other.examples)[:EXAMPLES])  # type: ignore[misc]


class ComparisonResult(Struct, frozen=True):
    """The last comparison of a whole view that came to its end."""

    generation: str
    began_ms: int
    ended_ms: int
    findings: Findings  # what is left after any repair
    repaired: int = 0
    problem: str | None = None  # why it is no proof though it found no drift, or why its drift was left
    only_topic: bool = False  # it is a view of a stream whose results Postgres cannot compute
    by_command: bool = False
    proved_ms: int | None = None  # when this or an earlier comparison proved the generation equal
    judged_ms: int = 0  # the same, but for items that are too hot, which a busy view may always have
    format: int = 1

    def after(self, earlier: "ComparisonResult | None") -> "ComparisonResult":
        """Sets the times of proof, from its own findings or else from the result that it replaces."""
        same = earlier if earlier and earlier.generation == self.generation else None
        proved_ms, judged_ms = (same.proved_ms, same.judged_ms) if same else (None, 0)
        if not (self.findings.drift or self.findings.unwritten or self.problem):
            proved_ms, judged_ms = proved_ms if self.findings.too_hot else self.ended_ms, self.ended_ms
        return msgspec.structs.replace(self, proved_ms=proved_ms, judged_ms=judged_ms)


class Walk(Struct):
    """How far a round has come: first through the source's rows, and then through the view's items."""

    generation: str
    follows_ms: int  # when the view's result ended, or 0 if it had none
    began_ms: int
    shape: str  # a digest of all that its cursor and its journal rest on
    is_whole: bool  # the view cannot be compared in slices, so the journal keeps all that was read
    start: dict[int, int]  # where the topic ended when it began
    estimate: int = 0  # of the rows
    side: Literal["rows", "items", "done"] = "rows"
    cursor: bytes = b""
    rows: int = 0
    items: int = 0
    expected: int = 0  # the items that those rows make
    largest: int = 0  # the size of the largest item
    findings: Findings = Findings()
    journal_offset: int | None = None  # before its first record there
    journaled: int = 0  # entries

    @property
    def is_done(self) -> bool:
        return self.side == "done"


class RoundState(Struct, frozen=True):
    """What is under way for a view."""

    since_ms: int  # when it was first to be verified
    walk: Walk | None = None
    obstacle: str | None = None  # why it does not advance
    format: int = 1


class RepairedItem(Struct, frozen=True):
    """It is recorded before the repair, and `confirmed` once the item has been found equal."""

    ts_ms: int
    item: DriftedItem
    confirmed: bool = False


class RepairHistory(Struct, frozen=True):
    """A view's newest repairs, oldest first."""

    items: list[RepairedItem] = []
    format: int = 1


class ViewRecords(NamedTuple):
    """A view's result and round, as they were last written."""

    result: ComparisonResult | None = None
    round: RoundState | None = None

    @property
    def ended_ms(self) -> int:
        return self.result.ended_ms if self.result else 0

    @property
    def walk(self) -> Walk | None:
        walk = self.round.walk if self.round else None
        return walk if walk and walk.follows_ms == self.ended_ms else None


class VerificationTopic(CompactedTopic):
    """The records of all of a pipeline's views."""

    def __init__(self, kafka: Kafka, pipeline: str) -> None:
        super().__init__(kafka, verify_topic(pipeline))

    def of(self, label: str) -> ViewRecords:
        result = self.value_of(record_key("result", label), ComparisonResult)
        return ViewRecords(result, self.value_of(record_key("round", label), RoundState))

    def repairs(self, label: str) -> list[RepairedItem]:
        return (self.value_of(record_key("repairs", label), RepairHistory) or RepairHistory()).items


def record_key(kind: RecordKind, label: str) -> bytes:
    return f"{kind}:{label}".encode()
