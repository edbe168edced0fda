"""One round over one view, in steps that hold nothing open between them, and from which any instance can resume.

Most views are compared in slices, each a `ViewComparison` of its own. The round walks the rows and fetches their items,
which finds those that are missing or different. It then walks the items and fetches their rows, which finds the extra
ones. That takes an id which tells its row. A sum, or a key made of a unique column, has none, so such a view is
compared whole, and what has been read goes into a journal.

Either way, what differed is compared once more at the end. Only then is it known whether to repair it.
"""

import hashlib
import sqlite3
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import Protocol

import msgspec
import structlog
from more_itertools import chunked
from msgspec.structs import replace

from cdc.connector import ResumableRows, Rows
from cdc.errors import FatalError
from cdc.health.observer import Observer
from cdc.kafka.checkpoint import now_ms
from cdc.kafka.verification import ComparisonResult, DriftedItem, Findings, RepairedItem, RepairHistory, Walk
from cdc.pipeline import ViewPlan
from cdc.reader.ownership import require_own_source
from cdc.retry import Interval
from cdc.rows import KeyText
from cdc.sink import Item
from cdc.spill import spill
from cdc.stream import Stream
from cdc.verify.comparison import REPAIRS, ViewComparison
from cdc.verify.differences import REJECTED, decode_id, encode_id
from cdc.verify.findings import Suspect, Suspects, described, drop_unwritten, findings_of, keys_behind, suspects_of
from cdc.verify.journal import JournalEntry, RoundStore
from cdc.verify.scan import PAGE_BYTES, ExpectedItems, RowItem, decode_drift
from cdc.verify.target import ProgressTimeout, TargetChanged, VerifyTarget

log = structlog.get_logger()

SLICE_SECONDS = 2  # a slice has the rows of this long, and is read at full speed
MAX_SLICE_ROWS = 20_000
PAGES_A_SLICE = 4
MAX_PAGES_A_SECOND = 200
SAVE_SECONDS = 1.5
REPAIRED_SHARE = 0.05  # more drift than this suggests that it is the source or the file that is wrong
CONFIRMED_ITEMS = 10_000  # up to so many are compared again even where they will not be repaired
KEPT_REPAIRS = 1000

_TOO_MUCH = f"Over {REPAIRED_SHARE:.0%} of it has drifted, so it is left for a person. Check the source first."

Steps = Generator[None, None, None]


class Pacing(Protocol):
    """Keeps a round to its rate."""

    rate: int
    repairs: bool

    def spend(self, rows: int) -> None: ...


class _NotSliceable(Exception):
    """An item's id does not tell its row."""


