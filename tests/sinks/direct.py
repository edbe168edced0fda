"""Drives one view by hand, with no reader and no Kafka."""

import json
import time

from msgspec.structs import replace

from cdc import Batch, Change, Column, Origin, Schema, Type

ORIGIN = Origin("items", "first", 0)


def schema_of(key=("id",), **kinds):
    columns = tuple(Column(name, Type(kind, kind)) for name, kind in kinds.items())
    return Schema("items", columns, tuple(key), id=1)


ITEMS = schema_of(id="integer", name="text")


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


class Direct:
    """The view `items` of the sink `search` or `cache`."""

    def __init__(self, rig, sink, schema=ITEMS, create=True, **settings):
        defaults = {"key": "items:{id}", "as": "json"} if sink == "cache" else {}
        rig.configure(["items"], **{sink: {"items": {"from": "items", **defaults, **settings}}})
        self.rig, self.sink, self.schema = rig, sink, schema
        self.view = rig.pipeline().sinks[sink].view("items")
        if create:
            self.create()

    def create(self, origin=ORIGIN):
        self.view.create(origin, self.schema, self.view.generations())
        self.generation = self.view.generations()[-1]
        self.offset = 0

    def put(self, version, **row):
        return Change(compact({name: row[name] for name in self.schema.key}), version, compact(row), self.schema, 0, 0)

    def delete(self, version, **key):
        return Change(compact(key), version, None, self.schema, 0, 0)

    def apply(self, *changes, seconds_left=60):
        span = range(self.offset, self.offset + len(changes))
        placed = [replace(change, partition=0, offset=at) for change, at in zip(changes, span, strict=True)]
        rejections = self.view.apply(self.generation, Batch(placed, {0: span}, time.monotonic() + seconds_left))
        self.offset = span.stop
        return rejections

    def rows(self):
        if self.sink == "cache":
            return {key: json.loads(value) for key, value in self.rig.keys("items:").items()}
        self.view.make_readable(self.generation)
        return self.rig.documents("items")
