"""Decides whether a table can be captured without harm to the application or loss of rows, and by which key."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from cdc import Finding, Schema
from cdc.errors import KeyPath
from cdc.settings import did_you_mean
from cdc_postgres.catalog import hidden_columns
from cdc_postgres.catalog.publication import Publication
from cdc_postgres.catalog.tables import (
    PUBLISHES_GENERATED,
    ChildTable,
    Ineligible,
    PgRelation,
    Pins,
    ReplicaIdentity,
    SourceTable,
    UniqueIndex,
    columns_digest,
    describe_relations,
    list_relations,
    unknown_column,
)
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.connection import PgConnection
from cdc_postgres.identifiers import display, quote
from cdc_postgres.scope import Scope, TableRules

HARM = "Publishing it would make your application's UPDATE and DELETE on it fail."
_OR_ONLY = "To leave out the rows of all its children, give its entry in `tables` `only: true`."

_EXTENSIONS = """
    SELECT to_regclass('pg_catalog.pg_dist_partition') IS NOT NULL,
           ARRAY(SELECT c.oid FROM pg_am a JOIN pg_class c ON relam = a.oid WHERE amname = 'columnar')
"""
_CITUS = "SELECT logicalrelid::oid FROM pg_catalog.pg_dist_partition"
_TIMESCALE = """
    WITH hypertable AS (
        SELECT c.oid FROM _timescaledb_catalog.hypertable JOIN pg_namespace n ON nspname = schema_name
          JOIN pg_class c ON (relnamespace, relname) = (n.oid, table_name))
    SELECT oid FROM hypertable UNION SELECT inhrelid FROM pg_inherits JOIN hypertable ON inhparent = oid
"""

Verdict = tuple[SourceTable, list[Ineligible]]  # a table, and each thing that SQL must fix before it is captured


class InvalidSettings(Exception):
    """The settings do not fit the catalog, at the place that the finding names."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding


@dataclass(frozen=True)
class TableNeeds:
    """What a document or the outbox asks of a table."""

    sent: tuple[str, ...] = ()  # columns that only the WAL can give, such as those that lead to a row's parents
    old_values: bool = False  # it needs their old values too, to find a row's former parents
    keyed: bool = True

    def logged(self, key: tuple[str, ...]) -> tuple[str, ...]:
        """What the replica identity must hold beyond the key. With none at all, the application's writes fail."""
        return self.sent if self.old_values or not key else ()