class ViewRound:
    """`steps` runs it. After any error, make a new one, which resumes from the walk that was saved last."""

    def __init__(self, observer: Observer, plan: ViewPlan, store: RoundStore, pacing: Pacing) -> None:
        self._observer = observer
        self._plan = plan
        self._store = store
        self._pacing = pacing
        self._records = store.records.of(plan.label)
        self._slice_rows = min(int(pacing.rate * SLICE_SECONDS), MAX_SLICE_ROWS)
        self._page_rows = max(1, self._slice_rows // PAGES_A_SLICE)
        self._unsaved: list[JournalEntry] = []
        self._saving = Interval(SAVE_SECONDS)
        self._letters: sqlite3.Connection  # each slice adds only the new ones
        self._walk: Walk
        self._expected: ExpectedItems
        self._item_pages: Iterator[tuple[Sequence[Item], bytes]] | None

    def steps(self) -> Steps:
        with spill() as self._letters:
            yield from self._resume_or_begin()

    def _resume_or_begin(self) -> Steps:
        self._target = self._find_target()
        self._renew_inspector()
        self._is_resumable, self._estimate = self._look_at_source()
        walk = self._records.walk
        if walk and (walk.generation, walk.shape) == (self._target.generation.id, self._shape(walk.is_whole)):
            self._walk = walk
            log.info("Resuming the comparison", view=self._plan.label, rows=walk.rows, items=walk.items)
        else:
            self._begin(is_whole=self._expected.inspector.shared or not self._is_resumable)
        self._saving.restart()
        if not self._walk.is_whole:
            try:
                yield from self._compare_in_slices()
                return
            except _NotSliceable:
                self._begin(is_whole=True)
        yield from self._compare_whole()

    def _compare_in_slices(self) -> Steps:
        walk = self._walk
        while walk.side != "done":
            with self._comparison(self._expected) as comparison:
                comparison.run_on(partial(self._read_rows if walk.side == "rows" else self._read_items, comparison))
                findings = _drift_in(comparison)
                suspects = list(suspects_of(comparison))
            if findings.drift and not walk.findings.drift:  # the first raises the alarm, so make sure of it
                with spill() as database, self._compared_again(Suspects(database, suspects)) as again:
                    findings, suspects = _confirmed(findings, _drift_in(again)), list(suspects_of(again))
                if not findings.drift:
                    self._renew_inspector()
            walk.findings += findings
            self._unsaved += [JournalEntry(*each) for each in suspects]
            if not walk.is_done:
                self._save_if_due()
                yield
                self._follow_target()

        read = 0

        def journaled() -> Iterator[Suspect]:
            nonlocal read
            for entries in self._store.entries(self._plan.label, walk):
                read += len(entries)
                yield from ((each.id, each.key) for each in entries)

        with spill() as database:
            unsaved = [(each.id, each.key) for each in self._unsaved]
            all_suspects = Suspects(database, chain(journaled(), unsaved))
            if read < walk.journaled:
                self._finish(walk.findings, "The round outlasted kafka.history, so its drift was not compared again.")
            else:
                self._settle(all_suspects)

    def _read_rows(self, comparison: ViewComparison, rows: Rows) -> None:
        scan, key_text = comparison.scan, KeyText(self._target.schema)
        for expected in self._expected_pages(rows):
            made = [(key, item.id) for item_id, key, item in expected if not item_id.startswith(REJECTED)]
            if any(key not in (keys_behind(comparison, key_text, name) or ()) for key, name in made):
                raise _NotSliceable
            scan.add_expected(expected)
            self._walk.expected += len(made)
            for found in chunked(self._expected.inspector.fetch([name for _, name in made]), scan.page_size):
                scan.add_found(found)

    def _read_items(self, comparison: ViewComparison, rows: Rows) -> None:
        """An item that its row makes was compared with that row, so only the others are."""
        key_text = KeyText(self._target.schema)
        for found in self._found_pages():
            behind = [keys_behind(comparison, key_text, item.id) for item in found]
            if None in behind:
                raise _NotSliceable
            pages = rows.fetch([key for keys in behind for key in keys or ()])
            made = {item_id for page in pages for item_id, _, _ in self._expected.of_rows(page)}
            comparison.scan.add_found([item for item in found if encode_id(item.id) not in made])

    def _compare_whole(self) -> Steps:
        with self._comparison(self._expected) as comparison:
            walk, add = self._walk, partial(self._add_entries, comparison)
            if sum(add(entries) for entries in self._store.entries(self._plan.label, walk)) < walk.journaled:
                self._store.save(self._plan.label, round=self._store.round_with(self._plan.label, None))
                raise TargetChanged("Kafka no longer has all that this round had read, so it starts again.")

            def read_slice(rows: Rows | None) -> None:
                pages = map(self._entries_of, self._expected_pages(rows)) if rows is not None else self._found_entries()
                for entries in pages:
                    add(entries)
                    self._unsaved += entries if self._is_resumable else []

            def read_rest(rows: Rows) -> None:
                while not walk.is_done:
                    read_slice(rows if walk.side == "rows" else None)

            while self._is_resumable and not walk.is_done:
                if walk.side == "rows":
                    with comparison.open_rows() as rows:
                        read_slice(rows)
                        if self._target.connector.is_document(self._target.topic.name):
                            self._target.pass_barrier()  # only while these are open does a passing state leave an event
                else:
                    read_slice(None)
                self._save_if_due()
                yield
                self._target.require_same_generation()
            start = self._target.end_offsets(stable=True)  # the rows of each item are known up to here, at the least
            comparison.run_on(read_rest, walk.start)
            walk.findings, walk.expected = _drift_in(comparison), comparison.scan.count_expected()
            with spill() as database:
                self._settle(Suspects(database, suspects_of(comparison)), start, comparison)

    def _entries_of(self, expected: Iterable[RowItem]) -> list[JournalEntry]:
        return [JournalEntry(item_id, key, self._kept(item), None, item.expired) for item_id, key, item in expected]

    def _found_entries(self) -> Iterator[list[JournalEntry]]:
        for found in self._found_pages():
            yield [
                JournalEntry(encode_id(each.id), None, self._kept(each), each.version, each.expired) for each in found
            ]

    def _kept(self, item: Item) -> bytes:
        """A sum needs its rows' parts. Any other item is read again if it differs, so a digest will do."""
        self._walk.largest = max(self._walk.largest, len(item.content))
        return (
            item.content if self._expected.inspector.shared else hashlib.blake2b(item.content, digest_size=8).digest()
        )

    def _add_entries(self, comparison: ViewComparison, entries: Sequence[JournalEntry]) -> int:
        scan, items = comparison.scan, [(x, Item(_name(x.id), x.content, x.version, x.expired)) for x in entries]
        scan.add_expected([(entry.id, entry.key, item) for entry, item in items if entry.key is not None])
        scan.add_found([item for entry, item in items if entry.key is None])
        scan.page_size = max(1, min(scan.page_size, PAGE_BYTES // (self._walk.largest + 1)))
        return len(entries)

    def _expected_pages(self, rows: Rows) -> Iterator[list[RowItem]]:
        """What the rows of one slice make. Rows that cannot be resumed come all in one."""
        walk, limit, ends = self._walk, self._walk.rows + self._slice_rows, time.monotonic() + SLICE_SECONDS
        if isinstance(rows, ResumableRows):
            pages = rows.scan_after(walk.cursor, self._page_rows)
        else:
            pages = ((page, b"") for page in rows.scan())
        for page, walk.cursor in pages:
            yield list(self._expected.of_rows(page))
            walk.rows += len(page)
            self._spend(len(page))
            if walk.cursor and (walk.rows >= limit or time.monotonic() > ends):
                return
        walk.side, walk.cursor = "items", b""

    def _found_pages(self) -> Iterator[Sequence[Item]]:
        """The items of one slice. It also ends by time, since a store may have to pass over others' keys."""
        walk, limit, ends = self._walk, self._walk.items + self._slice_rows, time.monotonic() + SLICE_SECONDS
        self._item_pages = self._item_pages or self._expected.inspector.scan_after(walk.cursor, self._page_rows)
        for page, walk.cursor in self._item_pages:
            yield page
            walk.items += len(page)
            self._spend(len(page))
            if walk.items >= limit or time.monotonic() > ends:
                return
        walk.side = "done"

    def _spend(self, rows: int) -> None:
        """A page that has few rows or none may have passed over many."""
        self._pacing.spend(max(rows, self._pacing.rate // MAX_PAGES_A_SECOND))

    def _settle(
        self, suspects: Suspects, start: dict[int, int] | None = None, whole: ViewComparison | None = None
    ) -> None:
        """Compares the suspects again, repairs them if it may, and ends the round."""
        walk, stream = self._walk, whole.stream if whole else None
        findings, repairs = walk.findings, 0
        most = int((walk.expected + findings.extra) * REPAIRED_SHARE)  # a scan of the items may have met some twice
        unequal: list[int] = []  # at each comparison. An item that is now rejected or too hot has not been repaired.
        if findings == Findings():
            self._confirm_repairs(())
        while 0 < findings.drift <= max(most, CONFIRMED_ITEMS):
            with self._compared_again(suspects, start) as comparison:
                self._confirm_repairs(_drifted(comparison))
                again, stream = _drift_in(comparison), comparison.stream
                findings = _confirmed(walk.findings, again)
                unequal.append(again.drift + again.unwritten + again.too_hot)
                if stream:  # a wrong result would only be sent again as it is
                    comparison.mismatches.drop_drift_of(stream.audit.wrong_keys())
                is_futile = repairs == REPAIRS or (repairs > 1 and unequal[-1] == unequal[-2])
                if is_futile or not (
                    self._pacing.repairs and again.drift <= most and comparison.mismatches.has_drift()
                ):
                    break
                require_own_source(self._observer.pipeline)
                if not repairs:
                    self._record_repairs(_drifted(comparison))
                repairs += 1
                comparison.repair(thorough=repairs > 1, by_keys=True)

        problem = str(stream.problem) if stream and stream.problem else None
        if findings.drift and self._pacing.repairs and not problem:
            problem = "A repair did not mend it." if repairs else _TOO_MUCH
        try:
            self._expected.inspector.require_visible()
        except FatalError as error:
            problem = str(error)
        repaired = max(0, unequal[0] - unequal[-1]) if repairs else 0
        self._finish(findings, problem, repaired, bool(stream and stream.report.reason))

    def _record_repairs(self, items: Iterable[DriftedItem]) -> None:
        """Records them first, or a kill would leave a repair unrecorded."""
        earlier = self._store.records.repairs(self._plan.label)
        pending = {each.item for each in earlier if not each.confirmed}
        added = [RepairedItem(now_ms(), each) for each in islice(items, KEPT_REPAIRS) if each not in pending]
        self._store.save(self._plan.label, repairs=RepairHistory([*earlier, *added][-KEPT_REPAIRS:]))

    def _confirm_repairs(self, unequal: Iterable[DriftedItem]) -> None:
        items = self._store.records.repairs(self._plan.label)
        if pending := {each.item.name for each in items if not each.confirmed}:
            failed = {each.name for each in unequal if each.name in pending}
            items = [each if each.item.name in failed else replace(each, confirmed=True) for each in items]
            self._store.save(self._plan.label, repairs=RepairHistory(items))

    def _finish(self, findings: Findings, problem: str | None, repaired: int = 0, only_topic: bool = False) -> None:
        label, walk, store = self._plan.label, self._walk, self._store
        self._target.require_same_generation()
        records = store.records.catch_up().of(label)
        if records.ended_ms != walk.follows_ms and not (findings.drift or repaired):
            return  # `cdc verify` has seen the view since, and may have found what this round had passed
        result = ComparisonResult(walk.generation, walk.began_ms, now_ms(), findings, repaired, problem, only_topic)
        store.save(label, result=result.after(records.result), round=store.round_with(label, None))
        if walk.journal_offset is not None:
            store.trim([plan.label for plan in self._observer.pipeline.views])
        figures = {"view": label, "rows": walk.rows, "drift": findings.drift, "repaired": repaired}
        if findings.drift or repaired:
            log.warning("A view had drifted", **figures, remedy="`cdc status` and `cdc verify --history` say more.")
        else:
            log.info("Compared a view", **figures, unjudged=findings.unwritten + findings.too_hot)

    def _begin(self, is_whole: bool) -> None:
        target, shape = self._target, self._shape(is_whole)
        start = target.end_offsets(stable=True)
        self._walk = Walk(
            target.generation.id, self._records.ended_ms, now_ms(), shape, is_whole, start, self._estimate
        )
        self._unsaved, self._item_pages = [], None

    def _shape(self, is_whole: bool) -> str:
        """Slices go on through a migration that leaves the key alone. A journal's digests do not outlast any.

        Nor do they outlast the source's server, which may have shown commits that were lost before the reader saw them.
        """
        schema = self._target.schema
        columns = [each for each in schema.columns if is_whole or each.name in schema.key]
        source = self._target.connector.identify() if is_whole else None
        described_by = msgspec.json.encode(
            [self._target.topic, columns, is_whole and schema.id, source and source.server]
        )
        return hashlib.sha256(described_by).hexdigest()[:16]

    def _save_if_due(self) -> None:
        if self._saving.due() or len(self._unsaved) >= MAX_SLICE_ROWS:
            self._store.save_walk(self._plan.label, self._walk, self._unsaved)
            self._unsaved = []

    def _look_at_source(self) -> tuple[bool, int]:
        """Whether a scan of its rows can be resumed, and about how many they are."""
        if isinstance(self._target.connector, Stream):
            return False, 0
        with self._comparison(self._expected) as comparison, comparison.open_rows() as rows:
            return isinstance(rows, ResumableRows), rows.estimate()

    def _find_target(self, await_reader: bool = False) -> VerifyTarget:
        assert self._plan.source.connector
        timeout = ProgressTimeout(self._observer.pipeline.connectors[self._plan.source.connector], None)
        target = VerifyTarget(self._observer, self._plan, timeout, await_reader)
        target.pace = self._pacing.spend
        return target

    def _follow_target(self, await_reader: bool = False) -> None:
        former, self._target = self._target, self._find_target(await_reader)
        if (self._target.generation.id, self._shape(self._walk.is_whole)) != (self._walk.generation, self._walk.shape):
            raise TargetChanged(f"The view {self._plan.label}, its columns or its source's server have changed.")
        if self._target.schema != former.schema:
            self._renew_inspector()

    def _renew_inspector(self) -> None:
        """One serves many slices, since making it may cost a scan of the store."""
        self._expected, self._item_pages = ExpectedItems(self._target, self._target.schema), None

    @contextmanager
    def _comparison(self, expected: ExpectedItems | None) -> Iterator[ViewComparison]:
        with spill() as database:
            yield ViewComparison(database, self._target, expected, self._letters)

    @contextmanager
    def _compared_again(self, suspects: Suspects, start: dict[int, int] | None = None) -> Iterator[ViewComparison]:
        """The reader may have yet to notice a migration that changed these rows, so it is asked first."""
        self._follow_target(await_reader=True)
        with self._comparison(None) as comparison:
            comparison.run_on(partial(suspects.read, comparison), start)
            yield comparison


def _drift_in(comparison: ViewComparison) -> Findings:
    """Afterwards the comparison holds nothing but drift."""
    if comparison.stalled:
        raise comparison.stalled  # what differs may be mere lag
    findings = findings_of(comparison)
    drop_unwritten(comparison)
    return findings


def _confirmed(first: Findings, again: Findings) -> Findings:
    """Only the drift of the first was compared again. A stream's hot results are met both times."""
    return replace(again, unwritten=first.unwritten + again.unwritten, too_hot=max(first.too_hot, again.too_hot))


def _drifted(comparison: ViewComparison) -> Iterator[DriftedItem]:
    return (described(decode_drift(entry)) for *_, entry in comparison.mismatches.drift())


def _name(item_id: bytes) -> str:
    return "" if item_id.startswith(REJECTED) else decode_id(item_id)
