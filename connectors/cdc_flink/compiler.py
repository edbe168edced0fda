"""Compiles a stream's settings with Flink's planner, and ties each mistake to its YAML key."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from msgspec.structs import replace

from cdc import Column, ConfigError, Schema
from cdc.stream import Stream
from cdc_flink.build import CompiledStream, StreamInput
from cdc_flink.context import StreamContext
from cdc_flink.event_time import WindowCalendar
from cdc_flink.inputs import SettingError, bind_input, input_choices, is_built_from, place_of, require_columns
from cdc_flink.jvm import FlinkError, Jvm, running_jvm
from cdc_flink.plan import FlinkPlan, edit_plan, open_plan
from cdc_flink.planner import FlinkPlanner, parse_query
from cdc_flink.settings import StreamSettings, milliseconds
from cdc_flink.sql.compute import ComputeRewriter
from cdc_flink.sql.review import review
from cdc_flink.sql.rewrites import with_exact_float_sums, with_nulls_as_in_postgres, with_ties_broken
from cdc_flink.sql.windows import FINAL, WindowQuery
from cdc_flink.tables import ALL_FUNCTIONS, BOUNDS, MICROS, TIME, VERSION, TableDdl, insert

LOCAL_TIME = "CAST(CONVERT_TZ(DATE_FORMAT(created_at, 'yyyy-MM-dd HH:mm:ss'), 'UTC', 'Europe/Berlin') AS TIMESTAMP)"
_DAILY = "`window: {tumbling: 1d, timezone: Europe/Berlin}`"
_USE_A_WINDOW = (
    f"Use a stream with {_DAILY}, which follows its table.\nIn SQL, GROUP BY FLOOR(created_at TO DAY) does too."
)
_USE_EVENTS = "Give that input a `time`, and leave `as` out: a later change to a row is then reported, and not applied."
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

_LINE = re.compile(r"line (\d+), column \d+")
_WHERE = re.compile(r"(?:From|At) line \d+, column \d+(?: to line \d+, column \d+)?: | at line \d+, column \d+")
# A window's rows are added up together, and no later than at the next checkpoint.
_IN_BATCHES = {
    "table.exec.mini-batch.enabled": "true",
    "table.exec.mini-batch.allow-latency": "1 s",
    "table.exec.mini-batch.size": "20000",
}
_TEXT_KINDS = ("label", "time", "interval", "json")  # all are strings to Flink


def compile_stream(
    context: StreamContext, schemas: Mapping[str, Schema], earlier: Mapping[str, CompiledStream] | None = None
) -> CompiledStream:
    """Raises `SettingError`. `schemas` are by topic, as are `earlier` streams that differ from their builds."""
    with running_jvm() as jvm:
        compiled = _compile(jvm, context, schemas)
    for each in compiled.inputs:
        if each.from_stream and each.role == "events":
            upstream = context.upstreams[each.name]
            if known := (earlier or {}).get(upstream.topic):
                require_final_events(context, each.name, known)
            elif build := context.build(upstream):
                require_final_events(context, each.name, build.compiled)
    return compiled


def _compile(jvm: Jvm, context: StreamContext, schemas: Mapping[str, Schema]) -> CompiledStream:
    """Only a plan shows whether a query handles retractions. So SQL is planned with events first, and then again."""

    def bound(as_table: bool) -> Iterator[StreamInput]:
        for name, (connector, topic) in context.upstreams.items():
            yield bind_input(settings, name, connector.name, schemas[topic], isinstance(connector, Stream), as_table)

    settings = context.settings
    plan_with = partial(_Planning, jvm, settings, context.tables("trial"))
    review(context, as_written := list(bound(False)))
    _require_free_names(settings)
    first = plan_with(as_written)
    if settings.window:
        return first.finish()
    tables = {each.name: each for each in bound(True)}
    *better, plainest = input_choices(settings, first.compiled, tables, parse_query(jvm, settings.query))
    for inputs in better:
        with suppress(SettingError):
            return plan_with(inputs).finish()
    return (first if plainest == first.compiled.inputs else plan_with(plainest)).finish()


class _Planning:
    """One pass of Flink's planner over a stream, with its inputs read in one way."""

    def __init__(self, jvm: Jvm, settings: StreamSettings, tables: TableDdl, inputs: Sequence[StreamInput]) -> None:
        self._jvm, self._settings, self._inputs = jvm, settings, inputs
        self._planner = planner = FlinkPlanner(jvm, _options(settings, inputs))
        query, key = query_of(jvm, settings, inputs), settings.key or WindowQuery(settings, inputs[0]).key
        try:
            planner.declare([*ALL_FUNCTIONS, *(statement for each in inputs for statement in tables.input(each))])
            columns = _inherit_kinds(planner.columns_of(query), inputs)
        except (FlinkError, ConfigError) as error:
            raise (self._in_sql if settings.sql else self._in_window)(error.problem) from None
        columns = tuple(each for each in columns if not each.name.startswith((MICROS, VERSION, TIME)))  # of SELECT *
        require_columns(key, [each.name for each in columns], ("key",))
        with self._refusals():
            planner.declare([tables.output(columns, key)])
            self._unedited = planner.compile(insert(query, columns, key, inputs[0]))
        plan, calendar = open_plan(self._unedited), settings.window and WindowCalendar.of(settings.window)
        _require_proper_use(settings, inputs, plan)
        self.compiled = CompiledStream(
            definition=settings.definition,
            inputs=tuple(inputs),
            columns=columns,
            key=key,
            plan=edit_plan(self._unedited, query),
            uses_watermark=bool(plan.waiting_kinds),
            updating=plan.updating or settings.provisional,
            provisional=settings.provisional,
            hop_ms=calendar.step if calendar and not inputs[0].calendar else 0,
            lateness_ms=milliseconds(settings.lateness),
            drops=settings.late == "drop",
        )

    def finish(self) -> CompiledStream:
        """Generating code is slow, so it is done only for the plan that is to run."""
        with self._refusals():
            self._planner.generate_code(self._unedited)
        return self.compiled

    @contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except FlinkError as error:
            if self._settings.sql:
                raise self._in_sql(error.problem) from None
            remedy = _advice(" ".join(self._settings.compute.values()))
            raise SettingError(("compute",), _plain(error.problem), remedy) from None

    def _in_sql(self, message: str) -> SettingError:
        sql, tables = self._settings.sql or "", [each.name for each in self._inputs if each.role == "table"]
        if tables and (found := _NEEDS_EVENTS.search(code := _code(sql))) and _ABOUT_TIME.search(message):
            name, line = found[0].rstrip("( \n").upper(), code.count("\n", 0, found.start())
            problem = f"{name} takes no retractions, so it cannot read {' or '.join(tables)}, which is `as: table`."
            return SettingError(("sql", line), problem, _USE_A_WINDOW if name in ("TUMBLE", "HOP") else _USE_EVENTS)
        lines, found = sql.split("\n"), _LINE.search(message)
        if not found or (line := int(found[1]) - 1) >= len(lines):
            return SettingError(("sql",), _plain(message))
        remedy = f"In: {lines[line].strip()}\n{_advice(lines[line], message)}"
        return SettingError(("sql", line), _plain(message), remedy)

    def _in_window(self, message: str) -> SettingError:
        """Tries each entry of `compute` alone, to find the one at fault."""
        settings, source = self._settings, self._inputs[0]
        for name, expression in _aggregates(self._jvm, settings, source).items():
            try:
                self._planner.columns_of(WindowQuery(settings, source).text({name: expression}))
            except (FlinkError, ConfigError) as own:
                instead = _advice(settings.compute[name], own.problem)
                remedy = f"It must be an aggregate in Flink SQL, such as sum(amount).\n{instead}"
                return SettingError(("compute", name), _plain(own.problem), remedy)
        return SettingError(("window",), _plain(message))


