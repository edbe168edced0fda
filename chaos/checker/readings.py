"""Checks the views of the table that bursts write, and of its stream. They are too large to watch all the time."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from chaos.checker import expected
from chaos.checker.stores import Stores

# Headrace's JSON has no spaces.
_HASHES = expected.as_hashes(f"""
    SELECT id, item || jsonb_build_object('tags', replace(item ->> 'tags', ' ', ''))
      FROM ({expected.READINGS}) r (id, item)
""")
_DAYS = """
    SELECT sensor || ' ' || to_char(taken_at AT TIME ZONE 'UTC', 'YYYY-MM-DD'),
           jsonb_build_array(jsonb_build_object('n', count(*), 'total', sum(value)::text))
      FROM readings GROUP BY 1
"""


def check(query: Callable[[str], list[tuple[Any, ...]]], stores: Stores) -> tuple[int, list[str]]:
    """The number of rows that it compared, and the problems."""
    days = defaultdict(list)  # so that a second document of one day shows
    for day in stores.documents("chaos-daily").values():
        days[f"{day['sensor']} {day['window_start'][:10]}"].append({"n": day["n"], "total": day["total"]})
    views: dict[str, tuple[Mapping[str, Any], str]] = {
        "chaos-readings": (stores.documents("chaos-readings"), expected.READINGS),
        "reading:": (stores.hashes("reading:"), _HASHES),
        "chaos-daily": (days, _DAYS),
    }
    compared, problems = 0, []
    for name, (found, statement) in views.items():
        rows = dict(query(statement))
        compared += len(rows)
        problems += expected.differences(name, found, rows)
    return compared, problems
