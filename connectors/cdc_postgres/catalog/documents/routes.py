"""The routes by which a document's tables lead to its keys. Embeds and SQL both come down to these."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from cdc_postgres.catalog.tables import AnalysedSql, DocumentPart, JoinHop, SourceTable
from cdc_postgres.tracer.paths import Term

ROOT = -1


@dataclass(frozen=True)
class RouteStep:
    """A join to a table that is further from the key. Each pair has the term of the table before it first."""

    table: SourceTable
    pairs: tuple[tuple[Term, Term], ...]


@dataclass(frozen=True)
class Route:
    """The way from a root, whose row gives the key, to one use of a table. With no `key`, there is no way."""

    root: SourceTable
    key: tuple[Term, ...]
    steps: tuple[RouteStep, ...]
    watched: frozenset[str]  # the columns of its table whose change can change a document
    needs_old: bool = True  # unless a foreign key makes the table before it change whenever these values do

    @property
    def table(self) -> SourceTable:
        return self.steps[-1].table if self.steps else self.root

    @property
    def leads(self) -> tuple[str, ...]:
        """The columns of its table whose values lead to documents."""
        terms = [own for _, own in self.steps[-1].pairs] if self.steps else self.key
        return tuple(column for term in terms for column in term.columns)

    @property
    def joins(self) -> Iterator[tuple[SourceTable, RouteStep]]:
        """Each step, with the table before it."""
        return zip([self.root, *(step.table for step in self.steps)], self.steps, strict=False)


def routes_of(table: SourceTable) -> dict[int, Route]:
    """A document's routes, by the numbers that the checkpoint holds with join values. Those of embeds come first."""
    document = table.document
    assert document
    if document.query:
        return dict(enumerate(_of_sql(document.query, document, None)))
    root = Route(table, tuple(Term((name,)) for name in table.key), (), document.used_columns(table))
    embedded, owners = [], [(document, root)]
    for hops, embed in document.paths():
        last = hops[-1]
        watched = embed.used_columns(last.table, last)
        embedded.append(Route(table, root.key, tuple(map(_step, hops)), watched, not last.referenced))
        if last is embed.hops[-1]:
            owners.append((embed, embedded[-1]))
    computed = [route for part, own in owners for field in part.fields for route in _of_sql(field, part, own)]
    return {ROOT: root, **dict(enumerate([*embedded, *_merged(computed)]))}


def _step(hop: JoinHop) -> RouteStep:
    pairs = zip(hop.outer, hop.inner, strict=True)
    return RouteStep(hop.table, tuple((Term((outer,)), Term((inner,))) for outer, inner in pairs))


def _of_sql(analysed: AnalysedSql, part: DocumentPart, own: Route | None) -> list[Route]:
    """`own` is the route to a field's own row."""
    tables: Mapping[int, SourceTable] = {each.oid: each for each in part.sql_tables}

    def leading_to(number: int) -> list[Route]:
        if own and number == 0:
            return [own]
        use = analysed.uses[number]
        table = tables[use.oid]
        watched = frozenset({*use.columns, *table.key})
        linked = [
            Route(before.root, before.key, (*before.steps, RouteStep(table, link.pairs)), watched)
            for link in use.links
            for before in leading_to(link.parent)
        ]
        return linked or [Route(table, use.key, (), watched)]

    return _merged([route for number in range(1 if own else 0, len(analysed.uses)) for route in leading_to(number)])


def _merged(routes: Sequence[Route]) -> list[Route]:
    """A count and an average of the same children need to be traced only once."""
    found: dict[object, Route] = {}
    for route in routes:
        way = route.root.oid, route.key, tuple((step.table.oid, step.pairs) for step in route.steps)
        watched = route.watched | found[way].watched if way in found else route.watched
        found[way] = Route(route.root, route.key, route.steps, watched)
    return list(found.values())
