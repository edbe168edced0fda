"""What to write instead, where Flink refuses a query."""

import re
from collections.abc import Sequence

from cdc.streams.blueprint import Input

LOCAL_TIME = "CAST(CONVERT_TZ(DATE_FORMAT(created_at, 'yyyy-MM-dd HH:mm:ss'), 'UTC', 'Europe/Berlin') AS TIMESTAMP)"
_DAILY = "`window: {tumbling: 1d, timezone: Europe/Berlin}`"
_POSTGRES_HABITS = {
    r"\bAT\s+TIME\s+ZONE\b|\bTIMEZONE\s*\(": (
        f"Flink has no AT TIME ZONE. For a zone's days use {_DAILY}, which follows its table.\n"
        f"In SQL, write {LOCAL_TIME}."
    ),
    r"\bDATE_TRUNC\s*\(": (
        f"Flink has no date_trunc. For days, weeks or months use a window, such as {_DAILY}.\n"
        "In SQL, write FLOOR(created_at TO DAY), which goes by UTC."
    ),
    r"::": "Flink has no `::`. Write CAST(x AS DATE), CAST(x AS STRING) or CAST(x AS DECIMAL(38, 18)).",
    r"\bINTERVAL\s+'\d+\s*[a-z]": "Write an interval as INTERVAL '7' DAY.",
    r"_AGG\s*\(.*\bORDER\s+BY|\bWITHIN\s+GROUP": "Leave ORDER BY out: events come in the order of their time.",
    r"\bSTRING_AGG\s*\(": "Write LISTAGG for string_agg.",
    r"\bTO_CHAR\s*\(": "For to_char, write DATE_FORMAT(created_at, 'yyyy-MM-dd').",
    r"\bILIKE\b": "For ILIKE, write LOWER(x) LIKE 'a%'.",
    r"->>?": "For -> and ->>, write JSON_VALUE(x, '$.name').",
}
_STRINGS_AND_COMMENTS = re.compile(r"(?i)(\bINTERVAL\s+'[^']*')|'[^']*'|`[^`]*`|--.*")
_MISPLACED_WORD = re.compile(r"""Encountered "(?:\. )?(\w+)"|keyword '(\w+)'""")
_NEEDS_EVENTS = re.compile(r"(?i)\b(?:TUMBLE|HOP|CUMULATE|SESSION|MATCH_RECOGNIZE)\s*\(")
_ABOUT_TIME = re.compile(r"(?i)time attribute|rowtime|timecol|consuming update|(?:commit|processing)_time")


def advice(sql: str, message: str = "") -> str:
    """`sql` is the line or the expression that Flink's `message` is about."""
    for habit, remedy in _POSTGRES_HABITS.items():
        if re.search(habit, _code(sql), re.IGNORECASE):
            return remedy
    found = _MISPLACED_WORD.search(message)
    return f"If {found[found.lastindex or 0]} is a name, put it in backticks." if found else ""


def table_without_events(sql: str, inputs: Sequence[Input], message: str) -> tuple[int, str, str] | None:
    """The line, the problem and the remedy, if Flink's `message` comes of a window or a pattern over a table."""
    tables = [each.name for each in inputs if each.role == "table"]
    if not (tables and (found := _NEEDS_EVENTS.search(code := _code(sql))) and _ABOUT_TIME.search(message)):
        return None
    function = found[0].rstrip("( \n").upper()
    problem = f"{function} cannot take a row back, so it cannot read {' or '.join(tables)}, which is `as: table`."
    remedy = "Give that input a `time`, and leave `as` out: a later change to a row is then reported, and not applied."
    if function in ("TUMBLE", "HOP"):
        remedy = (
            f"Use a stream with {_DAILY}, which follows its table.\nIn SQL, GROUP BY FLOOR(created_at TO DAY) does too."
        )
    return code.count("\n", 0, found.start()), problem, remedy


def _code(sql: str) -> str:
    return _STRINGS_AND_COMMENTS.sub(lambda found: found[1] or "\n" * found[0].count("\n"), sql)
