"""Random histories of writes, DDL, refreshes and kills. `make campaign` runs hundreds of seeds."""

import os
import random
import re
import time
from contextlib import closing, suppress

import psycopg
import pytest

from cdc.errors import FatalError
from cdc.health.status import status
from tests.postgres import migrations
from tests.postgres.history import SECRET, History
from tests.support.forked import ForkedReader
from tests.support.rig import in_order
from tests.support.topics import compacted

FIRST_SEED = int(os.environ.get("CDC_TEST_FIRST_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("CDC_TEST_SEEDS", 6)))
MIGRATION_SEEDS = SEEDS if "CDC_TEST_SEEDS" in os.environ else SEEDS[:1]
ROUNDS, STEPS = 2, 60
NO_SECRET = {"name": "*", "exclude": ["secret"]}


class Faults:
    def __init__(self, rig, history):
        self._rig, self._history, self._chance = rig, history, history.chance
        self._connector = rig.pipeline().connectors["store"]
        self._reader = ForkedReader(rig, meddle=True)

    def step(self):
        roll = self._chance.random()
        crash = (self._chance.choice(["before", "after"]), self._chance.randint(1, 8))
        if roll < 0.05:
            self._reader.close()
        elif roll < 0.08:
            self._restart(crash)
        elif roll < 0.12:
            self._connector.request_refresh(self._rig.topic(self._chance.choice(self._history.tables())))
        elif roll < 0.125:
            self._reader.close()
            with suppress(psycopg.errors.ObjectInUse, psycopg.errors.UndefinedObject):
                self._rig.sql("SELECT pg_drop_replication_slot(%s)", [self._rig.slot])
        elif roll < 0.13:
            for answer in self._rig.kafka.delete_topics([self._rig.topic(self._history.tables()[0])]).values():
                answer.exception()  # it may not exist yet
        elif roll < 0.4 and self._reader.died():
            self._restart(crash if roll < 0.25 else None)
        time.sleep(self._chance.choice([0, 0, 0, 0.02, 0.15]))  # not a wait: it varies how far behind the reader is

    def settle(self):
        self._restart(None)
        try:
            self._rig.wait()
        except FatalError as error:
            if "has the new key column" not in str(error):
                raise
            self._accept_keys()

    def _accept_keys(self):
        """As a user would, after tables whose keys have different names were swapped."""
        file = self._rig.file.read_text()
        keys = [{"name": table, "key": self._history.key(table)} for table in self._history.tables()]
        self._rig.configure([NO_SECRET, *keys])
        self._restart(None)
        self._rig.wait()
        self._rig.file.write_text(file)
        self._restart(None)
        self._rig.wait()

    def close(self):
        self._reader.close()

    def _restart(self, crash):
        self._reader.close()
        self._reader = ForkedReader(self._rig, crash, meddle=True)


def reported_columns(rig):
    """Each table and column that `status` says is left out without being listed."""
    notes = status(rig.pipeline()).connectors[0].notes
    return {
        found.groups() for note in notes if (found := re.match(r'public\.(\w+) (?:hides|leaves out).*"(\w+)"', note))
    }


def assert_topics_equal_tables(rig, tables, hides):
    reported = reported_columns(rig) if hides else set()
    topics = {name for name in rig.kafka.list_topics(timeout=20).topics if name.startswith(rig.topic(""))}
    assert topics >= set(map(rig.topic, tables))
    for topic in sorted(topics):
        table, records = topic.rpartition(".")[2], rig.records(topic)
        rows = rig.table_rows(table) if table in tables else []
        visible = [
            {
                name: value
                for name, value in row.items()
                if not name.startswith("secret") and (table, name) not in reported
            }
            for row in rows
        ]
        assert rig.topic_rows(table) == in_order(visible), table
        assert not any(SECRET.encode() in (record.value or b"") for record in records)
        newest = {}
        for record in records:
            assert record.version > newest.get(record.partition, 0)
            newest[record.partition] = record.version


@pytest.mark.parametrize("seed", SEEDS)
def test_compacted_topics_end_equal_to_their_tables(rig, seed):
    # Half of the seeds hide a column, which makes the reader warier of changes that it cannot place.
    hides = seed % 2
    rig.configure([NO_SECRET if hides else "*"])
    with closing(History(rig, seed, hides)) as history, closing(Faults(rig, history)) as faults:
        rig.wait()
        for _ in range(ROUNDS):
            for _ in range(STEPS):
                history.step()
                faults.step()
            history.end_slow_transaction()
            faults.settle()
            assert_topics_equal_tables(rig, history.tables(), hides)
    assert history.applied.total() > ROUNDS * STEPS / 2, history.applied


def without_nulls(value):
    return {name: without_nulls(each) for name, each in value.items() if each} if isinstance(value, dict) else value


def wrong_topics(rig, name, nulls):
    """Compares a table's topic, and its document's, with Postgres."""
    rows = [{column: value for column, value in row.items() if column[0] != "h"} for row in rig.table_rows(name)]
    own, records = rig.records(rig.topic(name)), rig.records(f"{rig.name}.store.{name}")
    documents = [without_nulls(each["row"]) for each in compacted(records).values()]
    assert not any(SECRET.encode() in (each.value or b"") for each in records + own)
    wrong = [name] * (in_order(nulls[rig.topic(name)] | row for row in compacted(own).values()) != in_order(rows))
    return wrong + [f"document {name}"] * (in_order(documents) != in_order(map(without_nulls, rows)))


@pytest.mark.extended
@pytest.mark.parametrize("seed", MIGRATION_SEEDS)
def test_migrations_are_followed_and_only_those_that_alter_values_cost_a_refresh(rig, seed):
    chance = random.Random(seed)
    entries, documents = migrations.create_tables(rig, chance)
    rig.configure(entries, kafka={"partitions": 1}, documents=documents)
    reader = ForkedReader(rig)
    rig.wait()
    with closing(rig.connect(autocommit=True)) as application:
        for number in range(migrations.ROUNDS):
            unseen = (number + seed) % 2  # the reader is down, and so finds only where each migration has ended
            if unseen:
                reader.close()
            for name, statement in migrations.steps_of_round(number, chance):
                migrations.run_step(application, name, statement)
                if not unseen and chance.random() < (0.3 if reader.died() else 0.04):
                    reader.close()
                    reader = ForkedReader(rig, (chance.choice(["before", "after"]), chance.randint(2, 12)))
                time.sleep(0 if unseen else chance.choice([0, 0, 0.02, 0.1]))  # it varies how far behind the reader is
            reader.close()
            reader = ForkedReader(rig)
            rig.wait()
            nulls = rig.null_columns()
            assert [wrong for name in migrations.FORMS for wrong in wrong_topics(rig, name, nulls)] == []
    for name in (name for name, each in migrations.MIGRATIONS.items() if each.harmless):
        assert sum(event["op"] == "r" for event in rig.events(name)) == migrations.ROWS, name
