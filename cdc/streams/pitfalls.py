"""SQL that Flink takes without a word, and that does not do what it seems to."""

import re
from collections.abc import Callable, Iterator, Sequence
from zoneinfo import available_timezones

from cdc.config.settings import suggest
from cdc.schema import Column
from cdc.streams.blueprint import Input
from cdc.streams.compute import AGGREGATES, COMPARISONS
from cdc.streams.flink.jvm import Jvm
from cdc.streams.flink.syntax import Node
from cdc.streams.flink.types import literal
from cdc.streams.sorting import sort_keys

Pitfall = tuple[Node, str, str]  # where, the problem, and the remedy

_CLOCK_WORDS = {"CURRENT_TIMESTAMP", "CURRENT_DATE", "CURRENT_TIME", "LOCALTIMESTAMP", "LOCALTIME"}
_CLOCK_CALLS = {"NOW", "CURRENT_ROW_TIMESTAMP", "UNIX_TIMESTAMP", "PROCTIME"}  # with no argument
_ZONE_ARGUMENTS = {"CONVERT_TZ": slice(1, 3), "TO_TIMESTAMP_LTZ": slice(2, 3)}
_ORDERS = {"LESS_THAN", "LESS_THAN_OR_EQUAL", "GREATER_THAN", "GREATER_THAN_OR_EQUAL", "BETWEEN"}
_EXTREMES = {"MIN", "MAX", "GREATEST", "LEAST"}
_DIRECTIONS = {"ASC", "DESC", "NULLS", "FIRST", "LAST"}
_OFFSET = re.compile(r"(?:UTC|GMT)?\s*([+-])(\d\d?):?(\d\d)?", re.IGNORECASE)


def uses_of_the_clock(tree: Node, inputs: Sequence[Input], anywhere: bool) -> Iterator[Pitfall]:
    """Unless `anywhere`, a query may stamp a row with the time, but neither test nor aggregate it."""
    aliases: set[str] = set()

    def readings(node: Node) -> list[Node]:
        return [each for each in node.walk() if _reads_clock(each) or _column_name(each) in aliases]

    for node in tree.walk():
        if node.kind == "AS" and node.operands[0].kind != "SELECT" and readings(node.operands[0]):
            aliases |= {node.operands[1].name} - {each.name for source in inputs for each in source.schema.columns}
    for node in tree.walk():
        if anywhere or node.kind in COMPARISONS or node.type == "BOOLEAN" or node.calls in AGGREGATES:
            for each in readings(node):
                problem = f"{each.shown} is read once, as a row comes, so no row would leave the result as time passes."
                yield each, problem, "For the last seven days, use a window: `window: {hopping: 7d, every: 1d}`."


def unknown_zones(tree: Node, jvm: Jvm) -> Iterator[Pitfall]:
    for call in (each for each in tree.walk() if each.calls in _ZONE_ARGUMENTS):
        for zone in (text for each in call.operands[_ZONE_ARGUMENTS[call.name]] for text in _possible_texts(each)):
            if not jvm.own.Syntax.knowsZone(zone.name, call.name == "CONVERT_TZ"):
                yield zone, f"Flink knows no zone '{zone.name}', and would not say so.", _zone_advice(zone.name)


def unknown_labels(tree: Node, inputs: Sequence[Input]) -> Iterator[Pitfall]:
    columns = _resolver(tree, inputs)
    for test in (each for each in tree.walk() if each.kind in COMPARISONS or each.calls == "NULLIF"):
        for column in (each for each in test.operands if each.kind == "IDENTIFIER"):
            found = [each.labels if each else None for each in columns(column.name)]
            labels = [label for each in found for label in each or ()]
            for text in (each for each in test.operands if each.kind == "STRING"):
                if found and all(found) and text.name not in labels:
                    yield text, f"{column.name} is an enum with no label '{text.name}'.", suggest(text.name, labels)


