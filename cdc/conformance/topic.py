"""Stands in for Kafka: a history of changes, cut into batches as a worker would, and the rows that it ends in."""

import json
import random
import time
import zlib
from collections.abc import Mapping
from typing import Any

import msgspec

from cdc.conformance.store import Row
from cdc.schema import Column, Kind, Schema, Type
from cdc.sink import Batch, Change

PARTITIONS = 2

_encode = msgspec.json.encode


def schema_keyed_by(**key: Kind) -> Schema:
    kinds: Mapping[str, Kind] = {**key, "team": "text", "points": "integer"}
    return Schema("scores", tuple(Column(name, Type(kind, kind)) for name, kind in kinds.items()), tuple(key), id=1)


SCORES = schema_keyed_by(id="integer")


class Topic:
    """A place in it is a count of changes, over all partitions. A key is one value, or a tuple of them."""

    def __init__(self, schema: Schema = SCORES) -> None:
        self.schema = schema
        self.changes: list[Change] = []
        self._ends = dict.fromkeys(range(PARTITIONS), 0)

    def __len__(self) -> int:
        return len(self.changes)

    def put(self, key: Any, version: int, points: int, team: str = "red", **more: Any) -> None:
        fields = self._key_fields(key)
        self.append(_encode(fields), version, _encode({**fields, "team": team, "points": points, **more}))

    def delete(self, key: Any, version: int) -> None:
        self.append(_encode(self._key_fields(key)), version, None)

    def append(self, key: bytes, version: int, row: bytes | None, unstored: bytes | None = None) -> None:
        partition = zlib.adler32(key) % PARTITIONS
        self.changes.append(Change(key, version, row, self.schema, partition, self._ends[partition], unstored))
        self._ends[partition] += 1

    def churn(self, versions: range | list[int], keys: int = 25) -> None:
        """A change for each version, which is the same change whenever that version comes."""
        for version in versions:
            chance = random.Random(version)
            key = chance.randrange(keys)
            if chance.random() < 0.3:
                self.delete(key, version)
            else:
                self.put(key, version, chance.randint(-1000, 1000), chance.choice(["red", "green", "blue"]))

    def offsets(self, place: int) -> dict[int, int]:
        return dict.fromkeys(self._ends, 0) | {each.partition: each.offset + 1 for each in self.changes[:place]}

    def batch(self, start: int = 0, stop: int | None = None) -> Batch:
        return self.between(self.offsets(start), self.offsets(len(self) if stop is None else stop))

    def between(self, starts: Mapping[int, int], stops: Mapping[int, int]) -> Batch:
        spans = {partition: range(starts.get(partition, 0), stop) for partition, stop in stops.items()}
        changes = _newest([each for each in self.changes if each.offset in spans[each.partition]])
        return Batch(changes, {partition: span for partition, span in spans.items() if span}, time.monotonic() + 60)

    def upserts(self, stop: int | None = None) -> list[Change]:
        """Those that stand at that place."""
        return [each for each in _newest(self.changes[:stop]) if each.row]

    def rows(self, stop: int | None = None) -> list[Row]:
        return [json.loads(each.row) for each in self.upserts(stop) if each.row]

    def _key_fields(self, key: Any) -> Row:
        return dict(zip(self.schema.key, key if isinstance(key, tuple) else [key], strict=True))


def _newest(changes: list[Change]) -> list[Change]:
    newest: dict[bytes, Change] = {}
    for change in changes:
        if change.key not in newest or newest[change.key].version < change.version:
            newest.pop(change.key, None)
            newest[change.key] = change
    return list(newest.values())
