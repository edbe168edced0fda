"""Compiles a stream's settings with Flink's planner, and ties each mistake to its YAML key."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from cdc.errors import ConfigError
from cdc.kafka.checkpoint import TopicCheckpoint
from cdc.schema import Column, Schema
from cdc.stream import Upstream
from cdc_flink import sql_tables
from cdc_flink.build import CompiledStream, StreamInput, StreamNames, open_build
from cdc_flink.context import StreamContext
from cdc_flink.event_time import WindowCalendar
from cdc_flink.inputs import (
    StreamConfigError,
    bind_input,
    input_choices,
    is_built_from,
    place_of,
    require_columns,
    with_ties_broken,
)
from cdc_flink.jvm import FlinkError, running_jvm
from cdc_flink.plan import FlinkPlan, frames_by_rows, open_plan, with_own_top_n
from cdc_flink.planner import FlinkPlanner
from cdc_flink.settings import StreamSettings
from cdc_flink.sql_review import review, with_exact_float_sums
from cdc_flink.sql_rewrites import with_nulls_as_in_postgres
from cdc_flink.sql_tables import BOUNDS, MICROS, TIME, VERSION, TableDdl, insert, staged_table
from cdc_flink.sql_windows import FINAL, WindowQuery, aggregates_of, milliseconds

# JOINED: What to write instead, where Flink refuses a query.

LOCAL_TIME = "CAST(CONVERT_TZ(DATE_FORMAT(created_at, 'yyyy-MM-dd HH:mm:ss'), 'UTC', 'Europe/Berlin') AS TIMESTAMP)"
_DAILY = "`window: {tumbling: 1d, timezone: Europe/Berlin}`"
_POSTGRES_HABITS = {
    r"\bAT\s+TIME\s+ZONE\b|\bTIMEZONE\s*\(": (
        f"Flink has no AT TIME ZONE. For a zone's days use {_DAILY}, which follows its table.\n"
        f"In SQL, write {LOCAL_TIME}."
    ),
    r"\bDATE_TRUNC\s*\(": (
        f"Flink has no date_trunc. For days, weeks or months use a window, such as {_DAILY}.\n"
        "In SQL, write FLOOR(created_at TO DAY), which goes by UTC."
    ),
    r"::": "Flink has no `::`. Write CAST(x AS DATE), CAST(x AS STRING) or CAST(x AS DECIMAL(38, 18)).",
    r"\bINTERVAL\s+'\d+\s*[a-z]": "Write an interval as INTERVAL '7' DAY.",
    r"_AGG\s*\(.*\bORDER\s+BY|\bWITHIN\s+GROUP": "Leave ORDER BY out: events come in the order of their time.",
    r"\bSTRING_AGG\s*\(": "Write LISTAGG for string_agg.",
    r"\bTO_CHAR\s*\(": "For to_char, write DATE_FORMAT(created_at, 'yyyy-MM-dd').",
    r"\bILIKE\b": "For ILIKE, write LOWER(x) LIKE 'a%'.",
    r"->>?": "For -> and ->>, write JSON_VALUE(x, '$.name').",
}
_STRINGS_AND_COMMENTS = re.compile(r"(?i)(\bINTERVAL\s+'[^']*')|'[^']*'|`[^`]*`|--.*")
_MISPLACED_WORD = re.compile(r"""Encountered "(?:\. )?(\w+)"|keyword '(\w+)'""")
_NEEDS_EVENTS = re.compile(r"(?i)\b(?:TUMBLE|HOP|CUMULATE|SESSION|MATCH_RECOGNIZE)\s*\(")
_ABOUT_TIME = re.compile(r"(?i)time attribute|rowtime|timecol|consuming update|(?:commit|processing)_time")


def advice(sql: str, message: str = "") -> str:
    """`sql` is the line or the expression that Flink's `message` is about."""
    for habit, remedy in _POSTGRES_HABITS.items():
        if re.search(habit, _code(sql), re.IGNORECASE):
            return remedy
    found = _MISPLACED_WORD.search(message)
    return f"If {found[found.lastindex or 0]} is a name, put it in backticks." if found else ""


