"""Decides from the facts of one row why its item is as it is. This module touches no server.

The facts are read in this order: the source, the reader's place and queues, the worker's place, the item, and the
topic's end. So if the key has no event from the worker's place on, the item must be what its last event makes, however
busy the row is. And if the reader had nothing left to do, the topic must have the row.
"""

import shlex
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from cdc.connector import Progress
from cdc.health.figures import counted, progress_text
from cdc.lookup import ReaderPlace, SourceRow
from cdc.rows import VERSION_LIMIT
from cdc.sink import Item, StoredRow
from cdc.verify.differences import drift_of, encode_id, has_future_version
from cdc.verify.report import Drift

RowVerdict = Literal["right", "no_row", "left_out", "waiting", "rejected", "edited", "lost", "unknown"]

WAIT = "`cdc wait` returns once the view has caught up."
_EDITED = "The item was edited in the store."
_DELETED = "The item was deleted in the store, unless a dead letter of it was dismissed."
_RETRY = "Correct the row or the cause, then run `cdc dlq retry`."


@dataclass(frozen=True)
class RowEffect:
    """What one state of a row does to the view. With no field set, there is no row."""

    row: bytes | None = None
    item: Item | None = None
    left_out: str | None = None  # by what
    rejected: str | None = None  # why


class KeyEvent(NamedTuple):
    """An event of the key. Its effect is None if a worker skips it."""

    version: int
    effect: RowEffect | None
    behind: int | None = None  # how many offsets the worker has to apply before it. None once it has passed it.


class RowLetter(NamedTuple):
    """A dead letter of the row."""

    place: str  # a view's label, or the topic that the row never reached
    reason: str
    event: KeyEvent | None = None  # the one that was refused, if that is known


@dataclass(frozen=True)
class RowFacts:
    """All that was found out about one key."""

    view: str
    key: str
    reads: str  # the view's `from`
    origin: Literal["source", "stream", "foreign"] = "source"  # only a source can be asked for the row
    has_transform: bool = False
    is_stateless: bool = False

    source: SourceRow | None = None
    wanted: RowEffect | None = None  # of the row in the source, or else of its last event
    is_changing: bool = False  # two readings of the source differed
    reader: ReaderPlace | None = None
    topic_problem: str | None = None
    refresh: Progress | None = None
    has_queue: bool = False  # of documents to read

    last: KeyEvent | None = None  # the newest that was seen
    held: KeyEvent | None = None  # the one that the store's version of the row belongs to
    unsearched: int = 0  # offsets that may hold a later event than `last`
    unsearched_backlog: int = 0  # those of them that the worker has yet to apply
    view_lags: bool = False  # in any partition
    obstacle: tuple[str, str] | None = None  # why no live generation follows the topic, and the remedy

    letter: RowLetter | None = None
    unsearched_letters: int = 0
    stored: StoredRow | None = field(default_factory=StoredRow)  # None if the view cannot be looked into
    newest_version: int = VERSION_LIMIT
    invisible: tuple[str, str] | None = None  # why readers do not find what the store holds, and the remedy

    @property
    def refresh_command(self) -> str:
        if self.origin == "foreign":
            return f"`cdc rebuild {self.view}`"
        return f"`cdc refresh {shlex.quote(self.reads)} --key {shlex.quote(self.key)}`"


class Conclusion(NamedTuple):
    """A verdict, its sentence and the remedy."""

    verdict: RowVerdict
    summary: str
    remedy: str = ""
    rests_on_reader: bool = False  # so a second look, once the reader has caught up, may tell more


def drift_from(effect: RowEffect, stored: StoredRow, newest_version: int = VERSION_LIMIT) -> list[Drift]:
    """How the row's items differ from what this state of it makes."""
    expected, found = {effect.item.id: effect.item} if effect.item else {}, {each.id: each for each in stored.items}
    drifts = (drift_of(encode_id(x), b"", expected.get(x), found.get(x), newest_version) for x in expected | found)
    return list(filter(None, drifts))


def drift_of_totals(stored: StoredRow) -> list[Drift]:
    named = ((encode_id(item.id), written, found) for written, found in stored.totals if (item := written or found))
    return list(filter(None, (drift_of(name, b"", written, found, VERSION_LIMIT) for name, written, found in named)))


def judge(facts: RowFacts) -> Conclusion:
    wanted, stored = facts.wanted, facts.stored
    if facts.topic_problem and facts.source and facts.source.problem:  # perhaps for another row, and with no letter
        return Conclusion("waiting", f"The row cannot be read, and {facts.reads} is stopped.", facts.topic_problem)
    if wanted and wanted.rejected:
        return _rejected(wanted.rejected, _RETRY)
    if stored and wanted and not drift_from(wanted, stored, facts.newest_version) and not drift_of_totals(stored):
        is_in_doubt = facts.source is None and (facts.unsearched_backlog or (facts.unsearched and not facts.last))
        if not is_in_doubt:
            return _agrees(facts, wanted)
    return _in_the_view(facts) or _in_the_store(facts) or _in_the_backlog(facts) or _before_kafka(facts)


