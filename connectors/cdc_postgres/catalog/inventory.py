"""Goes through the tables that the settings mean, and sorts them into captured, still to publish, and refused."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from cdc import Finding
from cdc.config.settings import suggest
from cdc.log.names import collision_key
from cdc_postgres.catalog import relations
from cdc_postgres.catalog.heritage import Heritage
from cdc_postgres.catalog.judge import Refusal, judge, require_readable, unknown_column
from cdc_postgres.catalog.publication import Publication
from cdc_postgres.catalog.relations import Identity, Relation
from cdc_postgres.catalog.table import Table
from cdc_postgres.connection import Connection
from cdc_postgres.identifiers import display
from cdc_postgres.scope import Rules, Scope
from cdc_postgres.values.types import Types


@dataclass(frozen=True)
class Refused:
    finding: Finding
    named: bool  # in `tables`, and not merely matched by a wildcard
    exists: bool = True


@dataclass
class Inventory:
    """All by topic."""

    publication: Publication
    tables: dict[str, Table] = field(default_factory=dict)
    unpublished: dict[str, Relation] = field(default_factory=dict)  # those of `tables` that we have yet to publish
    refused: dict[str, Refused] = field(default_factory=dict)
    unused_entries: list[int] = field(default_factory=list)  # wildcards that match no table
    unused_exclusions: list[tuple[int, str]] = field(default_factory=list)  # of wildcards: no table has the column


def take_inventory(connection: Connection, scope: Scope, types: Types, known: Iterable[Table] = ()) -> Inventory:
    inventory = Inventory(Publication(connection, scope))
    names = relations.list_names(connection)
    meant = [
        oid
        for oid, schema, name, plain in names
        if (schema, name) in scope.named or (plain and scope.entries(schema, name))
    ]
    found = relations.describe(connection, meant)
    types.forget_user_types()
    types.load(each.type_oid for relation in found for each in relation.attributes)
    heritage = Heritage(known, {oid for oid, *_ in names})
    previous = {each.oid: heritage.previous(each.oid, each.schema, each.name) for each in found}
    taken = {collision_key(topic): "the checkpoint" for topic in scope.reserved_topics}
    # Tables that are already captured come first, so that a newcomer never takes one's topic.
    for relation in sorted(found, key=lambda each: previous[each.oid] is None):
        if not (rules := scope.rules(relation.schema, relation.name)):
            continue  # renamed between the two queries
        try:
            _require_own_topic(relation, rules, taken)
            if any(oid in previous or inventory.publication.speaks_for(oid, of) for oid, of in relation.ancestors):
                raise Refusal("is a partition, and its changes are published as its parent's.", "List only the parent.")
            table, needs = _judge(relation, rules, previous[relation.oid], types, connection.info.server_version)
            _admit(inventory, scope, relation, heritage.pass_on(table), needs, connection.info.user)
        except Refusal as refusal:
            place = ("tables", scope.entries(relation.schema, relation.name)[0])
            finding = Finding(f"{relation.label} {refusal.problem}", refusal.remedy, place, sql=refusal.sql)
            topic = rules.topic if taken[collision_key(rules.topic)] == relation.label else relation.label
            inventory.refused[topic] = Refused(finding, (relation.schema, relation.name) in scope.named)
    _note_what_matched_nothing(inventory, scope, found, [display(schema, name) for _, schema, name, _ in names])
    return inventory


def _require_own_topic(relation: Relation, rules: Rules, taken: dict[str, str]) -> None:
    if (holder := taken.setdefault(collision_key(rules.topic), relation.label)) != relation.label:
        raise Refusal(
            f"would have the topic {rules.topic}, which Kafka cannot tell from that of {holder}.",
            "Give it another with `topic:`.",
        )


def _judge(
    relation: Relation, rules: Rules, previous: Table | None, types: Types, version: int
) -> tuple[Table, list[Refusal]]:
    """Looks past a weak replica identity, which SQL can mend, so that one script holds all that the table needs."""
    try:
        return judge(relation, rules, previous, types, version), []
    except Refusal as refusal:
        if not refusal.sql:
            raise
        full = Identity("f", [])
        mended = replace(relation, identity=full, leaves=[replace(leaf, identity=full) for leaf in relation.leaves])
        try:
            table = judge(mended, rules, previous, types, version)
        except Refusal:  # such as a virtual column, with which that SQL would break the application's writes
            raise Refusal(
                refusal.problem, f"{refusal.remedy}\nGive it a replica identity that holds its key."
            ) from None
        parts = {relation.sql_name: relation.identity, **{leaf.name: leaf.identity for leaf in relation.leaves}}
        weak = [name for name, identity in parts.items() if not identity.covers(table.key)]
        script = "\n".join(f"ALTER TABLE {name} REPLICA IDENTITY FULL;" for name in weak)
        return table, [Refusal(refusal.problem, refusal.remedy, script)]


def _admit(
    inventory: Inventory, scope: Scope, relation: Relation, table: Table, needs: list[Refusal], role: str
) -> None:
    if (index := scope.named.get((relation.schema, relation.name))) is not None:
        for name in scope.settings.tables[index].exclude:
            if name not in table.pins:  # a misspelt exclusion would publish the column
                raise unknown_column(name, relation)
    publication = inventory.publication
    needs = needs + publication.shortcomings(relation)
    try:
        require_readable(relation, role)
    except Refusal as refusal:
        needs.append(refusal)
    membership = publication.membership(relation)
    ours_to_add = relation.owned and (publication.managed if publication.oid else publication.can_create())
    if not membership and not ours_to_add:  # last, when publishing it can do no harm
        problem = f"is not in the publication, and the role {role} may not add it."
        needs.append(Refusal(problem, "Have a DBA run:", publication.add_by_dba_sql(relation)))
    if needs:
        raise Refusal(needs[0].problem, needs[0].remedy, "\n".join(need.sql for need in needs))
    inventory.tables[table.topic] = replace(table, membership=membership or "")
    if not membership:
        inventory.unpublished[table.topic] = relation


def _note_what_matched_nothing(inventory: Inventory, scope: Scope, found: list[Relation], labels: list[str]) -> None:
    existing = {(relation.schema, relation.name) for relation in found}
    for (schema, name), index in scope.named.items():
        if (schema, name) not in existing and (rules := scope.rules(schema, name)):
            label = display(schema, name)
            remedy = suggest(label, labels) or "Create it, or check the database's name in `url`."
            finding = Finding(f"There is no table {label}.", remedy, ("tables", index))
            inventory.refused.setdefault(rules.topic, Refused(finding, named=True, exists=False))
    for index, entry in enumerate(scope.settings.tables):
        if entry.pattern.exact:
            continue
        matched = [relation for relation in found if entry.pattern.matches(relation.schema, relation.name)]
        columns = {each.name for relation in matched for each in relation.attributes}
        if not matched:
            inventory.unused_entries.append(index)
        else:
            inventory.unused_exclusions += [(index, name) for name in entry.exclude if name not in columns]
