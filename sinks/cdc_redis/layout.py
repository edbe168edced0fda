"""Which texts a view's templates can make from its rows, and which row each of them names."""

import re
from collections.abc import Mapping
from typing import Self

from msgspec import Struct

from cdc import Schema
from cdc_redis.numbers import NUMBER
from cdc_redis.settings import RedisViewSettings
from cdc_redis.template import Template

_DATE = r"[+-]?\d{4,}-\d\d-\d\d"
_TIME = r"\d\d:\d\d:\d\d[\d.:+Z-]*"
_SPELLINGS = {
    name: re.compile(pattern, re.ASCII)
    for name, pattern in {
        "boolean": "true|false",
        "integer": r"0|-?[1-9]\d*",
        "float": NUMBER,
        "decimal": NUMBER,
        "date": f"{_DATE}|-?infinity",
        "time": _TIME,
        "timestamp": f"{_DATE}T{_TIME}|-?infinity",
        "timestamptz": f"{_DATE}T{_TIME}|-?infinity",
        "uuid": r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}",
    }.items()
}


class Layout(Struct, frozen=True):
    """All that must be known of a schema to read keys back."""

    row_key: tuple[str, ...]
    spellings: dict[str, str]  # of the templated columns that cannot hold just any text

    @classmethod
    def of(cls, settings: RedisViewSettings, schema: Schema) -> Self:
        templated = Template(settings.key).columns
        spellings = {
            column.name: "uuid" if column.type.name == "uuid" else column.type.kind
            for column in (*schema.columns, *schema.unstored)
            if column.name in templated and (column.name in schema.key or column in schema.unstored or not schema.open)
        }
        return cls(schema.key, {name: spelling for name, spelling in spellings.items() if spelling in _SPELLINGS})

    def allows(self, values: Mapping[str, str] | None) -> bool:
        """Whether a row could hold these values, which were parsed from a key."""
        if values is None:
            return False
        return all(_SPELLINGS[spelling].fullmatch(values[name]) for name, spelling in self.spellings.items())
