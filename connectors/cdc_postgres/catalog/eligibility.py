"""Decides whether a table can be captured."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from cdc_postgres.catalog.hidden_columns import masked_columns, pin_columns, selected_columns
from cdc_postgres.catalog.tables import (
    ChildTable,
    Ineligible,
    PgRelation,
    Pins,
    SourceTable,
    UniqueIndex,
    columns_digest,
    unknown_column,
)
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.connection import Connection, one_row
from cdc_postgres.identifiers import quote
from cdc_postgres.scope import Scope, TableRules

# JOINED: Decides whether a table can be captured without harm to the application or loss of rows, and by which key.

PUBLISHES_GENERATED = 180000
HARM = "Publishing it would make your application's UPDATE and DELETE on it fail."


@dataclass(frozen=True)
class TableNeeds:
    """What a document or the outbox asks of a table."""

    streamed: tuple[str, ...] = ()  # columns that only the stream can give, such as those that lead to a row's parents
    old_values: bool = False  # of those columns, to find the parents that it had
    keyed: bool = True

    def logged(self, key: tuple[str, ...]) -> tuple[str, ...]:
        """What the replica identity must hold beyond the key. With none at all, the application's writes fail."""
        return self.streamed if self.old_values or not key else ()


def eligible_table(
    relation: PgRelation,
    rules: TableRules,
    previous: SourceTable | None,
    types: TypeCatalog,
    server_version: int,
    demands: TableNeeds,
) -> SourceTable:
    """`previous` is how this same table was captured before."""
    pins = pin_columns(relation, rules, previous)
    needs_key = demands.keyed or any(index.primary and index.immediate for index in relation.unique)
    key, index = _key(relation, rules, pins) if needs_key else ((), None)
    key_stamp, deferrable = (index.stamp, not index.immediate) if index else ("", False)
    if key:
        _require_identity(relation, key, deferrable)
    _require_old_values(relation, demands.logged(key))
    require_columns_sent(relation, key, demands, server_version)
    selected = selected_columns(relation, rules, pins, key)
    attributes = tuple(
        replace(each, stamp=each.stamp + types.get(each.type_oid).stamp + (key_stamp if each.name in key else ""))
        for each in relation.attributes
    )
    return SourceTable(
        relation.oid,
        relation.schema,
        relation.name,
        rules,
        attributes,
        selected,
        key,
        pins,
        leaves={leaf.oid: leaf.stamp for leaf in relation.leaves} if relation.partitioned else None,
        logs_old_rows=relation.identity.full and all(leaf.identity.full for leaf in relation.leaves),
        storage=relation.storage,
        edits=relation.edits,
        hashed=relation.hashed,
        masks=masked_columns(relation, rules, pins, key),
        deferrable=deferrable,
    )


def require_columns_sent(relation: PgRelation, key: tuple[str, ...], demands: TableNeeds, server_version: int) -> None:
    _require_streamed(relation, demands.streamed, server_version)
    _require_generated_columns_harmless(relation, key, server_version)


def partitions_without_old_rows(relation: PgRelation) -> Ineligible | None:
    """FULL on a partitioned table asks for `before`, and does not reach its partitions."""
    weak = [leaf.name for leaf in relation.leaves if not leaf.identity.full]
    if not (weak and relation.partitioned and relation.identity.full):
        return None
    return Ineligible(
        f"has REPLICA IDENTITY FULL and its partition {weak[0]} has not, so that partition's events lack `before`.",
        "A partition does not inherit it. Set it in the transaction that creates each one, and now run:",
        "\n".join(f"ALTER TABLE {name} REPLICA IDENTITY FULL;" for name in weak),
    )


def require_readable(relation: PgRelation, role: str) -> None:
    grants = [] if relation.schema_usable else [f"GRANT USAGE ON SCHEMA {quote(relation.schema)} TO {quote(role)};"]
    grants += [] if relation.selectable else [f"GRANT SELECT ON {relation.sql_name} TO {quote(role)};"]
    bypass = [f"ALTER ROLE {quote(role)} BYPASSRLS;"] if relation.row_security else []
    if grants:
        raise Ineligible(f"cannot be read by the role {role}.", "Grant it:", "\n".join(grants + bypass))
    if bypass:
        raise Ineligible(f"has row-level security, which would hide rows from {role}.", "Exempt the role:", bypass[0])


def require_logged_table(relation: PgRelation) -> None:
    if not relation.is_table:
        raise Ineligible("is a view or a foreign table, and so has no changes in the log.", "List real tables instead.")
    for name, logged in [(relation.sql_name, relation.logged), *((leaf.name, leaf.logged) for leaf in relation.leaves)]:
        if not logged:
            part = f"has the unlogged or foreign {relation.leaf_kind} {name}"
            what = "is unlogged" if name == relation.sql_name else part
            raise Ineligible(
                f"{what}, so its changes are not in the log.", f"ALTER TABLE {name} SET LOGGED, or leave it out."
            )


def _key(relation: PgRelation, rules: TableRules, pins: Pins) -> tuple[tuple[str, ...], UniqueIndex]:
    """Its columns, and the index that keeps it unique."""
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
    return key, min(indexes, key=lambda index: (not index.immediate, index.stamp))


