"""Ties a stream's inputs to their columns, and decides how the query reads each."""

import re
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from cdc.errors import ConfigError, KeyPath
from cdc.schema import Schema
from cdc.settings import did_you_mean
from cdc_flink.build import CompiledStream, InputClock, Role, StreamInput
from cdc_flink.event_time import WindowCalendar
from cdc_flink.plan import FlinkPlan, open_plan
from cdc_flink.settings import InputSettings, StreamSettings, TimeColumn
from cdc_flink.sql_tables import MICROS, TIME, VERSION, declared_digits, flink_type, literal, staged_table
from cdc_flink.sql_windows import milliseconds

# JOINED: Ties a stream's inputs to their topics' columns.

_ALL_COLUMNS = re.compile(r"(?:\bSELECT|\bDISTINCT|\bALL|[,./])\s*\*|\bNATURAL\b", re.IGNORECASE)
_ORDERING = re.compile(
    rf"first_value|last_value|listagg|array_?agg|{re.escape(MICROS)}|{re.escape(VERSION)}", re.IGNORECASE
)


class StreamConfigError(ConfigError):
    """In a stream's settings. `at` leads from the stream to the key at fault."""

    def __init__(self, at: KeyPath, problem: str, remedy: str = "") -> None:
        super().__init__(problem, remedy)
        self.at = at


def place_of(settings: StreamSettings, input_name: str) -> KeyPath:
    return ("inputs", input_name) if settings.sql else ()


def bind_input(
    settings: StreamSettings, name: str, connector: str, schema: Schema, from_stream: bool, as_table: bool = False
) -> StreamInput:
    given, at = settings.all_inputs[name], place_of(settings, name)
    text = settings.sql or "\n".join(settings.compute.values())
    role = "table" if as_table else _role(given, name, settings.sql)
    clock = None if role == "table" else _clock(given, schema, (*at, "time"))
    require_columns(settings.by, [each.name for each in schema.columns], ("by",))
    of_clock = [each for each in (clock.column, clock.sent, clock.received) if each] if clock else []
    needed = {*settings.by, *of_clock, *(schema.key if role != "events" else ())}
    # A column that is not used can hold any value, and can be changed or dropped.
    used = tuple(each for each in schema.columns if each.name in needed or may_use(text, each.name))
    labels = tuple(label for each in used for label in each.labels or () if literal(label) in text)
    source = StreamInput(name, connector, role, replace(schema, columns=used), clock, from_stream, labels)
    if not settings.window:
        return source
    calendar = WindowCalendar.of(settings.window)
    return replace(
        source,
        role="rows" if settings.follows else role,
        calendar=calendar if calendar and (settings.follows or not calendar.is_plain) else None,
        exact=True,
        ordered=bool(_ORDERING.search(text)),
        as_text=tuple(
            each.name
            for each in used
            if each.type.kind == "decimal" and not declared_digits(each.type) and may_use(text, each.name)
        ),
        gate_only=tuple(each for each in of_clock if each not in settings.by and not may_use(text, each)),
    )


def schema_changes(source: StreamInput, other: Schema, exactly: bool) -> list[str]:
    """What rows of another shape lack of the columns that are used. Unless `exactly`, decimals' digits may differ."""

    def types(schema: Schema) -> dict[str, str]:
        names = {each.name: f"{each.type.kind == 'json'} {flink_type(each.type)}" for each in schema.columns}
        return names if exactly else {name: re.sub(r"DECIMAL\(.*?\)", "", kind) for name, kind in names.items()}

    ours, theirs = source.schema, types(other)
    changed = [f"the column '{name}'" for name, kind in types(ours).items() if theirs.get(name) != kind]
    return changed + _renamed_labels(source, other) + ["the key"] * (other.key_since != ours.key_since)


def _renamed_labels(source: StreamInput, other: Schema) -> list[str]:
    """Rows from before a label was only added are as good as any."""
    theirs = {each.name: set(each.labels or ()) for each in other.columns}
    return [
        f"the label '{label}' of {column.name}"
        for column in source.schema.columns
        if column.labels and theirs.get(column.name, set()).difference(column.labels)
        for label in column.labels
        if label in source.labels and label not in theirs[column.name]
    ]


def require_columns(wanted: Iterable[str], known: list[str], at: KeyPath) -> None:
    for name in wanted:
        if name not in known:
            raise StreamConfigError(at, f"there is no column '{name}'.", did_you_mean(name, known))


def may_use(text: str, column: str) -> bool:
    word = re.escape(column.replace("`", "``"))
    return bool(_ALL_COLUMNS.search(text) or re.search(rf"(?<!\w){word}(?!\w)", text, re.IGNORECASE))


