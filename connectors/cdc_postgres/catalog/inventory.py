"""Goes through all that the settings mean, and sorts it into captured, still to publish, and refused."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from cdc import Finding
from cdc.topic_names import collision_key
from cdc_postgres.catalog.admission import CatalogScan
from cdc_postgres.catalog.documents import DocumentPlanner, InvalidDocument
from cdc_postgres.catalog.eligibility import TableNeeds, partitions_without_old_rows
from cdc_postgres.catalog.publication import Publication
from cdc_postgres.catalog.tables import Ineligible, PgRelation, SourceTable, require_met, unknown_column
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.connection import Connection
from cdc_postgres.scope import Scope, TableRules
from cdc_postgres.settings import OutboxSettings


@dataclass(frozen=True)
class RefusedTable:
    finding: Finding
    named: bool  # in the settings, and not merely matched by a wildcard
    exists: bool = True


@dataclass
class TableInventory:
    """All by topic."""

    publication: Publication
    tables: dict[str, SourceTable] = field(default_factory=dict)
    unpublished: dict[str, list[PgRelation]] = field(default_factory=dict)  # what we have yet to publish for `tables`
    refused: dict[str, RefusedTable] = field(default_factory=dict)
    unused_entries: list[int] = field(default_factory=list)  # wildcards that match no table
    misspellings: list[Finding] = field(default_factory=list)  # each is also why its entry's tables are refused
    lacking_before: dict[str, Finding] = field(default_factory=dict)  # a table that is streaming goes on all the same

    @property
    def published(self) -> set[int]:
        """The tables that the publication should have."""
        return {oid for table in self.tables.values() for oid in table.memberships}


def take_inventory(
    connection: Connection, scope: Scope, types: TypeCatalog, known: Iterable[SourceTable] = ()
) -> TableInventory:
    before = {table.topic: table for table in known}
    admission = CatalogScan(connection, scope, types, before.values())
    inventory = TableInventory(admission.publication)
    settings = scope.settings
    listed = admission.load(
        oid
        for oid, schema, name, for_wildcards in admission.names
        if (schema, name) in scope.named or (for_wildcards and scope.entries(schema, name))
    )
    others = [name for document in settings.documents.values() for name in document.table_names()]
    others += [settings.outbox.table] if settings.outbox else []
    admission.load(admission.oids[name] for name in others if name in admission.oids)

    taken = {collision_key(topic): "the checkpoint" for topic in (*scope.reserved_topics, scope.outbox_topic)}
    _add_documents(inventory, admission, before, taken)
    if settings.outbox:
        _add_outbox(inventory, admission, settings.outbox, scope.outbox_topic in before)
    _add_tables(inventory, admission, listed, taken)
    for topic, table in inventory.tables.items():
        if absent := [admission.relations[oid] for oid, membership in table.memberships.items() if not membership]:
            inventory.unpublished[topic] = absent
    _note_what_matched_nothing(inventory, admission, listed)
    return inventory


def _add_tables(
    inventory: TableInventory, admission: CatalogScan, listed: list[PgRelation], taken: dict[str, str]
) -> None:
    scope, heritage = admission.scope, admission.heritage
    # Tables that are already captured come first, so that a newcomer never takes one's topic.
    for relation in sorted(listed, key=lambda each: heritage.previous(each.oid, each.schema, each.name) is None):
        if not (rules := scope.rules(relation.schema, relation.name)):
            continue  # renamed between the two queries
        place = ("tables", scope.entries(relation.schema, relation.name)[0])
        try:
            _require_own_topic(relation.label, rules.topic, taken)
            table, needs = admission.admit(relation, rules, TableNeeds())
            require_met(needs)
            inventory.tables[rules.topic] = table
            if weak := partitions_without_old_rows(relation):
                inventory.lacking_before[rules.topic] = weak.finding(relation.label, place)
        except Ineligible as refusal:
            topic = rules.topic if taken[collision_key(rules.topic)] == relation.label else relation.label
            named = (relation.schema, relation.name) in scope.named
            inventory.refused[topic] = RefusedTable(refusal.finding(relation.label, place), named)


def _add_documents(
    inventory: TableInventory, admission: CatalogScan, before: dict[str, SourceTable], taken: dict[str, str]
) -> None:
    planner = DocumentPlanner(admission)
    for name, topic in admission.scope.documents.items():
        title, settings = f"the document {name}", admission.scope.settings.documents[name]
        try:
            _require_own_topic(title, topic, taken)
            inventory.tables[topic] = planner.plan(name, settings, before.get(topic))
        except Ineligible as refusal:
            inventory.refused[title] = RefusedTable(refusal.finding(f"The document {name}", ("documents", name)), True)
        except InvalidDocument as obstacle:
            inventory.refused[topic] = RefusedTable(obstacle.finding, True, exists=settings.table in admission.oids)


def _add_outbox(inventory: TableInventory, admission: CatalogScan, settings: OutboxSettings, running: bool) -> None:
    topic = admission.scope.outbox_topic
    if (relation := admission.named(settings.table)) is None:
        inventory.refused[topic] = RefusedTable(
            admission.no_table(settings.table, ("outbox", "table")), True, exists=False
        )
        return
    # Refused for a lost column, a running outbox would be unpublished and its messages lost. So they are dead-lettered.
    required = {} if running else settings.columns
    place = "table"
    try:
        if relation.leaves and not relation.partitioned:
            problem = f"has the child table {relation.leaves[0].name}, whose rows would not be sent."
            raise Ineligible(problem, "An outbox cannot have child tables. Partition it instead.")
        table, needs = admission.admit_whole(relation, TableRules(topic), TableNeeds(tuple(required.values())))
        require_met(needs)
        for role, column in required.items():
            if not table.attribute(column):
                place = role
                raise unknown_column(column, relation)
        inventory.tables[topic] = replace(table, outbox=True)
    except Ineligible as refusal:
        inventory.refused[topic] = RefusedTable(refusal.finding(relation.label, ("outbox", place)), True)


def _require_own_topic(owner: str, topic: str, taken: dict[str, str]) -> None:
    if (holder := taken.setdefault(collision_key(topic), owner)) != owner:
        raise Ineligible(
            f"would have the topic {topic}, which Kafka cannot tell from that of {holder}.",
            "Give it another with `topic:`.",
        )


def _note_what_matched_nothing(inventory: TableInventory, admission: CatalogScan, found: list[PgRelation]) -> None:
    scope = admission.scope
    existing = {(relation.schema, relation.name) for relation in found}
    for name, index in scope.named.items():
        if name not in existing and (rules := scope.rules(*name)):
            finding = admission.no_table(name, ("tables", index))
            inventory.refused.setdefault(rules.topic, RefusedTable(finding, named=True, exists=False))
    for index, entry in enumerate(scope.settings.tables):
        if not (entry.pattern.exact or any(entry.pattern.matches(*name) for name in existing)):
            inventory.unused_entries.append(index)
    inventory.misspellings = list(admission.misspellings.values())
