"""Goes through all tables that the settings mean, and sorts them into captured, still to publish, and refused."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from more_itertools import map_reduce
from msgspec.structs import replace

from cdc import Finding, Schema
from cdc.topic_names import collision_key
from cdc_postgres.catalog.documents.analysis import SqlLocked
from cdc_postgres.catalog.documents.planner import DocumentPlanner, ForeignKeys, definition_of
from cdc_postgres.catalog.eligibility import (
    CatalogScan,
    InvalidSettings,
    TableNeeds,
    old_rows_sql,
    partitions_without_old_rows,
)
from cdc_postgres.catalog.publication import Publication, PublishedTable
from cdc_postgres.catalog.tables import Ineligible, PgRelation, SourceTable, unknown_column
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.scope import MERGE_COLUMNS, Scope, TableRules, is_member, merged_topic
from cdc_postgres.settings import OutboxSettings
from cdc_postgres.values import codec


@dataclass(frozen=True)
class RefusedTable:
    """A table or document that cannot be captured."""

    finding: Finding
    named: bool  # in the settings, and not merely matched by a wildcard
    exists: bool = True


@dataclass
class TableInventory:
    """What one scan of the catalog found. Each dictionary is by topic."""

    publication: Publication
    tables: dict[str, SourceTable] = field(default_factory=dict)
    unpublished: dict[str, list[PgRelation]] = field(default_factory=dict)  # what we have yet to publish for `tables`
    refused: dict[str, RefusedTable] = field(default_factory=dict)
    unused_entries: list[int] = field(default_factory=list)  # wildcards that match no table
    misspellings: list[Finding] = field(default_factory=list)  # each is also why its entry's tables are refused
    lacking_before: dict[str, Finding] = field(default_factory=dict)  # a captured table keeps running despite this
    old_rows_sql: dict[str, str] = field(default_factory=dict)
    locked: set[str] = field(default_factory=set)  # documents that are as they were, until their SQL can be looked at

    @property
    def surplus(self) -> list[PublishedTable]:
        """What should leave the publication."""
        return self.publication.surplus(oid for table in self.tables.values() for oid in table.memberships)


def take_inventory(
    scope: Scope, types: TypeCatalog, known: Iterable[SourceTable] = (), unsaved: Mapping[str, Schema] | None = None
) -> TableInventory:
    """`known` are the tables as the reader last saved them. Of `unsaved` topics only the last schema is left."""
    before = {table.topic: table for table in known}
    scan = CatalogScan(scope, types, before.values(), unsaved or {})
    inventory = TableInventory(scan.publication)
    listed = scan.load(
        oid
        for oid, schema, name, for_wildcards in scan.names
        if (schema, name) in scope.named or (for_wildcards and scope.entries(schema, name))
    )
    scan.load(scan.oids[name] for name in scope.other_tables if name in scan.oids)

    taken = {collision_key(topic): "the checkpoint" for topic in (*scope.reserved_topics, scope.outbox_topic)}
    if scope.documents:
        _add_documents(inventory, scan, before, taken)
    if scope.settings.outbox:
        _add_outbox(inventory, scan, scope.settings.outbox, scope.outbox_topic in before)
    _add_tables(inventory, scan, listed, taken)
    _refuse_other_keys(inventory, scan, before)
    for topic, table in inventory.tables.items():
        if absent := [scan.relations[oid] for oid, membership in table.memberships.items() if not membership]:
            inventory.unpublished[topic] = absent
    _note_what_matched_nothing(inventory, scan, listed)
    return inventory


def is_listed(table: SourceTable, scope: Scope) -> bool:
    """Whether the settings still name a saved table's topic."""
    if table.document:
        return scope.documents.get(table.document.name) == table.topic
    if table.outbox:
        return scope.settings.outbox is not None
    if is_member(table.topic):  # even if it has left, since its rows must then be deleted
        return merged_topic(table.topic) in scope.merges.values()
    rules = scope.rules(table.schema, table.name)
    return rules is not None and rules.topic == table.topic


def is_as_configured(table: SourceTable, scope: Scope) -> bool:
    """Whether the settings still ask the same of a saved table."""
    if table.document:
        return table.definition == definition_of(scope.settings.documents[table.document.name]) and all(
            each.rules == scope.member_rules(each.schema, each.name, table.topic) for each in table.members
        )
    return table.outbox or scope.rules(table.schema, table.name) == table.rules


def _add_tables(inventory: TableInventory, scan: CatalogScan, listed: list[PgRelation], taken: dict[str, str]) -> None:
    # Tables that are already captured come first, so that a newcomer never takes one's topic.
    for relation in sorted(listed, key=lambda each: scan.exclusions.previous(each) is None):
        name, label = (relation.schema, relation.name), relation.label
        if not (rules := scan.scope.rules(*name)):
            continue  # renamed between the two queries
        at = ("tables", scan.scope.entries(*name)[0])
        try:
            _require_own_topic(label, rules.topic, taken)
            table, fixes = scan.admit(relation, rules, TableNeeds())
            if fixes:
                raise Ineligible.first_of(fixes)
            if is_member(rules.topic) and (own := set(MERGE_COLUMNS).intersection(table.selected)):
                raise Ineligible(f"has a column {min(own)}, which `merge` adds to each row.", "Exclude or rename it.")
            inventory.tables[rules.topic] = table
            inventory.old_rows_sql[rules.topic] = old_rows_sql(relation)
            if weak := partitions_without_old_rows(relation):
                inventory.lacking_before[rules.topic] = weak.finding(label, at)
        except (Ineligible, InvalidSettings) as error:
            finding = error.finding(label, at) if isinstance(error, Ineligible) else error.finding
            topic = rules.topic if taken[collision_key(rules.topic)] == label else label
            inventory.refused[topic] = RefusedTable(finding, name in scan.scope.named)


