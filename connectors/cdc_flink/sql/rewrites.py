"""Edits the text of a user's query, so that Flink sums, ranks and sorts as Postgres does."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from cdc_flink.build import StreamInput
from cdc_flink.inputs import RANK_OVER_TIME, time_columns
from cdc_flink.jvm import FlinkError, Jvm
from cdc_flink.planner import plain_planner
from cdc_flink.sql.compute import FOR_FLOATS
from cdc_flink.tables import TIME, VERSION

Key = list[re.Match[str]]  # its tokens
_TOKEN = re.compile(r"'(?:[^']|'')*'|`(?:[^`]|``)*`|--[^\n]*|/\*.*?\*/|\w+|\S", re.DOTALL)
_ENDS = {")", "LIMIT", "OFFSET", "FETCH", "ROWS", "RANGE"}
_OF_A_PATTERN = {"MEASURES", "ONE", "ALL", "AFTER", "PATTERN"}  # which goes by time
_AS_OF = re.compile(r"(\bSYSTEM_TIME\s+AS\s+OF\s+(?:`?\w+`?\.)?)`?\w+`?", re.IGNORECASE)


def with_exact_float_sums(jvm: Jvm, sql: str, inputs: Sequence[StreamInput]) -> str:
    """Swaps in our aggregates of floats. Flink's own would keep a rounding error from each retracted row."""
    lines = sql.split("\n")
    if re.search("|".join(FOR_FLOATS), sql, re.IGNORECASE):
        with suppress(FlinkError):  # its compiler says what is wrong
            calls = [each for each in plain_planner(jvm, inputs).syntax_of(sql).walk() if each.calls in FOR_FLOATS]
            for call in sorted(calls, key=lambda each: -each.column):
                if call.operands[0].type in ("DOUBLE", "FLOAT"):
                    # Java counts an emoji as two characters.
                    before = lines[call.line].encode("utf-16-le")[: 2 * call.column].decode("utf-16-le")
                    rest = lines[call.line].removeprefix(before)
                    lines[call.line] = before + re.sub(r"\w+", FOR_FLOATS[call.name], rest, count=1)
    return "\n".join(lines)


def with_ties_broken(sql: str, inputs: Sequence[StreamInput]) -> str:
    """Rows that a ROW_NUMBER over a time finds equal go in commit order, and AS OF goes by the full time."""
    if any(each.micro_clock for each in inputs):
        sql = _AS_OF.sub(lambda found: f"{found[1]}`{TIME}`", sql)
    times = {name for each in inputs if each.shows_order for name in time_columns(each)}
    by_version = rf"\g<0>, \g<table>`{VERSION}`\g<direction>"
    return RANK_OVER_TIME.sub(lambda rank: rank.expand(by_version) if rank["column"] in times else rank[0], sql)


def unbroken_ties(sql: str, inputs: Sequence[StreamInput]) -> list[str]:
    """The time columns of those ROW_NUMBERs that `with_ties_broken` could do nothing for."""
    times = {name for each in inputs if not (each.shows_order or each.presorted) for name in time_columns(each)}
    times -= {name for each in inputs if each.shows_order or each.presorted for name in time_columns(each)}
    return [rank["column"] for rank in RANK_OVER_TIME.finditer(sql) if rank["column"] in times]


def with_nulls_as_in_postgres(sql: str) -> str:
    """Flink sorts NULL below every value, and Postgres above."""
    for key in sorted(sort_keys(sql), key=lambda each: -each[-1].end()):
        words, end = [each[0].upper() for each in key[-2:]], key[-1].end()
        if words[0] != "NULLS":
            sql = f"{sql[:end]} NULLS {'FIRST' if words[-1] == 'DESC' else 'LAST'}{sql[end:]}"
    return sql


def sort_keys(sql: str) -> Iterator[Key]:
    """The keys of every ORDER BY."""
    tokens = [each for each in _TOKEN.finditer(sql) if not each[0].startswith(("--", "/*"))]
    for index in range(len(tokens) - 1):
        if (tokens[index][0].upper(), tokens[index + 1][0].upper()) == ("ORDER", "BY"):
            yield from filter(None, _keys(tokens[index + 2 :]))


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
