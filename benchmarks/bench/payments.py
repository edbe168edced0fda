"""The payments that streams are given, and what Postgres makes of them."""

from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

from benchmarks.bench.outcomes import ContestantFailed
from benchmarks.bench.workloads import ROWS_A_TRANSACTION
from tests.support.rig import Rig

EXAMPLE = Path(__file__).parents[2] / "config" / "spend.yaml"
NOBODY = 0  # the user whose payments only move the watermark
STEP = "100 ms"  # from one payment to the next

Totals = dict[tuple[int, datetime], tuple[Decimal, int]]  # by user and window: the sum, and the number of payments


def create(rig: Rig) -> None:
    rig.sql(EXAMPLE.with_suffix(".sql").read_text())


def write(rig: Rig, after: int, rows: int, users: int) -> None:
    """In the order of their times. The users take turns, and the amounts are scattered."""
    rig.sql(f"""
        DO $$ BEGIN
            FOR low IN {after + 1}..{after + rows} BY {ROWS_A_TRANSACTION} LOOP
                INSERT INTO payments (user_id, amount, paid_at)
                SELECT i % {users} + 1, abs(hashint4(i) % 100000) / 100.0,
                       '2020-01-01Z'::timestamptz + i * '{STEP}'::interval
                  FROM generate_series(low, low + {ROWS_A_TRANSACTION - 1}) i;
                COMMIT;
            END LOOP;
        END $$
    """)


def close_windows(rig: Rig) -> None:
    """With enough later payments that each partition has one."""
    rig.sql(f"""
        INSERT INTO payments (user_id, amount, paid_at)
        SELECT {NOBODY}, 0, (SELECT max(paid_at) + '2 hours' FROM payments) FROM generate_series(1, 100)
    """)


def totals_of(rows: list[Mapping[str, Any]]) -> Totals:
    return {
        (row["user_id"], datetime.fromisoformat(row["window_start"])): (Decimal(row["total"]), row["payments"])
        for row in rows
        if row["user_id"] != NOBODY
    }


def require_totals(rig: Rig, window: str, found: Totals) -> None:
    rows = rig.sql(f"""
        SELECT user_id, date_bin('{window}', paid_at, '1970-01-01Z'), sum(amount), count(*)
          FROM payments WHERE user_id <> {NOBODY} GROUP BY 1, 2
    """)
    expected = {(user, start): (total, count) for user, start, total, count in rows}
    if found != expected:
        wrong = sum(found.get(key) != expected.get(key) for key in found.keys() | expected.keys())
        raise ContestantFailed(f"Of {len(expected)} totals, {wrong} differ from Postgres's.")
