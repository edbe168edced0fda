"""Finds the joins that foreign keys allow between two tables."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from cdc_postgres.connection import Connection

_FOREIGN_KEYS = """
    SELECT conname, conrelid, confrelid, convalidated,
           ARRAY(SELECT attname::text FROM unnest(conkey) WITH ORDINALITY k (number, place)
                   JOIN pg_attribute ON (attrelid, attnum) = (conrelid, number) ORDER BY place),
           ARRAY(SELECT attname::text FROM unnest(confkey) WITH ORDINALITY k (number, place)
                   JOIN pg_attribute ON (attrelid, attnum) = (confrelid, number) ORDER BY place)
      FROM pg_constraint
     WHERE contype = 'f' AND conparentid = 0 AND (conrelid = ANY(%(oids)s::oid[]) OR confrelid = ANY(%(oids)s::oid[]))
     ORDER BY conname, oid
"""


@dataclass(frozen=True)
class Link:
    """A foreign key, followed one way or the other."""

    start: int
    end: int
    outer: tuple[str, ...]
    inner: tuple[str, ...]
    name: str = ""
    forward: bool = False  # from the referring table
    enforced: bool = False

    @property
    def pairs(self) -> frozenset[tuple[str, str]]:
        return frozenset(zip(self.outer, self.inner, strict=True))

    def is_meant_by(self, join: Mapping[str, str] | str | None) -> bool:
        if isinstance(join, str):
            return join == self.name or (join,) == (self.outer if self.forward else self.inner)
        return join is None or self.pairs == frozenset(join.items())

    def reverses(self, other: "Link") -> bool:
        return (self.end, self.pairs) == (other.start, frozenset((inner, outer) for outer, inner in other.pairs))

    def __str__(self) -> str:
        """As a pipeline file would say it."""
        pairs = (f"{_as_yaml(outer)}: {_as_yaml(inner)}" for outer, inner in zip(self.outer, self.inner, strict=True))
        return f"join: {{{', '.join(pairs)}}}"


Route = tuple[Link, ...]


class Links:
    def __init__(self, connection: Connection, oids: Collection[int]) -> None:
        self._links: list[Link] = []
        for name, child, parent, valid, columns, referred in connection.execute(_FOREIGN_KEYS, {"oids": list(oids)}):
            self._links.append(Link(child, parent, tuple(columns), tuple(referred), name, True, valid))
            self._links.append(Link(parent, child, tuple(referred), tuple(columns), name))

    def __iter__(self) -> Iterator[Link]:
        return iter(self._links)

    def between(self, start: int, end: int, join: Mapping[str, str] | str | None) -> list[Link]:
        """Columns that the settings pair are joined whether or not a foreign key does."""
        found = [link for link in self._links if (link.start, link.end) == (start, end) and link.is_meant_by(join)]
        if not found and isinstance(join, Mapping):
            return [Link(start, end, tuple(join), tuple(join.values()))]
        distinct: dict[frozenset[tuple[str, str]], Link] = {}
        for link in sorted(found, key=lambda link: not link.enforced):
            distinct.setdefault(link.pairs, link)
        return list(distinct.values())

    def through_any(self, start: int, end: int) -> list[Route]:
        """By way of a table that refers to both."""
        middles = dict.fromkeys(link.end for link in self._links if link.start == start and not link.forward)
        routes = (two_hops(self.between(start, each, None), self.between(each, end, None)) for each in middles)
        return [(first, second) for each in routes for first, second in each if second.forward and not first.forward]


def two_hops(firsts: Sequence[Link], seconds: Sequence[Link]) -> list[Route]:
    return [(first, second) for first in firsts for second in seconds if not second.reverses(first)]


def _as_yaml(name: str) -> str:
    return name if re.fullmatch(r"[^\W\d]\w*", name) else json.dumps(name, ensure_ascii=False)
