"""Ties a stream's inputs to their columns, and decides how the query reads each."""

import re
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from cdc import ConfigError, Schema
from cdc.errors import KeyPath
from cdc.padding import padded
from cdc.settings import did_you_mean
from cdc_flink.build import CompiledStream, InputClock, Role, StreamInput
from cdc_flink.event_time import WindowCalendar
from cdc_flink.plan import FlinkPlan, open_plan
from cdc_flink.planner import SqlNode
from cdc_flink.settings import InputSettings, StreamSettings, TimeColumn, milliseconds
from cdc_flink.tables import MICROS, VERSION, declared_digits, flink_type, literal

UNUSED_TIME = "$commit"  # the time column of a table that has a clock only to get versions
RANK_OVER_TIME = re.compile(
    r"\bROW_NUMBER\s*\(\s*\)\s*OVER\s*\([^()']*\bORDER\s+BY\s+(?P<table>\w+\.)?`?(?P<column>\w+)`?"
    r"(?P<direction>\s+(?:ASC|DESC))?(?:\s+NULLS\s+\w+)?(?=\s*\))",
    re.IGNORECASE,
)
ORDERING_AGGREGATES = ("FIRST_VALUE", "LAST_VALUE", "LISTAGG", "ARRAY_AGG", "JSON_ARRAYAGG")
_ALL_COLUMNS = re.compile(r"(?:\bSELECT|\bDISTINCT|\bALL|[,./])\s*\*|\bNATURAL\b", re.IGNORECASE)
# These take the events of one millisecond as they come.
_ORDERING_NODES = {"deduplicate", "match", "over-aggregate", "temporal-sort", "window-deduplicate"}
_COMPARES_ROWS = re.compile(r"\b(?:DISTINCT|UNION|EXCEPT|INTERSECT|NATURAL)\b", re.IGNORECASE)
# Flink refuses these where a row may be retracted, but cannot look for them in a plan with our functions.
_VOLATILE = {"UNIX_TIMESTAMP", "RAND", "RAND_INTEGER", "UUID"}  # besides those that read the clock


class SettingError(ConfigError):
    """A mistake in a stream's settings, where `at` leads from the stream to the key at fault."""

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
    role = "table" if as_table else _written_role(given, name, settings.sql)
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
        keeps_micros=True,
        shows_order=any(word.lower() in text.lower() for word in (*ORDERING_AGGREGATES, MICROS, VERSION)),
        as_text=tuple(
            each.name
            for each in used
            if each.type.kind == "decimal" and not declared_digits(each.type) and may_use(text, each.name)
        ),
        gate_only=tuple(each for each in of_clock if each not in settings.by and not may_use(text, each)),
    )


def input_choices(
    settings: StreamSettings, first: CompiledStream, tables: Mapping[str, StreamInput], query: SqlNode
) -> list[tuple[StreamInput, ...]]:
    """The ways for a query to read its inputs, the best first, by what its `first` plan does with them as events.

    Flink may refuse any but the last, as when a query calls NOW() and so cannot retract a row.
    `tables` are the inputs as they would be with `as: table`, by name.
    """
    sql, plan = settings.query, open_plan(first.plan)
    as_events = tuple(_in_order(each, query, plan) for each in first.inputs)
    followed = tuple(
        _followed(each, tables[each.name], sql) if each.name in settings.to_follow and plan.can_retract(each) else each
        for each in as_events
    )
    ways = [way for each in (followed, as_events) for way in (_in_micros(each, sql, plan), _ranked(each, sql), each)]
    ways = [way for way in ways if way]
    if any(node.reads_clock or node.calls in _VOLATILE for node in query.walk()):
        # The first plan has shown only the last way to be safe.
        ways = [way for way in ways if way == as_events or not any(e.presorted or e.role == "rows" for e in way)]
    return list(dict.fromkeys(ways))


def is_built_from(compiled: CompiledStream, settings: StreamSettings) -> bool:
    """Writing `as: events`, or leaving it out, takes no rebuild where the query cannot follow that input anyway."""
    if compiled.definition == settings.definition:
        return True
    if compiled.logic != settings.logic or settings.window:
        return False
    plan, edited = open_plan(compiled.plan), set(compiled.to_follow) ^ set(settings.to_follow)
    return not any(each.role != "events" or plan.can_retract(each) for each in compiled.inputs if each.name in edited)


