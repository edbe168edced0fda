"""Turns a document's settings into its tables and joins, by the foreign keys in the catalog."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec
from msgspec.structs import replace
from pydantic import BaseModel

from cdc import Finding
from cdc.errors import KeyPath
from cdc.settings import did_you_mean
from cdc.view_settings import Condition
from cdc_postgres.catalog.documents.queries import SqlPlanner, require_nothing_inherited_is_hidden
from cdc_postgres.catalog.eligibility import CatalogScan, InvalidSettings, TableNeeds
from cdc_postgres.catalog.tables import DocumentPart, Ineligible, JoinHop, PgRelation, SourceTable, unknown_column
from cdc_postgres.connection import PgConnection
from cdc_postgres.identifiers import display, quote
from cdc_postgres.settings import DocumentSettings, EmbedSettings, PartSettings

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
_LATER_KEYS: dict[str, object] = {"fields": {}, "sql": None, "sql_file": None, "key": (), "depends_on": None}


@dataclass(frozen=True)
class JoinStep:
    """A join from one table to another: a foreign key followed either way, or columns that the settings pair."""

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
        """Writes the join as in a pipeline file."""
        pairs = (f"{_as_yaml(outer)}: {_as_yaml(inner)}" for outer, inner in zip(self.outer, self.inner, strict=True))
        return f"join: {{{', '.join(pairs)}}}"


JoinPath = tuple[JoinStep, ...]  # one step, or two across a link table


class ForeignKeys:
    """The foreign keys from and to some tables, each as a step in both directions."""

    def __init__(self, connection: PgConnection, oids: Collection[int]) -> None:
        self.steps: list[JoinStep] = []
        for name, child, parent, valid, columns, referred in connection.execute(_FOREIGN_KEYS, {"oids": list(oids)}):
            self.steps.append(JoinStep(child, parent, tuple(columns), tuple(referred), name, True, valid))
            self.steps.append(JoinStep(parent, child, tuple(referred), tuple(columns), name))

    def between(self, start: int, end: int, join: Mapping[str, str] | str | None) -> list[JoinStep]:
        """Columns that the settings pair are joined whether or not a foreign key does."""
        found = [step for step in self.steps if (step.start, step.end) == (start, end) and step.is_meant_by(join)]
        if not found and isinstance(join, Mapping):
            return [JoinStep(start, end, tuple(join), tuple(join.values()))]
        distinct: dict[frozenset[tuple[str, str]], JoinStep] = {}
        for step in sorted(found, key=lambda step: not step.enforced):
            distinct.setdefault(step.pairs, step)
        return list(distinct.values())

    def through_any(self, start: int, end: int) -> list[JoinPath]:
        """The paths by way of a table that refers to both."""
        middles = dict.fromkeys(step.end for step in self.steps if step.start == start and not step.forward)
        paths = (two_hops(self.between(start, each, None), self.between(each, end, None)) for each in middles)
        return [(first, second) for each in paths for first, second in each if second.forward and not first.forward]


def two_hops(firsts: Sequence[JoinStep], seconds: Sequence[JoinStep]) -> list[JoinPath]:
    return [(first, second) for first in firsts for second in seconds if not second.reverses(first)]


def definition_of(settings: DocumentSettings) -> str:
    """A digest of a document's settings. It is stored, so a later release's keys count only where they are given."""

    def keys_of(model: BaseModel) -> dict[str, object]:
        return {key: value for key, value in model if key not in _LATER_KEYS or value != _LATER_KEYS[key]}

    return hashlib.sha256(msgspec.json.encode(settings, enc_hook=keys_of)).hexdigest()[:16]


class DocumentPlanner:
    """Plans one document. `before` is its last plan, so that no migration changes what an embed means."""

    def __init__(self, scan: CatalogScan, keys: ForeignKeys, name: str, before: SourceTable | None) -> None:
        self._scan = scan
        self._keys = keys
        self._name = name
        self._before = before
        self._members_before = {each.oid: each for each in before.members} if before else {}
        self._fixes: list[tuple[KeyPath, Ineligible]] = []
        self._sql = SqlPlanner(scan, name, self._admit)

    def plan(self) -> SourceTable:
        """The root table or the query's result, with its `document`. Raises `InvalidSettings` or `SqlLocked`."""
        planned = self._plan()
        require_nothing_inherited_is_hidden(self._scan, planned)
        return planned

    def _plan(self) -> SourceTable:
        settings = self._scan.scope.settings.documents[self._name]
        at, definition = ("documents", self._name), definition_of(settings)
        relation = self._relation(settings.table, (*at, "table")) if settings.table else None
        if relation is None or relation.kind in ("v", "m"):
            result = self._sql.of_view(relation) if relation else self._sql.of_query()
            for condition in settings.where:
                self._require_labels([result], condition, (*at, "where", condition.column))
            self._require_no_fixes()
            return replace(result, definition=definition)
        root = self._admit(relation, TableNeeds(), at)
        earlier = self._before.document if self._before and self._before.definition == definition else None
        part = self._part(self._name, settings, [root], earlier, at)
        self._require_no_fixes()
        columns = (*(name for name in root.key if name not in part.columns), *part.columns)
        if clash := next((embed.name for embed in part.embeds if embed.name in root.key), None):
            raise InvalidSettings(Finding(f"'{clash}' is a key column.", "Rename the embed.", (*at, "embed", clash)))
        if clash := next((name for name in settings.fields if name in root.key), None):
            raise InvalidSettings(Finding(f"'{clash}' is a key column.", "Rename the field.", (*at, "fields", clash)))
        return replace(root, document=replace(part, columns=columns), definition=definition)

    def _require_no_fixes(self) -> None:
        if self._fixes:
            fix = Ineligible.first_of([fix for _, fix in self._fixes])
            raise InvalidSettings(Finding(fix.problem, fix.remedy, self._fixes[0][0], sql=fix.sql))

    def _part(
        self, name: str, settings: PartSettings, tables: list[SourceTable], earlier: DocumentPart | None, at: KeyPath
    ) -> DocumentPart:
        """Plans a document or an embed, whose own table is the last of `tables`."""
        table = tables[-1]
        listed = self._still_listed(settings.columns, table, planned_before=earlier is not None)
        self._require_columns([table], listed, (*at, "columns"))
        for condition in settings.where:
            self._require_columns(tables, [condition.column], (*at, "where", condition.column))
            self._require_labels(tables, condition, (*at, "where", condition.column))
        if hidden := [column for column in listed if column not in table.selected]:
            problem = f"`tables` leaves out the column {quote(hidden[0])} of {table.label}, so no document may hold it."
            raise InvalidSettings(Finding(problem, "Take it out of one of the two.", (*at, "columns")))
        columns = tuple(dict.fromkeys(listed)) or table.selected
        for key, noun, names in (("embed", "embed", settings.embed), ("fields", "field", settings.fields)):
            if clash := next((column for column in columns if column in names), None):
                remedy = f"Rename the {noun}, or list the other columns in `columns`."
                raise InvalidSettings(Finding(f"{table.label} has a column '{clash}' too.", remedy, (*at, key, clash)))
        if clash := next((name for name in settings.fields if name in settings.embed), None):
            raise InvalidSettings(Finding(f"An embed is called '{clash}' too.", "Rename one.", (*at, "fields", clash)))
        fields, sql_tables = self._sql.of_fields(settings.fields, table, at)
        known = {embed.name: embed for embed in earlier.embeds} if earlier else {}
        embeds = (
            self._embed(field, embed, table, known.get(field), (*at, "embed", field))
            for field, embed in settings.embed.items()
        )
        return DocumentPart(name, columns, settings.where, tuple(embeds), fields=fields, sql_tables=sql_tables)

    def _still_listed(self, columns: tuple[str, ...], table: SourceTable, planned_before: bool) -> tuple[str, ...]:
        """Leaves out withheld and dropped columns, as the table's own events do, unless none would be left."""
        left_out = {*table.held_back, *table.derived}
        if planned_before:
            pairs = zip(columns, self._names_now(table.oid, columns), strict=True)
            left_out |= {name for name, now in pairs if not (now or table.attribute(name))}
        return tuple(name for name in columns if name not in left_out) or columns

    def _embed(
        self, name: str, settings: EmbedSettings, outer: SourceTable, earlier: DocumentPart | None, at: KeyPath
    ) -> DocumentPart:
        target = self._relation(settings.table, (*at, "table"))
        if target.kind in ("v", "m"):
            problem = f"{target.label} is a view, and an embed follows a table."
            raise InvalidSettings(Finding(problem, "Select from it in one of `fields` instead.", (*at, "table")))
        path = self._path(settings, outer, target, earlier, at)
        hops: list[JoinHop] = []
        for step in path:
            relation = self._scan.relations[step.end]
            self._require_columns([hops[-1].table if hops else outer], step.outer, (*at, "join"))
            # A foreign key holds for neither table's children.
            inherited = (hops[-1].table if hops else outer).children or (relation.leaves and not relation.partitioned)
            enforced = step.enforced and not inherited
            needs = TableNeeds(step.inner, old_values=not enforced, keyed=step is path[-1])
            hops.append(JoinHop(self._admit(relation, needs, at), step.outer, step.inner, enforced))
            self._require_columns([hops[-1].table], step.inner, (*at, "join"))
        tables = [hop.table for hop in hops]
        self._require_columns(tables, [column for column, _ in settings.order], (*at, "order_by"))
        many = len(path) > 1 or not target.is_unique_by(path[-1].inner)
        part = self._part(name, settings, tables, earlier, at)
        return replace(part, hops=tuple(hops), many=many, order=tuple(settings.order))

    def _path(
        self, settings: EmbedSettings, outer: SourceTable, target: PgRelation, earlier: DocumentPart | None, at: KeyPath
    ) -> JoinPath:
        if through := settings.through:
            middle = self._relation(through.table, (*at, "through")).oid
            firsts = self._keys.between(outer.oid, middle, through.join)
            paths = two_hops(firsts, self._keys.between(middle, target.oid, settings.join))
        else:
            paths = [(step,) for step in self._keys.between(outer.oid, target.oid, settings.join)]
            if settings.join is None and (not paths or (earlier and len(earlier.hops) > 1)):
                paths += self._keys.through_any(outer.oid, target.oid)
        # No migration changes what an embed means, whichever foreign keys it adds or drops.
        if earlier and (in_use := self._in_use(paths, earlier.hops)):
            paths = [in_use]
        elif len(paths) > 1 or (earlier and paths):
            problem = f"{outer.label} can be joined to {target.label} in {len(paths)} ways."
            if earlier:
                problem = f"The foreign key that was followed no longer joins {outer.label} to {target.label}."
            choices = "\n".join(f"  {self._spell(path)}" for path in paths)
            raise InvalidSettings(Finding(problem, f"Add one of these:\n{choices}", at))
        if paths:
            self._scan.load(step.end for step in paths[0])
        if not paths or any(step.end not in self._scan.relations for step in paths[0]):
            named = f" '{settings.join}'" if isinstance(settings.join, str) else ""
            remedy = f"Pair the columns, as in join: {{column of {outer.name}: column of {target.name}}}."
            raise InvalidSettings(Finding(f"No foreign key{named} joins {outer.label} to {target.label}.", remedy, at))
        return paths[0]

    def _in_use(self, paths: Sequence[JoinPath], hops: Sequence[JoinHop]) -> JoinPath | None:
        """The path with the names that these hops have, or else with their columns under new names."""
        for renamed in (False, True):
            for path in paths:
                if len(path) == len(hops) and all(map(partial(self._is_hop, renamed=renamed), path, hops)):
                    return path
        return None

    def _is_hop(self, step: JoinStep, hop: JoinHop, renamed: bool) -> bool:
        outer = self._names_now(step.start, hop.outer) if renamed else hop.outer
        inner = self._names_now(step.end, hop.inner) if renamed else hop.inner
        ends = (hop.table.oid, self._scan.oids.get((hop.table.schema, hop.table.name)))
        return step.end in ends and step.pairs == frozenset(zip(outer, inner, strict=True))

    def _names_now(self, oid: int, names: tuple[str, ...]) -> tuple[str, ...]:
        if oid not in self._members_before:
            return names
        self._scan.load([oid])
        relation = self._scan.relations.get(oid)
        now = {each.number: each.name for each in relation.attributes} if relation else {}
        renames = {each.name: now.get(each.number, "") for each in self._members_before[oid].attributes}
        return tuple(renames.get(name, "") for name in names)

    def _spell(self, path: Sequence[JoinStep]) -> str:
        if len(path) == 1:
            return str(path[0])
        middle = next(display(*name) for name, oid in self._scan.oids.items() if oid == path[0].end)
        return f"through: {{table: {middle}, {path[0]}}}, {path[1]}"

    def _relation(self, name: tuple[str, str], at: KeyPath) -> PgRelation:
        if relation := self._scan.named(name):
            return relation
        raise InvalidSettings(self._scan.no_table(name, at))

    def _admit(self, relation: PgRelation, needs: TableNeeds, at: KeyPath) -> SourceTable:
        rules = self._scan.scope.member_rules(relation.schema, relation.name, self._scan.scope.documents[self._name])
        try:
            table, fixes = self._scan.admit(relation, rules, needs)
        except Ineligible as ineligible:
            raise InvalidSettings(ineligible.finding(relation.label, at)) from None
        self._fixes += [(at, Ineligible(f"{relation.label} {fix.problem}", fix.remedy, fix.sql)) for fix in fixes]
        return table

    def _require_columns(self, tables: Sequence[SourceTable], names: Sequence[str], at: KeyPath) -> None:
        for name in names:
            if not any(table.attribute(name) for table in tables):
                relation = self._scan.relations[tables[-1].oid]
                raise InvalidSettings(unknown_column(name, relation).finding(relation.label, at))

    def _require_labels(self, tables: Sequence[SourceTable], condition: Condition, at: KeyPath) -> None:
        """After a label is renamed, Postgres would refuse each of the document's queries."""
        column = next(filter(None, (table.attribute(condition.column) for table in reversed(tables))))
        labels = self._scan.types.get(column.type_oid).labels
        for value in condition.values:
            if labels and value is not None and value not in labels:
                problem = f"{column.name} is of type {column.declared}, which has no label '{value}'."
                raise InvalidSettings(Finding(problem, did_you_mean(value, labels), at))


def _as_yaml(name: str) -> str:
    return name if re.fullmatch(r"[^\W\d]\w*", name) else json.dumps(name, ensure_ascii=False)
