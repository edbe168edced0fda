"""Chooses, for each use of a table in a query, a path of equalities to the document's key.

An equality *restricts* a use if the rows that fail it can be left out, and no document changes. A *root* is a use whose
own columns give the whole key. Every other use gets a link to one that already has a path, so the paths form a tree.
That is what makes it safe to follow them later, through tables that have changed since: where a path is broken, the
change nearest to the root is traced through rows that are still there.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

MAX_PATHS = 16  # of one use. A join to a union has one for each arm, and those multiply.


class Term(Struct, frozen=True, omit_defaults=True):
    """An expression over one row. It cannot fail, and is NULL if any of its columns is. A constant has no columns."""

    columns: tuple[str, ...]
    sql: str = "{}"  # with a {} for each column
    elements: bool = False  # it is an array, and stands for each of its elements

    @property
    def is_column(self) -> bool:
        return self.sql == "{}" and not self.elements


class UseLink(Struct, frozen=True):
    """The equalities between a use and another that is nearer to the key. Each pair has the other's term first."""

    parent: int
    pairs: tuple[tuple[Term, Term], ...]


class QueryUse(Struct, frozen=True, omit_defaults=True):
    """One use of a table in a query. With neither `key` nor `links`, it has no path."""

    oid: int
    columns: tuple[str, ...]  # all that the query reads of it
    key: tuple[Term, ...] = ()  # if it is a root
    links: tuple[UseLink, ...] = ()  # a row is traced along each

    @property
    def leads(self) -> tuple[str, ...]:
        """The columns whose values lead to its documents."""
        terms = [*self.key, *(own for link in self.links for _, own in link.pairs)]
        return tuple(dict.fromkeys(column for term in terms for column in term.columns))


@dataclass(frozen=True)
class ColumnFacts:
    """What the tracer must know of a column."""

    name: str
    type_name: str
    exact: bool = True  # equal values have the same text, unlike 1.0 and 1.00
    is_array: bool = False  # of anything but records


@dataclass(frozen=True)
class RelationFacts:
    """What the tracer must know of a table, or of a view, which has a `definition`."""

    oid: int
    schema: str
    name: str
    columns: tuple[ColumnFacts, ...]
    unique: tuple[tuple[str, ...], ...] = ()
    definition: str | None = None


@dataclass(frozen=True)
class BoundTerm:
    """A term over the row of one use."""

    use: int
    term: Term
    type_name: str = ""
    exact: bool = True
    is_array: bool = False
    of_any_row: bool = False  # another term of the same use, in the same row of the result, may be another row's
    unique: bool = False  # no other row has an equal value, so a group of them has only one spelling


@dataclass(frozen=True, eq=False)
class Lineage:
    """What is known of an expression's value, if that is not NULL."""

    sinks: tuple[BoundTerm, ...] = ()  # a condition on the value may be applied to each of these instead
    origins: tuple[BoundTerm, ...] = ()  # the value is that of one of these, for some row. Empty if that is not known.
    reads: frozenset[tuple[int, str]] = frozenset()  # the columns that are read if the value is


@dataclass(frozen=True)
class Restriction:
    """A use's rows matter only where `sink` equals one of the `origins`."""

    sink: BoundTerm
    origins: tuple[BoundTerm, ...]
    select: int  # those of one SELECT hold for the same pair of rows


@dataclass
class QueryGraph:
    """A query's uses of tables, the columns that it reads of each, and the equalities among them."""

    tables: list[RelationFacts] = field(default_factory=list)  # by use
    reads: set[tuple[int, str]] = field(default_factory=set)
    restrictions: list[Restriction] = field(default_factory=list)


