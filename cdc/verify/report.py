"""What a verification tells."""

from typing import Literal

from msgspec import Raw, Struct

DriftKind = Literal["missing", "extra", "different", "rejected"]

ABSENT = Raw()


class Difference(Struct, frozen=True, omit_defaults=True, gc=False):
    """One field, with its JSON on each side that has it."""

    path: str  # such as `tags[2].name`; empty for the item as a whole
    expected: Raw = ABSENT
    found: Raw = ABSENT


class Drift(Struct, frozen=True, omit_defaults=True):
    """An item that is not as the source has it. A `rejected` row makes no item, and so has no id."""

    kind: DriftKind
    id: str | None = None
    key: Raw = ABSENT  # of the row, where it is one and known
    fields: tuple[Difference, ...] = ()
    reason: str | None = None
    repaired: bool = False


class StreamReport(Struct, frozen=True):
    """What a view of a stream was compared with."""

    name: str
    compared_with: Literal["postgres", "topic"]
    reason: str | None  # why it was only the stream's own topic
    late: int  # events that are in no result
    wrong: int  # results that differ from Postgres in the topic itself


class Report(Struct, frozen=True):
    """The counts are of all that was found, whether it was then repaired or not."""

    view: str
    rows: int = 0
    missing: int = 0
    extra: int = 0
    different: int = 0
    rejected: int = 0
    repaired: int = 0
    too_hot: int = 0  # items that were written during every look at them
    examples: tuple[Drift, ...] = ()  # the first few, those that still stand before the rest
    problem: str | None = None  # why the verification is unfinished or in doubt, with the remedy
    stream: StreamReport | None = None

    @property
    def drifted(self) -> int:
        return self.missing + self.extra + self.different + self.rejected

    @property
    def ok(self) -> bool:
        return self.drifted == self.repaired and self.problem is None
