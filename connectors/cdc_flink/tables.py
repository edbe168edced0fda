"""Flink's types, and the DDL of its tables and functions."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from cdc import Column, ConfigError, Kind, Type
from cdc_flink.build import BuildNames, CompiledStream, StreamInput

MAX_DIGITS = 38
FREE_SCALE = 18  # for a numeric that declares none
FREE_DECIMAL = f"DECIMAL({MAX_DIGITS}, {FREE_SCALE})"
NUMERIC_TEXT = "VARCHAR(147457)"  # a result that is a numeric of any size. Postgres's longest has so many characters.
_QUOTIENT_SCALE = 24  # for a later stream that reads such a result: what Postgres gives a quotient down to 1e-8
_DECLARED = re.compile(r"(?:numeric|decimal)\((\d+)(?:, ?(-?\d+))?\)", re.IGNORECASE)
_NAMES = {
    "boolean": "BOOLEAN",
    "integer": "BIGINT",  # a narrower sum would overflow unnoticed
    "float": "DOUBLE",
    "binary": "BYTES",
    "date": "DATE",
    "timestamp": "TIMESTAMP(6)",
    "timestamptz": "TIMESTAMP_LTZ(6)",
}
_KINDS: dict[str, Kind] = {
    "BOOLEAN": "boolean",
    **dict.fromkeys(("TINYINT", "SMALLINT", "INTEGER", "BIGINT"), "integer"),
    **dict.fromkeys(("FLOAT", "DOUBLE"), "float"),
    **dict.fromkeys(("CHAR", "VARCHAR"), "text"),
    **dict.fromkeys(("BINARY", "VARBINARY"), "binary"),
    "DECIMAL": "decimal",
    "DATE": "date",
    "TIME_WITHOUT_TIME_ZONE": "time",
    "TIMESTAMP_WITHOUT_TIME_ZONE": "timestamp",
    "TIMESTAMP_WITH_LOCAL_TIME_ZONE": "timestamptz",
}

WATERMARK = "$watermark"  # set only in a record that carries the watermark, and no row
TIME, TIME_COUNT = "$time", "$at"  # Flink's time attribute, where that is not the time column, and what it is made of
MICROS, VERSION = "$micros", "$version"  # an event's full time, and its place in commit order
WINDOWS, START, END = "$windows", "$start", "$end"  # in milliseconds
TEXT = "$text "  # before a column's name
KEY = "$key"  # a row of the key's columns, since a primary key's own may not be NULL
OUTPUT = "$output"
BOUNDS = ("window_start", "window_end")
TRANSACTION_SECONDS = 600

# Stored plans name these functions, so neither side may be renamed.
_CLASSES = {
    "session_moves": "Sessions$Moves",
    "session_members": "Sessions$Members",
    "exact_numeric": "Exact$Numeric",
    "exact_bigint": "Exact$Bigint",
    "exact_sort_key": "Exact$SortKey",
    "exact_sum": "Exact$Sum",
    "exact_squares": "Exact$Squares",
    "exact_variance": "Exact$Variance",
    "float_sum": "Floats$Sum",
    "float_avg": "Floats$Avg",
    "float_var_pop": "Floats$VarPop",
    "float_var_samp": "Floats$VarSamp",
    "float_stddev_pop": "Floats$StddevPop",
    "float_stddev_samp": "Floats$StddevSamp",
    "event_order": "InOrder$Key",
    "values_by_key": "InOrder$Values",
    "current_rows": "Rows$Current",
    "in_microseconds": "Microseconds",
    "rows_in_order": "Rows$InOrder",
}


@dataclass(frozen=True)
class TableDdl:
    """Writes the DDL of the tables that one build reads and writes."""

    names: BuildNames
    kafka: Mapping[str, str]  # the properties of Java's client
    max_message_bytes: int

    def statements(self, compiled: CompiledStream) -> list[str]:
        """All that must be declared before its plan is run."""
        inputs = [statement for each in compiled.inputs for statement in self.input(each)]
        functions = _declare_functions(compiled.plan + "".join(inputs))
        return [*functions, *inputs, self.output(compiled.columns, compiled.key)]

    def input(self, source: StreamInput) -> list[str]:
        """A table over the staged topic, and the view of it that SQL reads."""
        options = {
            "topic": self.names.staged(source.name),
            "properties.group.id": self.names.job,
            "properties.isolation.level": "read_committed",
            "properties.auto.offset.reset": "none",  # or it would skip what has expired
        }
        # A reader with no partition would hold the watermark back. But Flink deals out the rows of a lone reader in
        # turn, unless it knows their key, and then one key's changes could overtake one another.
        if source.role != "rows":
            options["scan.parallelism"] = "1"
        # A temporal join needs the time of a delete, which upsert-kafka replaces with that of the row.
        if source.role == "table":
            options |= {"connector": "upsert-kafka", **_format("key"), **_format("value")}
        else:
            options |= {"connector": "kafka", "scan.startup.mode": "earliest-offset"}
            options |= _format("value", "debezium-json" if source.role == "versions" else "json")
        if source.role in ("events", "versions"):
            options["scan.watermark.emit.strategy"] = "on-event"
        lines, query = _of_changes(source) if source.role == "rows" else (_staged_lines(source), _view(source))
        view = f"CREATE TEMPORARY VIEW {quoted(source.name)} AS {query}"
        return [self._table(quoted(staged_table(source.name)), lines, options), view]

    def output(self, columns: Sequence[Column], key: Sequence[str]) -> str:
        fields = {each.name: f"{quoted(each.name)} {each.type.name}" for each in columns}
        key_type = f"ROW<{', '.join(fields[name] for name in key)}>"
        lines = [f"{quoted(KEY)} {key_type}", *fields.values(), f"PRIMARY KEY ({quoted(KEY)}) NOT ENFORCED"]
        options = {
            "connector": "upsert-kafka",
            "topic": self.names.output,
            **_format("key"),
            **_format("value"),
            "value.fields-include": "EXCEPT_KEY",
            "sink.parallelism": "1",  # so that each checkpoint is one transaction
            "sink.delivery-guarantee": "exactly-once",
            "sink.transactional-id-prefix": self.names.job,
            "sink.transaction-naming-strategy": "POOLING",  # or the brokers keep an id for every checkpoint
            "properties.transaction.timeout.ms": str(TRANSACTION_SECONDS * 1000),
            "properties.max.request.size": str(self.max_message_bytes),
        }
        return self._table(quoted(OUTPUT), lines, options)

    def _table(self, name: str, lines: Sequence[str], options: Mapping[str, str]) -> str:
        options = {**options, **{f"properties.{key}": value for key, value in self.kafka.items()}}
        settings = [f"{literal(key)} = {literal(value)}" for key, value in sorted(options.items())]
        columns, with_options = ",\n  ".join(lines), ",\n  ".join(settings)
        return f"CREATE TEMPORARY TABLE {name} (\n  {columns}\n) WITH (\n  {with_options}\n)"


def insert(query: str, columns: Sequence[Column], key: Sequence[str], source: StreamInput) -> str:
    """`source` is the first input. A window that follows it passes the watermark on as a row's `window_end`."""
    # The casts make plain values of Flink's time attributes, of which a sink takes only one.
    values = {
        each.name: f"CAST({quoted(each.name)} AS {each.type.name})"
        if "timestamp" in each.type.kind
        else quoted(each.name)
        for each in columns
    }
    selects = [(values, f"(\n{query}\n)")]
    if source.follows:
        given = {BOUNDS[1]: f"TO_TIMESTAMP_LTZ({quoted(WATERMARK)}, 3)"}
        watermark = {each.name: f"CAST({given.get(each.name, 'NULL')} AS {each.type.name})" for each in columns}
        selects.append((watermark, f"{quoted(staged_table(source.name))} WHERE {quoted(WATERMARK)} IS NOT NULL"))
    return f"INSERT INTO {quoted(OUTPUT)}\n" + "\nUNION ALL\n".join(
        f"SELECT ROW({', '.join(row[name] for name in key)}), {', '.join(row.values())}\nFROM {rows}"
        for row, rows in selects
    )


