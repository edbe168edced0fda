"""Random histories of writes, DDL, refreshes and kills. `make campaign` runs hundreds of seeds."""

import os
import re
import time
from contextlib import closing, suppress

import psycopg
import pytest

from cdc.errors import FatalError
from cdc.health.status import status
from tests.postgres.history import SECRET, History
from tests.support.forked import ForkedReader
from tests.support.rig import in_order
from tests.support.topics import compacted

FIRST_SEED = int(os.environ.get("CDC_TEST_FIRST_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("CDC_TEST_SEEDS", 6)))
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
        assert in_order(compacted(records).values()) == in_order(visible), table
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