def _refuse_other_keys(inventory: TableInventory, scan: CatalogScan, before: dict[str, SourceTable]) -> None:
    """A merged topic has one key. While a migration changes that, the topic keeps the old one until no table has it."""

    def key_of(table: SourceTable) -> tuple[tuple[str, str], ...]:
        types = {each.name: scan.types.get(each.type_oid) for each in table.attributes}
        return tuple((name, codec(types[name], in_key=True)[0].kind) for name in table.key)

    members = (each for each in inventory.tables.values() if is_member(each.topic))
    for tables in map_reduce(members, lambda each: merged_topic(each.topic)).values():
        keys = {each.topic: key_of(each) for each in tables}
        if len(set(keys.values())) == 1:
            continue
        unchanged = [key for topic, key in keys.items() if topic in before and key_of(before[topic]) == key]
        [(wanted, _)] = Counter(unchanged or keys.values()).most_common(1)
        other = next(each for each in tables if keys[each.topic] == wanted)
        for table in (each for each in tables if keys[each.topic] != wanted):
            own, theirs = (", ".join(map(" ".join, key)) for key in (keys[table.topic], wanted))
            problem = f"{table.label} has the key ({own}), and {other.label}, which it is merged with, has ({theirs})."
            at = ("tables", scan.scope.entries(table.schema, table.name)[0])
            finding = Finding(problem, "Give them all the same key, or leave one out of `merge`.", at)
            inventory.refused[table.topic] = RefusedTable(finding, named=False)
            del inventory.tables[table.topic]


def _add_documents(
    inventory: TableInventory, scan: CatalogScan, before: dict[str, SourceTable], taken: dict[str, str]
) -> None:
    keys = ForeignKeys(scan.connection, [scan.oids[name] for name in scan.scope.other_tables if name in scan.oids])
    for name, topic in scan.scope.documents.items():
        title, root = f"the document {name}", scan.scope.settings.documents[name].table
        try:
            _require_own_topic(title, topic, taken)
            inventory.tables[topic] = DocumentPlanner(scan, keys, name, before.get(topic)).plan()
        except Ineligible as error:
            inventory.refused[title] = RefusedTable(error.finding(f"The document {name}", ("documents", name)), True)
        except InvalidSettings as error:
            inventory.refused[topic] = RefusedTable(error.finding, True, exists=not root or root in scan.oids)
        except SqlLocked:
            if topic in before and is_as_configured(before[topic], scan.scope):
                inventory.tables[topic] = before[topic]
                inventory.locked.add(topic)
            else:
                finding = Finding(f"A migration has locked a table of {title}.", "Let it end.", ("documents", name))
                inventory.refused[topic] = RefusedTable(finding, True)


def _add_outbox(inventory: TableInventory, scan: CatalogScan, settings: OutboxSettings, running: bool) -> None:
    topic = scan.scope.outbox_topic
    if (relation := scan.named(settings.table)) is None:
        inventory.refused[topic] = RefusedTable(scan.no_table(settings.table, ("outbox", "table")), True, exists=False)
        return
    # Refused for a lost column, a running outbox would be unpublished and its messages lost. So they are dead-lettered.
    required = {} if running else settings.columns
    place = "table"
    try:
        if relation.leaves and not relation.partitioned:
            problem = f"has the child table {relation.leaves[0].name}, whose rows would not be sent."
            raise Ineligible(problem, "An outbox cannot have child tables. Partition it instead.")
        table, fixes = scan.admit_whole(relation, TableRules(topic), TableNeeds(tuple(required.values())))
        if fixes:
            raise Ineligible.first_of(fixes)
        for role, column in required.items():
            if not table.attribute(column):
                place = role
                raise unknown_column(column, relation)
        inventory.tables[topic] = replace(table, outbox=True)
    except Ineligible as error:
        inventory.refused[topic] = RefusedTable(error.finding(relation.label, ("outbox", place)), True)


def _require_own_topic(owner: str, topic: str, taken: dict[str, str]) -> None:
    if (holder := taken.setdefault(collision_key(topic), owner)) != owner:
        problem = f"would have the topic {topic}, which Kafka cannot tell from that of {holder}."
        raise Ineligible(problem, "Give it another with `topic:`.")


def _note_what_matched_nothing(inventory: TableInventory, scan: CatalogScan, found: list[PgRelation]) -> None:
    scope = scan.scope
    existing = {(relation.schema, relation.name) for relation in found}
    for name, index in scope.named.items():
        if name not in existing and (rules := scope.rules(*name)):
            finding = scan.no_table(name, ("tables", index))
            inventory.refused.setdefault(rules.topic, RefusedTable(finding, named=True, exists=False))
    for index, entry in enumerate(scope.settings.tables):
        if not (entry.pattern.exact or any(entry.pattern.matches(*name) for name in existing)):
            inventory.unused_entries.append(index)
    inventory.misspellings = list(scan.misspellings.values())