def _declare_functions(text: str) -> list[str]:
    """Declares those of our Java functions that a statement or a plan names."""
    used = {name: java for name, java in _CLASSES.items() if name in text}
    return [f"CREATE TEMPORARY SYSTEM FUNCTION {name} AS 'cdc.{java}'" for name, java in used.items()]


ALL_FUNCTIONS = _declare_functions(" ".join(_CLASSES))


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def digits_of(decimal: Type) -> tuple[int, int]:
    """Returns a decimal's precision and scale in Flink."""
    return declared_digits(decimal) or (MAX_DIGITS, _QUOTIENT_SCALE if decimal.name == NUMERIC_TEXT else FREE_SCALE)


def declared_digits(decimal: Type) -> tuple[int, int] | None:
    """Returns the declared precision and scale, or None if Flink has no such type."""
    if declared := _DECLARED.match(decimal.name):
        precision, scale = int(declared[1]), int(declared[2] or 0)
        if 0 <= scale <= precision <= MAX_DIGITS:
            return precision, scale
    return (19, 2) if decimal.name == "money" else None


def element_of(array: Type) -> Type:
    """Postgres declares the digits of a `numeric(4,1)[]` on the array."""
    assert array.element
    return replace(array.element, name=array.name) if _DECLARED.match(array.name) else array.element


