"""Traces one query. What cannot be traced gets no path, so that its changes read every document again."""

from collections.abc import Sequence
from dataclasses import dataclass

from cdc_postgres.identifiers import quote
from cdc_postgres.tracer.lineage import UNKNOWN
from cdc_postgres.tracer.paths import QueryUse, RelationFacts, find_paths, key_sources
from cdc_postgres.tracer.scopes import NotUnderstood
from cdc_postgres.tracer.tokens import tokenize, with_neighbours


@dataclass(frozen=True)
class TracedQuery:
    """Each use of a table in a query, with its path."""

    uses: tuple[QueryUse, ...]
    key_sources: tuple[int, ...] = ()
    not_understood: str = ""  # what kept it from being traced at all


def trace_query(
    text: str, relations: Sequence[RelationFacts], search_path: Sequence[str], names: Sequence[str], key: Sequence[str]
) -> TracedQuery:
    """`relations` are all that Postgres found in the query and its views, and `names` are those of its columns."""
    from cdc_postgres.tracer.resolver import QueryResolver  # sqlglot is slow to import

    resolver = QueryResolver(relations, search_path)
    try:
        columns = resolver.resolve(text)
    except NotUnderstood as obstacle:
        return TracedQuery(_without_paths(relations), not_understood=str(obstacle))
    by_name = dict(columns)
    if len(columns) == len(names) and None not in by_name:
        by_name = {name: value for name, (_, value) in zip(names, columns, strict=True)}
    lineages = [by_name.get(name, UNKNOWN) for name in key]
    uses = find_paths(resolver.graph, lineages)
    return TracedQuery((*uses, *_unseen(relations, uses)), key_sources(uses, lineages))


def trace_field(
    expression: str, own: RelationFacts, relations: Sequence[RelationFacts], search_path: Sequence[str]
) -> TracedQuery:
    """Traces an expression over a row of the table `own`, which is the first use. The paths end there."""
    from cdc_postgres.tracer.resolver import QueryResolver

    resolver = QueryResolver(relations, search_path)
    try:
        resolver.resolve(field_query(expression, own.schema, own.name))
    except NotUnderstood as obstacle:
        tokens = with_neighbours(tokenize(expression))
        is_named = any(
            token.is_name and token.text == own.name and not after.is_sign(".") for _, token, after in tokens
        )
        is_read_again = is_named or any(each.definition for each in relations)
        others = [each for each in relations if is_read_again or each.oid != own.oid]
        return TracedQuery(_without_paths([own, *others]), not_understood=str(obstacle))
    uses = find_paths(resolver.graph, None)
    return TracedQuery((*uses, *_unseen(relations, uses)))


def field_query(expression: str, schema: str, table: str) -> str:
    return f"SELECT (\n{expression}\n) FROM {quote(schema, table)}"


def _unseen(relations: Sequence[RelationFacts], uses: Sequence[QueryUse]) -> tuple[QueryUse, ...]:
    """Postgres has the last word on which tables a query names."""
    return _without_paths([each for each in relations if all(use.oid != each.oid for use in uses)])


def _without_paths(relations: Sequence[RelationFacts]) -> tuple[QueryUse, ...]:
    tables = (each for each in relations if each.definition is None)
    return tuple(QueryUse(each.oid, tuple(column.name for column in each.columns)) for each in tables)
