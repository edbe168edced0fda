"""Tells a comparison's drift from what dead letters explain, and keeps suspects for another comparison."""

import re
import sqlite3
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import msgspec
import structlog
from more_itertools import chunked

from cdc.connector import Rows
from cdc.errors import CdcError, FatalError
from cdc.kafka.checkpoint import now_ms
from cdc.kafka.verification import EXAMPLES, ComparisonResult, DriftedItem, Findings, VerificationTopic, record_key
from cdc.pipeline import LoadedPipeline
from cdc.retry import Interval
from cdc.rows import KeyText
from cdc.verify.comparison import DEAD_LETTERED, STREAM_LACKS_ROW, ViewComparison
from cdc.verify.differences import decode_id
from cdc.verify.report import Drift
from cdc.verify.scan import decode_drift

log = structlog.get_logger()

SEND_SECONDS = 5
NAME_LENGTH = 200
FIELDS_NAMED, FIELD_LENGTH = 3, 50

_column_of = re.compile(r'\["(?:[^"\\]|\\.)*"\]|[^.[]*').match  # a path within a JSON value is data

Suspect = tuple[bytes, bytes | None]  # an item's encoded id, and the key of a row that makes it or might


def keys_behind(comparison: ViewComparison, key_text: KeyText, item_id: str) -> list[bytes] | None:
    """The keys of all rows that could make an item, or None if its id does not tell."""
    texts = comparison.expected.inspector.rows_of(item_id)
    return None if texts is None else list(filter(None, map(key_text.key_of, texts)))


def findings_of(comparison: ViewComparison) -> Findings:
    counts, examples = Counter[str](), list[DriftedItem]()
    for _, drift, is_unwritten in _classified(comparison):
        counts["unwritten" if is_unwritten else drift.kind] += 1
        if not is_unwritten and len(examples) < EXAMPLES:
            examples.append(described(drift))
    return Findings(**counts, too_hot=comparison.mismatches.count_unchecked(), examples=tuple(examples))


def drop_unwritten(comparison: ViewComparison) -> None:
    """Leaves only drift. A repair could not write those rows either, and might delete their last good version."""
    comparison.mismatches.drop_drift(item_id for item_id, _, is_unwritten in _classified(comparison) if is_unwritten)


def described(drift: Drift) -> DriftedItem:
    columns = dict.fromkeys(match[0][:FIELD_LENGTH] for each in drift.fields if (match := _column_of(each.path)))
    name = bytes(drift.key).decode() or drift.id or ""
    return DriftedItem(drift.kind, name[:NAME_LENGTH], tuple(filter(None, columns))[:FIELDS_NAMED])


def suspects_of(comparison: ViewComparison) -> Iterator[Suspect]:
    key_text = KeyText(comparison.target.schema)
    for item_id, key in comparison.mismatches.links_of_drift():
        if key is None and (keys := keys_behind(comparison, key_text, decode_id(item_id))):
            yield from ((item_id, each) for each in keys)
        else:
            yield item_id, key


class CommandResults:
    """Tells `cdc status` what `cdc verify` has found, so that its proof clears the drift that a round has reported.

    They are sent a few seconds' worth at a time, since sending costs more than comparing a small view.
    """

    def __init__(self, pipeline: LoadedPipeline) -> None:
        self._pipeline = pipeline
        self._unsent: dict[str, ComparisonResult] = {}
        self._sending = Interval(SEND_SECONDS)
        self._lock = threading.RLock()

    def add(self, comparison: ViewComparison, began_ms: int, findings: Findings, problem: FatalError | None) -> None:
        target, only_topic = comparison.target, bool(comparison.stream and comparison.stream.report.reason)
        text = str(problem) if problem else None
        result = ComparisonResult(target.generation.id, began_ms, now_ms(), findings, 0, text, only_topic, True)
        with self._lock:
            self._unsent[target.plan.label] = result
            if self._sending.due():
                self.send()

    def send(self) -> None:
        with self._lock, VerificationTopic(self._pipeline.kafka, self._pipeline.name) as topic:
            results, self._unsent, records = self._unsent, {}, {}
            try:
                if results:
                    topic.catch_up(stable=True)
                for label, result in results.items():
                    earlier = topic.of(label).result
                    # Drift that a round has found since this comparison began must stand.
                    if not (earlier and earlier.findings.drift and earlier.ended_ms > result.began_ms):
                        records[record_key("result", label)] = msgspec.json.encode(result.after(earlier))
                topic.send(records, once=True)
            except CdcError as error:
                log.warning("`cdc status` will not show this result", because=error.problem, remedy=error.remedy)


class Suspects:
    """Items to compare again, with the keys of their rows, on disk."""

    def __init__(self, database: sqlite3.Connection, suspects: Iterable[Suspect]) -> None:
        self._database = database
        database.execute("CREATE TABLE suspects (id BLOB, key BLOB)")
        database.executemany("INSERT INTO suspects VALUES (?, ?)", suspects)
        database.executescript("CREATE INDEX by_id ON suspects (id); CREATE INDEX by_key ON suspects (key)")

    def read(self, comparison: ViewComparison, rows: Rows) -> None:
        """Adds both sides of them to a comparison's scan."""
        scan, expected, query = comparison.scan, comparison.expected, "SELECT 1 FROM suspects WHERE id = ? LIMIT 1"
        for keys in self._pages("SELECT DISTINCT key FROM suspects WHERE key IS NOT NULL", scan.page_size):
            for page in rows.fetch(keys):
                items = expected.of_rows(page)
                scan.add_expected([each for each in items if self._database.execute(query, each[:1]).fetchone()])
            comparison.target.pace(len(keys))
        for ids in self._pages("SELECT DISTINCT id FROM suspects", scan.page_size):
            scan.add_found(list(expected.inspector.fetch(list(map(decode_id, ids)))))

    def _pages(self, query: str, size: int) -> Iterator[Sequence[bytes]]:
        return chunked((value for (value,) in self._database.execute(query)), size)


def _classified(comparison: ViewComparison) -> Iterator[tuple[bytes, Drift, bool]]:
    """Yields each item that differs, with whether that is for a row which could not be written.

    Such a row leaves its last good version in the view, and in a sum or under a unique column nothing tells where. So
    while there are no more such items than dead letters, they cannot be called drift.
    """
    mismatches, key_text = comparison.mismatches, KeyText(comparison.target.schema)

    def is_unwritten(item_id: bytes, drift: Drift) -> bool | None:
        if drift.kind == "rejected" or (drift.reason or "").startswith((DEAD_LETTERED, STREAM_LACKS_ROW)):
            return True
        if not letters:
            return False
        if (keys := keys_behind(comparison, key_text, decode_id(item_id))) is not None:
            return any(map(comparison.count_dead_letters, keys))
        may_be_stale = drift.kind == "extra" or (drift.kind == "different" and comparison.expected.inspector.shared)
        return None if may_be_stale else False

    def each_drift() -> Iterator[tuple[bytes, Drift]]:
        return ((item_id, decode_drift(entry)) for item_id, _, entry in mismatches.drift())

    letters = comparison.count_dead_letters() if mismatches.has_drift() else 0
    are_excused = bool(letters) and sum(is_unwritten(*each) is None for each in each_drift()) <= letters
    for item_id, drift in each_drift():
        verdict = is_unwritten(item_id, drift)
        yield item_id, drift, are_excused if verdict is None else verdict
