"""Rounds of write, wait and read on two instances, while their processes are killed."""

import json
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from itertools import count

import psutil
import pytest

from tests.support.waiting import eventually
from tests.web.serving import Site

CALLERS = 20
TABLES = f"""
    CREATE TABLE items (id int PRIMARY KEY, n int);
    CREATE TABLE stock (item_id int PRIMARY KEY REFERENCES items, n int);
    INSERT INTO items SELECT generate_series(1, {CALLERS}), 0;
    INSERT INTO stock SELECT id, 0 FROM items
"""
DOCUMENTS = {"product": {"table": "items", "fields": {"stock": "SELECT n FROM stock WHERE item_id = items.id"}}}
SEARCH = {"found": {"from": "items", "settings": {"refresh_interval": -1}}}
CACHE = {
    "cached": {"from": "items", "key": "item:{id}"},
    "product": {"from": "product", "as": "json", "key": "product:{id}"},
}
ROLES = [(), ("--only", "store", "--only", "cache")]  # one of the two readers is on standby


class Rounds:
    def __init__(self, rig):
        self.rig, self.done, self.stale, self.stop = rig, 0, [], threading.Event()
        self._numbers = count(1)
        self.instances = [self._start(roles) for roles in ROLES]

    def _start(self, roles):
        running = self.rig.run("--listen", "127.0.0.1:0", *roles)
        return running, Site.of(running)

    def call(self, row):
        chance = random.Random(row)
        with self.rig.connect(autocommit=True) as database:
            database.execute(f"SET synchronous_commit = {'off' if row % 2 else 'on'}")
            while not self.stop.is_set():
                views, number = (
                    chance.sample(["cached", "found", "product"], chance.choice([1, 1, 3])),
                    next(self._numbers),
                )
                writes = [f"UPDATE stock SET n = {number} WHERE item_id = {row}"] * ("product" in views)
                writes += [f"UPDATE items SET n = {number} WHERE id = {row}"] * (views != ["product"])
                database.execute(";".join(writes))
                while not self._has_waited(chance, views):
                    if self.stop.wait(0.05):
                        return
                self.stale += [(view, number, read) for view in views if (read := self._read(view, row)) != number]
                self.done += 1

    def _has_waited(self, chance, views):
        try:
            answer = chance.choice(self.instances)[1].get(f"/wait?timeout=5&view={'&view='.join(views)}")
        except (OSError, HTTPException):  # its instance was killed
            return False
        assert answer.status == 200 or "Gave up after 5 s. " in answer.text, answer
        return answer.status == 200

    def _read(self, view, row):
        rig = self.rig
        if view == "cached":
            return int(rig.cache.hget(f"{rig.name}:item:{row}", "n"))
        if view == "product":
            return json.loads(rig.cache.get(f"{rig.name}:product:{row}"))["stock"]
        [hit] = rig.search.search(index=f"{rig.name}-found", query={"term": {"id": row}})["hits"]["hits"]
        return hit["_source"]["n"]

    def inject(self, fault, index):
        running = self.instances[index][0]
        if fault == "instance":
            processes = psutil.Process(running.supervisor.pid).children()
            running.stop(signal.SIGKILL)
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.instances[index] = self._start(ROLES[index])
        elif fault == "rebuild":
            done = self.rig.cdc("rebuild", ["found", "cached"][index])
            assert done.returncode == 0, done.stderr
        elif fault == "store":
            for each, _ in self.instances:  # whichever of them reads
                each.kill(fault)
        else:
            self.instances[0 if fault == "search" else index][0].kill(fault)


EVERY_FAULT = ["store", "cache", "search", "_wait", "instance", "rebuild"]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("total", "faults"),
    [(400, ["store", "_wait", "cache"]), pytest.param(10_000, EVERY_FAULT * 2, marks=pytest.mark.extended)],
    ids=["few", "many"],
)
def test_no_read_is_stale_after_a_200(rig, total, faults):
    rig.sql(TABLES)
    rig.configure(["items"], SEARCH, CACHE, documents=DOCUMENTS)
    rounds = Rounds(rig)
    with ThreadPoolExecutor(CALLERS) as threads:
        callers = [threads.submit(rounds.call, row) for row in range(1, CALLERS + 1)]

        def play(share):
            goal = rounds.done + share
            eventually(lambda: rounds.done >= goal or rounds.stale or any(each.done() for each in callers), 120)
            assert rounds.stale == []
            assert [each.exception() for each in callers if each.done()] == []

        try:
            for number, fault in enumerate(faults):
                play(total / (len(faults) + 1))
                rounds.inject(fault, number // len(EVERY_FAULT))
            play(total / (len(faults) + 1))
        finally:
            rounds.stop.set()
    assert (rounds.stale, [each.result() for each in callers]) == ([], [None] * CALLERS)
    print(f"{rounds.done} rounds")