def _role(given: InputSettings, name: str, sql: str | None) -> Role:
    if given.form != "table" or sql is None:
        return "events"
    return "versions" if re.search(rf"(?<!\w){re.escape(name)}`?\s+(?i:FOR\s+SYSTEM_TIME)", sql) else "table"


def _clock(given: InputSettings, schema: Schema, at: KeyPath) -> InputClock:
    names, time, delay = [each.name for each in schema.columns], given.time, milliseconds(given.watermark)
    if not isinstance(time, TimeColumn):
        if (column := f"{time}_time") in names:
            raise StreamConfigError(
                at, f"{time} time is given as '{column}', and the table has such a column.", "Name a column."
            )
        return InputClock(time, column, delay)
    for name in filter(None, (time.column, time.sent, time.received)):
        require_columns([name], names, at)
        if (found := schema.type_of(name)).kind not in ("timestamp", "timestamptz"):
            raise StreamConfigError(
                at, f"the column '{name}' is of type {found.name}.", "Name a timestamp or timestamptz column."
            )
    return InputClock("column", time.column, delay, time.sent, time.received)


# JOINED: Decides how a query in SQL reads each input, by what Flink's plan does with it as events.

UNUSED_TIME = "$commit"  # of a table that has a clock only so as to have versions

# These take the events of one millisecond as they come.
_ORDERING_NODES = {"deduplicate", "match", "over-aggregate", "temporal-sort", "window-deduplicate"}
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


def input_choices(
    settings: StreamSettings, inputs: Sequence[StreamInput], tables: Mapping[str, StreamInput], plan: FlinkPlan
) -> list[tuple[StreamInput, ...]]:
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


def with_ties_broken(sql: str, inputs: Sequence[StreamInput]) -> str:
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


def unbroken_ties(sql: str, inputs: Sequence[StreamInput]) -> list[str]:
    """The time columns of those ROW_NUMBERs that `with_ties_broken` could do nothing for."""
    times = {name for each in inputs if not (each.ordered or each.sorted) for name in _times(each)}
    times -= {name for each in inputs if each.ordered or each.sorted for name in _times(each)}
    return [rank["column"] for rank in _RANK.finditer(sql) if rank["column"] in times]


def is_built_from(blueprint: CompiledStream, settings: StreamSettings) -> bool:
    """Writing `as: events`, or leaving it out, takes no rebuild where the query cannot follow that input anyway."""
    if blueprint.definition == settings.definition:
        return True
    if blueprint.logic != settings.logic or settings.window:
        return False
    plan, edited = open_plan(blueprint.plan), set(blueprint.to_follow) ^ set(settings.to_follow)
    return not any(each.role != "events" or _can_follow(each, plan) for each in blueprint.inputs if each.name in edited)


def _can_follow(source: StreamInput, plan: FlinkPlan) -> bool:
    return plan.can_retract(staged_table(source.name))


def _in_order(source: StreamInput, sql: str, plan: FlinkPlan) -> StreamInput:
    if source.role != "events":
        return source
    table = staged_table(source.name)
    if not plan.waits_on(table):
        return replace(source, exact=True)
    return replace(source, sorted=bool(plan.kinds_after(table) & _ORDERING_NODES or _ORDERING_AGGREGATE.search(sql)))


def _followed(source: StreamInput, table: StreamInput, sql: str) -> StreamInput:
    """Only the plainer way lets Flink know the table's key."""
    assert source.clock
    derived = source.clock.sent or source.clock.kind != "column"
    if derived and may_use(sql, source.clock.column):
        return replace(source, role="rows", exact=True, sorted=False)
    return table


def _fine(inputs: tuple[StreamInput, ...], sql: str, plan: FlinkPlan) -> tuple[StreamInput, ...]:
    """Empty unless temporal joins are all that go by time. They only compare times, so any unit will do."""
    if plan.waiting_kinds != {"temporal-join"} or _COMPARES_ROWS.search(sql):
        return ()
    return tuple(
        replace(each, exact=True, fine=True) if each.role in ("events", "versions") else each for each in inputs
    )


def _ranked(inputs: tuple[StreamInput, ...], sql: str) -> tuple[StreamInput, ...]:
    """With the version as a column, which `SELECT *` passes on. So the query must compare no whole rows."""
    columns = set() if _COMPARES_ROWS.search(sql) else {rank["column"] for rank in _RANK.finditer(sql)}
    return tuple(_with_version(each) if columns & _times(each) else each for each in inputs)


def _with_version(source: StreamInput) -> StreamInput:
    if source.role == "table":
        clock = InputClock("commit", UNUSED_TIME, 0)
        return replace(source, role="rows", exact=True, ordered=True, clock=clock, gate_only=(clock.column,))
    return replace(source, ordered=source.exact)


def _times(source: StreamInput) -> set[str]:
    return {each.name for each in source.schema.columns if each.type.kind in ("date", "timestamp", "timestamptz")}
