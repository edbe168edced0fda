"""The results as Markdown, and their place in the manual's page."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.bench.outcomes import Outcome
from benchmarks.bench.results import Results
from benchmarks.bench.targets import Standing

BEGIN, END = "<!-- results: written by the run -->", "<!-- end of results -->"

_FIGURES = {
    "rate": "{:,.0f} rows/s",
    "late_rate": "second half {:,.0f}",
    "rows": "{:,.0f} rows timed",
    "cpu_us": "{:,.1f} µs CPU/row",
    "store_cpu_us": "{:,.1f} µs in the store",
    "peak_mb": "{:,.0f} MB",
    "rows_a_request": "{:,.0f} rows a request",
    "update_rate": "{:,.0f} documents updated/s",
    "cpu_seconds": "{:.2f} s of CPU",
    "other_table_ms": "another table waits {:,.0f} ms",
    "events_a_document": "{:.1f} events a document",
    "reads_a_row": "{:.1f} reads a row",
    "events": "events: {:,.0f}",
    "rows_read": "rows read: {:,.0f}",
    "first_passes": "{:.1f} reads a row for the first update",
    "later_passes": "{:.1f} for the others together",
    "touched": "{:,.0f} documents touched",
    "p50_ms": "p50 {:,.1f} ms",
    "reads_a_change": "{:,.1f} rows read a change",
    "p99_ms": "p99 {:,.1f} ms",
    "transaction_rate": "at {:,.0f} transactions/s",
    "added_ms": "p99 {:,.1f} ms later",
    "barrier_rate": "at most {:,.0f} barriers/s",
    "wait_cpu_us": "{:,.0f} µs CPU/wait",
    "idle_percent": "{:.1f}% of a core",
    "kafka_percent": "Kafka {:.1f}%",
    "search_percent": "Elasticsearch {:.1f}%",
    "threads": "{:,.0f} threads",
    "first_ms": "a first change takes {:,.0f} ms",
    "next_ms": "the next {:,.0f} ms",
    "own_rate_percent": "{:.0f}% of its own rate",
    "whole_seconds": "{:,.0f} s in all",
    "command_seconds": "{:,.2f} s for the command",
    "resting_mb": "{:,.0f} MB at rest",
    "start_cpu_seconds": "{:,.0f} s of CPU to start",
}


def markdown(results: Results, standings: Iterable[Standing], chart: str) -> str:
    machine, measures = results.machine, results.measures.items()
    hardware = (
        f"{machine.processor}, {machine.cores} cores for servers and contestants together, {machine.memory_gb} GB, "
        f"{machine.system}, Python {machine.python}."
    )
    figures = [(name, who, _describe(outcome)) for name, each in measures for who, outcome in each.outcomes.items()]
    parts = [
        hardware,
        f"![Each ratio against its target]({chart})",
        _table(("measure", "ratio", "target", "aim", "verdict"), map(_ratio_row, standings)),
        _table(("measure", "contestant", "figures"), figures),
    ]
    return "\n\n".join(parts)


def write_into(page: Path, block: str) -> None:
    before, _, rest = (page.read_text() if page.exists() else "").partition(BEGIN)
    page.write_text(f"{before}{BEGIN}\n\n{block}\n\n{END}{rest.partition(END)[2] or chr(10)}")


def _ratio_row(standing: Standing) -> Sequence[str]:
    target = standing.target
    sign = "≥" if target.more_is_better else "≤"
    ratio = "" if standing.ratio is None else f"{standing.ratio:.2f}"
    return target.title, ratio, f"{sign} {target.must:g}", f"{sign} {target.aim:g}", standing.verdict


def _describe(outcome: Outcome) -> str:
    if outcome.failure:
        return f"**failed:** {outcome.failure}"
    parts = [form.format(outcome.figures[name]) for name, form in _FIGURES.items() if name in outcome.figures]
    return "; ".join(["**too few rows to time**"] * outcome.too_short + parts)


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *rows])
