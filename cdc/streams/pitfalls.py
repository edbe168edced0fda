"""SQL that Flink takes without a word, and that does not do what it seems to."""

import re
from collections.abc import Iterator, Sequence
from zoneinfo import available_timezones

from cdc.config.settings import suggest
from cdc.schema import Column
from cdc.streams.blueprint import Input
from cdc.streams.compute import AGGREGATES, COMPARISONS
from cdc.streams.flink.jvm import Jvm
from cdc.streams.flink.syntax import Node

Pitfall = tuple[Node, str, str]  # where, the problem, and the remedy

_CLOCK_WORDS = {"CURRENT_TIMESTAMP", "CURRENT_DATE", "CURRENT_TIME", "LOCALTIMESTAMP", "LOCALTIME"}
_CLOCK_CALLS = {"NOW", "CURRENT_ROW_TIMESTAMP", "UNIX_TIMESTAMP", "PROCTIME"}  # with no argument
_ZONE_ARGUMENTS = {"CONVERT_TZ": slice(1, 3), "TO_TIMESTAMP_LTZ": slice(2, 3)}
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

    for test in (each for each in tree.walk() if each.kind in COMPARISONS or each.calls == "NULLIF"):
        for column in (each for each in test.operands if each.kind == "IDENTIFIER"):
            found = [each.labels if each else None for each in columns(column.name)]
            labels = [label for each in found for label in each or ()]
            for text in (each for each in test.operands if each.kind == "STRING"):
                if found and all(found) and text.name not in labels:
                    yield text, f"{column.name} is an enum with no label '{text.name}'.", suggest(text.name, labels)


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
