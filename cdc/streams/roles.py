"""Decides how a query in SQL reads each input, by what Flink's plan does with it as events."""

import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from cdc.config.streams import StreamSettings
from cdc.streams.blueprint import Blueprint, Clock, Input
from cdc.streams.flink.plan import Plan, open_plan
from cdc.streams.inputs import may_use
from cdc.streams.tables import TIME, VERSION, staged_table

UNUSED_TIME = "$commit"  # of a table that has a clock only so as to have versions

# These take the events of one millisecond as they come.
_ORDERING = {"deduplicate", "match", "over-aggregate", "temporal-sort", "window-deduplicate"}
_ORDERING_AGGREGATE = re.compile(r"\b(?:FIRST_VALUE|LAST_VALUE|LISTAGG|ARRAY_AGG|JSON_ARRAYAGG)\s*\(", re.IGNORECASE)
_RANK = re.compile(
    r"\bROW_NUMBER\s*\(\s*\)\s*OVER\s*\([^()']*\bORDER\s+BY\s+(?P<table>\w+\.)?`?(?P<column>\w+)`?"
    r"(?P<direction>\s+(?:ASC|DESC))?(?:\s+NULLS\s+\w+)?(?=\s*\))",
    re.IGNORECASE,
)
# Flink refuses these where a row may be taken back, but cannot look for them in a plan with our functions.
_VOLATILE = re.compile(
    r"\b(?:NOW|CURRENT_ROW_TIMESTAMP|PROCTIME|UNIX_TIMESTAMP|RAND|RAND_INTEGER|UUID)\s*\("
    r"|(?<![\w`'])(?:CURRENT_(?:TIMESTAMP|DATE|TIME)|LOCALTIME|LOCALTIMESTAMP)\b",
    re.IGNORECASE,
)
_AS_OF = re.compile(r"(\bSYSTEM_TIME\s+AS\s+OF\s+(?:`?\w+`?\.)?)`?\w+`?", re.IGNORECASE)
_COMPARES_ROWS = re.compile(r"\b(?:DISTINCT|UNION|EXCEPT|INTERSECT|NATURAL)\b", re.IGNORECASE)


def readings(
    settings: StreamSettings, inputs: Sequence[Input], tables: Mapping[str, Input], plan: Plan
) -> list[tuple[Input, ...]]:
    """The best first. Flink may refuse any but the last, as when a query calls NOW() and so cannot take a row back.

    `tables` are the inputs as they would be with `as: table`, by name.
    """
    sql = settings.sql or ""
    as_events = tuple(_in_order(each, sql, plan) for each in inputs)
    followed = tuple(
        _followed(each, tables[each.name], sql) if each.name in settings.to_follow and _can_follow(each, plan) else each
        for each in as_events
    )
    ways = [way for each in (followed, as_events) for way in (_fine(each, sql, plan), _ranked(each, sql), each)]
    ways = [way for way in ways if way]
    if _VOLATILE.search(sql):  # the first plan has shown only the last way to be safe
        ways = [way for way in ways if way == as_events or not any(each.sorted or each.role == "rows" for each in way)]
    return list(dict.fromkeys(ways))


def with_ties_broken(sql: str, inputs: Sequence[Input]) -> str:
    """Rows that a ROW_NUMBER over a time finds equal go in commit order, and AS OF goes by the full time."""
    if any(each.fine for each in inputs):
        sql = _AS_OF.sub(lambda found: f"{found[1]}`{TIME}`", sql)
    times = {name for each in inputs if each.ordered for name in _times(each)}
    return _RANK.sub(
        lambda rank: (
            rank[0] + f", {rank['table'] or ''}`{VERSION}`{rank['direction'] or ''}" * (rank["column"] in times)
        ),
        sql,
    )


def unbroken_ties(sql: str, inputs: Sequence[Input]) -> list[str]:
    """The time columns of those ROW_NUMBERs that `with_ties_broken` could do nothing for."""
    times = {name for each in inputs if not (each.ordered or each.sorted) for name in _times(each)}
    times -= {name for each in inputs if each.ordered or each.sorted for name in _times(each)}
    return [rank["column"] for rank in _RANK.finditer(sql) if rank["column"] in times]


def is_built_from(blueprint: Blueprint, settings: StreamSettings) -> bool:
    """Writing `as: events`, or leaving it out, takes no rebuild where the query cannot follow that input anyway."""
    if blueprint.definition == settings.definition:
        return True
    if blueprint.logic != settings.logic or settings.window:
        return False
    plan, edited = open_plan(blueprint.plan), set(blueprint.to_follow) ^ set(settings.to_follow)
    return not any(each.role != "events" or _can_follow(each, plan) for each in blueprint.inputs if each.name in edited)


def _can_follow(source: Input, plan: Plan) -> bool:
    return plan.can_retract(staged_table(source.name))


def _in_order(source: Input, sql: str, plan: Plan) -> Input:
    if source.role != "events":
        return source
    table = staged_table(source.name)
    if not plan.waits_on(table):
        return replace(source, exact=True)
    return replace(source, sorted=bool(plan.kinds_after(table) & _ORDERING or _ORDERING_AGGREGATE.search(sql)))


def _followed(source: Input, table: Input, sql: str) -> Input:
    """Only the plainer way lets Flink know the table's key."""
    assert source.clock
    derived = source.clock.sent or source.clock.kind != "column"
    if derived and may_use(sql, source.clock.column):
        return replace(source, role="rows", exact=True, sorted=False)
    return table


def _fine(inputs: tuple[Input, ...], sql: str, plan: Plan) -> tuple[Input, ...]:
    """Empty unless temporal joins are all that go by time. They only compare times, so any unit will do."""
    if plan.waiting_kinds != {"temporal-join"} or _COMPARES_ROWS.search(sql):
        return ()
    return tuple(
        replace(each, exact=True, fine=True) if each.role in ("events", "versions") else each for each in inputs
    )


def _ranked(inputs: tuple[Input, ...], sql: str) -> tuple[Input, ...]:
    """With the version as a column, which `SELECT *` passes on. So the query must compare no whole rows."""
    columns = set() if _COMPARES_ROWS.search(sql) else {rank["column"] for rank in _RANK.finditer(sql)}
    return tuple(_with_version(each) if columns & _times(each) else each for each in inputs)


def _with_version(source: Input) -> Input:
    if source.role == "table":
        clock = Clock("commit", UNUSED_TIME, 0)
        return replace(source, role="rows", exact=True, ordered=True, clock=clock, gate_only=(clock.column,))
    return replace(source, ordered=source.exact)


def _times(source: Input) -> set[str]:
    return {each.name for each in source.schema.columns if each.type.kind in ("date", "timestamp", "timestamptz")}
