"""What the checkpoint holds of each captured table, and which snapshot a change to the table calls for."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cdc.rows import VERSION_LIMIT
from cdc.stored import open_stored
from cdc_postgres.catalog.migrations import DdlTraces, reads_differently
from cdc_postgres.catalog.tables import SourceTable
from cdc_postgres.replication.pgoutput import RelationColumn, Tuple

WalLocation = tuple[int, int, int]  # the LSN, the transaction id, and the commit time in microseconds

WHOLE_TABLE = 0


class SnapshotProgress(Struct):
    """How far an incremental snapshot is. It reads each of `parts` in key order, and then sweeps the topic."""

    parts: list[int]  # WHOLE_TABLE, or partitions or child tables
    sweep_up_to: int | None  # the sweep deletes each key that is no newer than this version, and has no row
    cursor: list[bytes] | None = None
    rows: int = 0
    total: int = 0
    since: int = 0  # the newest version at the TRUNCATE that called for it. It holds up no earlier barrier.
    again: int | None = None  # the same for a TRUNCATE during its sweep, which needs a sweep of its own
    paced: bool = True  # by the topic's views. A topic's first snapshot is not.
    requested: bool = False  # only a command called for it, so the topic lacks no change meanwhile

    @classmethod
    def sweep(cls, since: int = 0) -> "SnapshotProgress":
        """A sweep of every key, with nothing to read first."""
        return cls([], VERSION_LIMIT, since=since)


class FanOut(Struct):
    """How 0.1.0 queued the documents that some join values lead to.

    Now a topic has one while its `DocumentQueue` has jobs, with `since` at the limit. Dropping it empties that queue.
    """

    path: int  # which of the document's paths leads to that table
    values: list[list[bytes]] | None  # None if they grew too many, and every document is read
    since: int  # the newest version when it was queued
    cursor: list[bytes] | None = None  # None until it has begun
    rows: int = 0
    queued_ms: int = 0  # when the oldest job was made, if the queue is far enough behind to be reported


class OutboxBacklog(Struct, frozen=True):
    """The Postgres snapshot from which an outbox's first rows were sent, and the watermark written after it."""

    snapshot: str
    watermark: str = msgspec.field(name="mark")


class PostponedChange(Struct, frozen=True, array_like=True):
    """A change that waits for a table's lock: it lacks a TOAST value, or follows a change of its row that does."""

    columns: tuple[RelationColumn, ...]  # empty if they are those of the change before
    op: bytes
    key: bytes
    old: Tuple | None
    new: Tuple | None
    wal: WalLocation


class TableState(Struct):
    """What the checkpoint holds for one topic."""

    table: SourceTable
    stale: bool = False  # needs a whole snapshot, which starts at the watermark after the next scan of the catalog
    requested: bool = False  # only a command has made it stale
    suspended: bool = False  # until then, its changes are left to that snapshot
    clearing: bool = False  # 0.1.0 was deleting every live key. It is only ever read.
    dropped: bool = False  # it is gone, and nothing names it, so its rows are deleted
    problem: str | None = None  # why it can no longer be captured
    unknown_partitions: list[int] = msgspec.field(default=[], name="strays")  # seen in the WAL, not yet in the catalog
    refresh: SnapshotProgress | None = None
    keys: list[str] = []  # the keys of rows to read again
    postponed: list[PostponedChange] = []
    fan_outs: list[FanOut] = []
    backlog_due: bool = False  # an outbox has yet to deal with the rows that it held at first
    backlog: OutboxBacklog | None = None
    traces: DdlTraces | None = None  # seen in the WAL, not yet in the catalog
    format: int = 1

    @property
    def is_live(self) -> bool:
        """Whether its changes are being captured."""
        return not (self.suspended or self.dropped or self.problem)

    @property
    def awaits_scan(self) -> bool:
        """Whether it needs a scan of the catalog, even if that finds the table as it was."""
        return bool(self.stale or self.unknown_partitions or self.traces)

    def has_work(self, up_to_version: int = VERSION_LIMIT) -> bool:
        """Whether work is pending, apart from later fan-outs and sweeps, of which a busy table may never run out."""
        queued: Sequence[FanOut | SnapshotProgress] = [*self.fan_outs, self.refresh] if self.refresh else self.fan_outs
        has_rows_to_read = self.awaits_scan or self.keys or self.postponed or self.backlog_due
        return bool(has_rows_to_read or any(job.since <= up_to_version for job in queued))

    def lacks_changes(self, up_to_version: int) -> bool:
        """Like `has_work`, but a snapshot that was only requested does not count."""
        is_requested = self.refresh and self.refresh.requested
        return (replace(self, refresh=None) if is_requested else self).has_work(up_to_version)

    def is_only_requested(self, new: SourceTable) -> bool:
        """Whether nothing but a command calls for the next snapshot. No queued key or document is left to that one."""
        is_current = self.is_live and new == self.table and (self.refresh is None or self.refresh.requested)
        return self.requested and is_current and not (self.unknown_partitions or self.traces)

    def snapshot_after(self, new: SourceTable, unknown: list[int], version: int | None) -> SnapshotProgress | None:
        """The snapshot that the table needs once `new` describes it.

        `unknown` are the partitions that pgoutput described before the scan. `version` is None for an empty topic.
        """
        old, running = self.table, self.refresh
        changed = new.changed_parts(old)
        if self.stale or not self.is_live or reads_differently(new, old) or (changed and new.hashed):
            requested = self.is_only_requested(new)
            return SnapshotProgress([WHOLE_TABLE], version, paced=version is not None, requested=requested)
        known = {*(old.leaves or ()), *unknown}
        lost_rows = bool(known - (new.leaves or {}).keys() or changed & (old.leaves or {}).keys())
        if not changed and not lost_rows:
            return running
        progress = running or SnapshotProgress([], None)
        progress.since, progress.requested = 0, False
        remaining = [part for part in progress.parts if part == WHOLE_TABLE or part in new.parts]
        progress.parts, progress.cursor = remaining, progress.cursor if remaining[:1] == progress.parts[:1] else None
        # A part that is in progress is read again from its start, after it ends.
        waiting = progress.parts[1:] if progress.cursor else progress.parts
        if WHOLE_TABLE not in waiting:
            progress.parts += sorted(changed - set(waiting))
        # A new partition that has sent rows may have been truncated since, even before the scan that found it.
        if lost_rows or changed & set(self.unknown_partitions):
            progress.sweep_up_to = version
        return progress

    @classmethod
    def decode(cls, topic: str, data: bytes) -> "TableState":
        state = open_stored(data, cls, f"The checkpoint of {topic}")
        return replace(state, clearing=False, stale=True, suspended=True, postponed=[]) if state.clearing else state

    def encode(self) -> bytes:
        """The checkpoint is in Kafka too, so hidden values stay in memory. After a restart, reads take their place."""
        stored = self
        if self.postponed:  # their keys too, for an instance of 0.1.0, which knows only those
            keys = dict.fromkeys([*self.keys, *(each.key.decode() for each in self.postponed)])
            stored = replace(stored, postponed=[] if self.table.masks else self.postponed, keys=list(keys))
        return msgspec.json.encode(stored)