def orders_of_text(tree: Node, inputs: Sequence[Input], sql: str = "") -> Iterator[Pitfall]:
    """Enums and intervals are strings to Flink."""
    columns = _resolver(tree, inputs)
    keys = ("".join(each[0] for each in key if each[0].upper() not in _DIRECTIONS) for key in sort_keys(sql))
    sorted_by = {key.replace("`", "") for key in keys}
    ordered = [
        each for node in tree.walk() if node.kind in _ORDERS or node.calls in _EXTREMES for each in node.operands
    ]
    for node in (*ordered, *(each for each in tree.walk() if each.name in sorted_by)):
        found = list(columns(node.name)) if node.kind == "IDENTIFIER" else []
        if found and all(each and (each.labels or each.type.kind == "interval") for each in found) and found[0]:
            arms = " ".join(f"WHEN {literal(label)} THEN {n}" for n, label in enumerate(found[0].labels or (), 1))
            remedy = f"Use CASE {node.shown} {arms} END." if arms else "Use a column that holds it as a number."
            yield node, f"Flink would order {node.name} as text, and Postgres does not.", remedy


def other_meanings(tree: Node, in_compute: bool) -> Iterator[Pitfall]:
    """Functions that have Postgres's name, and another result."""
    floored = [each for node in tree.walk() if node.calls == "FLOOR" for each in node.operands]
    for node in tree.walk():
        if node.template.startswith("EXTRACT(DOW "):
            yield node, "DOW counts from 1 in Flink, and from 0 in Postgres.", "Use ISODOW, in which Sunday is 7."
        if node.template.startswith(("EXTRACT(SECOND ", "EXTRACT(EPOCH ")) and node not in floored:
            yield node, f"Flink cuts the fraction off in {node.shown}.", f"Write FLOOR({node.shown}), if that will do."
        if node.calls == "LOG" and len(node.operands) == 1:
            yield node, "LOG is to the base e in Flink, and 10 in Postgres.", "Write LN or LOG10."
        if node.calls in ("GREATEST", "LEAST") and not in_compute and not all(map(_is_never_null, node.operands)):
            yield (
                node,
                f"{node.name} is NULL in Flink if any value is, and Postgres skips those.",
                "Put each in a COALESCE.",
            )


def _is_never_null(node: Node) -> bool:
    return node.kind in ("NUMBER", "STRING") or node.calls in ("COALESCE", "IFNULL", "COUNT", "CASE")


def _resolver(tree: Node, inputs: Sequence[Input]) -> Callable[[str], Iterator[Column | None]]:
    renamings = [(each.operands[1].name, each.operands[0]) for each in tree.walk() if each.kind == "AS"]
    tables = {each.name: each for each in inputs}
    tables |= {name: tables[given.name] for name, given in renamings if _column_name(given) in tables}

    def columns(name: str, seen: frozenset[str] = frozenset()) -> Iterator[Column | None]:
        """All that it may stand for. None is something computed."""
        table, _, name = name.rpartition(".")
        for source in [tables[table]] if table in tables else inputs:
            yield from (each for each in source.schema.columns if each.name == name)
        for alias, given in renamings:
            if alias == name and name not in seen and table not in tables:
                yield from columns(given.name, seen | {name}) if given.kind == "IDENTIFIER" else [None]

    return columns


def _reads_clock(node: Node) -> bool:
    if node.kind == "IDENTIFIER":
        return node.template.upper() in _CLOCK_WORDS  # a column of such a name has backticks
    return node.calls in _CLOCK_WORDS or (node.calls in _CLOCK_CALLS and not node.operands)


def _column_name(node: Node) -> str | None:
    return node.name.rpartition(".")[2] if node.kind == "IDENTIFIER" else None


def _possible_texts(node: Node) -> list[Node]:
    if node.calls in ("CASE", "IF", "COALESCE", "IFNULL"):
        results = node.operands[len(node.operands) // 2 :] if node.name in ("CASE", "IF") else node.operands
        return [text for each in results for text in _possible_texts(each)]
    return [node] if node.kind == "STRING" else []


def _zone_advice(name: str) -> str:
    if offset := _OFFSET.fullmatch(name):
        return f"Did you mean 'GMT{offset[1]}{int(offset[2]):02}:{offset[3] or '00'}'?"
    zones = sorted(available_timezones())
    in_city = [each for each in zones if each.lower().endswith("/" + name.lower().replace(" ", "_"))]
    advice = f"Did you mean '{in_city[0]}'?" if in_city else suggest(name, zones)
    return advice if advice.startswith("Did") else "Give a zone's full name, such as 'Europe/Berlin'."
