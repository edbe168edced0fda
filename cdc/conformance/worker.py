"""Stands in for a worker: drives one generation of a view, and compares what readers see with the topic."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from cdc.conformance.store import Row, Store, in_order
from cdc.conformance.topic import Topic
from cdc.sink import Batch, Generation, Origin, View

ORIGIN = Origin("scores", "first", 0)


class Worker:
    def __init__(self, store: Store, topic: Topic, generation: Generation) -> None:
        self.store = store
        self.topic = topic
        self.generation = generation
        self.view: View = store.view(topic.schema)
        self.view.follow(generation, topic.schema)
        self._place = 0

    @classmethod
    def of_new_generation(cls, store: Store, topic: Topic, origin: Origin = ORIGIN) -> Self:
        view = store.view(topic.schema)
        known = view.generations()
        view.create(origin, topic.schema, known)
        made = [each for each in view.generations() if each.id not in {former.id for former in known}]
        assert len(made) == 1, "create must add one generation, with an id of its own"
        return cls(store, topic, made[0])

    def another(self) -> "Worker":
        """Of the same generation, and at the start of the topic."""
        return Worker(self.store, self.topic, self.generation)

    def apply(self, batch: Batch) -> None:
        assert self.view.apply(self.generation, batch) == []

    def catch_up(self, batch_size: int = 1000) -> None:
        for start in range(self._place, len(self.topic), batch_size):
            self.apply(self.topic.batch(start, start + batch_size))
        self._place = len(self.topic)

    def assert_holds(self, rows: list[Row]) -> None:
        for generation in self.view.generations():
            self.view.make_readable(generation)
        assert in_order(self.store.read()) == in_order(self.store.expected(rows))

    def assert_catches_up(self, batch_size: int = 1000) -> None:
        self.catch_up(batch_size)
        self.assert_holds(self.topic.rows())


def at_once(*tasks: Callable[[], object]) -> None:
    start = threading.Barrier(len(tasks))

    def run(task: Callable[[], object]) -> None:
        start.wait()
        task()

    with ThreadPoolExecutor(len(tasks)) as threads:
        list(threads.map(run, tasks))