def flink_type(ours: Type) -> str:
    if ours.element:
        return f"ARRAY<{flink_type(element_of(ours))}>"
    if ours.fields:
        return f"ROW<{', '.join(f'{quoted(each.name)} {flink_type(each.type)}' for each in ours.fields)}>"
    return "DECIMAL({}, {})".format(*digits_of(ours)) if ours.kind == "decimal" else _NAMES.get(ours.kind, "STRING")


def our_type(logical: Any, column: str) -> Type:
    """Converts one of Flink's `LogicalType`s."""
    root, name = logical.getTypeRoot().name(), logical.copy(True).asSerializableString()
    if root == "ARRAY":
        return Type("array", name, our_type(logical.getElementType(), column))
    if root == "ROW":
        fields = (Column(each.getName(), our_type(each.getType(), column)) for each in logical.getFields())
        return Type("record", name, fields=tuple(fields))
    if root not in _KINDS:
        raise ConfigError(f"The column '{column}' is of type {name}, which no event can hold.", "Cast it to another.")
    return Type("decimal" if name == NUMERIC_TEXT else _KINDS[root], name)


def staged_table(input_name: str) -> str:
    return f"${input_name}"


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(quoted, names))


def time_type(source: StreamInput) -> str:
    """Returns the type of Flink's time attribute, which has millisecond precision."""
    assert source.clock
    naive = source.clock.kind == "column" and source.schema.type_of(source.clock.column).kind == "timestamp"
    return "TIMESTAMP(3)" if naive else "TIMESTAMP_LTZ(3)"


def input_columns(source: StreamInput) -> dict[str, str]:
    """Returns an input's column names and types as SQL sees them."""
    columns = {each.name: flink_type(each.type) for each in source.schema.columns}
    if clock := source.clock:
        columns[clock.column] = time_type(source).replace("(3)", "(6)") if source.keeps_micros else time_type(source)
    columns = {name: kind for name, kind in columns.items() if name not in source.gate_only}
    columns |= {TEXT + name: "STRING" for name in source.as_text}
    if source.calendar and source.role == "rows":
        columns[WINDOWS] = f"ARRAY<ROW<{quoted(START)} BIGINT, {quoted(END)} BIGINT>>"
    elif source.calendar:
        columns |= {START: "BIGINT", END: "BIGINT"}
    if source.shows_order:
        columns |= {MICROS: "BIGINT", VERSION: "BIGINT"}
    if source.keeps_micros and source.role != "rows":
        columns[TIME] = "TIMESTAMP_LTZ(3)"
    return columns


