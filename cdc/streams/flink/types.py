"""Which of Flink's types stands for which of ours."""

import re
from typing import Any

from msgspec.structs import replace

from cdc.errors import ConfigError
from cdc.schema import Column, Kind, Type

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


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def digits_of(decimal: Type) -> tuple[int, int]:
    """Its precision and scale in Flink."""
    return declared_digits(decimal) or (MAX_DIGITS, _QUOTIENT_SCALE if decimal.name == NUMERIC_TEXT else FREE_SCALE)


def declared_digits(decimal: Type) -> tuple[int, int] | None:
    """None unless Flink has a type of just those."""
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
    """For one of Flink's `LogicalType`s."""
    root, name = logical.getTypeRoot().name(), logical.copy(True).asSerializableString()
    if root == "ARRAY":
        return Type("array", name, our_type(logical.getElementType(), column))
    if root == "ROW":
        fields = (Column(each.getName(), our_type(each.getType(), column)) for each in logical.getFields())
        return Type("record", name, fields=tuple(fields))
    if root not in _KINDS:
        raise ConfigError(f"The column '{column}' is of type {name}, which no event can hold.", "Cast it to another.")
    return Type("decimal" if name == NUMERIC_TEXT else _KINDS[root], name)