class CatalogScan:
    """One reading of the catalog, which checks tables for a key, a replica identity, grants and the publication."""

    def __init__(
        self,
        scope: Scope,
        types: TypeCatalog,
        known: Iterable[SourceTable],
        unsaved: Mapping[str, Schema] | None = None,
    ) -> None:
        self.scope = scope
        self.types = types
        self.connection = types.connection
        self.publication = Publication(self.connection, scope)
        self.names = list_relations(self.connection)
        self.oids = {(schema, name): oid for oid, schema, name, _ in self.names}
        self.exclusions = hidden_columns.InheritedExclusions(known, set(self.oids.values()))
        self._last_shown = hidden_columns.LastShownColumns(scope, unsaved or {})
        self.relations: dict[int, PgRelation] = {}  # all that the settings mean, and their children
        self._undecodable = _undecodable_tables(self.connection, self.oids)
        self._sent_kinds = ("", "s") if self.connection.info.server_version >= PUBLISHES_GENERATED else ("",)
        types.forget_user_types()

    def load(self, oids: Iterable[int]) -> list[PgRelation]:
        """Describes these tables, and returns those that were not loaded before and still exist."""
        missing = list(set(oids) - self.relations.keys())
        found = describe_relations(self.connection, missing) if missing else []
        self.types.load(each.type_oid for relation in found for each in relation.attributes)
        self.relations |= {relation.oid: relation for relation in found}
        return found

    def named(self, name: tuple[str, str]) -> PgRelation | None:
        return self.relations.get(self.oids.get(name, 0))

    def no_table(self, name: tuple[str, str], at: KeyPath) -> Finding:
        label = display(*name)
        remedy = did_you_mean(label, (display(*each) for each in self.oids))
        return Finding(f"There is no table {label}.", remedy or "Create it, or check the database's name in `url`.", at)

    @cached_property
    def misspellings(self) -> dict[int, Finding]:
        """The entries of `tables`, by index, that hide a column which their tables never had. Call `load` first."""
        found, exclusions = {}, self.exclusions
        for index, entry in enumerate(self.scope.settings.tables):
            if not entry.hidden:
                continue
            matched = [each for each in self.relations.values() if entry.pattern.matches(each.schema, each.name)]
            columns = {column.name for each in matched for column in each.attributes}
            earlier = (old for each in matched for old in exclusions.predecessors(each))
            known = columns.union(exclusions.pinned(entry.pattern), *(each.pins for each in earlier))
            if matched and (name := next((name for name in entry.hidden if name not in known), None)) is not None:
                has = f"{entry.pattern} has no" if entry.pattern.exact else f"No table that matches {entry.name} has a"
                hint = did_you_mean(name, sorted(columns))
                remedy = f"Check its spelling, or remove it if the column is gone. {hint}"
                found[index] = Finding(f"{has} column '{name}' to hide.", remedy.strip(), ("tables", index))
        return found

    def admit(self, relation: PgRelation, rules: TableRules, needs: TableNeeds) -> Verdict:
        """Raises `Ineligible` for what no SQL can fix. The table has no `membership` until it is published."""
        name = (relation.schema, relation.name)
        entries = self.scope.entries(*name)
        for index in entries:
            if index in self.misspellings:
                raise InvalidSettings(self.misspellings[index])  # or the column that was meant would be captured
        table, fixes = self.admit_whole(relation, rules, needs)
        by_wildcard = bool(entries) and name not in self.scope.named
        table = self.exclusions.apply(table, by_wildcard, self._last_shown.of(table, by_wildcard))
        table = hidden_columns.withhold(table, relation, self.exclusions.predecessors(relation))
        for oid in table.children:
            _require_nothing_uncovered(self.relations[oid], table, self.scope)
        return table, fixes

    def admit_whole(self, relation: PgRelation, rules: TableRules, needs: TableNeeds) -> Verdict:
        """Like `admit`, but hides only the columns that these rules name."""
        if any(oid in self.relations or self.publication.publishes_via_root(oid, of) for oid, of in relation.ancestors):
            raise Ineligible("is a partition, and its changes are published as its parent's.", "List only the parent.")
        if rules.only and not relation.partitioned:
            relation = replace(relation, leaves=[])
        _require_changes_in_wal(relation, self._undecodable)
        table, fixes = self._describe_fixed(relation, rules, needs)
        fixes += self._access_fixes(relation)
        leaves = {} if relation.partitioned else {leaf.oid: leaf.fingerprint for leaf in relation.leaves}
        self.load(leaves)
        children = [self.relations[oid] for oid in leaves if oid in self.relations]  # one may have been dropped since
        _require_keyed(children, table.key)
        described = {}
        for child in children:
            try:
                self._require_columns_sent(child, table.key, needs)
            except Ineligible as ineligible:
                raise ineligible.of_child(child) from None
            fixes += [fix.of_child(child) for fix in self._access_fixes(child)]
            sent = columns_digest(each for each in child.attributes if each.generated in self._sent_kinds)
            membership = self.publication.membership(child)
            described[child.oid] = ChildTable(child.sql_name, leaves[child.oid], membership, sent)
        return replace(table, children=described), fixes

    def _describe_fixed(self, relation: PgRelation, rules: TableRules, needs: TableNeeds) -> Verdict:
        """Looks past a weak replica identity, which SQL can fix, so that one script holds all that the table needs."""
        try:
            return self._describe(relation, rules, needs), []
        except Ineligible as weak:
            if not weak.sql:
                raise
            full = ReplicaIdentity("f", [])
            fixed = replace(relation, identity=full, leaves=[replace(leaf, identity=full) for leaf in relation.leaves])
            try:
                table = self._describe(fixed, rules, needs)
            except Ineligible:  # such as a virtual column, with which that SQL would break the application's writes
                remedy = "Give it a replica identity that holds its key, and any column that it is joined by."
                raise Ineligible(weak.problem, remedy) from None
            script = _full_identity_sql(_weak_identities(relation, (*table.key, *needs.logged(table.key))))
            return table, [Ineligible(weak.problem, weak.remedy, script)]

    def _describe(self, relation: PgRelation, rules: TableRules, needs: TableNeeds) -> SourceTable:
        pins = hidden_columns.pin_columns(relation, rules, self.exclusions.previous(relation))
        needs_key = needs.keyed or any(index.primary and index.immediate for index in relation.unique)
        key, index = _key(relation, rules, pins) if needs_key else ((), None)
        of_key, deferrable = (index.fingerprint, not index.immediate) if index else ("", False)
        _require_identity(relation, key, deferrable)
        _require_old_values(relation, needs.logged(key))
        self._require_columns_sent(relation, key, needs)
        type_of = self.types.get
        attributes = tuple(
            replace(a, fingerprint=a.fingerprint + type_of(a.type_oid).fingerprint + (of_key if a.name in key else ""))
            for a in relation.attributes
        )
        versions = {
            a.number: replace(
                relation.versions[a.number],
                defaulted=a.name in relation.defaulted,
                structure=a.fingerprint + type_of(a.type_oid).structure,
                labels=type_of(a.type_oid).entries,
            )
            for a in relation.attributes
        }
        return SourceTable(
            relation.oid,
            relation.schema,
            relation.name,
            rules,
            attributes,
            hidden_columns.selected_columns(relation, rules, pins, key),
            key,
            pins,
            leaves={leaf.oid: leaf.fingerprint for leaf in relation.leaves} if relation.partitioned else None,
            logs_old_rows=relation.identity.full and all(leaf.identity.full for leaf in relation.leaves),
            storage=relation.storage,
            edits=relation.edits,
            membership=self.publication.membership(relation),
            hashed=relation.hashed,
            masks=hidden_columns.masked_columns(relation, rules, pins, key),
            deferrable=deferrable,
            width=relation.width,
            versions=versions,
            key_index=(of_key, index.file if index else ""),
        )

    def _require_columns_sent(self, relation: PgRelation, key: tuple[str, ...], needs: TableNeeds) -> None:
        for each in relation.attributes:
            if each.generated not in self._sent_kinds and each.name in needs.sent:
                problem = f"has a generated {quote(each.name)}, which the reader needs and Postgres does not send."
                raise Ineligible(problem, "Use another column.")
        partitions = relation.leaves if relation.partitioned else []
        for each in relation.attributes:
            if each.generated == "v" and (relation.identity.full or any(leaf.identity.full for leaf in partitions)):
                raise Ineligible(
                    f"has the virtual column {quote(each.name)} and REPLICA IDENTITY FULL.",
                    f"{HARM}\nMake the column STORED, or use REPLICA IDENTITY DEFAULT.",
                )
            if each.generated and each.name in key and "s" not in self._sent_kinds:
                raise Ineligible(
                    f"has the generated column {quote(each.name)} in its key, "
                    "which Postgres sends only from version 18.",
                    "Choose another key, or leave the table out.",
                )

    def _access_fixes(self, relation: PgRelation) -> Iterator[Ineligible]:
        """What the table lacks in the publication, and the role in grants."""
        publication, role = self.publication, self.connection.info.user
        yield from publication.shortcomings(relation)
        grants = [] if relation.schema_usable else [f"GRANT USAGE ON SCHEMA {quote(relation.schema)} TO {quote(role)};"]
        grants += [] if relation.selectable else [f"GRANT SELECT ON {relation.sql_name} TO {quote(role)};"]
        bypass = [f"ALTER ROLE {quote(role)} BYPASSRLS;"] if relation.row_security else []
        if grants:
            yield Ineligible(f"cannot be read by the role {role}.", "Grant it:", "\n".join(grants + bypass))
        elif bypass:
            yield Ineligible(f"has row-level security, which would hide rows from {role}.", "Exempt the role:", *bypass)
        ours_to_add = relation.owned and (publication.managed if publication.oid else publication.can_create())
        if not (publication.membership(relation) or ours_to_add):  # last, when publishing it can do no harm
            problem = f"is not in the publication, and the role {role} may not add it."
            yield Ineligible(problem, "Have a DBA run:", publication.add_by_dba_sql(relation))


