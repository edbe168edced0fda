"""SQL as Flink's own parser reads it."""

import re
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from cdc.streams.flink.jvm import Jvm, java_errors
from cdc.streams.flink.types import literal

_PLACE = re.compile(r"`\$(\d+)`")
_QUOTED_FUNCTION = re.compile(r"^`(\w+)`\(")
_ENCLOSED = re.compile(r"\w+\(.*\)|CASE .* END", re.DOTALL)


class Node(Struct, frozen=True):
    kind: str  # Calcite's SqlKind, or STRING or NUMBER for such a literal
    name: str = ""  # a function's or operator's in capitals, an identifier's, or a string's text
    template: str = ""  # its SQL, with `$0`, `$1`... for its operands
    operands: tuple["Node", ...] = ()
    distinct: bool = False
    type: str = ""  # as Calcite spells it. Only the parts of a query have one, and not all of them.
    line: int = 0  # where it starts, from 0
    column: int = 0

    @property
    def sql(self) -> str:
        return self.with_operands(*(each.sql for each in self.operands))

    @property
    def shown(self) -> str:
        """As a user would write it, for a message."""
        if self.kind == "IDENTIFIER":
            return self.name if re.fullmatch(r"[\w.]+", self.name) else self.sql
        return self.with_operands(*(each.shown for each in self.operands))

    @property
    def calls(self) -> str:
        """The function's or operator's name, if it is a call."""
        return "" if self.kind in ("IDENTIFIER", "STRING") else self.name

    def with_operands(self, *operands: str) -> str:
        """As SQL that can itself be any operand."""
        if self.kind == "STRING":
            return literal(self.name)
        template = _QUOTED_FUNCTION.sub(r"\1(", self.template)
        if not self.operands:
            return template
        sql = _PLACE.sub(lambda place: operands[int(place[1])], template)
        return sql if _ENCLOSED.fullmatch(template) else f"({sql})"

    def walk(self) -> Iterator["Node"]:
        """Operands come before what is made of them."""
        for each in self.operands:
            yield from each.walk()
        yield self


def parse_expression(jvm: Jvm, text: str) -> Node:
    with java_errors():
        return msgspec.json.decode(jvm.own.Syntax.expression(text), type=Node)
