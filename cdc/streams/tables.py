"""The DDL of the tables that Flink reads and writes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from cdc.schema import Column
from cdc.streams.blueprint import Input
from cdc.streams.flink.types import flink_type, literal, quoted
from cdc.streams.names import BuildNames

WATERMARK = "$watermark"  # set only in a tick, which is no row
KEY = "$key"  # a row of the key's columns, since a primary key's own may not be NULL
OUTPUT = "$output"
TRANSACTION_SECONDS = 600


def staged_table(input_name: str) -> str:
    return f"${input_name}"


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(quoted, names))


def input_columns(source: Input) -> dict[str, str]:
    """Their names and types as SQL sees them. Flink keeps its own time to the millisecond."""
    columns = {each.name: flink_type(each.type) for each in source.schema.columns}
    if clock := source.clock:
        columns[clock.column] = columns.get(clock.column, "TIMESTAMP_LTZ(6)").replace("(6)", "(3)")
    return columns


@dataclass(frozen=True)
class Tables:
    names: BuildNames
    kafka: Mapping[str, str]  # the properties of Java's client
    max_message_bytes: int

    def input(self, source: Input) -> list[str]:
        """A table over the staged topic, and the view of it that SQL reads."""
        columns, staged = input_columns(source), quoted(staged_table(source.name))
        lines = [f"{quoted(name)} {kind}" for name, kind in columns.items()]
        options = {
            "topic": self.names.staged(source.name),
            "scan.parallelism": "1",  # one with no partition would hold the watermark back
            "properties.group.id": self.names.job,
            "properties.isolation.level": "read_committed",
            "properties.auto.offset.reset": "none",  # or it would skip what has expired
        }
        if source.clock:
            lines.append(f"{quoted(WATERMARK)} {columns[source.clock.column]}")
            lines.append(f"WATERMARK FOR {quoted(source.clock.column)} AS {quoted(WATERMARK)}")
            options |= {"scan.startup.mode": "earliest-offset", "scan.watermark.emit.strategy": "on-event"}
        if source.role != "events":
            lines.append(f"PRIMARY KEY ({listed(source.schema.key)}) NOT ENFORCED")
        # A temporal join needs the time of a delete, which upsert-kafka replaces with that of the row.
        if source.role == "table":
            options |= {"connector": "upsert-kafka", **_format("key"), **_format("value")}
        else:
            options |= {
                "connector": "kafka",
                **_format("value", "json" if source.role == "events" else "debezium-json"),
            }
        no_ticks = f" WHERE {quoted(WATERMARK)} IS NULL" if source.role == "events" else ""
        view = f"CREATE TEMPORARY VIEW {quoted(source.name)} AS SELECT {listed(columns)} FROM {staged}{no_ticks}"
        return [self._table(staged, lines, options), view]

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
        return "CREATE TEMPORARY TABLE {} (\n  {}\n) WITH (\n  {}\n)".format(
            name, *map(",\n  ".join, (lines, settings))
        )


def insert(query: str, columns: Sequence[Column], key: Sequence[str]) -> str:
    # The casts make plain values of Flink's time attributes, of which a sink takes only one.
    values = {
        each.name: f"CAST({quoted(each.name)} AS {each.type.name})"
        if "timestamp" in each.type.kind
        else quoted(each.name)
        for each in columns
    }
    row = ", ".join(values[name] for name in key)
    return f"INSERT INTO {quoted(OUTPUT)}\nSELECT ROW({row}), {', '.join(values.values())}\nFROM (\n{query}\n)"


def _format(part: str, name: str = "json") -> dict[str, str]:
    return {f"{part}.format": name, f"{part}.{name}.timestamp-format.standard": "ISO-8601"}