def table_without_events(sql: str, inputs: Sequence[StreamInput], message: str) -> tuple[int, str, str] | None:
    """The line, the problem and the remedy, if Flink's `message` comes of a window or a pattern over a table."""
    tables = [each.name for each in inputs if each.role == "table"]
    if not (tables and (found := _NEEDS_EVENTS.search(code := _code(sql))) and _ABOUT_TIME.search(message)):
        return None
    function = found[0].rstrip("( \n").upper()
    problem = f"{function} cannot take a row back, so it cannot read {' or '.join(tables)}, which is `as: table`."
    remedy = "Give that input a `time`, and leave `as` out: a later change to a row is then reported, and not applied."
    if function in ("TUMBLE", "HOP"):
        remedy = (
            f"Use a stream with {_DAILY}, which follows its table.\nIn SQL, GROUP BY FLOOR(created_at TO DAY) does too."
        )
    return code.count("\n", 0, found.start()), problem, remedy


def _code(sql: str) -> str:
    return _STRINGS_AND_COMMENTS.sub(lambda found: found[1] or "\n" * found[0].count("\n"), sql)


# JOINED: From a stream's settings to its blueprint, by way of Flink's planner. Each mistake is tied to its YAML key.

_LINE = re.compile(r"line (\d+), column \d+")
_WHERE = re.compile(r"(?:From|At) line \d+, column \d+(?: to line \d+, column \d+)?: | at line \d+, column \d+")
# A window's rows are added up together, and no later than at the next checkpoint.
_IN_BATCHES = {
    "table.exec.mini-batch.enabled": "true",
    "table.exec.mini-batch.allow-latency": "1 s",
    "table.exec.mini-batch.size": "20000",
}
_TEXT_KINDS = ("label", "time", "interval", "json")  # all are strings to Flink


def query_of(settings: StreamSettings, inputs: Sequence[StreamInput]) -> str:
    if settings.sql:
        sql = with_exact_float_sums(settings.query, inputs)
        return with_nulls_as_in_postgres(with_ties_broken(sql, inputs))
    return WindowQuery(settings, inputs[0]).text(aggregates_of(settings, inputs[0]))


