"""Flink's JSON in the value formats of every other event."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Raw

from cdc.schema import Column, Type
from cdc.streams.flink.types import FREE_SCALE, NUMERIC_TEXT, digits_of

Convert = Callable[[Any], Any]

decode_result = msgspec.json.Decoder(dict[str, Any], float_hook=Decimal).decode


def row_converter(columns: Sequence[Column]) -> Convert:
    fields = [(each.name, _converter(each.type)) for each in columns]
    return lambda row: {name: convert(row[name]) for name, convert in fields}


def _converter(kind: Type) -> Convert:
    convert = _of_values(kind)
    return lambda value: None if value is None else convert(value)


def _of_values(kind: Type) -> Convert:
    if kind.element:
        element = _converter(kind.element)
        return lambda values: [element(each) for each in values]
    if kind.fields:
        return row_converter(kind.fields)
    if kind.kind == "decimal" and kind.name != NUMERIC_TEXT:
        scale = digits_of(kind)[1]
        return _free_decimal if scale == FREE_SCALE else lambda value: f"{Decimal(value):.{scale}f}"
    others: dict[str, Convert] = {"float": _float, "json": _json}
    return others.get(kind.kind, lambda value: value)


def _free_decimal(value: Decimal | int) -> str:
    return f"{Decimal(value):.{FREE_SCALE}f}".rstrip("0").removesuffix(".")


def _float(value: Decimal | int | str) -> Raw | str:
    if isinstance(value, str):
        return value  # NaN, or an infinity
    sign, digits, _ = (number := Decimal(repr(float(value))).normalize()).as_tuple()
    if -4 <= number.adjusted() < 15:
        return Raw(f"{number:f}".encode())
    mantissa = Decimal((sign, digits, 1 - len(digits)))
    return Raw(f"{mantissa}e{number.adjusted():+03}".encode())


def _json(text: str) -> Raw | str:
    try:
        return Raw(msgspec.json.format(text.encode(), indent=-1))
    except (msgspec.DecodeError, RecursionError):
        return text
