"""Generated schemas, queries and changes, against Postgres alone. Each document that changed must have been traced."""

import json
import random
from collections import Counter, defaultdict
from contextlib import closing
from types import SimpleNamespace

import pytest

from cdc_postgres.catalog.inventory import take_inventory
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.connection import connect
from cdc_postgres.document_selects import selects_of
from cdc_postgres.reader.tracing import ChangeTracer, Untraced, find_keys, page_of_keys, table_uses
from cdc_postgres.replication.pgoutput import RelationColumn, RowChange
from cdc_postgres.rows import RowEncoders
from tests.documents import generated, shop

QUERIES, ROUNDS = 40, 25
EVERY_KEY = None

_AS_TEXT = ", ".join(f"{name}::text" for name in generated.COLUMNS.split(", "))


class Document:
    """One generated document, with the reader's own tracing and SELECTs, and no Kafka."""

    def __init__(self, table, encoders, query, application):
        self.query, self._application, self._key = query, application, table.key
        self.selects = selects_of(table, encoders)
        self._captured = SimpleNamespace(table=table, selects=self.selects, state=SimpleNamespace(is_live=True))
        self.uses = list(table_uses(self._captured))
        self.rows = self.expected()

    def expected(self):
        rows = (row for (row,) in self._application.execute(f"SELECT to_jsonb(q) FROM ({self.query}) q"))
        return {
            json.dumps({name: row[name] for name in self._key}, separators=(",", ":")).encode(): row for row in rows
        }

    def scanned(self):
        found, cursor = {}, None
        while True:
            rows, cursor = self.selects.after(cursor, None, most=3)
            found |= {self.selects.encoder.key(row): json.loads(self.selects.encoder.row(row)) for row in rows}
            if cursor is None:
                return found

    def traced(self, changes):
        """By route, the keys that the changes lead to now, when all of them have been made."""
        found = {}
        for use in self.uses:
            sent = [RelationColumn(a.name, a.type_oid, a.type_modifier, True) for a in use.table.attributes]
            tracer = ChangeTracer(use, use.table.oid, sent)
            values = [tracer.values(change) for table, change in changes if table == use.table.name]
            if Untraced.ALL_DOCUMENTS in values:
                found[use.path] = EVERY_KEY
            elif joined := set().union(*values):
                found[use.path] = set(map(use.own_key, joined)) if use.holds_key else self._keys(use.path, joined)
        return found

    def _keys(self, path, values):
        if (keys := find_keys(self._captured, {path: values}, 3)[path]) is not None:
            return set(keys)
        found, cursor = set(), None
        while True:
            keys, cursor = page_of_keys(self._captured, path, values, cursor, 3)
            found.update(keys)
            if cursor is None:
                return found


def make_change(application, chance):
    table, row, statement = generated.change(chance)
    old = application.execute(f"SELECT {_AS_TEXT} FROM {table} WHERE id = {row}").fetchone()
    if (new := application.execute(f"{statement} RETURNING {_AS_TEXT}").fetchone()) is None:
        return []
    old, new = ([value and value.encode() for value in each] if each else None for each in (old, new))
    return [(table, RowChange(0, not old, old, bool(old), None if statement.startswith("DELETE") else new))]


def missed(changed, traced):
    return set() if EVERY_KEY in traced.values() else changed.difference(*traced.values())


@pytest.mark.parametrize("seed", generated.SEEDS)
def test_every_changed_document_is_traced_and_none_is_without_its_path(rig, seed):
    chance, seen = random.Random(seed), Counter()
    rig.sql(generated.schema(chance))
    queries = generated.Queries(chance, rig.sql)
    made = {f"d{number}": queries.document() for number in range(QUERIES)}
    shop.configure(rig, **{name: settings for name, (settings, _) in made.items()})
    scope = rig.pipeline().connectors["store"].scope
    with closing(rig.connect(autocommit=True)) as application, connect(scope) as connection:
        application.execute("SET jit = off")
        encoders = RowEncoders(TypeCatalog(connection), {})
        inventory = take_inventory(scope, encoders.types)
        assert [str(each.finding) for each in inventory.refused.values()] == []
        tables = {name: inventory.tables[scope.documents[name]] for name in made}
        parts = [part for table in tables.values() for part in table.document.parts()]
        assert [(sql.not_understood, sql.text) for part in parts for sql in part.sql if sql.not_understood] == []
        documents = [Document(tables[name], encoders, query, application) for name, (_, query) in made.items()]
        needed = defaultdict(set)  # the routes without which some change would have been missed
        for _ in range(ROUNDS):
            changes = [each for _ in range(chance.choice([1, 2, 4, 8])) for each in make_change(application, chance)]
            for document in documents:
                before, document.rows = document.rows, document.expected()
                changed = {key for key in before | document.rows if before.get(key) != document.rows.get(key)}
                if not changed:
                    continue
                traced = document.traced(changes)
                assert missed(changed, traced) == set(), (document.query, changes)
                seen["all" if EVERY_KEY in traced.values() else "some"] += 1
                for path in traced:
                    if missed(changed, {each: keys for each, keys in traced.items() if each != path}):
                        needed[document].add(path)
        for document in documents:
            assert document.scanned() == document.rows, document.query
    # Reading everything would pass too, and so would a test whose changes touch nothing.
    assert seen["some"] > max(QUERIES, seen["all"] / 2), seen
    assert sum(map(len, needed.values())) > QUERIES, "leaving a path out went unnoticed"