def partitions_without_old_rows(relation: PgRelation) -> Ineligible | None:
    """FULL on a partitioned table asks for `before`, and does not reach its partitions."""
    weak = [leaf.name for leaf in relation.leaves if not leaf.identity.full]
    if not (weak and relation.partitioned and relation.identity.full):
        return None
    return Ineligible(
        f"has REPLICA IDENTITY FULL and its partition {weak[0]} has not, so that partition's events lack `before`.",
        "A partition does not inherit it. Set it in the transaction that creates each one, and now run:",
        _full_identity_sql(weak),
    )


def old_rows_sql(relation: PgRelation) -> str:
    """What would have the table log whole old rows. It is empty if it does, or must not."""
    if any(each.generated == "v" for each in relation.attributes):
        return ""
    parts = {relation.sql_name: relation.identity, **{leaf.name: leaf.identity for leaf in relation.leaves}}
    return _full_identity_sql(name for name, identity in parts.items() if not identity.full)


def _key(relation: PgRelation, rules: TableRules, pins: Pins) -> tuple[tuple[str, ...], UniqueIndex]:
    """The key's columns, and the index that keeps it unique."""
    by_number = {each.number: each for each in relation.attributes}
    primary = next((index for index in relation.unique if index.primary), None)
    identity = next((index for index in relation.unique if index.identity), None)
    if rules.key:
        numbers = [pins[name][-1] for name in rules.key]
        if gone := [name for name in rules.key if pins[name][-1] not in by_number]:
            raise unknown_column(gone[0], relation)
    elif identity and not (primary and set(primary.columns) <= set(identity.columns)):
        numbers = identity.columns
    elif primary:
        numbers = primary.columns
    else:
        harm = "A row needs a key to be found in a view." if relation.identity.full else HARM
        remedy = (
            "Name a unique index's columns in `key:`" if relation.identity.full and relation.unique else "Add a key"
        )
        raise Ineligible("has no primary key.", f"{harm}\n{remedy}, or leave the table out.")

    key = tuple(by_number[number].name for number in numbers)
    listed = ", ".join(map(quote, key))
    indexes = [index for index in relation.unique if set(index.columns) == set(numbers)]
    if not indexes:
        raise Ineligible(
            f"has no unique index on ({listed}), so two rows could share a key.",
            f"CREATE UNIQUE INDEX CONCURRENTLY ON {relation.sql_name} ({listed}), or choose another key.",
        )
    if nullable := [by_number[number].name for number in numbers if not by_number[number].not_null]:
        raise Ineligible(
            f"allows NULL in the key column {quote(nullable[0])}.", "Make it NOT NULL, or choose another key."
        )
    return key, min(indexes, key=lambda index: (not index.immediate, index.fingerprint))