def schema_changes(source: StreamInput, other: Schema, exactly: bool) -> list[str]:
    """Lists the used columns that another schema lacks or types otherwise. Unless `exactly`, digits may differ."""

    def types(schema: Schema) -> dict[str, str]:
        names = {each.name: f"{each.type.kind == 'json'} {flink_type(each.type)}" for each in schema.columns}
        return names if exactly else {name: re.sub(r"DECIMAL\(.*?\)", "", kind) for name, kind in names.items()}

    ours, theirs = source.schema, types(padded(other, source.schema))
    changed = [f"the column '{name}'" for name, kind in types(ours).items() if theirs.get(name) != kind]
    return changed + _renamed_labels(source, other) + ["the key"] * (other.key_since != ours.key_since)


def _renamed_labels(source: StreamInput, other: Schema) -> list[str]:
    """Lists the enum labels in the SQL that were renamed. A label that was merely added leaves old rows usable."""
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
            raise SettingError(at, f"there is no column '{name}'.", did_you_mean(name, known))


def may_use(text: str, column: str) -> bool:
    """Whether SQL may use a column. A false positive only makes the stream read one more column."""
    word = re.escape(column.replace("`", "``"))
    return bool(_ALL_COLUMNS.search(text) or re.search(rf"(?<!\w){word}(?!\w)", text, re.IGNORECASE))


def _written_role(given: InputSettings, name: str, sql: str | None) -> Role:
    if given.form != "table" or sql is None:
        return "events"
    return "versions" if re.search(rf"(?<!\w){re.escape(name)}`?\s+(?i:FOR\s+SYSTEM_TIME)", sql) else "table"


def _clock(given: InputSettings, schema: Schema, at: KeyPath) -> InputClock:
    names, time, delay = [each.name for each in schema.columns], given.time, milliseconds(given.watermark)
    if not isinstance(time, TimeColumn):
        if (column := f"{time}_time") in names:
            problem = f"{time} time is given as '{column}', and the table has such a column."
            raise SettingError(at, problem, "Name a column.")
        return InputClock(time, column, delay)
    for name in filter(None, (time.column, time.sent, time.received)):
        require_columns([name], names, at)
        if (found := schema.type_of(name)).kind not in ("timestamp", "timestamptz"):
            remedy = "Name a timestamp or timestamptz column."
            raise SettingError(at, f"the column '{name}' is of type {found.name}.", remedy)
    return InputClock("column", time.column, delay, time.sent, time.received)


def _in_order(source: StreamInput, query: SqlNode, plan: FlinkPlan) -> StreamInput:
    if source.role != "events":
        return source
    if not plan.waits_on(source):
        return replace(source, keeps_micros=True)
    aggregates_in_order = any(node.calls.startswith(ORDERING_AGGREGATES) for node in query.walk())
    return replace(source, presorted=aggregates_in_order or bool(plan.kinds_after(source) & _ORDERING_NODES))


def _followed(source: StreamInput, table: StreamInput, sql: str) -> StreamInput:
    """Reads an input as a plain table, whose key Flink knows, unless the query needs a time that is no column."""
    assert source.clock
    derived = source.clock.sent or source.clock.kind != "column"
    if derived and may_use(sql, source.clock.column):
        return replace(source, role="rows", keeps_micros=True, presorted=False)
    return table


def _in_micros(inputs: tuple[StreamInput, ...], sql: str, plan: FlinkPlan) -> tuple[StreamInput, ...]:
    """Gives the inputs microsecond clocks if only temporal joins use time, since those merely compare it."""
    if plan.waiting_kinds != {"temporal-join"} or _COMPARES_ROWS.search(sql):
        return ()
    timed = ("events", "versions")
    return tuple(replace(each, keeps_micros=True, micro_clock=True) if each.role in timed else each for each in inputs)


def _ranked(inputs: tuple[StreamInput, ...], sql: str) -> tuple[StreamInput, ...]:
    """Adds the version as a column, to break ties. `SELECT *` passes it on, so no whole rows may be compared."""
    columns = set() if _COMPARES_ROWS.search(sql) else {rank["column"] for rank in RANK_OVER_TIME.finditer(sql)}
    return tuple(_with_version(each) if columns & time_columns(each) else each for each in inputs)


def _with_version(source: StreamInput) -> StreamInput:
    if source.role == "table":
        clock = InputClock("commit", UNUSED_TIME, 0)
        return replace(source, role="rows", keeps_micros=True, shows_order=True, clock=clock, gate_only=(clock.column,))
    return replace(source, shows_order=source.keeps_micros)


def time_columns(source: StreamInput) -> set[str]:
    return {each.name for each in source.schema.columns if each.type.kind in ("date", "timestamp", "timestamptz")}
