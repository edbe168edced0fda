"""The result of a verification, as data and as text."""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Raw, Struct

from cdc.health.figures import counted

DriftKind = Literal["missing", "extra", "different", "rejected"]

ABSENT = Raw()
FIELDS_SHOWN = 5
VALUE_WIDTH = 100


class Difference(Struct, frozen=True, omit_defaults=True, gc=False):
    """One field, with its JSON on each side that has it."""

    path: str  # such as `tags[2].name`; empty for the item as a whole
    expected: Raw = ABSENT
    found: Raw = ABSENT


class Drift(Struct, frozen=True, omit_defaults=True):
    """An item that is not as the source has it. A `rejected` row makes no item, and so has no id."""

    kind: DriftKind
    id: str | None = None
    key: Raw = ABSENT  # the row's key, if the item comes from one known row
    fields: tuple[Difference, ...] = ()
    reason: str | None = None
    repaired: bool = False


class StreamReport(Struct, frozen=True):
    """What a view of a stream was compared with."""

    name: str
    compared_with: Literal["postgres", "topic"]
    reason: str | None  # why it was only the stream's own topic
    late: int  # events that came too late to be counted
    wrong: int  # results that differ from Postgres in the topic itself


class Report(Struct, frozen=True):
    """The result for one view. The counts are of all that was found, whether it was then repaired or not."""

    view: str
    rows: int = 0
    missing: int = 0
    extra: int = 0
    different: int = 0
    rejected: int = 0
    repaired: int = 0
    too_hot: int = 0  # items that changed too often to be judged
    examples: tuple[Drift, ...] = ()  # the first few, with the repaired ones last
    problem: str | None = None  # why the verification is unfinished or in doubt, with the remedy
    stream: StreamReport | None = None

    @property
    def drifted(self) -> int:
        return self.missing + self.extra + self.different + self.rejected

    @property
    def ok(self) -> bool:
        return self.drifted == self.repaired and not self.too_hot and self.problem is None


def report_lines(report: Report) -> Iterator[str]:
    yield f"{report.view}: {_summary(report)}"
    if (stream := report.stream) and stream.reason:
        late = f"Its results leave out {counted(stream.late, 'late event')}."
        yield f"  The stream {stream.name} was not compared with Postgres, since {stream.reason}. {late}"
    for drift in report.examples:
        row = f"row {value_text(drift.key)}" if drift.key else ""
        name = row if drift.id is None else f"{drift.id} ({row})" if row else drift.id
        yield f"  {drift.kind} {name}{', repaired' * drift.repaired}"
        yield from (f"    {line}" for line in difference_lines(drift.fields))
        if drift.reason:
            yield f"    {drift.reason}"
    if more := report.drifted - len(report.examples):
        yield f"  and {more:,} more. --json lists them all."
    if report.problem:
        yield from (f"  {line}" for line in report.problem.split("\n"))


def difference_lines(fields: Sequence[Difference]) -> Iterator[str]:
    for field in fields[:FIELDS_SHOWN]:
        yield f"{field.path or 'all of it'}: expected {value_text(field.expected)}, found {value_text(field.found)}"
    if len(fields) > FIELDS_SHOWN:
        yield f"and {counted(len(fields) - FIELDS_SHOWN, 'more field')}"


def _summary(report: Report) -> str:
    rows, stream = counted(report.rows, "row"), report.stream
    if stream:
        rows = f"the {rows} of its stream's topic" if stream.reason else f"the {rows} that Postgres computes"
    if not report.drifted:
        return f"equal to {rows if stream else f'its {rows}'}." if report.ok else "not verified."
    counts = f"{report.missing:,} missing, {report.extra:,} extra, {report.different:,} different"
    rejected = f", {report.rejected:,} rejected" if report.rejected else ""
    repaired = f" Repaired {report.repaired:,}{', and now equal' * report.ok}." if report.repaired else ""
    return f"{counts}{rejected} in {rows}.{repaired}"


def value_text(value: Raw) -> str:
    text = bytes(value).decode() or "nothing"
    return text if len(text) <= VALUE_WIDTH else f"{text[:VALUE_WIDTH]}..."
