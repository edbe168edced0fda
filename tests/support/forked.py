"""A reader in a forked process: quick to start, really killed, and with batches small enough to split anything."""

import json
import os
import random
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psycopg

from cdc.pipeline import load
from cdc.reader import loop, transaction, writer
from cdc_postgres import selects
from cdc_postgres.reader import snapshot
from cdc_postgres.reader.documents import jobs, reads
from tests.support.fork_server import Forked


class ForkedReader:
    """With `crash`, it gets SIGKILL at a step of the commit: ("before" or "after", which commit with events).

    With `meddle`, an application updates the column `n` at the worst moment: between a chunk's SELECT and its mark.
    """

    def __init__(self, rig, crash=None, meddle=False):
        self.process = Forked([sys.executable, "-m", __name__, rig.file, json.dumps([crash, meddle])], rig.environment)
        rig.adopt(self)

    def died(self):
        """By SIGKILL. Ending in any other way fails the test."""
        status = self.process.poll()
        assert status in (None, -signal.SIGKILL)
        return status is not None

    def close(self):
        self.process.kill()
        self.process.wait()
        assert self.died()


def _meddle(url):
    read, chance = selects.TableSelects.chunk_after, random.Random(0)
    application = psycopg.connect(url, autocommit=True, options="-c lock_timeout=5ms")

    def after(self, *arguments):
        chunk = read(self, *arguments)
        if chunk[0] and chance.random() < 0.5:
            [key] = self.encoder.parse_key(chance.choice(list(chunk[0])))
            with suppress(psycopg.Error):
                application.execute(
                    f"UPDATE {self._table.sql_name} SET n = n + 1 WHERE {self._table.key[0]} = '{int(key)}'"
                )
        return chunk

    selects.TableSelects.chunk_after = after


def _read(path, crash, meddle):
    if meddle:
        _meddle(os.environ["DATABASE_URL"])
    selects.MAX_ROWS, transaction.MAX_RECORDS, snapshot.MAX_KEYS = 7, 10, 4
    reads.MAX_AT_ONCE, reads.FEWEST_KEYS, reads.MAX_KEYS = 5, 2, 4
    jobs.MAX_JOB_MARKS = 3
    if crash:
        step, countdown = crash
        commit = writer.BatchWriter.commit

        def crashing_commit(self, position):
            nonlocal countdown
            countdown -= bool(self.transaction.records)
            if countdown == 0 and step == "before":
                self.transaction._flush()  # so that Kafka holds events that never commit
                os.kill(os.getpid(), signal.SIGKILL)
            commit(self, position)
            if countdown == 0:
                os.kill(os.getpid(), signal.SIGKILL)

        writer.BatchWriter.commit = crashing_commit
    pipeline = load(Path(path))
    loop.run_reader(pipeline.kafka, pipeline.connectors["store"], threading.Event())


if __name__ == "__main__":
    _read(sys.argv[1], *json.loads(sys.argv[2]))