def query_of(jvm: Jvm, settings: StreamSettings, inputs: Sequence[StreamInput]) -> str:
    if settings.sql:
        return with_nulls_as_in_postgres(with_ties_broken(with_exact_float_sums(jvm, settings.query, inputs), inputs))
    return WindowQuery(settings, inputs[0]).text(_aggregates(jvm, settings, inputs[0]))


def _aggregates(jvm: Jvm, settings: StreamSettings, source: StreamInput) -> dict[str, str]:
    """Rewrites each entry of `compute` for Flink."""
    rewriter = ComputeRewriter(jvm, source, sliding=bool(settings.window and settings.window.sliding))
    return {name: rewriter.rewrite(expression) for name, expression in settings.compute.items()}


def require_final_events(context: StreamContext, input_name: str, upstream: CompiledStream | None) -> None:
    """Refuses to read, as events, a stream whose results can change."""
    given = context.settings.all_inputs[input_name]
    if upstream and upstream.updating:
        problem = f"the results of {given.source} can change, and as events only the first of each would count."
        remedy = "Read it with `as: table`, in a query that supports retractions."
        if upstream.follows:
            remedy += f" Or give {given.source} `late: dead_letter`, so that its windows close."
        elif upstream.to_follow:
            remedy += f" Or write `as: events` on the inputs of {given.source}, if their rows never change."
        raise SettingError((*place_of(context.settings, input_name), "from"), problem, remedy)