def _agrees(facts: RowFacts, wanted: RowEffect) -> Conclusion:
    """The view has caught up with the row. An item may be absent for a good reason."""
    stored, remedy = facts.stored, "Change the row, or that setting."
    if wanted.left_out:
        return Conclusion("left_out", f"The row is left out by {wanted.left_out}.", remedy)
    if wanted.row is None:
        was_deleted = facts.last and facts.last.effect and facts.last.effect.row is None
        summary = f"There is no such row in {facts.reads}{': it was deleted' if was_deleted else ''}."
        return Conclusion("no_row", summary, "Check the key, and that the row's transaction has committed.")
    if facts.is_stateless:
        summary = "Nothing of this row waits to be sent, and the view holds no item to compare."
        remedy = "A snapshot's reads, and events from before the view's first start, are not sent by default."
        return _unless_rejected(facts, Conclusion("right", summary, remedy))
    if stored is None:
        summary = "The worker has applied the row's last event, but this type of sink cannot show its item."
        return Conclusion("unknown", summary, "Look at the item in the store.")
    if all(each.expired for each in stored.items):
        expiry = f"The row's next change, or {facts.refresh_command}, writes it again unless its time has passed."
        return Conclusion("left_out", "The row is left out by the view's expiry: its item has expired.", expiry)
    if facts.invisible:
        return Conclusion("edited", *facts.invisible)
    if facts.origin == "stream":
        remedy = f"`cdc verify {facts.view}` also checks the stream's own results."
        return Conclusion("right", "The item is right, by the stream's last result.", remedy)
    if stored.totals:
        remedy = f"`cdc verify {facts.view}` also checks the other rows in it."
        return Conclusion("right", "The row's part of the item is right.", remedy)
    return Conclusion("right", f"The item is right{'' if facts.source else ', by the last record of its key'}.")


def _in_the_view(facts: RowFacts) -> Conclusion | None:
    """A dead letter, a rebuild, or an event that the worker has yet to apply."""
    last, letter = facts.last, facts.letter
    if letter and not _is_outdated(letter, facts):
        return _rejected(letter.reason, _RETRY, letter.place)
    place = None
    if last and last.behind is not None:
        place = f"is waiting behind {counted(last.behind, 'record')}" if last.behind else "is waiting, next in line"
    if facts.obstacle:
        problem, remedy = facts.obstacle
        summary = f"{problem.removesuffix('.')}, and the row's last event {place}." if place else problem
        return Conclusion("waiting", summary, remedy)
    if place and not _is_ahead(facts):
        return Conclusion("waiting", f"The row's last event {place}.", WAIT)
    if facts.stored and facts.stored.is_contested:
        if facts.view_lags:
            return Conclusion("waiting", "The item is withheld until another row's change gives up its key.", WAIT)
        return _rejected("another row makes the same key.", "Give each row its own value, with a unique index.")
    return None


def _is_ahead(facts: RowFacts) -> bool:
    """Whether the item would ignore the events that wait."""
    return bool(facts.stored and any(has_future_version(each, facts.newest_version) for each in facts.stored.items))


def _is_outdated(letter: RowLetter, facts: RowFacts) -> bool:
    """Whether the row has changed since it was refused."""
    if letter.event is None:
        return False
    if facts.last and facts.last.version > letter.event.version:
        return True
    return bool(facts.source and letter.event.effect and letter.event.effect.row != facts.source.row)


def _rejected(reason: str, remedy: str, place: str | None = None) -> Conclusion:
    return Conclusion("rejected", f"The row is rejected{f' by {place}' if place else ''}: {reason}", remedy)


def _in_the_store(facts: RowFacts) -> Conclusion | None:
    """An item that the events which the worker has applied do not account for."""
    stored, last, held = facts.stored, facts.last, facts.held
    if stored is None:
        return None
    repair = f"`cdc verify {facts.view} --repair` puts it right."
    if drift_of_totals(stored):
        return Conclusion("edited", "The item was edited in the store: it is not the total of its rows.", repair)
    is_extra = not (facts.wanted and facts.wanted.item)
    if facts.origin == "foreign" or not (_is_ahead(facts) or is_extra):
        repair = f"{facts.refresh_command} writes it again."

    def differs_from(event: KeyEvent | None) -> bool:
        effect = event and event.effect
        return bool(effect and not effect.rejected and drift_from(effect, stored, facts.newest_version))

    if differs_from(held):
        doubt = ", or the transform gives another result than it did" if facts.has_transform else ""
        return Conclusion(
            "edited", f"The item was {'edited' if stored.items else 'deleted'} in the store{doubt}.", repair
        )
    if _is_ahead(facts):
        return Conclusion("edited", _EDITED, repair)
    if facts.letter or facts.unsearched_backlog:
        return None
    if differs_from(last) and held:
        if facts.refresh:
            return None  # a worker skips the events from before a migration, since their rows come again
        summary = "The worker has passed the row's last event, but the store still holds an earlier one."
        return _unless_rejected(facts, Conclusion("lost", summary, repair))
    if differs_from(last):
        return _unless_rejected(facts, Conclusion("edited", _EDITED if stored.items else _DELETED, repair))
    if stored.items and not last and (stored.version is not None or not facts.unsearched):
        summary = "The item was written in the store, or has missed its delete: no event of its version was found."
        return Conclusion("edited", summary, repair)
    return None


