"""Which transactions a SELECT can see. The stream can be ahead of that, while a commit waits for a standby."""

import time
from collections.abc import Collection

from cdc import TransientError
from cdc_postgres.connection import Connection, one_row

PATIENCE_SECONDS = 20

_WRITERS = """
    SELECT DISTINCT own.transactionid::text::int8
      FROM pg_locks held JOIN pg_locks own USING (virtualtransaction)
     WHERE held.relation = ANY(%s::oid[]) AND held.mode = 'RowExclusiveLock'
       AND held.database = (SELECT oid FROM pg_database WHERE datname = current_database())
       AND own.locktype = 'transactionid' AND own.mode = 'ExclusiveLock'
"""


def current_snapshot(connection: Connection) -> str:
    return str(one_row(connection, "SELECT pg_current_snapshot()::text")[0])


def still_running(snapshot: str, xids: Collection[int]) -> list[int]:
    """Those of the stream's 32-bit ids that a snapshot, `xmin:xmax:running` in 64 bits, does not see as ended."""
    _, next_id, listed = snapshot.split(":")
    running = {int(xid) % 2**32 for xid in listed.split(",") if xid}
    return [xid for xid in xids if xid in running or (xid - int(next_id)) % 2**32 < 2**31]


def unfinished(connection: Connection, xids: Collection[int]) -> list[int]:
    return still_running(current_snapshot(connection), xids) if xids else []


def wait_until_visible(connection: Connection, xids: Collection[int]) -> None:
    started = time.monotonic()
    while xids := unfinished(connection, xids):
        waited = time.monotonic() - started
        if waited > PATIENCE_SECONDS:
            raise TransientError(
                f"Transaction {xids[0]} is in the log, and after {PATIENCE_SECONDS} s SELECT still does not see it.",
                "It probably waits for a synchronous standby. The reader waits with it.",
            )
        time.sleep(min(0.1, 0.001 + waited / 4))


def writers(connection: Connection, oids: list[int]) -> list[int]:
    """The open transactions that have written to these tables."""
    return [xid for (xid,) in connection.execute(_WRITERS, [oids])]