def find_paths(graph: QueryGraph, key: Sequence[Lineage] | None) -> tuple[QueryUse, ...]:
    """With no `key`, the paths lead to the first use, as a field's lead to its own row."""
    roots = _roots(graph, [each.sinks for each in key or ()])
    implied = implied_roots(graph, key or ())
    counts = dict.fromkeys([0] if key is None else roots, 1)  # the paths of each use that has any
    candidates = sorted(_candidates(graph), key=lambda each: _rank(graph, *each))
    links: dict[int, tuple[UseLink, ...]] = {}
    while True:
        open_ones = (each for each in candidates if each[0] not in counts)
        if chosen := next((each for each in open_ones if _count(each[1], counts) <= MAX_PATHS), None):
            use, links[chosen[0]] = chosen
            counts[use] = _count(links[use], counts)
        elif (root := next((use for use in implied if use not in counts), None)) is not None:
            roots[root], counts[root] = implied[root], 1
        else:
            break
    return tuple(
        QueryUse(
            table.oid,
            tuple(each.name for each in table.columns if (use, each.name) in graph.reads),
            roots.get(use, ()),
            links.get(use, ()),
        )
        for use, table in enumerate(graph.tables)
    )


def key_sources(uses: Sequence[QueryUse], key: Sequence[Lineage]) -> tuple[int, ...]:
    """Roots whose rows, together, have every key that the query returns. Empty if there are none such."""

    def roots_of(use: int) -> set[int]:
        return {use} if uses[use].key else set().union(*(roots_of(link.parent) for link in uses[use].links))

    for column in key:
        found = [roots_of(origin.use) for origin in column.origins]
        if found and all(found):
            return tuple(sorted(set().union(*found)))
    return ()


def implied_roots(graph: QueryGraph, key: Sequence[Lineage]) -> dict[int, tuple[Term, ...]]:
    """The uses whose own columns are equal to the whole key, each with those terms."""
    return _roots(graph, [_with_equal_terms(graph, each.sinks) for each in key])


def _roots(graph: QueryGraph, key: Sequence[Sequence[BoundTerm]]) -> dict[int, tuple[Term, ...]]:
    by_use = [{each.use: each.term for each in reversed(sinks) if not each.term.elements} for sinks in key]
    whole = {
        use: tuple(terms[use] for terms in by_use)
        for use in range(len(graph.tables))
        if all(use in terms for terms in by_use)
    }
    return {use: terms for use, terms in whole.items() if any(term.columns for term in terms)}


def _with_equal_terms(graph: QueryGraph, sinks: Sequence[BoundTerm]) -> list[BoundTerm]:
    """Adds what is equal to the key's column byte for byte, as an order line's `order_id` is to its order's `id`."""
    found = list(sinks)
    for known in found:  # which grows
        for each in graph.restrictions:
            alike = each.sink.exact and known.exact and each.sink.type_name == known.type_name
            if each.origins == (known,) and alike and not known.term.elements and each.sink not in found:
                found.append(each.sink)
    return found


def _candidates(graph: QueryGraph) -> list[tuple[int, tuple[UseLink, ...]]]:
    """Each use with links that would do for it. The equalities between two rows make one link."""
    alone = []
    pairs: dict[tuple[int, int, int], list[tuple[Term, Term]]] = defaultdict(list)
    for each in graph.restrictions:
        sink, (first, *others) = each.sink, each.origins
        if others or first.of_any_row:
            alone.append((sink.use, tuple(UseLink(origin.use, ((origin.term, sink.term),)) for origin in each.origins)))
        else:
            pairs[sink.use, first.use, each.select].append((first.term, sink.term))
    together = [(use, (UseLink(parent, tuple(dict.fromkeys(found))),)) for (use, parent, _), found in pairs.items()]
    return [*together, *alone]


def _count(links: Sequence[UseLink], counts: Mapping[int, int]) -> int:
    return sum(counts.get(link.parent, MAX_PATHS + 1) for link in links)


def _rank(graph: QueryGraph, use: int, links: Sequence[UseLink]) -> int:
    """Links that find few rows come first: by a whole unique key, then by the end of one, and last by a tenant's id."""

    def of_side(table: RelationFacts, terms: Sequence[Term]) -> int:
        columns = {column for term in terms for column in term.columns}
        return min((0 if set(key) <= columns else 1 if key[-1] in columns else 2 for key in table.unique), default=2)

    def of_link(link: UseLink) -> int:
        theirs, own = zip(*link.pairs, strict=True)
        return min(of_side(graph.tables[link.parent], theirs), of_side(graph.tables[use], own))

    return max(map(of_link, links))
