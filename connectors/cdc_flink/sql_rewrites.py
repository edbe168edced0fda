"""The keys of a query's ORDER BYs. Flink sorts NULL below every value, and Postgres above."""

import re
from collections.abc import Iterator

_TOKEN = re.compile(r"'(?:[^']|'')*'|`(?:[^`]|``)*`|--[^\n]*|/\*.*?\*/|\w+|\S", re.DOTALL)
_ENDS = {")", "LIMIT", "OFFSET", "FETCH", "ROWS", "RANGE"}
_OF_A_PATTERN = {"MEASURES", "ONE", "ALL", "AFTER", "PATTERN"}  # which goes by time

Key = list[re.Match[str]]  # its tokens


def sort_keys(sql: str) -> Iterator[Key]:
    tokens = [each for each in _TOKEN.finditer(sql) if not each[0].startswith(("--", "/*"))]
    for index in range(len(tokens) - 1):
        if (tokens[index][0].upper(), tokens[index + 1][0].upper()) == ("ORDER", "BY"):
            yield from filter(None, _keys(tokens[index + 2 :]))


def with_nulls_as_in_postgres(sql: str) -> str:
    for key in sorted(sort_keys(sql), key=lambda each: -each[-1].end()):
        words, end = [each[0].upper() for each in key[-2:]], key[-1].end()
        if words[0] != "NULLS":
            sql = f"{sql[:end]} NULLS {'FIRST' if words[-1] == 'DESC' else 'LAST'}{sql[end:]}"
    return sql


def _keys(tokens: list[re.Match[str]]) -> list[Key]:
    keys: list[Key] = [[]]
    depth = 0
    for token in tokens:
        word = token[0].upper()
        if not depth and word in _ENDS | _OF_A_PATTERN:
            return keys if word in _ENDS else []
        if not depth and word == ",":
            keys.append([])
        else:
            keys[-1].append(token)
            depth += (word in "([") - (word in ")]")
    return keys