def _compile_inputs(settings: StreamSettings, inputs: Sequence[StreamInput], tables: TableDdl) -> CompiledStream:
    """Raises `StreamConfigError`."""
    _require_free_names(settings)
    key = settings.key or WindowQuery(settings, inputs[0]).key
    query = query_of(settings, inputs)
    with running_jvm() as jvm:
        planner = FlinkPlanner(jvm, _options(settings, inputs))
        try:
            planner.declare(
                [*sql_tables.ALL_FUNCTIONS, *(statement for each in inputs for statement in tables.input(each))]
            )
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
            raise StreamConfigError(
                ("compute",), _plain(error.problem), advice(" ".join(settings.compute.values()))
            ) from None
    plan, window = open_plan(text), settings.window
    _require_proper_use(settings, inputs, plan)
    calendar = window and WindowCalendar.of(window)
    return CompiledStream(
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


def _options(settings: StreamSettings, inputs: Sequence[StreamInput]) -> dict[str, str]:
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
            raise StreamConfigError(("by",), f"each row would have two columns called '{name}'.")
    for name in settings.compute:
        if name in (*added, *settings.by):
            raise StreamConfigError(
                ("compute", name), f"each row already has a column '{name}'.", "Choose another name."
            )
    if len(set(settings.key)) < len(settings.key):
        raise StreamConfigError(("key",), "a column is named twice.")


def _require_proper_use(settings: StreamSettings, inputs: Sequence[StreamInput], plan: FlinkPlan) -> None:
    for each in inputs:
        readers, at = plan.readers_of(staged_table(each.name)), place_of(settings, each.name)
        if not readers:
            raise StreamConfigError(at, "the query does not read this input.", "Remove it.")
        if each.role == "versions" and readers != {"temporal-join"}:
            problem = "the query reads this table both FOR SYSTEM_TIME and as it is now."
            raise StreamConfigError(at, problem, "List it twice under `inputs`, with two names.")


def _inherit_kinds(columns: Sequence[Column], inputs: Sequence[StreamInput]) -> tuple[Column, ...]:
    """A string that has an input column's name is taken to be that column."""
    kinds = {c.name: c.type.kind for each in inputs for c in each.schema.columns if c.type.kind in _TEXT_KINDS}
    return tuple(
        replace(each, type=replace(each.type, kind=kinds[each.name]))
        if each.type.kind == "text" and each.name in kinds
        else each
        for each in columns
    )


def _in_sql(sql: str, inputs: Sequence[StreamInput], message: str) -> StreamConfigError:
    if over_table := table_without_events(sql, inputs, message):
        return StreamConfigError(("sql", over_table[0]), *over_table[1:])
    lines, found = sql.split("\n"), _LINE.search(message)
    if not found or int(found[1]) > len(lines):
        return StreamConfigError(("sql",), _plain(message))
    number = int(found[1]) - 1
    return StreamConfigError(
        ("sql", number), _plain(message), f"In: {lines[number].strip()}\n{advice(lines[number], message)}"
    )


def _in_window(
    settings: StreamSettings, inputs: Sequence[StreamInput], planner: FlinkPlanner, error: Exception
) -> StreamConfigError:
    query = WindowQuery(settings, inputs[0])
    for name, expression in aggregates_of(settings, inputs[0]).items():
        try:
            planner.columns_of(query.text({name: expression}))
        except (FlinkError, ConfigError) as own:
            instead = advice(settings.compute[name], own.problem)
            remedy = f"It must be an aggregate in Flink SQL, such as sum(amount).\n{instead}"
            return StreamConfigError(("compute", name), _plain(own.problem), remedy)
    return StreamConfigError(("window",), _plain(str(error)))


def _plain(message: str) -> str:
    """Without the position, which is not the file's, and the pages of tokens or of plan that may follow."""
    return _WHERE.sub("", re.split(r"\s*Was expecting|\n\n", message)[0]).strip().removesuffix(".") + "."


# JOINED: Compiles a stream against the schemas that its inputs have.


def compile_stream(
    context: StreamContext, schemas: Mapping[str, Schema], earlier: Mapping[str, CompiledStream] | None = None
) -> CompiledStream:
    """`schemas` are by topic, as are the blueprints of `earlier` streams, where those are not as they were built."""
    with running_jvm():
        blueprint = _compile(context, schemas)
    for each in blueprint.inputs:
        if each.from_stream and each.role == "events":
            upstream = context.upstreams[each.name]
            require_final_events(context, each.name, (earlier or {}).get(upstream.topic) or _built(context, upstream))
    return blueprint


def require_final_events(context: StreamContext, input_name: str, upstream: CompiledStream | None) -> None:
    """For an input that is read as events."""
    given = context.settings.all_inputs[input_name]
    if upstream and upstream.updating:
        problem = f"the results of {given.source} can change, and as events only the first of each would count."
        remedy = "Read it with `as: table`, in a query that can take a row back."
        if upstream.follows:
            remedy += f" Or give {given.source} `late: dead_letter`, so that its windows close."
        elif upstream.to_follow:
            remedy += f" Or write `as: events` on the inputs of {given.source}, if their rows never change."
        raise StreamConfigError((*place_of(context.settings, input_name), "from"), problem, remedy)


def reads_as_events(context: StreamContext, input_name: str) -> bool:
    """As far as that can be told with no compiling."""
    record = context.record(context.names.stream, context.names.topic)
    if record and is_built_from(built := open_build(record.state).blueprint, context.settings):
        return any(each.name == input_name and each.role == "events" for each in built.inputs)
    return input_name not in context.settings.to_follow and context.settings.all_inputs[input_name].form != "table"


def input_records(context: StreamContext) -> dict[str, TopicCheckpoint | None]:
    """By topic."""
    return {each.topic: context.record(each.connector.name, each.topic) for each in context.upstreams.values()}


def settled_schemas(records: Mapping[str, TopicCheckpoint | None]) -> dict[str, Schema] | None:
    """None while a topic has yet to be filled. A build that began sooner could not tell where the snapshot ends."""
    schemas = {topic: each.schema for topic, each in records.items() if each and each.schema and not each.refresh}
    return schemas if len(schemas) == len(records) else None


def _compile(context: StreamContext, schemas: Mapping[str, Schema]) -> CompiledStream:
    def bound(as_table: bool) -> Iterator[StreamInput]:
        for name, upstream in context.upstreams.items():
            source = upstream.connector.name
            from_stream = upstream.topic == StreamNames(context.names.pipeline, source).topic
            yield bind_input(context.settings, name, source, schemas[upstream.topic], from_stream, as_table)

    settings, tables = context.settings, context.tables("trial")
    review(context, as_written := list(bound(False)))
    first = _compile_inputs(settings, as_written, tables)
    if settings.window:
        return first
    *better, plainest = input_choices(
        settings, first.inputs, {each.name: each for each in bound(True)}, open_plan(first.plan)
    )
    for inputs in better:
        with suppress(StreamConfigError):
            return _compile_inputs(settings, inputs, tables)
    return first if plainest == first.inputs else _compile_inputs(settings, plainest, tables)


def _built(context: StreamContext, upstream: Upstream) -> CompiledStream | None:
    record = context.record(upstream.connector.name, upstream.topic)
    return open_build(record.state).blueprint if record else None