def _unless_rejected(facts: RowFacts, conclusion: Conclusion) -> Conclusion:
    if not facts.unsearched_letters:
        return conclusion
    unsearched = counted(facts.unsearched_letters, "older dead letter")
    summary = f"The worker has passed the row, and may have rejected it: {unsearched} were not searched."
    otherwise = conclusion.summary if conclusion.verdict == "right" else conclusion.remedy
    return Conclusion("unknown", summary, f"`cdc dlq list` shows them all. If it has none of this row: {otherwise}")


def _in_the_backlog(facts: RowFacts) -> Conclusion | None:
    if not facts.unsearched_backlog:
        return None
    records = counted(facts.unsearched_backlog, "record")
    if facts.source and facts.stored and facts.held and _is_all_in_kafka(facts):
        return Conclusion(
            "waiting", f"The row's change is waiting behind at most {records}, which were not searched.", WAIT
        )
    summary = f"A change of the row may be waiting among the worker's next {records}, which were not searched."
    return Conclusion("waiting", summary, f"{WAIT} Then ask again.")


def _is_all_in_kafka(facts: RowFacts) -> bool:
    is_busy = facts.topic_problem or facts.refresh or facts.has_queue or facts.is_changing
    return bool(facts.reader and facts.reader.behind_bytes == 0 and not is_busy)


def _before_kafka(facts: RowFacts) -> Conclusion:
    """The view has all that was found in the topic, so the rest is between that and the source."""
    wanted, last, stored = facts.wanted, facts.last, facts.stored
    if facts.source is None:
        if wanted and stored is None and (last or not facts.unsearched):
            return _agrees(facts, wanted)
        if last:
            return Conclusion(
                "unknown", "The key's last record is not one that a worker applies.", "See `cdc dlq list`."
            )
        summary = f"The view has no item, and the key is not in the topic, but for {_unsearched(facts)}."
        return Conclusion("unknown", summary, "Check the key.")
    has_row = (
        last.effect and last.effect.row == facts.source.row if last else not (facts.unsearched or facts.source.row)
    )
    if wanted and stored is None and (has_row or (facts.unsearched and _is_all_in_kafka(facts))):
        return _agrees(facts, wanted)
    # With no version to go by, an absent item may be new, or deleted long after an event that was not found.
    is_sure = bool(last or not facts.unsearched)
    if _is_all_in_kafka(facts) and wanted:
        again = f"{facts.refresh_command} reads the row again."
        if not is_sure and stored:
            found = Conclusion("edited", _EDITED if stored.items else _DELETED, again, rests_on_reader=True)
            return _unless_rejected(facts, found)
        summary = "The reader and the worker have caught up, but the row's change never reached the view."
        return _unless_rejected(facts, Conclusion("lost", summary, again, rests_on_reader=True))
    if facts.is_changing and facts.reader and facts.reader.reading:
        return Conclusion("waiting", "The row is being written, and its newest change is on its way.", "Ask again.")
    cause, remedy = _reader_cause(facts)
    if is_sure:
        return Conclusion("waiting", f"The row's change is not in Kafka yet: {cause}.", remedy, rests_on_reader=True)
    doubt = f"its event is among {_unsearched(facts)}"
    summary = f"The row may not be in Kafka yet, since {cause}, or else {doubt}."
    return Conclusion("unknown", summary, f"{remedy} Then ask again.", rests_on_reader=True)


def _unsearched(facts: RowFacts) -> str:
    return f"{counted(facts.unsearched, 'older record')} that the search did not reach"


def _reader_cause(facts: RowFacts) -> tuple[str, str]:
    reader, refresh = facts.reader, facts.refresh
    if facts.topic_problem:
        return f"{facts.reads} is stopped", facts.topic_problem
    if reader and not reader.reading:
        return "no reader is running", "Start `cdc run`."
    if refresh and not refresh.queued_ms:
        done = f" ({progress_text(refresh)} so far)" if refresh.rows else ""
        return f"a snapshot of {facts.reads} has not reached it{done}", WAIT
    if facts.has_queue:
        return "it waits for the reader's queue of documents", WAIT
    if reader and reader.behind_bytes:
        return f"the reader is {counted(reader.behind_bytes, 'byte')} behind it in the source's log", WAIT
    return "the reader has not caught up", WAIT