def _require_identity(relation: PgRelation, key: tuple[str, ...], deferrable: bool) -> None:
    if not (weak := _weak_identities(relation, key)):
        return
    where = "" if weak[0] == relation.sql_name else f" in the {relation.leaf_kind} {weak[0]}"
    identity = next((leaf.identity for leaf in relation.leaves if leaf.name == weak[0]), relation.identity)
    if deferrable and not identity.columns:
        problem = f"has a deferrable key, which cannot be the replica identity{where}."
        raise Ineligible(problem, f"{HARM}\nMake the constraint NOT DEFERRABLE, or run:", _full_identity_sql(weak))
    problem = f"has a replica identity without its key ({', '.join(key)}){where}."
    remedy = "A delete would not say which row it removed." if identity.columns else HARM
    raise Ineligible(problem, remedy, _full_identity_sql(weak))


def _require_old_values(relation: PgRelation, columns: tuple[str, ...]) -> None:
    if weak := _weak_identities(relation, columns):
        problem = f"does not log the old {', '.join(columns)} of a row, so its former document cannot be updated."
        remedy = "Give it a replica identity that holds that: USING INDEX with a unique index that has it, or"
        raise Ineligible(problem, remedy, _full_identity_sql(weak))


def _weak_identities(relation: PgRelation, columns: tuple[str, ...]) -> list[str]:
    """The table, partitions and children that do not log these columns. Each logs by its own identity."""
    parts = {relation.sql_name: relation.identity, **{leaf.name: leaf.identity for leaf in relation.leaves}}
    return [name for name, identity in parts.items() if not identity.covers(columns)]


