"""From a stream's settings to its blueprint, by way of Flink's planner. Each mistake is tied to its YAML key."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from cdc.config.streams import StreamSettings
from cdc.errors import ConfigError
from cdc.schema import Column
from cdc.streams.advice import advice, table_without_events
from cdc.streams.blueprint import Blueprint, Input
from cdc.streams.calendar import Calendar
from cdc.streams.compute import aggregates_of
from cdc.streams.flink import functions
from cdc.streams.flink.frames import frames_by_rows
from cdc.streams.flink.jvm import FlinkError, running_jvm
from cdc.streams.flink.plan import Plan, open_plan
from cdc.streams.flink.planner import Planner
from cdc.streams.flink.top_n import with_own_top_n
from cdc.streams.inputs import Mistake, place_of, require_columns
from cdc.streams.roles import with_ties_broken
from cdc.streams.rounding import with_exact_float_sums
from cdc.streams.sorting import with_nulls_as_in_postgres
from cdc.streams.tables import BOUNDS, MICROS, TIME, VERSION, Tables, insert, staged_table
from cdc.streams.windows import FINAL, WindowQuery, milliseconds

_LINE = re.compile(r"line (\d+), column \d+")
_WHERE = re.compile(r"(?:From|At) line \d+, column \d+(?: to line \d+, column \d+)?: | at line \d+, column \d+")
# A window's rows are added up together, and no later than at the next checkpoint.
_IN_BATCHES = {
    "table.exec.mini-batch.enabled": "true",
    "table.exec.mini-batch.allow-latency": "1 s",
    "table.exec.mini-batch.size": "20000",
}
_TEXT_KINDS = ("label", "time", "interval", "json")  # all are strings to Flink


def query_of(settings: StreamSettings, inputs: Sequence[Input]) -> str:
    if settings.sql:
        sql = with_exact_float_sums(settings.query, inputs)
        return with_nulls_as_in_postgres(with_ties_broken(sql, inputs))
    return WindowQuery(settings, inputs[0]).text(aggregates_of(settings, inputs[0]))


def compile_stream(settings: StreamSettings, inputs: Sequence[Input], tables: Tables) -> Blueprint:
    """Raises `Mistake`."""
    _require_free_names(settings)
    key = settings.key or WindowQuery(settings, inputs[0]).key
    query = query_of(settings, inputs)
    with running_jvm() as jvm:
        planner = Planner(jvm, _options(settings, inputs))
        try:
            planner.declare([*functions.ALL, *(statement for each in inputs for statement in tables.input(each))])
            columns = _inherit_kinds(planner.columns_of(query), inputs)
        except (FlinkError, ConfigError) as error:
            if settings.sql:
                raise _in_sql(settings.sql, inputs, error.problem) from None
            raise _in_window(settings, inputs, planner, error) from None
        columns = tuple(each for each in columns if not each.name.startswith((MICROS, VERSION, TIME)))  # of SELECT *
        require_columns(key, [each.name for each in columns], ("key",))
        try:
            planner.declare([tables.output(columns, key)])
            text = frames_by_rows(planner.compile(insert(query, columns, key, inputs[0])), query)
        except FlinkError as error:
            if settings.sql:
                raise _in_sql(settings.sql, inputs, error.problem) from None
            raise Mistake(("compute",), _plain(error.problem), advice(" ".join(settings.compute.values()))) from None
    plan, window = open_plan(text), settings.window
    _require_proper_use(settings, inputs, plan)
    calendar = window and Calendar.of(window)
    return Blueprint(
        definition=settings.definition,
        inputs=tuple(inputs),
        columns=columns,
        key=key,
        plan=with_own_top_n(text),
        timed=plan.timed,
        updating=plan.updating or settings.provisional,
        provisional=settings.provisional,
        hop_ms=calendar.step if calendar and not inputs[0].calendar else 0,
        lateness_ms=milliseconds(settings.lateness),
        drops=settings.late == "drop",
    )


def _options(settings: StreamSettings, inputs: Sequence[Input]) -> dict[str, str]:
    if settings.window:  # the materializer would keep every window for good, and their changes are in order without it
        return {"table.exec.sink.upsert-materialize": "NONE", **(_IN_BATCHES if settings.follows else {})}
    checkable = not any(each.sorted or each.role == "rows" for each in inputs)  # `roles.py` sees to the others
    return {
        "table.exec.state.ttl": f"{milliseconds(settings.state_ttl) if settings.state_ttl else 0} ms",
        # A retraction that differs from its row, as with NOW(), would leave that row behind.
        "table.optimizer.non-deterministic-update.strategy": "TRY_RESOLVE" if checkable else "IGNORE",
    }


def _require_free_names(settings: StreamSettings) -> None:
    added = [*BOUNDS, *[FINAL] * (settings.provisional or settings.follows)]
    for name in settings.by:
        if name in added or settings.by.count(name) > 1:
            raise Mistake(("by",), f"each row would have two columns called '{name}'.")
    for name in settings.compute:
        if name in (*added, *settings.by):
            raise Mistake(("compute", name), f"each row already has a column '{name}'.", "Choose another name.")
    if len(set(settings.key)) < len(settings.key):
        raise Mistake(("key",), "a column is named twice.")


def _require_proper_use(settings: StreamSettings, inputs: Sequence[Input], plan: Plan) -> None:
    for each in inputs:
        readers, at = plan.readers_of(staged_table(each.name)), place_of(settings, each.name)
        if not readers:
            raise Mistake(at, "the query does not read this input.", "Remove it.")
        if each.role == "versions" and readers != {"temporal-join"}:
            problem = "the query reads this table both FOR SYSTEM_TIME and as it is now."
            raise Mistake(at, problem, "List it twice under `inputs`, with two names.")


def _inherit_kinds(columns: Sequence[Column], inputs: Sequence[Input]) -> tuple[Column, ...]:
    """A string that has an input column's name is taken to be that column."""
    kinds = {c.name: c.type.kind for each in inputs for c in each.schema.columns if c.type.kind in _TEXT_KINDS}
    return tuple(
        replace(each, type=replace(each.type, kind=kinds[each.name]))
        if each.type.kind == "text" and each.name in kinds
        else each
        for each in columns
    )


def _in_sql(sql: str, inputs: Sequence[Input], message: str) -> Mistake:
    if over_table := table_without_events(sql, inputs, message):
        return Mistake(("sql", over_table[0]), *over_table[1:])
    lines, found = sql.split("\n"), _LINE.search(message)
    if not found or int(found[1]) > len(lines):
        return Mistake(("sql",), _plain(message))
    number = int(found[1]) - 1
    return Mistake(("sql", number), _plain(message), f"In: {lines[number].strip()}\n{advice(lines[number], message)}")


def _in_window(settings: StreamSettings, inputs: Sequence[Input], planner: Planner, error: Exception) -> Mistake:
    query = WindowQuery(settings, inputs[0])
    for name, expression in aggregates_of(settings, inputs[0]).items():
        try:
            planner.columns_of(query.text({name: expression}))
        except (FlinkError, ConfigError) as own:
            instead = advice(settings.compute[name], own.problem)
            remedy = f"It must be an aggregate in Flink SQL, such as sum(amount).\n{instead}"
            return Mistake(("compute", name), _plain(own.problem), remedy)
    return Mistake(("window",), _plain(str(error)))


def _plain(message: str) -> str:
    """Without the position, which is not the file's, and the pages of tokens or of plan that may follow."""
    return _WHERE.sub("", re.split(r"\s*Was expecting|\n\n", message)[0]).strip().removesuffix(".") + "."