def _require_identity(relation: PgRelation, key: tuple[str, ...], deferrable: bool) -> None:
    if weak := weak_identities(relation, key):
        where = "" if weak[0] == relation.sql_name else f" in the {relation.leaf_kind} {weak[0]}"
        identity = next((leaf.identity for leaf in relation.leaves if leaf.name == weak[0]), relation.identity)
        if deferrable and not identity.columns:
            raise Ineligible(
                f"has a deferrable key, which cannot be the replica identity{where}.",
                f"{HARM}\nMake the constraint NOT DEFERRABLE, or run:",
                f"ALTER TABLE {weak[0]} REPLICA IDENTITY FULL;",
            )
        raise Ineligible(
            f"has a replica identity without its key ({', '.join(key)}){where}.",
            "A delete would not say which row it removed." if identity.columns else HARM,
            f"ALTER TABLE {weak[0]} REPLICA IDENTITY FULL;",
        )


def _require_streamed(relation: PgRelation, columns: tuple[str, ...], server_version: int) -> None:
    for each in relation.attributes:
        unsent = each.generated == "v" or (each.generated and server_version < PUBLISHES_GENERATED)
        if unsent and each.name in columns:
            problem = f"has a generated {quote(each.name)}, which the reader needs and Postgres does not send."
            raise Ineligible(problem, "Use another column.")


def _require_old_values(relation: PgRelation, columns: tuple[str, ...]) -> None:
    if weak := weak_identities(relation, columns):
        raise Ineligible(
            f"does not log the old {', '.join(columns)} of a row, which says what document it has left.",
            "Give it a replica identity that holds that: USING INDEX with a unique index that has it, or",
            f"ALTER TABLE {weak[0]} REPLICA IDENTITY FULL;",
        )


def weak_identities(relation: PgRelation, columns: tuple[str, ...]) -> list[str]:
    """The table, partitions and children that do not log these columns. Each logs by its own identity."""
    parts = {relation.sql_name: relation.identity, **{leaf.name: leaf.identity for leaf in relation.leaves}}
    return [name for name, identity in parts.items() if not identity.covers(columns)]


def _require_generated_columns_harmless(relation: PgRelation, key: tuple[str, ...], server_version: int) -> None:
    any_full = relation.identity.full or (relation.partitioned and any(leaf.identity.full for leaf in relation.leaves))
    for each in relation.attributes:
        if each.generated == "v" and any_full:
            raise Ineligible(
                f"has the virtual column {quote(each.name)} and REPLICA IDENTITY FULL.",
                f"{HARM}\nMake the column STORED, or use REPLICA IDENTITY DEFAULT.",
            )
        if each.generated and each.name in key and server_version < PUBLISHES_GENERATED:
            raise Ineligible(
                f"has the generated column {quote(each.name)} in its key, which Postgres sends only from version 18.",
                "Choose another key, or leave the table out.",
            )


# JOINED: Tables that inherit from a captured one. Each has its own indexes, columns and place in the publication.

_OR_ONLY = "To leave out the rows of all its children, give its entry in `tables` `only: true`."


def describe_child(child: PgRelation, stamp: str, membership: str, server_version: int) -> ChildTable:
    sent_kinds = ("", "s") if server_version >= PUBLISHES_GENERATED else ("",)
    sent = [each for each in child.attributes if each.generated in sent_kinds]
    return ChildTable(child.sql_name, stamp, membership, columns_digest(sent))


def require_keyed(children: Sequence[PgRelation], key: tuple[str, ...]) -> None:
    for child in children:
        if key and not child.is_unique_by(key):
            raise Ineligible(
                f"has the child table {child.label}, which has no unique index on ({', '.join(key)}).",
                f"A key is not inherited: ALTER TABLE {child.sql_name} ADD PRIMARY KEY ({', '.join(map(quote, key))});"
                f"\n{_OR_ONLY}",
            )


def require_nothing_uncovered(children: Sequence[PgRelation], parent: SourceTable, scope: Scope) -> None:
    """What the settings hide of a child must not leave on its parent's topic."""
    for child in children:
        if not (rules := scope.rules(child.schema, child.name)):
            continue
        omitted = parent.shown.difference(rules.columns) if rules.columns else set()
        if uncovered := parent.shown & rules.hidden | omitted:
            raise Ineligible(
                f"has the child table {child.label}, which hides the column {quote(min(uncovered))}.",
                f"Hide it in {parent.label} too.\n{_OR_ONLY}",
            )


# JOINED: Tables whose rows an extension keeps where the stream does not show them.

_PRESENT = """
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


def rows_kept_elsewhere(connection: Connection, names: Collection[tuple[str, str]]) -> dict[int, str]:
    """What each such table is, by its oid. `names` are those of the database's tables."""
    has_citus, columnar = one_row(connection, _PRESENT)
    found = dict.fromkeys(columnar, "in columnar storage, whose changes Postgres cannot decode")
    if has_citus:
        what = "a Citus table, whose changes are logged by its shards"
        found |= {oid: what for (oid,) in connection.execute(_CITUS)}
    if ("_timescaledb_catalog", "hypertable") in names:
        what = "a TimescaleDB hypertable or one of its chunks, whose rows compression moves out of the stream's sight"
        found |= {oid: what for (oid,) in connection.execute(_TIMESCALE)}
    return found


def require_rows_in_place(relation: PgRelation, elsewhere: Mapping[int, str]) -> None:
    remedy = "Leave it out, or capture a plain table that your application also writes."
    if relation.oid in elsewhere:
        raise Ineligible(f"is {elsewhere[relation.oid]}.", remedy)
    for leaf in relation.leaves:
        if leaf.oid in elsewhere:
            raise Ineligible(f"holds the rows of {leaf.name}, which is {elsewhere[leaf.oid]}.", remedy)
