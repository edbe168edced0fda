"""A row as the Python values that a transform is given, and what it returns as JSON. No number is rounded."""

import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Raw

from cdc.schema import Type

_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_UNKNOWN = Type("json", "json")
_PLAIN = (str, int, bool, type(None))


def to_python(row: bytes, of_type: Type) -> dict[str, Any]:
    values: dict[str, Any] = _with_numbers(_decode(row), of_type)
    return values


def to_json(row: Mapping[str, Any], of_type: Type) -> bytes:
    """Raises TypeError, ValueError or RecursionError for what JSON cannot hold."""
    return msgspec.json.encode(_encodable(row, of_type))


def _with_numbers(value: Any, of_type: Type) -> Any:
    if isinstance(value, list):
        return [_with_numbers(each, of_type) for each in value] if of_type.element else value
    if of_type.element:
        return value if isinstance(value, str) and value.startswith("[") else _with_numbers(value, of_type.element)
    if isinstance(value, dict):
        for field in of_type.fields:
            if field.name in value:
                value[field.name] = _with_numbers(value[field.name], field.type)
    elif value is not None and of_type.kind in ("decimal", "float"):
        return Decimal(value) if of_type.kind == "decimal" else float(value)
    return value


def _encodable(value: Any, of_type: Type) -> Any:
    if type(value) in _PLAIN:
        return value
    while of_type.element:
        of_type = of_type.element
    if isinstance(value, float):  # msgspec would write null for NaN
        return float(value) if math.isfinite(value) else str(Decimal(value))
    if isinstance(value, Decimal):
        if not value.is_finite():
            return "NaN" if value.is_nan() else str(value)
        return f"{value:f}" if of_type.kind == "decimal" else Raw(str(value))
    if isinstance(value, Mapping):
        types = {field.name: field.type for field in of_type.fields}
        return {_name(name): _encodable(each, types.get(name, _UNKNOWN)) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_encodable(each, of_type) for each in value]
    if isinstance(value, set | frozenset):
        raise TypeError("a set has another order in each process, so return sorted(...) of it")
    return _encodable(msgspec.to_builtins(value, builtin_types=[Decimal], order="deterministic"), of_type)


def _name(name: object) -> str:
    plain = name if type(name) is str else msgspec.to_builtins(name)
    if type(plain) not in (str, int):
        raise TypeError(f"a field's name must be a string, not {type(name).__name__}")
    return str(plain)
