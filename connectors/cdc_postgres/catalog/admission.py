"""Judges a table with all that it needs: a key, a replica identity, grants, and a place in the publication."""

from collections.abc import Iterable
from functools import cached_property

from msgspec.structs import replace

from cdc.errors import Finding, KeyPath
from cdc.settings import did_you_mean
from cdc_postgres.catalog import tables
from cdc_postgres.catalog.eligibility import (
    TableNeeds,
    describe_child,
    eligible_table,
    require_columns_sent,
    require_keyed,
    require_logged_table,
    require_nothing_uncovered,
    require_readable,
    require_rows_in_place,
    rows_kept_elsewhere,
    weak_identities,
)
from cdc_postgres.catalog.hidden_columns import InheritedExclusions, withhold
from cdc_postgres.catalog.publication import Publication
from cdc_postgres.catalog.tables import (
    Ineligible,
    MisspeltColumn,
    PgRelation,
    ReplicaIdentity,
    SourceTable,
    nothing_to_hide,
)
from cdc_postgres.catalog.types import PgType, TypeCatalog
from cdc_postgres.connection import Connection
from cdc_postgres.identifiers import display
from cdc_postgres.scope import Scope, TableRules


class CatalogScan:
    """One look at the catalog."""

    def __init__(self, connection: Connection, scope: Scope, types: TypeCatalog, known: Iterable[SourceTable]) -> None:
        self.connection = connection
        self.scope = scope
        self.publication = Publication(connection, scope)
        self.names = tables.list_names(connection)
        self.oids = {(schema, name): oid for oid, schema, name, _ in self.names}
        self.heritage = InheritedExclusions(known, set(self.oids.values()))
        self.relations: dict[int, PgRelation] = {}  # all that the settings mean, and their children
        self._elsewhere = rows_kept_elsewhere(connection, self.oids)
        self._types = types
        types.forget_user_types()

    def type_of(self, oid: int) -> PgType:
        return self._types.get(oid)

    def load(self, oids: Iterable[int]) -> list[PgRelation]:
        """Those that were not loaded before, and still exist."""
        missing = list(set(oids) - self.relations.keys())
        found = tables.describe(self.connection, missing) if missing else []
        self._types.load(each.type_oid for relation in found for each in relation.attributes)
        self.relations |= {relation.oid: relation for relation in found}
        return found

    def named(self, name: tuple[str, str]) -> PgRelation | None:
        """Of those that were loaded."""
        return self.relations.get(self.oids.get(name, 0))

    def no_table(self, name: tuple[str, str], at: KeyPath) -> Finding:
        label = display(*name)
        remedy = did_you_mean(label, (display(*each) for each in self.oids))
        return Finding(f"There is no table {label}.", remedy or "Create it, or check the database's name in `url`.", at)

    @cached_property
    def misspellings(self) -> dict[int, Finding]:
        """By their index, the entries that hide a column which none of their tables has or had. Load those first."""
        found = {}
        for index, entry in enumerate(self.scope.settings.tables):
            if not entry.hidden:
                continue
            matched = [each for each in self.relations.values() if entry.pattern.matches(each.schema, each.name)]
            columns = {column.name for each in matched for column in each.attributes}
            earlier = (old for each in matched for old in self.heritage.predecessors(each.oid, each.schema, each.name))
            known = columns.union(self.heritage.pinned(entry.pattern), *(each.pins for each in earlier))
            if matched and (unknown := [name for name in entry.hidden if name not in known]):
                found[index] = nothing_to_hide(entry, unknown[0], columns, ("tables", index))
        return found

    def admit(
        self, relation: PgRelation, rules: TableRules, demands: TableNeeds
    ) -> tuple[SourceTable, list[Ineligible]]:
        """The table, and each thing that SQL must mend first. It has no `membership` until it is published."""
        name = (relation.schema, relation.name)
        entries = self.scope.entries(*name)
        for index in entries:
            if index in self.misspellings:
                raise MisspeltColumn(self.misspellings[index])  # or the column that was meant would be captured
        table, needs = self.admit_whole(relation, rules, demands)
        table = self.heritage.pass_on(table, by_wildcard=bool(entries) and name not in self.scope.named)
        table = withhold(table, relation, self.heritage.predecessors(relation.oid, *name))
        require_nothing_uncovered([self.relations[oid] for oid in table.children], table, self.scope)
        return table, needs

    def admit_whole(
        self, relation: PgRelation, rules: TableRules, demands: TableNeeds
    ) -> tuple[SourceTable, list[Ineligible]]:
        """The same, with no column hidden but by these rules."""
        publication = self.publication
        if any(oid in self.relations or publication.speaks_for(oid, of) for oid, of in relation.ancestors):
            raise Ineligible("is a partition, and its changes are published as its parent's.", "List only the parent.")
        if rules.only and not relation.partitioned:
            relation = replace(relation, leaves=[])
        require_rows_in_place(relation, self._elsewhere)
        require_logged_table(relation)
        table, needs = self._judge(relation, rules, demands)
        table = replace(table, membership=publication.membership(relation) or "")
        needs += self._needs_of(relation)
        if relation.partitioned or not relation.leaves:
            return table, needs
        table, of_children = self._with_children(table, relation, demands)
        return table, needs + of_children

    def _with_children(
        self, table: SourceTable, parent: PgRelation, demands: TableNeeds
    ) -> tuple[SourceTable, list[Ineligible]]:
        stamps, version = {leaf.oid: leaf.stamp for leaf in parent.leaves}, self.connection.info.server_version
        self.load(stamps)
        children = [self.relations[oid] for oid in stamps if oid in self.relations]  # one may have been dropped since
        require_keyed(children, table.key)
        described, needs = {}, []
        for child in children:
            try:
                require_columns_sent(child, table.key, demands, version)
            except Ineligible as refusal:
                raise refusal.of_child(child) from None
            needs += [need.of_child(child) for need in self._needs_of(child)]
            membership = self.publication.membership(child) or ""
            described[child.oid] = describe_child(child, stamps[child.oid], membership, version)
        return replace(table, children=described), needs

    def _needs_of(self, relation: PgRelation) -> list[Ineligible]:
        """In the publication, and in grants."""
        publication, role = self.publication, self.connection.info.user
        needs = publication.shortcomings(relation)
        try:
            require_readable(relation, role)
        except Ineligible as refusal:
            needs.append(refusal)
        ours_to_add = relation.owned and (publication.managed if publication.oid else publication.can_create())
        if not (publication.membership(relation) or ours_to_add):  # last, when publishing it can do no harm
            problem = f"is not in the publication, and the role {role} may not add it."
            needs.append(Ineligible(problem, "Have a DBA run:", publication.add_by_dba_sql(relation)))
        return needs

    def _judge(
        self, relation: PgRelation, rules: TableRules, demands: TableNeeds
    ) -> tuple[SourceTable, list[Ineligible]]:
        """Looks past a weak replica identity, which SQL can mend, so that one script holds all that it needs."""
        previous = self.heritage.previous(relation.oid, relation.schema, relation.name)
        version = self.connection.info.server_version
        try:
            return eligible_table(relation, rules, previous, self._types, version, demands), []
        except Ineligible as refusal:
            if not refusal.sql:
                raise
            full = ReplicaIdentity("f", [])
            mended = replace(relation, identity=full, leaves=[replace(leaf, identity=full) for leaf in relation.leaves])
            try:
                table = eligible_table(mended, rules, previous, self._types, version, demands)
            except Ineligible:  # such as a virtual column, with which that SQL would break the application's writes
                remedy = "Give it a replica identity that holds its key, and any column that it is joined by."
                raise Ineligible(refusal.problem, remedy) from None
            weak = weak_identities(relation, (*table.key, *demands.logged(table.key)))
            script = "\n".join(f"ALTER TABLE {name} REPLICA IDENTITY FULL;" for name in weak)
            return table, [Ineligible(refusal.problem, refusal.remedy, script)]
