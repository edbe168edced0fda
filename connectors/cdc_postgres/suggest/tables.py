"""Chooses each table's entry in `tables`, or says why it can have none."""

import re
from dataclasses import dataclass, field

from cdc import ConfigError
from cdc.log.names import collision_key
from cdc_postgres.catalog.admission import Admission
from cdc_postgres.catalog.judge import Demands
from cdc_postgres.catalog.refusal import Refusal
from cdc_postgres.catalog.relations import Relation
from cdc_postgres.catalog.table import Table
from cdc_postgres.identifiers import display
from cdc_postgres.scope import Rules, Scope

_ORIGINS = """
    SELECT c.oid, relispartition, (
               SELECT min(extname::text) FROM pg_depend JOIN pg_extension e ON e.oid = refobjid
                WHERE deptype = 'e' AND (classid, objid) IN (('pg_class'::regclass, c.oid),
                                                             ('pg_namespace'::regclass, relnamespace)))
      FROM pg_class c WHERE c.oid = ANY(%s::oid[])
"""
_SECRET_NAME = re.compile(r"(password|passwd|secret|token|(api|private|secret|access)_?key)_?(hash|digest|salt)?$")
_SECRET_TYPE = re.compile(r"text|character|bytea|uuid")


@dataclass
class Candidate:
    relation: Relation
    table: Table | None = None  # None if no entry could capture it
    options: dict[str, object] = field(default_factory=dict)
    problem: str = ""  # why it is left out
    notes: list[str] = field(default_factory=list)
    lacks_only_rights: bool = False
    secrets: list[str] = field(default_factory=list)

    @property
    def spelling(self) -> str:
        schema, name = self.relation.schema, self.relation.name
        return display(name) if schema == "public" else display(schema, name)

    @property
    def entry(self) -> object:
        return {"name": self.spelling, **self.options} if self.options else self.spelling


class Topics:
    """Finds another topic for what Kafka could not tell from an earlier one."""

    def __init__(self, scope: Scope) -> None:
        self._taken = set(map(collision_key, (*scope.reserved_topics, scope.outbox_topic)))

    def option(self, default: str) -> dict[str, object]:
        topic, number = default, 1
        while collision_key(topic) in self._taken:
            number += 1
            topic = f"{default[:240]}-{number}"
        self._taken.add(collision_key(topic))
        return {} if topic == default else {"topic": topic}


def find_candidates(admission: Admission, topics: Topics) -> list[Candidate]:
    """All that the settings' names and wildcards mean. A partition is its parent's, unless it is named."""
    scope = admission.scope
    meant = {oid: (schema, name) for oid, schema, name, _ in admission.names if scope.entries(schema, name)}
    _require_matches(admission)
    extensions = {
        oid: extension
        for oid, partition, extension in admission.connection.execute(_ORIGINS, [list(meant)])
        if not partition or meant[oid] in scope.named
    }
    candidates = []
    for relation in admission.load(extensions):
        if (extension := extensions[relation.oid]) and meant[relation.oid] not in scope.named:
            problem = f"{relation.label} belongs to the extension {extension}."
            candidates += [Candidate(relation, problem=problem)] if relation.is_table else []
        elif rules := scope.rules(*meant[relation.oid]):
            candidates.append(_candidate(admission, relation, rules, topics))
    return candidates


def _require_matches(admission: Admission) -> None:
    for index, entry in enumerate(admission.scope.settings.tables):
        if entry.name != "*.*" and not any(entry.pattern.matches(*name) for name in admission.oids):
            if entry.pattern.exact:
                finding = admission.no_table(entry.pattern.exact, ("tables", index))
                raise ConfigError(finding.problem, finding.remedy)
            raise ConfigError(f"No table matches {entry.name}.", "With no schema, a wildcard means only `public`.")


def _candidate(admission: Admission, relation: Relation, rules: Rules, topics: Topics) -> Candidate:
    names = {each.number: each.name for each in relation.attributes}
    secrets = [
        each.name
        for each in relation.attributes
        if _SECRET_NAME.search(each.name.lower()) and _SECRET_TYPE.match(each.declared)
    ]
    admitted, refusals = [], []
    for key in [(), *(tuple(names[number] for number in index.columns) for index in relation.unique)]:
        try:
            table, needs = admission.admit(relation, Rules(rules.topic, key=key), Demands())
        except Refusal as refusal:
            refusals.append(refusal)
            continue
        if hidden := [name for name in table.key if name in secrets]:
            remedy = "A key is in every event. If it is none, list the table yourself."
            refusals.append(Refusal(f"has the key {hidden[0]}, which sounds like a secret.", remedy))
        else:
            admitted.append((key, table, needs))
    if not admitted:
        return Candidate(relation, problem=f"{relation.label} {refusals[0].problem}", notes=_advice(relation, refusals))
    key, table, needs = min(admitted, key=lambda each: len(each[2]))
    options: dict[str, object] = {name: value for name, value in (("key", key), ("exclude", secrets)) if value}
    notes = ["What is excluded sounds like a secret, and never reaches Kafka."] if secrets else []
    only_rights = not any(need.sql.startswith("ALTER TABLE") for need in needs)
    return Candidate(relation, table, options | topics.option(rules.topic), "", notes, only_rights, secrets)


def _advice(relation: Relation, refusals: list[Refusal]) -> list[str]:
    return refusals[0].remedy.split("\n") if relation.is_table else []
