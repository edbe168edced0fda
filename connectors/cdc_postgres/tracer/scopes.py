"""What names mean at some place in a query, by Postgres's rules."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from cdc_postgres.tracer.lineage import UNKNOWN
from cdc_postgres.tracer.paths import Lineage

# Each column's name and lineage. The name is "" if it is not known, and None stands for any number of such columns.
Columns = Sequence[tuple[str | None, Lineage]]

ANY_COLUMNS: Columns = ((None, UNKNOWN),)


class NotUnderstood(Exception):
    """The tracer cannot vouch for a query. The message says what it met."""


@dataclass(frozen=True)
class FromItems:
    """The rows of some of a FROM clause."""

    columns: Columns = ()  # what `*` gives, and what a bare name can mean
    named: Mapping[str, Columns] = field(default_factory=dict)  # by alias
    uses: frozenset[int] = frozenset()

    def beside(self, other: "FromItems") -> "FromItems":
        if self.named.keys() & other.named.keys():
            raise NotUnderstood("two tables of one name")
        return FromItems([*self.columns, *other.columns], {**self.named, **other.named}, self.uses | other.uses)


@dataclass(frozen=True)
class NameScope:
    """One level of a query, with those around it."""

    outer: "NameScope | None" = None
    items: FromItems = field(default_factory=FromItems)
    ctes: Mapping[str, Callable[[], Columns]] = field(default_factory=dict)

    def __iter__(self) -> Iterator["NameScope"]:
        yield self
        yield from self.outer or ()

    def cte(self, name: str) -> Callable[[], Columns] | None:
        return next((level.ctes[name] for level in self if name in level.ctes), None)

    def table(self, alias: str) -> Columns | None:
        return next((level.items.named[alias] for level in self if alias in level.items.named), None)

    def column(self, alias: str | None, name: str) -> Lineage | None:
        """What a reference means: a column, or else a table's whole row. Postgres has refused an ambiguous one."""
        levels = [level.items.columns for level in self] if alias is None else [self.table(alias) or ()]
        unsure: list[tuple[str | None, Lineage]] = []  # columns that may have this name, and then hide outer ones
        for columns in levels:
            if found := [(each, value) for each, value in columns if each == name]:
                return whole_row([*found, *unsure]) if unsure or len(found) > 1 else found[0][1]
            unsure += [(each, value) for each, value in columns if not each]
        row = self.table(name) if alias is None else None
        return whole_row([*(row or ()), *unsure]) if unsure or row is not None else None


def whole_row(columns: Columns) -> Lineage:
    return Lineage(reads=frozenset().union(*(value.reads for _, value in columns)))


def by_position(columns: Columns) -> list[Lineage]:
    if any(name is None for name, _ in columns):
        raise NotUnderstood("a `*` over a function's columns")
    return [value for _, value in columns]


def renamed(columns: Columns, names: Sequence[str]) -> Columns:
    """Gives the first columns the names of an alias."""
    if not names:
        return columns
    return [*zip(names, by_position(columns[: len(names)]), strict=False), *columns[len(names) :]]
