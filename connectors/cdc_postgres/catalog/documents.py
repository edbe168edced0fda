"""From a document's settings and the catalog to its tables and joins."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import msgspec
from msgspec.structs import replace

from cdc import Finding
from cdc.errors import KeyPath
from cdc.settings import did_you_mean
from cdc.view_settings import Condition
from cdc_postgres.catalog.admission import CatalogScan
from cdc_postgres.catalog.eligibility import TableNeeds
from cdc_postgres.catalog.tables import (
    DocumentPart,
    Ineligible,
    JoinHop,
    PgRelation,
    SourceTable,
    require_met,
    unknown_column,
)
from cdc_postgres.connection import Connection
from cdc_postgres.identifiers import display, quote
from cdc_postgres.settings import DocumentSettings, EmbedSettings, PartSettings

# JOINED: Finds the joins that foreign keys allow between two tables.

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
class JoinStep:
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

    def reverses(self, other: "JoinStep") -> bool:
        return (self.end, self.pairs) == (other.start, frozenset((inner, outer) for outer, inner in other.pairs))

    def __str__(self) -> str:
        """As a pipeline file would say it."""
        pairs = (f"{_as_yaml(outer)}: {_as_yaml(inner)}" for outer, inner in zip(self.outer, self.inner, strict=True))
        return f"join: {{{', '.join(pairs)}}}"


JoinPath = tuple[JoinStep, ...]


class ForeignKeys:
    def __init__(self, connection: Connection, oids: Collection[int]) -> None:
        self._links: list[JoinStep] = []
        for name, child, parent, valid, columns, referred in connection.execute(_FOREIGN_KEYS, {"oids": list(oids)}):
            self._links.append(JoinStep(child, parent, tuple(columns), tuple(referred), name, True, valid))
            self._links.append(JoinStep(parent, child, tuple(referred), tuple(columns), name))

    def __iter__(self) -> Iterator[JoinStep]:
        return iter(self._links)

    def between(self, start: int, end: int, join: Mapping[str, str] | str | None) -> list[JoinStep]:
        """Columns that the settings pair are joined whether or not a foreign key does."""
        found = [link for link in self._links if (link.start, link.end) == (start, end) and link.is_meant_by(join)]
        if not found and isinstance(join, Mapping):
            return [JoinStep(start, end, tuple(join), tuple(join.values()))]
        distinct: dict[frozenset[tuple[str, str]], JoinStep] = {}
        for link in sorted(found, key=lambda link: not link.enforced):
            distinct.setdefault(link.pairs, link)
        return list(distinct.values())

    def through_any(self, start: int, end: int) -> list[JoinPath]:
        """By way of a table that refers to both."""
        middles = dict.fromkeys(link.end for link in self._links if link.start == start and not link.forward)
        routes = (two_hops(self.between(start, each, None), self.between(each, end, None)) for each in middles)
        return [(first, second) for each in routes for first, second in each if second.forward and not first.forward]


def two_hops(firsts: Sequence[JoinStep], seconds: Sequence[JoinStep]) -> list[JoinPath]:
    return [(first, second) for first in firsts for second in seconds if not second.reverses(first)]


def _as_yaml(name: str) -> str:
    return name if re.fullmatch(r"[^\W\d]\w*", name) else json.dumps(name, ensure_ascii=False)


# JOINED: From a document's settings and the catalog to its tables and joins.


class InvalidDocument(Exception):
    def __init__(self, finding: Finding) -> None:
        self.finding = finding


def definition_of(settings: DocumentSettings) -> str:
    return hashlib.sha256(msgspec.json.encode(settings, enc_hook=dict)).hexdigest()[:16]


class DocumentPlanner:
    def __init__(self, admission: CatalogScan) -> None:
        self._admission = admission
        self._topic = ""
        self._needs: list[tuple[KeyPath, Ineligible]] = []
        self._before: dict[int, SourceTable] = {}

    def plan(self, name: str, settings: DocumentSettings, before: SourceTable | None) -> SourceTable:
        """The root table, with its `document`. `before` is the last plan."""
        self._topic, self._needs = self._admission.scope.documents[name], []
        self._before = {each.oid: each for each in before.members} if before else {}
        at, definition = ("documents", name), definition_of(settings)
        root = self._admit(self._relation(settings.table, (*at, "table")), TableNeeds(), at)
        earlier = before.document if before and before.definition == definition else None
        part = self._part(name, settings, [root], earlier, at)
        try:
            require_met([need for _, need in self._needs])
        except Ineligible as refusal:
            raise InvalidDocument(
                Finding(refusal.problem, refusal.remedy, self._needs[0][0], sql=refusal.sql)
            ) from None
        columns = (*(name for name in root.key if name not in part.columns), *part.columns)
        if clash := next((embed.name for embed in part.embeds if embed.name in root.key), None):
            raise InvalidDocument(Finding(f"'{clash}' is a key column.", "Rename the embed.", (*at, "embed", clash)))
        return replace(root, document=replace(part, columns=columns), definition=definition)

    @cached_property
    def _links(self) -> ForeignKeys:
        documents = self._admission.scope.settings.documents.values()
        names = {name for document in documents for name in document.table_names()}
        return ForeignKeys(
            self._admission.connection, [oid for name, oid in self._admission.oids.items() if name in names]
        )

    def _part(
        self, name: str, settings: PartSettings, tables: list[SourceTable], earlier: DocumentPart | None, at: KeyPath
    ) -> DocumentPart:
        """`tables` ends with its own."""
        table = tables[-1]
        listed = self._still_listed(settings.columns, table, planned_before=earlier is not None)
        self._require_columns([table], listed, (*at, "columns"))
        for condition in settings.where:
            self._require_columns(tables, [condition.column], (*at, "where", condition.column))
            self._require_labels(tables, condition, (*at, "where", condition.column))
        if hidden := [column for column in listed if column not in table.selected]:
            problem = f"`tables` leaves out the column {quote(hidden[0])} of {table.label}, so no document may hold it."
            raise InvalidDocument(Finding(problem, "Take it out of one of the two.", (*at, "columns")))
        columns = tuple(dict.fromkeys(listed)) or table.selected
        if clash := next((column for column in columns if column in settings.embed), None):
            problem = f"{table.label} has a column '{clash}' too."
            remedy = "Rename the embed, or list the other columns in `columns`."
            raise InvalidDocument(Finding(problem, remedy, (*at, "embed", clash)))
        known = {embed.name: embed for embed in earlier.embeds} if earlier else {}
        embeds = (
            self._embed(field, embed, table, known.get(field), (*at, "embed", field))
            for field, embed in settings.embed.items()
        )
        return DocumentPart(name, columns, settings.where, tuple(embeds))

    def _still_listed(self, columns: tuple[str, ...], table: SourceTable, planned_before: bool) -> tuple[str, ...]:
        """Without those that are withheld or were dropped, as in the table's own events. One must be left."""
        left_out = {*table.held_back, *table.derived}
        if planned_before:
            pairs = zip(columns, self._names_now(table.oid, columns), strict=True)
            left_out |= {name for name, now in pairs if not (now or table.attribute(name))}
        return tuple(name for name in columns if name not in left_out) or columns

    def _embed(
        self, name: str, settings: EmbedSettings, outer: SourceTable, earlier: DocumentPart | None, at: KeyPath
    ) -> DocumentPart:
        target = self._relation(settings.table, (*at, "table"))
        route = self._route(settings, outer, target, earlier, at)
        hops: list[JoinHop] = []
        for link in route:
            relation = self._admission.relations[link.end]
            self._require_columns([hops[-1].table if hops else outer], link.outer, (*at, "join"))
            # A foreign key holds for neither table's children.
            inherited = (hops[-1].table if hops else outer).children or (relation.leaves and not relation.partitioned)
            enforced = link.enforced and not inherited
            demands = TableNeeds(link.inner, old_values=not enforced, keyed=link is route[-1])
            hops.append(JoinHop(self._admit(relation, demands, at), link.outer, link.inner, enforced))
            self._require_columns([hops[-1].table], link.inner, (*at, "join"))
        tables = [hop.table for hop in hops]
        self._require_columns(tables, [column for column, _ in settings.order], (*at, "order_by"))
        many = len(route) > 1 or not target.is_unique_by(route[-1].inner)
        part = self._part(name, settings, tables, earlier, at)
        return replace(part, hops=tuple(hops), many=many, order=tuple(settings.order))

    def _route(
        self, settings: EmbedSettings, outer: SourceTable, target: PgRelation, earlier: DocumentPart | None, at: KeyPath
    ) -> JoinPath:
        links = self._links
        if through := settings.through:
            middle = self._relation(through.table, (*at, "through")).oid
            firsts = links.between(outer.oid, middle, through.join)
            routes = two_hops(firsts, links.between(middle, target.oid, settings.join))
        else:
            routes = [(link,) for link in links.between(outer.oid, target.oid, settings.join)]
            if settings.join is None and (not routes or (earlier and len(earlier.hops) > 1)):
                routes += links.through_any(outer.oid, target.oid)
        # No migration changes what an embed means, whichever foreign keys it adds or drops.
        if earlier and (in_use := self._in_use(routes, earlier.hops)):
            routes = [in_use]
        elif len(routes) > 1 or (earlier and routes):
            problem = f"{outer.label} can be joined to {target.label} in {len(routes)} ways."
            if earlier:
                problem = f"The foreign key that was followed no longer joins {outer.label} to {target.label}."
            choices = "\n".join(f"  {self._spell(route)}" for route in routes)
            raise InvalidDocument(Finding(problem, f"Add one of these:\n{choices}", at))
        if routes:
            self._admission.load(link.end for link in routes[0])
        if not routes or any(link.end not in self._admission.relations for link in routes[0]):
            named = f" '{settings.join}'" if isinstance(settings.join, str) else ""
            remedy = f"Pair the columns, as in join: {{column of {outer.name}: column of {target.name}}}."
            raise InvalidDocument(Finding(f"No foreign key{named} joins {outer.label} to {target.label}.", remedy, at))
        return routes[0]

    def _in_use(self, routes: Sequence[JoinPath], hops: Sequence[JoinHop]) -> JoinPath | None:
        """The one with the names that these hops have, or else with their columns under new names."""
        for renamed in (False, True):
            for route in routes:
                if len(route) == len(hops) and all(map(partial(self._is_hop, renamed=renamed), route, hops)):
                    return route
        return None

    def _is_hop(self, link: JoinStep, hop: JoinHop, renamed: bool) -> bool:
        outer = self._names_now(link.start, hop.outer) if renamed else hop.outer
        inner = self._names_now(link.end, hop.inner) if renamed else hop.inner
        ends = (hop.table.oid, self._admission.oids.get((hop.table.schema, hop.table.name)))
        return link.end in ends and link.pairs == frozenset(zip(outer, inner, strict=True))

    def _names_now(self, oid: int, names: tuple[str, ...]) -> tuple[str, ...]:
        if oid not in self._before:
            return names
        self._admission.load([oid])
        relation = self._admission.relations.get(oid)
        now = {each.number: each.name for each in relation.attributes} if relation else {}
        renames = {each.name: now.get(each.number, "") for each in self._before[oid].attributes}
        return tuple(renames.get(name, "") for name in names)

    def _spell(self, route: Sequence[JoinStep]) -> str:
        if len(route) == 1:
            return str(route[0])
        middle = next(display(*name) for name, oid in self._admission.oids.items() if oid == route[0].end)
        return f"through: {{table: {middle}, {route[0]}}}, {route[1]}"

    def _relation(self, name: tuple[str, str], at: KeyPath) -> PgRelation:
        if relation := self._admission.named(name):
            return relation
        raise InvalidDocument(self._admission.no_table(name, at))

    def _admit(self, relation: PgRelation, demands: TableNeeds, at: KeyPath) -> SourceTable:
        rules = self._admission.scope.member_rules(relation.schema, relation.name, self._topic)
        try:
            table, needs = self._admission.admit(relation, rules, demands)
        except Ineligible as refusal:
            raise InvalidDocument(refusal.finding(relation.label, at)) from None
        self._needs += [(at, Ineligible(f"{relation.label} {need.problem}", need.remedy, need.sql)) for need in needs]
        return table

    def _require_columns(self, tables: Sequence[SourceTable], names: Sequence[str], at: KeyPath) -> None:
        for name in names:
            if not any(table.attribute(name) for table in tables):
                relation = self._admission.relations[tables[-1].oid]
                raise InvalidDocument(unknown_column(name, relation).finding(relation.label, at))

    def _require_labels(self, tables: Sequence[SourceTable], condition: Condition, at: KeyPath) -> None:
        """After a label is renamed, Postgres would refuse each of the document's queries."""
        column = next(filter(None, (table.attribute(condition.column) for table in reversed(tables))))
        labels = self._admission.type_of(column.type_oid).labels
        for value in condition.values:
            if labels and value is not None and value not in labels:
                problem = f"{column.name} is of type {column.declared}, which has no label '{value}'."
                raise InvalidDocument(Finding(problem, did_you_mean(value, labels), at))
