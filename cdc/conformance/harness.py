"""The `Store` that a sink's author provides, and the simulated topic and worker with which the suite drives it."""

import json
import random
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, Self

import msgspec

from cdc.schema import Column, Kind, Schema, Type
from cdc.sink import Batch, Change, Generation, Origin, View

Row = dict[str, Any]

PARTITIONS = 2
ORIGIN = Origin("scores", "first", 0)


class Store(ABC):
    """Where one view is kept, empty at the start of each test.

    Every row has its key's columns, `team` (text) and `points` (an integer), and none of them is NULL.
    """

    @abstractmethod
    def view(self, schema: Schema) -> View:
        """Return a new object each time, as another worker would have, set up for rows keyed by `schema.key`."""

    @abstractmethod
    def read(self) -> Iterable[Any]:
        """Return all that readers would find, as JSON values in any order. Use the store's client, not the sink."""

    def expected(self, rows: list[Row]) -> Iterable[Any]:
        """What `read` gives for a view of just these rows. Override it if the view holds sums, say, and not rows."""
        return rows

    def lose_next_answer(self) -> None:
        """If you can, have the next write reach the store, and its answer never reach the sink."""
        return


def schema_keyed_by(**key: Kind) -> Schema:
    kinds: Mapping[str, Kind] = {**key, "team": "text", "points": "integer"}
    return Schema("scores", tuple(Column(name, Type(kind, kind)) for name, kind in kinds.items()), tuple(key), id=1)


SCORES = schema_keyed_by(id="integer")


class SimulatedTopic:
    """A history of changes, in place of Kafka. A position counts them over all partitions. A key may be a tuple."""

    def __init__(self, schema: Schema = SCORES) -> None:
        self.schema = schema
        self.changes: list[Change] = []
        self._ends = dict.fromkeys(range(PARTITIONS), 0)

    def __len__(self) -> int:
        return len(self.changes)

    def put(self, key: Any, version: int, points: int, team: str = "red", **more: Any) -> None:
        fields = self._key_fields(key)
        row = {**fields, "team": team, "points": points, **more}
        self.append(msgspec.json.encode(fields), version, msgspec.json.encode(row))

    def delete(self, key: Any, version: int) -> None:
        self.append(msgspec.json.encode(self._key_fields(key)), version, None)

    def append(self, key: bytes, version: int, row: bytes | None, unstored: bytes | None = None) -> None:
        partition = zlib.adler32(key) % PARTITIONS
        self.changes.append(Change(key, version, row, self.schema, partition, self._ends[partition], unstored))
        self._ends[partition] += 1

    def churn(self, versions: range | list[int], keys: int = 25) -> None:
        """Appends a random change for each version. The same version always gives the same change."""
        for version in versions:
            chance = random.Random(version)
            key = chance.randrange(keys)
            if chance.random() < 0.3:
                self.delete(key, version)
            else:
                self.put(key, version, chance.randint(-1000, 1000), chance.choice(["red", "green", "blue"]))

    def offsets(self, position: int) -> dict[int, int]:
        return dict.fromkeys(self._ends, 0) | {each.partition: each.offset + 1 for each in self.changes[:position]}

    def batch(self, start: int = 0, stop: int | None = None) -> Batch:
        return self.between(self.offsets(start), self.offsets(len(self) if stop is None else stop))

    def between(self, starts: Mapping[int, int], stops: Mapping[int, int]) -> Batch:
        spans = {partition: range(starts.get(partition, 0), stop) for partition, stop in stops.items()}
        changes = _newest([each for each in self.changes if each.offset in spans[each.partition]])
        return Batch(changes, {partition: span for partition, span in spans.items() if span}, time.monotonic() + 60)

    def upserts(self, stop: int | None = None) -> list[Change]:
        """The newest change of each row that exists at that position."""
        return [each for each in _newest(self.changes[:stop]) if each.row]

    def rows(self) -> list[Row]:
        return [json.loads(each.row) for each in self.upserts() if each.row]

    def _key_fields(self, key: Any) -> Row:
        return dict(zip(self.schema.key, key if isinstance(key, tuple) else [key], strict=True))


def _newest(changes: list[Change]) -> list[Change]:
    newest: dict[bytes, Change] = {}
    for change in changes:
        if change.key not in newest or newest[change.key].version < change.version:
            newest.pop(change.key, None)
            newest[change.key] = change
    return list(newest.values())


class SimulatedWorker:
    """Drives one generation of a view, and compares what its readers see with the topic."""

    def __init__(self, store: Store, topic: SimulatedTopic, generation: Generation) -> None:
        self.store = store
        self.topic = topic
        self.generation = generation
        self.view: View = store.view(topic.schema)
        self.view.follow(generation, topic.schema)
        self._position = 0

    @classmethod
    def of_new_generation(cls, store: Store, topic: SimulatedTopic, origin: Origin = ORIGIN) -> Self:
        view = store.view(topic.schema)
        known = view.generations()
        view.create(origin, topic.schema, known)
        made = [each for each in view.generations() if each.id not in {former.id for former in known}]
        assert len(made) == 1, "create must add one generation, with an id of its own"
        return cls(store, topic, made[0])

    def another(self) -> Self:
        """Returns a second worker of the same generation, at the start of the topic."""
        return type(self)(self.store, self.topic, self.generation)

    def apply(self, batch: Batch) -> None:
        assert self.view.apply(self.generation, batch) == []

    def catch_up(self, batch_size: int = 1000) -> None:
        for start in range(self._position, len(self.topic), batch_size):
            self.apply(self.topic.batch(start, start + batch_size))
        self._position = len(self.topic)

    def assert_holds(self, rows: list[Row]) -> None:
        for generation in self.view.generations():
            self.view.make_readable(generation)
        assert _in_order(self.store.read()) == _in_order(self.store.expected(rows))

    def assert_catches_up(self, batch_size: int = 1000) -> None:
        self.catch_up(batch_size)
        self.assert_holds(self.topic.rows())


def _in_order(values: Iterable[Any]) -> list[str]:
    return sorted(json.dumps(value, sort_keys=True, ensure_ascii=False) for value in values)