def row_of(columns: Mapping[str, str]) -> str:
    """Packs the columns into one ROW. The casts make plain values of time attributes."""
    plain = ", ".join(f"CAST({quoted(name)} AS {kind})" for name, kind in columns.items())
    return f"CAST(ROW({plain}) AS {_row_type(columns)})"


def _staged_lines(source: StreamInput) -> list[str]:
    columns = input_columns(source) | dict.fromkeys((MICROS, VERSION) if source.presorted else (), "BIGINT")
    lines = [f"{quoted(name)} {kind}" for name, kind in columns.items() if name != TIME]
    if source.clock:
        time = TIME if source.keeps_micros else source.clock.column
        of_count = "in_microseconds({})" if source.micro_clock else "TO_TIMESTAMP_LTZ({}, 3)"
        if source.keeps_micros:
            lines += [f"{quoted(TIME_COUNT)} BIGINT", f"{quoted(TIME)} AS {of_count.format(quoted(TIME_COUNT))}"]
        lines.append(f"{quoted(WATERMARK)} {'BIGINT' if source.keeps_micros else columns[time]}")
        watermark = of_count.format(quoted(WATERMARK)) if source.keeps_micros else quoted(WATERMARK)
        lines.append(f"WATERMARK FOR {quoted(time)} AS {watermark}")
    if source.role != "events":
        lines.append(f"PRIMARY KEY ({listed(source.schema.key)}) NOT ENFORCED")
    return lines


def _view(source: StreamInput) -> str:
    columns, rows = input_columns(source), quoted(staged_table(source.name))
    if source.role == "events":
        rows += f" WHERE {quoted(WATERMARK)} IS NULL"
    if not (source.presorted and source.clock):
        return f"SELECT {listed(columns)} FROM {rows}"
    time = source.clock.column
    fields = (f"{'s.rowtime' if name == time else f's.event.{quoted(name)}'} AS {quoted(name)}" for name in columns)
    return (
        f"\nWITH `$unsorted` AS (SELECT {quoted(time)} AS {listed([TIME, MICROS, VERSION])}, "
        f"{row_of(columns)} AS event FROM {rows})\nSELECT {', '.join(fields)}\n"
        f"FROM rows_in_order(input => TABLE `$unsorted`, on_time => DESCRIPTOR({quoted(TIME)}), {_uid(source)}) AS s"
    )


def _of_changes(source: StreamInput) -> tuple[list[str], str]:
    assert source.clock
    columns = input_columns(source)
    from_insert = {VERSION, *((source.clock.column, MICROS, WINDOWS) if source.clock.goes_by_arrival else ())}
    kept = {name: kind for name, kind in columns.items() if name in from_insert}
    event = _row_type({name: kind for name, kind in columns.items() if name not in kept} | kept)
    fields = ", ".join(f"r.event.{quoted(name)} AS {quoted(name)}" for name in columns)
    changes = f"SELECT id, inserted, event FROM {quoted(staged_table(source.name))} WHERE id IS NOT NULL"
    return ["id STRING", "inserted BOOLEAN", f"event {event}", f"{quoted(WATERMARK)} BIGINT"], (
        f"\nWITH `$changes` AS ({changes})\nSELECT {fields}\n"
        f"FROM current_rows(input => TABLE `$changes` PARTITION BY id, kept => {len(kept)}, {_uid(source)}) AS r"
    )


def _uid(source: StreamInput) -> str:
    return f"uid => {literal('input-' + source.name)}"


def _row_type(columns: Mapping[str, str]) -> str:
    return f"ROW<{', '.join(f'{quoted(name)} {kind}' for name, kind in columns.items())}>"


def _format(part: str, name: str = "json") -> dict[str, str]:
    return {f"{part}.format": name, f"{part}.{name}.timestamp-format.standard": "ISO-8601"}
