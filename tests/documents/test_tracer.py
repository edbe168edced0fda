"""Generated schemas, queries and changes, against Postgres alone. Each document that changed must have been traced."""

import json
import random
from collections import Counter, defaultdict
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from more_itertools import chunked

from cdc_postgres.catalog.inventory import take_inventory
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.connection import connect
from cdc_postgres.documents.nested import selects_of
from cdc_postgres.reader.documents.tracing import ChangeTracer, Untraced, find_keys, page_of_keys, table_uses
from cdc_postgres.replication.pgoutput import RelationColumn, RowChange
from cdc_postgres.rows import RowEncoders
from cdc_postgres.tracer.tokens import without_final_semicolon
from tests.documents import generated, shop

QUERIES, ROUNDS = 40, 25
EVERY_KEY = None

_AS_TEXT = ", ".join(f"{name}::text" for name in generated.COLUMNS.split(", "))


class Document:
    """One generated document, with the reader's own tracing and SELECTs, and no Kafka."""

    def __init__(self, table, encoders, query, application):
        self.table, self.query, self._application, self._key = table, query, application, table.key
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

    def as_after_a_failure(self, chance):
        """Some keys at a time, by the rewritten SQL."""
        keys, found, rows_of_each = list(self.rows), {}, self.selects.runner.rows_of_each
        chance.shuffle(keys)
        self.selects.runner.rows_of_each = lambda query, *rest: rows_of_each(lambda k, _: query(k, True), *rest)
        for some in chunked(keys, 4):
            found |= self.selects.by_keys(some)
        return {key: row and json.loads(self.selects.encoder.row(row)) for key, row in found.items()}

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


@contextmanager
def planned(rig, made):
    """`made` has each document's settings and query. Yields the application's connection, and the documents."""
    shop.configure(rig, **{name: settings for name, (settings, _) in made.items()})
    scope = rig.pipeline().connectors["store"].scope
    with closing(rig.connect(autocommit=True)) as application, connect(scope) as connection:
        application.execute("SET jit = off; SET TimeZone = UTC")
        encoders = RowEncoders(TypeCatalog(connection), {})
        inventory = take_inventory(scope, encoders.types)
        assert [str(each.finding) for each in inventory.refused.values()] == []
        tables = {name: inventory.tables[scope.documents[name]] for name in made}
        yield application, [Document(tables[name], encoders, query, application) for name, (_, query) in made.items()]


def follow_changes(application, documents, chance, rounds=ROUNDS):
    """Returns how often some or all documents were read, and the routes without which a change would be missed."""
    seen, needed = Counter(), defaultdict(set)
    for _ in range(rounds):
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
        assert document.as_after_a_failure(chance) == document.rows, document.query
    return seen, needed


@pytest.mark.parametrize("seed", generated.SEEDS)
def test_every_changed_document_is_traced_and_none_is_without_its_path(rig, seed):
    chance = random.Random(seed)
    rig.sql(generated.schema(chance))
    queries = generated.Queries(chance, rig.sql)
    with planned(rig, {f"d{number}": queries.document() for number in range(QUERIES)}) as (application, documents):
        analysed = [sql for each in documents for part in each.table.document.parts() for sql in part.sql]
        assert [(sql.not_understood, sql.text) for sql in analysed if sql.not_understood] == []
        seen, needed = follow_changes(application, documents, chance)
    # Reading everything would pass too, and so would a test whose changes touch nothing.
    assert seen["some"] > max(QUERIES, seen["all"] / 2), seen
    assert sum(map(len, needed.values())) > QUERIES, "leaving a path out went unnoticed"


@pytest.mark.parametrize("seed", generated.SEEDS)
def test_outer_join_or_window_makes_no_path_that_misses_a_document(rig, seed):
    chance = random.Random(seed)
    rig.sql(generated.schema(chance))
    made = {f"d{number}": each for number, each in enumerate(generated.Queries(chance, rig.sql).misleading())}
    with planned(rig, made) as (application, documents):
        seen, _ = follow_changes(application, documents, chance, 3 * ROUNDS)
    assert seen["all"] > len(made), seen


@pytest.mark.parametrize("seed", generated.SEEDS)
def test_queries_as_people_write_them_are_traced_as_they_stand_and_as_views(rig, seed):
    chance, made = random.Random(seed), {}
    rig.sql(generated.schema(chance))
    for number, text in enumerate(Path(__file__).with_name("awkward.sql").read_text().split("\n\n")):
        query = without_final_semicolon(text) + "\n"
        rig.sql(f"CREATE VIEW v{number} AS {query}")
        made[f"q{number}"] = {"sql": text, "key": "id"}, query
        made[f"v{number}"] = {"table": f"v{number}", "key": "id"}, query
    with planned(rig, made) as (application, documents):
        seen, _ = follow_changes(application, documents, chance)
    assert seen["some"] > seen["all"], seen


def test_key_of_any_type_finds_its_document(rig):
    values = {
        "char(4)": "ab",
        "bit(3)": "101",
        "numeric": "1.50",
        "numeric(5, 2)": "1.5",
        "float8": "0.1",
        "timestamptz(0)": "2020-01-01 10:00+02",
        "interval": "1 day",
        "bytea": "\\x00ff",
        "inet": "10.0.0.1/8",
        "money": "1.5",
        'varchar(9) COLLATE "C"': "50% {a}",
        "int[]": "{1,2}",
        "bool": "t",
    }
    made = {}
    for number, (declared, text) in enumerate(values.items()):
        rig.sql(f"""CREATE TABLE k{number} (id {declared} PRIMARY KEY); INSERT INTO k{number} VALUES ('{text}')""")
        query = f"SELECT id, count(*) AS n FROM k{number} a JOIN k{number} b USING (id) GROUP BY id"
        made[f"d{number}"] = {"sql": query, "key": "id"}, query
    with planned(rig, made) as (_, documents):
        for document in documents:
            [row] = document.selects.first(9)
            key = document.selects.encoder.key(row)
            assert (row[1], document.selects.by_keys([key])) == (b"1", {key: row}), document.query
            for use in (use for use in document.uses if use.route.key):
                assert document.selects.keys({use.path: [(row[0],)]}, 9) == {use.path: [key]}, document.query
