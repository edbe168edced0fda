"""Parses Postgres's SQL with sqlglot, and answers what a node of its tree is."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar

import sqlglot
from sqlglot import TokenType, exp
from sqlglot.dialects.postgres import Postgres
from sqlglot.errors import SqlglotError
from sqlglot.parsers.postgres import PostgresParser

from cdc_postgres.tracer.scopes import NotUnderstood
from cdc_postgres.tracer.tokens import fold, tokenize, with_neighbours

QUERIES = (exp.Select, exp.SetOperation, exp.Subquery, exp.Values)

# Reserved in Postgres, so no bare one is a column.
_RESERVED = re.compile(
    "all|and|any|array|as|asc|case|default|desc|distinct|else|end|false|for|from|full|group|in|is|join|left|like|limit"
    "|not|null|offset|on|only|or|order|right|select|then|to|true|union|using|when|where|window|with"
)


class _PlainPostgres(Postgres):
    """Keeps every call as it was written. To translate one, sqlglot would turn some of its columns into keywords."""

    class Parser(PostgresParser):
        """Also reads `->` as Postgres's operator, never as a lambda."""

        FUNCTIONS: ClassVar[dict[str, Any]] = {}
        LAMBDAS: ClassVar[dict[TokenType, Any]] = {TokenType.FARROW: PostgresParser.LAMBDAS[TokenType.FARROW]}

        def _parse_expression(self) -> exp.Expr | None:
            """Notes where an item of a select list stands."""
            first = self._curr
            if node := super()._parse_expression():
                node.meta["span"] = first.start, self._prev.end + 1
            return node


def parse(text: str) -> tuple[exp.Expr, set[str]]:
    """The tree, and the words that it does not hold as names. sqlglot may have taken a column for a keyword."""
    try:
        tree = sqlglot.parse_one(text, dialect=_PlainPostgres)
    except (SqlglotError, AttributeError, IndexError, KeyError, TypeError, ValueError):  # it has let each through
        raise NotUnderstood("syntax that it cannot parse") from None
    tokens = tokenize(text)
    if sum(token.is_word("select") for token in tokens) != len(list(tree.find_all(exp.Select))):
        raise NotUnderstood("syntax that it cannot parse")
    if any(token.is_word("table") and not before.is_sign(".") for before, token, _ in with_neighbours(tokens)):
        raise NotUnderstood("the TABLE command")
    placed = {each.meta.get("start") for each in tree.find_all(exp.Identifier)}
    return tree, {
        token.text
        for before, token, after in with_neighbours(tokens)
        if token.is_name and token.start not in placed and not (after.is_sign("(") or before.is_sign("::"))
        if before.is_sign(".") or token.kind == "quoted" or not _RESERVED.fullmatch(token.text)
    }


def require_only(node: exp.Expr, *known: str) -> None:
    if unknown := [name for name, value in node.args.items() if value and name not in known]:
        raise NotUnderstood(f"a clause that it does not know ({unknown[0].rstrip('_')})")


def name_of(node: exp.Expr | None) -> str:
    if isinstance(node, exp.ColumnDef):
        return name_of(node.this)
    if not isinstance(node, exp.Identifier):
        raise NotUnderstood("a name that it cannot read")
    return node.name if node.quoted else fold(node.name)


def alias_of(node: exp.Expr) -> tuple[str | None, list[str]]:
    """The name that an item of FROM is given, and those for its columns."""
    alias = node.args.get("alias")
    return (name_of(alias.this) if alias.this else None, list(map(name_of, alias.columns))) if alias else (None, [])


def output_name(node: exp.Expr) -> str:
    """The name that Postgres gives an item of a select list, or "" if we do not know."""
    if isinstance(node, exp.Alias):
        return name_of(node.args["alias"])
    if isinstance(node, exp.Paren | exp.Cast):
        return output_name(node.this)
    return name_of(node.this) if isinstance(node, exp.Column) else ""


def bare(node: exp.Expr) -> exp.Expr:
    return bare(node.this) if isinstance(node, exp.Paren | exp.Alias) else node


def is_query(node: exp.Expr) -> bool:
    """Whether it is a query with no alias, unlike a join in parentheses."""
    if not isinstance(node, QUERIES) or node.args.get("alias"):
        return False
    return not isinstance(node, exp.Subquery) or (not node.args.get("joins") and is_query(node.this))


def is_call(node: exp.Expr, *names: str) -> bool:
    """Whether it calls one of these functions with one argument."""
    return isinstance(node, exp.Anonymous) and fold(node.name) in names and len(node.expressions) == 1


def conjuncts(node: exp.Expr | None) -> Iterator[exp.Expr]:
    waiting = [node] if node else []
    while waiting:
        if isinstance(each := bare(waiting.pop()), exp.And):
            waiting += [each.expression, each.this]
        else:
            yield each


def constant(node: exp.Expr) -> str | None:
    """The SQL of a plain constant, as a term holds it. A view's definition casts each string."""
    node = bare(node)
    if isinstance(node, exp.Cast) and not node.to.expressions and node.this.is_string:
        is_text = node.to.is_type("text", "varchar") or node.to.this == exp.DataType.Type.USERDEFINED
        return constant(node.this) if is_text else None
    if node.is_string and "\\" not in node.name:
        return "'" + node.name.replace("'", "''").replace("{", "{{").replace("}", "}}") + "'"
    return node.name if isinstance(node, exp.Literal) and node.name.isdecimal() else None


def own_nodes(node: exp.Expr) -> Iterator[exp.Expr]:
    """The nodes of an expression, without those of its subqueries."""
    return node.walk(prune=lambda each: isinstance(each, QUERIES))
