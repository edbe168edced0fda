"""`where:` as it is written. Values stay text until the column's type is known."""

from dataclasses import dataclass
from typing import Annotated, Literal, cast, get_args

from pydantic import PlainValidator, WithJsonSchema

from cdc.config.settings import invalid, suggest
from cdc.config.spellings import SCALAR, any_case

Operator = Literal["in", "not_in", "gt", "gte", "lt", "lte"]

_SPELLINGS = {"eq": "in", "ne": "not_in", **{name: name for name in get_args(Operator)}}


@dataclass(frozen=True)
class Condition:
    """`in` and `not_in` take any number of values, where None is NULL. The others take one, and no NULL passes them.

    So `not_in` is the exact opposite of `in`: unlike in SQL, NULL passes it unless it is listed.
    """

    column: str
    operator: Operator
    values: tuple[str | None, ...]


def _conditions(where: object) -> tuple[Condition, ...]:
    if not isinstance(where, dict):
        raise invalid("expected columns with conditions, such as {active: true, price: {gt: 0}}.")
    conditions = []
    for column, test in where.items():
        if test == {}:
            raise invalid("must not be empty.", column)
        for spelling, value in (test if isinstance(test, dict) else {"in": test}).items():
            conditions.append(_condition(column, spelling, value))
    return tuple(sorted(conditions, key=lambda each: (each.column, each.operator)))


def _condition(column: str, spelling: str, value: object) -> Condition:
    if (operator := _SPELLINGS.get(spelling.lower())) is None:
        raise invalid(f"unknown comparison. {suggest(spelling, _SPELLINGS)}", column, spelling)
    if operator not in ("in", "not_in") and (value is None or isinstance(value, list)):
        raise invalid("expected one value to compare with.", column, spelling)
    values = value if isinstance(value, list) else [value]
    if not values or any(isinstance(each, dict | list) for each in values):
        raise invalid("expected a value, or a list of values.", column, spelling)
    texts = (each if each is None or isinstance(each, str) else str(each).lower() for each in values)
    return Condition(column, cast(Operator, operator), tuple(texts))


_VALUE = {"anyOf": [SCALAR, {"type": "null"}]}
_VALUES = {"anyOf": [_VALUE, {"type": "array", "items": _VALUE, "minItems": 1}]}
_COMPARISONS = {
    "type": "object",
    "properties": dict.fromkeys(_SPELLINGS, _VALUES),
    "propertyNames": {"pattern": f"^({any_case('|'.join(_SPELLINGS))})$"},
    "minProperties": 1,
}
_WRITTEN = {"title": "conditions", "type": "object", "additionalProperties": {"anyOf": [_VALUES, _COMPARISONS]}}

Where = Annotated[tuple[Condition, ...], PlainValidator(_conditions), WithJsonSchema(_WRITTEN)]