def reads_as_events(context: StreamContext, input_name: str) -> bool:
    """Whether an input is read as events, as far as that is known without compiling."""
    if (build := context.build()) and is_built_from(build.compiled, context.settings):
        return any(each.name == input_name and each.role == "events" for each in build.compiled.inputs)
    return input_name not in context.settings.to_follow and context.settings.all_inputs[input_name].form != "table"


def _options(settings: StreamSettings, inputs: Sequence[StreamInput]) -> dict[str, str]:
    if settings.window:  # the materializer would keep every window forever, and their changes are in order without it
        return {"table.exec.sink.upsert-materialize": "NONE", **(_IN_BATCHES if settings.follows else {})}
    checkable = not any(each.presorted or each.role == "rows" for each in inputs)  # see `input_choices` for the others
    return {
        "table.exec.state.ttl": f"{milliseconds(settings.state_ttl) if settings.state_ttl else 0} ms",
        # A retraction that differs from its row, as with NOW(), would leave that row behind.
        "table.optimizer.non-deterministic-update.strategy": "TRY_RESOLVE" if checkable else "IGNORE",
    }


def _require_free_names(settings: StreamSettings) -> None:
    added = [*BOUNDS, *[FINAL] * (settings.provisional or settings.follows)]
    for name in settings.by:
        if name in added or settings.by.count(name) > 1:
            raise SettingError(("by",), f"each row would have two columns called '{name}'.")
    for name in settings.compute:
        if name in (*added, *settings.by):
            raise SettingError(("compute", name), f"each row already has a column '{name}'.", "Choose another name.")
    if len(set(settings.key)) < len(settings.key):
        raise SettingError(("key",), "a column is named twice.")


def _require_proper_use(settings: StreamSettings, inputs: Sequence[StreamInput], plan: FlinkPlan) -> None:
    for each in inputs:
        readers, at = plan.readers_of(each), place_of(settings, each.name)
        if not readers:
            raise SettingError(at, "the query does not read this input.", "Remove it.")
        if each.role == "versions" and readers != {"temporal-join"}:
            problem = "the query reads this table both FOR SYSTEM_TIME and as it is now."
            raise SettingError(at, problem, "List it twice under `inputs`, with two names.")


def _inherit_kinds(columns: Sequence[Column], inputs: Sequence[StreamInput]) -> tuple[Column, ...]:
    """A string that has an input column's name is assumed to be that column."""
    kinds = {c.name: c.type.kind for each in inputs for c in each.schema.columns if c.type.kind in _TEXT_KINDS}
    return tuple(
        replace(each, type=replace(each.type, kind=kinds.get(each.name, "text"))) if each.type.kind == "text" else each
        for each in columns
    )


def _advice(sql: str, message: str = "") -> str:
    """What to write instead. `sql` is the line or the expression that Flink's `message` is about."""
    for habit, remedy in _POSTGRES_HABITS.items():
        if re.search(habit, _code(sql), re.IGNORECASE):
            return remedy
    if found := _MISPLACED_WORD.search(message):
        return f"If {found[found.lastindex or 0]} is a name, put it in backticks."
    # Flink may take a name for its own keyword, and stumble only on what follows.
    return "A name that is a reserved word, such as value, needs backticks." if "Encountered" in message else ""


def _code(sql: str) -> str:
    return _STRINGS_AND_COMMENTS.sub(lambda found: found[1] or "\n" * found[0].count("\n"), sql)


def _plain(message: str) -> str:
    """Strips from Flink's message its position, which is not the file's, and any pages of tokens or plan."""
    return _WHERE.sub("", re.split(r"\s*Was expecting|\n\n", message)[0]).strip().removesuffix(".") + "."
