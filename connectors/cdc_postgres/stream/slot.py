"""The replication slot as the catalog shows it, and the lock that marks its one reader."""

import hashlib
from dataclasses import dataclass

from cdc import FatalError
from cdc_postgres.connection import Connection, one_row
from cdc_postgres.stream.replication import parse_lsn

_READ = """
    SELECT plugin, database = current_database(), confirmed_flush_lsn::text, active_pid,
           wal_status = 'lost' OR to_jsonb(s) ->> 'invalidation_reason' IS NOT NULL,
           (pg_current_wal_lsn() - confirmed_flush_lsn)::int8, (pg_current_wal_lsn() - restart_lsn)::int8
      FROM pg_replication_slots s WHERE slot_name = %s
"""
_LOCKED = """
    SELECT EXISTS (SELECT FROM pg_locks
                    WHERE locktype = 'advisory' AND granted AND (classid::int8 << 32 | objid::int8) = %s
                      AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))
"""


@dataclass(frozen=True)
class Slot:
    confirmed: int
    active_pid: int | None
    lost: bool
    behind_bytes: int | None
    held_bytes: int | None


def read_slot(connection: Connection, name: str) -> Slot | None:
    if not (row := connection.execute(_READ, [name]).fetchone()):
        return None
    plugin, here, confirmed, active_pid, lost, behind_bytes, held_bytes = row
    if plugin != "pgoutput" or not here:
        raise FatalError(
            f"The slot {name} belongs to another database, or does not use pgoutput.",
            "Check the database's name in `url`, or name another slot with `slot:`.",
        )
    return Slot(parse_lsn(confirmed or "0/0"), active_pid, bool(lost), behind_bytes, held_bytes)


def lock_key(slot: str) -> int:
    """Of an advisory lock. The slot itself cannot serve, since it may be missing when two readers start."""
    return int.from_bytes(hashlib.sha256(b"headrace reader " + slot.encode()).digest()[:8]) >> 1


def has_reader(connection: Connection, slot: str) -> bool:
    return bool(one_row(connection, _LOCKED, lock_key(slot))[0])


def backend_exists(connection: Connection, pid: int) -> bool:
    return bool(one_row(connection, "SELECT EXISTS (SELECT FROM pg_stat_get_activity(%s::int))", pid)[0])
