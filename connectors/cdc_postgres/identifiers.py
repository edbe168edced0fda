"""Table names and wildcards, read and written as SQL does."""

import re
from dataclasses import dataclass, field

PART = r'"(?:[^"\x00]|"")+"|[^".\s\x00]+'
_NAME = re.compile(rf"\s*(?:({PART})\s*\.\s*)?({PART})\s*", re.ASCII)  # to SQL, any other space is a letter


@dataclass(frozen=True)
class TablePattern:
    """A table's name, which may have wildcards. `exact` is its schema and table if it has none."""

    exact: tuple[str, str] | None
    _schema: re.Pattern[str]
    _table: re.Pattern[str]
    _parts: tuple[list[str], list[str]] = field(compare=False)  # of each, what stands between the wildcards

    def matches(self, schema: str, table: str) -> bool:
        return bool(self._schema.fullmatch(schema) and self._table.fullmatch(table))

    def covers(self, other: "TablePattern") -> bool:
        """Whether it matches every name that the other does."""
        return self.matches(*("\0".join(pieces) for pieces in other._parts))  # only a wildcard matches a NUL

    def overlaps(self, other: "TablePattern") -> bool:
        """Whether some name matches both."""
        return all(map(_overlap, self._parts, other._parts))

    def __str__(self) -> str:
        """Gives the same text for every spelling of the pattern."""
        return ".".join("*".join(pieces) if len(pieces) > 1 else display(*pieces) for pieces in self._parts)


def parse(text: str) -> TablePattern | None:
    if not (match := _NAME.fullmatch(text)):
        return None
    schema, table = _pieces(match[1] or "public"), _pieces(match[2])
    exact = (schema[0], table[0]) if len(schema) == len(table) == 1 else None
    return TablePattern(exact, _expression(schema), _expression(table), (schema, table))


def quote(*parts: str) -> str:
    """Quotes any name safely for SQL."""
    return ".".join('"' + part.replace('"', '""') + '"' for part in parts)


def display(*parts: str) -> str:
    """Spells a name as a pipeline file would."""
    return ".".join(part if re.fullmatch(r"[a-z_][a-z0-9_]*", part) else quote(part) for part in parts)


def _pieces(part: str) -> list[str]:
    """Splits a name at its wildcards."""
    if part.startswith('"'):
        return [part[1:-1].replace('""', '"')]
    return part.encode().lower().decode().split("*")  # Postgres folds only ASCII letters


def _expression(pieces: list[str]) -> re.Pattern[str]:
    first, *rest = map(re.escape, pieces)
    # Atomic groups, so that many wildcards cannot make matching slow.
    tail = "".join(f"(?>.*?{piece})" for piece in rest[:-1]) + "".join(f".*{piece}" for piece in rest[-1:])
    return re.compile(first + tail, re.DOTALL)


def _overlap(one: list[str], other: list[str]) -> bool:
    plain, wild = sorted((one, other), key=len)
    if len(plain) == 1:
        return bool(_expression(wild).fullmatch(plain[0]))
    starts_alike = one[0].startswith(other[0]) or other[0].startswith(one[0])
    return starts_alike and (one[-1].endswith(other[-1]) or other[-1].endswith(one[-1]))
