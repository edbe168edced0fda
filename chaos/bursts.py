"""Bursts of writes that fill the reader's and the workers' batches, as a backfill does."""

import itertools
import statistics
import threading
import time
from random import Random

import psycopg

from chaos.databases import Databases

LEAST_RATE = 5000  # changes a second, of the median burst
ROWS = 6000  # that one burst changes twice over
RANGES = 3  # of ids, which take turns, so that no burst hides what another of its round has lost
ROWS_A_TRANSACTION = [50, 500, ROWS]

_REV = "extract(epoch FROM clock_timestamp()) * 1000000"
# A trigger for each row would cost more than the pipeline does, so each statement writes its own journal.
_JOURNALED = """
    WITH changed AS ({statement} RETURNING id, {rev} AS rev)
    INSERT INTO journal (xid, relation, op, id, rev)
    SELECT pg_current_xact_id()::text::bigint, 'readings', '{op}', id, rev FROM changed
"""
_UPSERT = f"""
    INSERT INTO readings
    SELECT n, (n + {{number}}) % 7, timestamptz '2024-01-01 00:00Z' + n % 5 * interval '1 day',
           (n::bigint * {{number}}) % 99999 / 100.0, CASE WHEN n % 9 > 0 THEN E'"é"\\t\\\\ ' || {{number}} END,
           jsonb_build_object('n', n), {_REV}
      FROM generate_series({{first}}, {{last}}) n
        ON CONFLICT (id) DO UPDATE SET sensor = excluded.sensor, value = excluded.value, rev = excluded.rev
"""
_UPDATE = f"UPDATE readings SET value = value + 0.01, rev = {_REV} WHERE id BETWEEN {{first}} AND {{last}} AND "
_DELETE = "DELETE FROM readings WHERE id BETWEEN {first} AND {last} AND "
_READINGS = ";".join(
    _JOURNALED.format(statement=statement, op=op, rev=rev)
    for statement, op, rev in (
        (_UPSERT, "u", "rev"),
        (_UPDATE + "(id + {number}) % 10 > 0", "u", "rev"),
        (_DELETE + "(id + {number}) % 10 = 0", "d", "NULL::bigint"),
    )
)
# These reach the documents, the webhook and the Redis Cluster. The other orders keep what a fault has done to them.
_OTHERS = [
    "UPDATE orders SET amount = amount + 0.01 WHERE id <= 100",
    "UPDATE lines SET quantity = quantity + 1 WHERE order_id <= 100",
] * 6


class Bursts:
    def __init__(self, databases: Databases) -> None:
        self.rates: list[float] = []  # of each one that no fault cut short
        self._databases = databases
        self._starts = itertools.cycle(range(1, RANGES * ROWS, ROWS))
        self._turn = threading.Lock()

    @property
    def median_rate(self) -> float:
        return statistics.median(self.rates or [0])

    def write(self, chance: Random) -> None:
        """One burst. What a crash of Postgres, a migration or a deadlock leaves of it is not written."""
        size, number = chance.choice(ROWS_A_TRANSACTION), chance.randint(1, 99_999)
        with self._turn:
            start = next(self._starts)
            try:
                with self._databases.connect() as connection:
                    connection.execute("SET deadlock_timeout = '100ms'")
                    began = time.monotonic()
                    for first in range(start, start + ROWS, size):
                        connection.execute(_READINGS.format(first=first, last=first + size - 1, number=number).encode())
                    self.rates.append(2 * ROWS / (time.monotonic() - began))
                    for statement in _OTHERS:
                        connection.execute(statement.encode())
            except (psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction, psycopg.errors.UndefinedTable):
                return
