"""The example config/spend.yaml, with its top-N and both views, at several numbers of users."""

import re
import time
from decimal import Decimal
from functools import partial

from benchmarks.bench import payments
from benchmarks.bench.bench import WAIT_SECONDS, Bench, cdc_run
from benchmarks.bench.clock import cpu_seconds, family_of
from benchmarks.bench.outcomes import ContestantFailed, Outcome, Outcomes, in_turn

USERS = (1000, 10_000, 100_000)


def measure(bench: Bench) -> Outcomes:
    return in_turn({f"{users:,} users": partial(_take, bench, bench.scaled(users)) for users in USERS})


def _take(bench: Bench, users: int) -> Outcome:
    """From the first payment's commit until `cdc wait` returns."""
    rows = bench.scaled(200_000)
    with bench.rig("elasticsearch", "redis") as rig:
        payments.create(rig)
        text = re.sub(r"(?m)^name: \w+", f"name: {rig.name}", payments.EXAMPLE.read_text())
        text = text.replace('key: "', f'key: "{rig.name}:').replace("spend: {", f"{rig.name}-spend: {{")
        rig.file.write_text(text)
        with cdc_run(rig) as running:
            rig.wait(WAIT_SECONDS)
            family = family_of(running.child("top_spenders"))
            spent, began = sum(map(cpu_seconds, family)), time.monotonic()
            payments.write(rig, 0, rows, users)
            payments.close_windows(rig)
            rig.wait(3 * WAIT_SECONDS)
            spent, seconds = sum(map(cpu_seconds, family)) - spent, time.monotonic() - began
        payments.require_totals(rig, "10 minutes", payments.totals_of(list(rig.documents("spend").values())))
        top = [(int(row["user_id"]), Decimal(row["total"])) for _, row in sorted(rig.keys("top:").items())]
        if top != rig.sql("SELECT user_id, sum(amount) FROM payments GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 3"):
            raise ContestantFailed("Its top three are not Postgres's.")
    return Outcome({"rate": rows / seconds, "rows": rows, "whole_seconds": seconds, "cpu_us": spent / rows * 1e6})
