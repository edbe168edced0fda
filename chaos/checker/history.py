"""Checks a topic's records, one after another, by the journal that triggers keep in Postgres."""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

Row = dict[str, Any]


class Entry(NamedTuple):
    """A change, as the journal has it."""

    seq: int
    xid: int
    op: str
    id: int
    rev: int | None


@dataclass(frozen=True)
class Record:
    partition: int
    id: int
    version: int
    op: str | None  # None for a tombstone
    xid: int | None = None
    row: Row | None = None
    rest_of_key: str = ""  # while a migration has given the table a wider one
    found_by_refresh: bool = False  # of a delete

    @property
    def key(self) -> str:
        return f"{self.id}{self.rest_of_key}"


class Topic:
    """Versions only grow. `rows` is what compaction would leave."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.rows: dict[str, Row] = {}
        self.records = 0
        self._versions: dict[int, int] = {}

    def take(self, record: Record) -> list[str]:
        self.records += 1
        if record.row is None:
            self.rows.pop(record.key, None)
        else:
            self.rows[record.key] = record.row
        last, self._versions[record.partition] = self._versions.get(record.partition, 0), record.version
        return [f"version went back: {self.name} has {record} after {last}"] if record.version <= last else []


class History:
    """Of one table. Each change is streamed once, and each key's events keep the journal's order."""

    def __init__(self, table: str) -> None:
        self.table = table
        self.streamed = 0
        self._seq_of_rev: dict[tuple[int, int], int] = {}
        self._deletes: dict[tuple[int, int], deque[int]] = defaultdict(deque)
        self._unseen: dict[int, Entry] = {}
        self._seen: set[int] = set()
        self._reached: dict[str, int] = {}
        self._unknown: list[Record] = []

    def learn(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._unseen[entry.seq] = entry
            if entry.rev is None:
                self._deletes[entry.id, entry.xid].append(entry.seq)
            else:
                self._seq_of_rev[entry.id, entry.rev] = entry.seq

    def seq_of(self, id: int, rev: int) -> int | None:
        """None for a state that a crash or a failover has undone."""
        return self._seq_of_rev.get((id, rev))

    def take(self, record: Record) -> list[str]:
        if record.op is None:
            return []
        if (seq := self._place(record)) is None:
            if record.op in "cu":  # a refresh deletes too, and may read a commit that is then undone
                self._unknown.append(record)
            return []
        reached = self._reached.get(record.key, 0)
        self._reached[record.key] = max(seq, reached)
        if record.op != "r":  # a read stands in for no change
            if seq in self._seen:
                return [f"doubled: {self.table} has {record} twice"]
            self._seen.add(seq)
            self._unseen.pop(seq, None)
            self.streamed += 1
        return [f"out of order: {self.table} has {record} after a later change"] if seq < reached else []

    def close_round(self, had_gap: bool, lost_commits: bool) -> list[str]:
        """Call once the topic has been read to its end. A gap skips changes, and a failover can undo some."""
        problems = [] if had_gap else [f"missing: {self.table} lacks {each}" for each in self._unseen.values()]
        problems += [] if lost_commits else [f"never committed: {self.table} has {each}" for each in self._unknown]
        self._unseen, self._unknown = {}, []
        return problems

    def _place(self, record: Record) -> int | None:
        if record.row is not None:
            return self.seq_of(record.id, record.row["rev"])
        deletes = self._deletes.get((record.id, record.xid or 0))
        if not deletes:
            return None
        return deletes.popleft() if len(deletes) > 1 else deletes[0]  # a transaction may delete a key twice
