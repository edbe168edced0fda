"""Table names and wildcards, read and written as SQL does."""

import re
from dataclasses import dataclass

_PART = r'"(?:[^"\x00]|"")+"|[^".\s\x00]+'
_NAME = re.compile(rf"\s*(?:({_PART})\s*\.\s*)?({_PART})\s*", re.ASCII)  # to SQL, any other space is a letter


@dataclass(frozen=True)
class Pattern:
    """`exact` is the schema and table, unless there is a wildcard."""

    exact: tuple[str, str] | None
    _schema: re.Pattern[str]
    _table: re.Pattern[str]

    def matches(self, schema: str, table: str) -> bool:
        return bool(self._schema.fullmatch(schema) and self._table.fullmatch(table))


def parse(text: str) -> Pattern | None:
    if not (match := _NAME.fullmatch(text)):
        return None
    schema, table = _pieces(match[1] or "public"), _pieces(match[2])
    exact = (schema[0], table[0]) if len(schema) == len(table) == 1 else None
    return Pattern(exact, _expression(schema), _expression(table))


def quote(*parts: str) -> str:
    """Safe in SQL, whatever the name."""
    return ".".join('"' + part.replace('"', '""') + '"' for part in parts)


def display(*parts: str) -> str:
    """As a pipeline file would spell it."""
    return ".".join(part if re.fullmatch(r"[a-z_][a-z0-9_]*", part) else quote(part) for part in parts)


def _pieces(part: str) -> list[str]:
    """What stands between the wildcards."""
    if part.startswith('"'):
        return [part[1:-1].replace('""', '"')]
    return part.encode().lower().decode().split("*")  # Postgres folds only ASCII letters


def _expression(pieces: list[str]) -> re.Pattern[str]:
    first, *rest = map(re.escape, pieces)
    # Atomic groups, so that many wildcards cannot make matching slow.
    tail = "".join(f"(?>.*?{piece})" for piece in rest[:-1]) + "".join(f".*{piece}" for piece in rest[-1:])
    return re.compile(first + tail, re.DOTALL)
