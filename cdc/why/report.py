"""One row's way to a view, as data and as text."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime

from msgspec import Raw, Struct

from cdc.health.figures import Health, counted
from cdc.lookup import SourcePart
from cdc.rows import NULL
from cdc.verify.differences import as_shown
from cdc.verify.report import Difference, Drift, difference_lines, value_text
from cdc.why.events import SeenEvent
from cdc.why.hidden import HiddenValues
from cdc.why.verdicts import RowFacts, RowVerdict, drift_from, drift_of_totals

NOT_SHOWN = "(not shown)"
_LABEL_WIDTH = 13
_FIRST_STEP = re.compile(r'\["(?:[^"\\]|\\.)*"\]|\w*')


class SourceStep(Struct, frozen=True):
    """The row in the source, now."""

    exists: bool
    row: Raw = Raw(NULL)  # null also if a document leaves it out, or if it can become no event


class EventStep(Struct, frozen=True):
    """The newest event of the key that was found."""

    op: str
    ts_ms: int  # when it was written to Kafka
    version: int
    partition: int
    offset: int


class WorkerStep(Struct, frozen=True):
    """How far a generation is in the key's partition, or in all if that is not known."""

    generation: str
    partition: int | None
    offset: int
    end: int


class LetterStep(Struct, frozen=True):
    """An unresolved dead letter of the row."""

    place: str
    reason: str


class ItemStep(Struct, frozen=True):
    """An item as the store has it."""

    id: str
    version: int | None
    content: Raw


class Explanation(Struct, kw_only=True):
    """What `cdc why --json` prints. A step that was not reached is null."""

    ok: bool = False
    view: str
    key: Raw = Raw(NULL)
    verdict: RowVerdict = "unknown"
    summary: str = ""
    remedy: str = ""
    source: SourceStep | None = None
    made_of: list[SourcePart] = []
    left_out_by: str | None = None
    event: EventStep | None = None
    unsearched: int | None = None  # offsets that may hold a later event
    worker: WorkerStep | None = None
    dead_letter: LetterStep | None = None
    items: list[ItemStep] | None = None
    drift: list[Drift] = []
    health: Health | None = None
    notes: list[str] = []

    def note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def withhold(self) -> Raw:
        """Returns what stands in for a value."""
        self.note("Some values are not shown, since they may be of a column that is excluded or masked.")
        return Raw(f'"{NOT_SHOWN}"'.encode())


def describe_items(
    found: Explanation,
    facts: RowFacts,
    hidden: HiddenValues,
    held: SeenEvent | None,
    last: SeenEvent | None,
    has_plain_ids: bool,
) -> None:
    """Fills in `items` and `drift`. The items were written from `held`. Plain ids hold only columns of the key."""
    stored, wanted = facts.stored, facts.wanted
    if stored is None:
        return
    shows_wanted = not hidden.is_everywhere and (facts.source is not None or hidden.are_absent_from(last))
    expected = wanted.item if wanted and shows_wanted else None

    def value(text: Raw, is_safe: bool, path: str = "") -> Raw:
        is_shown = not text or (is_safe and not hidden.are_named_in(f"{path} {bytes(text).decode()}"))
        return text if is_shown else found.withhold()

    def shown_id(item_id: str, is_safe: bool) -> str:
        is_shown = is_safe or has_plain_ids or (expected and expected.id == item_id)
        return item_id.encode(errors="backslashreplace").decode() if is_shown else NOT_SHOWN

    def shown(drift: Drift, is_safe: bool, shows_expected: bool) -> Drift:
        fields = {}
        for each in drift.fields:
            path = each.path
            if not (shows_expected and (is_safe or each.expected)):
                path = _FIRST_STEP.findall(path)[0]  # the names within a JSON value are part of that value
                if facts.has_transform and not (shows_expected and path != each.path):
                    path = NOT_SHOWN  # it may have made a field's name of a value
            ours = each.expected if shows_expected else value(each.expected, False)
            fields[path] = Difference(path, ours, value(each.found, is_safe, each.path))
        return Drift(drift.kind, shown_id(drift.id or "", is_safe), fields=tuple(fields.values()), reason=drift.reason)

    shows_row, shows_totals = hidden.are_absent_from(held), not hidden.may_be_stored
    drifts = drift_from(wanted, stored, facts.newest_version) if wanted and not wanted.rejected else []
    found.drift = [shown(each, shows_row, shows_wanted) for each in drifts]
    found.drift += [shown(each, shows_totals, shows_totals) for each in drift_of_totals(stored)]
    items = [total for _, total in stored.totals if total] if stored.totals else stored.items
    is_safe, found.items = shows_totals if stored.totals else shows_row, []
    for item in (each for each in items if not each.expired):
        if expected and not (stored.totals or drifts):
            content = as_shown(expected.content)
        else:
            content = value(as_shown(item.content), is_safe)
        found.items.append(ItemStep(shown_id(item.id, is_safe), item.version, content))


def explanation_lines(found: Explanation) -> Iterator[str]:
    yield f"{found.view} {bytes(found.key).decode()}" if found.key != Raw(NULL) else found.view
    for label, lines in _steps(found):
        for number, line in enumerate(lines):
            yield f"  {'' if number else label:{_LABEL_WIDTH}}{line}"
    yield found.summary
    if found.remedy:
        yield f"  {found.remedy}"


def _steps(found: Explanation) -> Iterator[tuple[str, list[str]]]:
    if source := found.source:
        shown = value_text(source.row) if source.row != Raw(NULL) else "has the row" if source.exists else "no such row"
        yield "source", [shown]
        yield "made of", list(map(_part, found.made_of))
    if found.unsearched is not None:
        if found.left_out_by or (source.exists if source else found.event):
            yield "filter", [f"left out by {found.left_out_by}" if found.left_out_by else "passes"]
        yield "last event", [_event(found.event, found.unsearched)]
        yield "worker", [_worker(found.worker) if found.worker else "has not set up the view"]
        letter = found.dead_letter
        yield "dead letter", [f"in {letter.place}: {letter.reason}" if letter else "none"]
    if found.items is not None:
        yield "item", list(map(_item, found.items)) or ["none"]
    yield "differs", [line for each in found.drift for line in _drift(each)]
    if found.health and found.health.problem:
        yield "status", [f"{found.health.state}: {found.health.problem.splitlines()[0]}"]
    yield "note", found.notes


def _part(part: SourcePart) -> str:
    keys = ", ".join([*part.keys, *["and more"] * part.more])
    return " ".join(filter(None, [part.table, keys, part.note and f"({part.note})"]))


def _event(event: EventStep | None, unsearched: int) -> str:
    records = counted(unsearched, "record")
    if event is None:
        return f"none found, and the oldest {records} not searched" if unsearched else "none"
    written = datetime.fromtimestamp(event.ts_ms / 1000, UTC).isoformat(timespec="milliseconds")
    rest = f", and {records} after it not searched" if unsearched else ""
    return f"{event.op} at {written}, partition {event.partition}, offset {event.offset:,}{rest}"


def _worker(worker: WorkerStep) -> str:
    place = "all partitions" if worker.partition is None else f"partition {worker.partition}"
    return f"{worker.generation} is at offset {worker.offset:,} of {worker.end:,} in {place}"


def _item(item: ItemStep) -> str:
    version = "" if item.version is None else f", version {item.version}"
    return f"{item.id}{version}: {value_text(item.content)}"


def _drift(drift: Drift) -> Iterator[str]:
    if drift.kind != "different":
        yield f"{drift.id} is {drift.kind}"
    yield from difference_lines(drift.fields)
    if drift.reason:
        yield drift.reason