def _full_identity_sql(names: Iterable[str]) -> str:
    return "\n".join(f"ALTER TABLE {name} REPLICA IDENTITY FULL;" for name in names)


def _require_changes_in_wal(relation: PgRelation, undecodable: Mapping[int, str]) -> None:
    remedy = "Leave it out, or capture a plain table that your application also writes."
    if relation.oid in undecodable:
        raise Ineligible(f"is {undecodable[relation.oid]}.", remedy)
    for leaf in relation.leaves:
        if leaf.oid in undecodable:
            raise Ineligible(f"holds the rows of {leaf.name}, which is {undecodable[leaf.oid]}.", remedy)
    if not relation.is_table:
        raise Ineligible("is a view or a foreign table, and so has no changes in the WAL.", "List real tables instead.")
    for name, logged in [(relation.sql_name, relation.logged), *((leaf.name, leaf.logged) for leaf in relation.leaves)]:
        if not logged:
            part = f"has the unlogged or foreign {relation.leaf_kind} {name}"
            problem = f"{'is unlogged' if name == relation.sql_name else part}, so its changes are not in the WAL."
            raise Ineligible(problem, f"ALTER TABLE {name} SET LOGGED, or leave it out.")


def _undecodable_tables(connection: PgConnection, names: Collection[tuple[str, str]]) -> dict[int, str]:
    """By oid, what each table is whose rows an extension keeps out of the WAL. `names` are those of all tables."""
    has_citus, columnar = connection.one_row(_EXTENSIONS)
    found = dict.fromkeys(columnar, "in columnar storage, whose changes Postgres cannot decode")
    if has_citus:
        what = "a Citus table, whose changes are logged by its shards"
        found |= {oid: what for (oid,) in connection.execute(_CITUS)}
    if ("_timescaledb_catalog", "hypertable") in names:
        what = "a TimescaleDB hypertable or one of its chunks, whose rows compression hides from logical decoding"
        found |= {oid: what for (oid,) in connection.execute(_TIMESCALE)}
    return found


def _require_keyed(children: Sequence[PgRelation], key: tuple[str, ...]) -> None:
    for child in children:
        if key and not child.is_unique_by(key):
            raise Ineligible(
                f"has the child table {child.label}, which has no unique index on ({', '.join(key)}).",
                f"A key is not inherited: ALTER TABLE {child.sql_name} ADD PRIMARY KEY ({', '.join(map(quote, key))});"
                f"\n{_OR_ONLY}",
            )


def _require_nothing_uncovered(child: PgRelation, parent: SourceTable, scope: Scope) -> None:
    """What the settings hide of a child must not leave on its parent's topic."""
    if rules := scope.rules(child.schema, child.name):
        omitted = parent.shown.difference(rules.columns) if rules.columns else set()
        if uncovered := parent.shown & rules.hidden | omitted:
            problem = f"has the child table {child.label}, which hides the column {quote(min(uncovered))}."
            raise Ineligible(problem, f"Hide it in {parent.label} too.\n{_OR_ONLY}")
