"""Checks the views of the table that bursts write, and of its stream. They are too large to watch all the time."""

from collections.abc import Callable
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
           jsonb_build_object('n', count(*), 'total', sum(value)::text)
      FROM readings GROUP BY 1
"""


def check(query: Callable[[str], list[tuple[Any, ...]]], stores: Stores) -> tuple[int, list[str]]:
    """The number of rows that it compared, and the problems."""
    days = {
        # By the id too, or a second document of one day would go unseen.
        (f"{day['sensor']} {day['window_start'][:10]}", id): {"n": day["n"], "total": day["total"]}
        for id, day in stores.documents("chaos-daily").items()
    }
    views = {
        "chaos-readings": (stores.documents("chaos-readings"), expected.READINGS),
        "reading:": (stores.hashes("reading:"), _HASHES),
        "chaos-daily": ({key: day for (key, _), day in days.items()}, _DAYS),
    }
    compared, problems = 0, [] if len(days) == len(views["chaos-daily"][0]) else [f"doubled: chaos-daily has {days}"]
    for name, (found, statement) in views.items():
        rows = dict(query(statement))
        compared += len(rows)
        problems += expected.differences(name, found, rows)
    return compared, problems
