"""Ties a stream's inputs to their topics' columns."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from cdc.config.settings import suggest
from cdc.config.streams import InputSettings, StreamSettings, TimeColumn
from cdc.errors import ConfigError
from cdc.finding import Place
from cdc.schema import Schema
from cdc.streams.blueprint import Clock, Input, Role
from cdc.streams.calendar import Calendar
from cdc.streams.flink.types import declared_digits, flink_type, literal
from cdc.streams.tables import MICROS, VERSION
from cdc.streams.windows import milliseconds

_ALL_COLUMNS = re.compile(r"(?:\bSELECT|\bDISTINCT|\bALL|[,./])\s*\*|\bNATURAL\b", re.IGNORECASE)
_ORDERING = re.compile(
    rf"first_value|last_value|listagg|array_?agg|{re.escape(MICROS)}|{re.escape(VERSION)}", re.IGNORECASE
)


class Mistake(ConfigError):
    """In a stream's settings. `at` leads from the stream to the key at fault."""

    def __init__(self, at: Place, problem: str, remedy: str = "") -> None:
        super().__init__(problem, remedy)
        self.at = at


def place_of(settings: StreamSettings, input_name: str) -> Place:
    return ("inputs", input_name) if settings.sql else ()


def bind(
    settings: StreamSettings, name: str, connector: str, schema: Schema, from_stream: bool, as_table: bool = False
) -> Input:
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
    source = Input(name, connector, role, replace(schema, columns=used), clock, from_stream, labels)
    if not settings.window:
        return source
    calendar = Calendar.of(settings.window)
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


def differences(source: Input, other: Schema, exactly: bool) -> list[str]:
    """What rows of another shape lack of the columns that are used. Unless `exactly`, decimals' digits may differ."""

    def types(schema: Schema) -> dict[str, str]:
        names = {each.name: f"{each.type.kind == 'json'} {flink_type(each.type)}" for each in schema.columns}
        return names if exactly else {name: re.sub(r"DECIMAL\(.*?\)", "", kind) for name, kind in names.items()}

    ours, theirs = source.schema, types(other)
    changed = [f"the column '{name}'" for name, kind in types(ours).items() if theirs.get(name) != kind]
    return changed + _renamed_labels(source, other) + ["the key"] * (other.key_since != ours.key_since)


def _renamed_labels(source: Input, other: Schema) -> list[str]:
    """Rows from before a label was only added are as good as any."""
    theirs = {each.name: set(each.labels or ()) for each in other.columns}
    return [
        f"the label '{label}' of {column.name}"
        for column in source.schema.columns
        if column.labels and theirs.get(column.name, set()).difference(column.labels)
        for label in column.labels
        if label in source.labels and label not in theirs[column.name]
    ]


def require_columns(wanted: Iterable[str], known: list[str], at: Place) -> None:
    for name in wanted:
        if name not in known:
            raise Mistake(at, f"there is no column '{name}'.", suggest(name, known))


def may_use(text: str, column: str) -> bool:
    word = re.escape(column.replace("`", "``"))
    return bool(_ALL_COLUMNS.search(text) or re.search(rf"(?<!\w){word}(?!\w)", text, re.IGNORECASE))


def _role(given: InputSettings, name: str, sql: str | None) -> Role:
    if given.form != "table" or sql is None:
        return "events"
    return "versions" if re.search(rf"(?<!\w){re.escape(name)}`?\s+(?i:FOR\s+SYSTEM_TIME)", sql) else "table"


def _clock(given: InputSettings, schema: Schema, at: Place) -> Clock:
    names, time, delay = [each.name for each in schema.columns], given.time, milliseconds(given.watermark)
    if not isinstance(time, TimeColumn):
        if (column := f"{time}_time") in names:
            raise Mistake(at, f"{time} time is given as '{column}', and the table has such a column.", "Name a column.")
        return Clock(time, column, delay)
    for name in filter(None, (time.column, time.sent, time.received)):
        require_columns([name], names, at)
        if (found := schema.type_of(name)).kind not in ("timestamp", "timestamptz"):
            raise Mistake(
                at, f"the column '{name}' is of type {found.name}.", "Name a timestamp or timestamptz column."
            )
    return Clock("column", time.column, delay, time.sent, time.received)
