"""Drives one Redis view by hand beside a table in a dict, with a small verify and repair of its own."""

import json
import time
from collections import defaultdict

from msgspec.structs import replace

from cdc import Batch, Change, Column, Origin, Schema, Type

ORIGIN = Origin("items", "first", 0)


def columns_of(**kinds):
    return tuple(Column(name, Type(kind, kind)) for name, kind in kinds.items())


def schema_of(key=("id",), **kinds):
    return Schema("items", columns_of(**kinds), tuple(key), id=1)


ITEMS = schema_of(id="integer", shop="text", price="decimal")
FORMS = {
    "hash": {"as": "hash", "key": "items:{shop}:{id}"},
    "json": {"as": "json", "key": "items:{id}"},
    "set": {"as": "set", "key": "items:{shop}", "member": "{id}"},
    "sorted_set": {"as": "sorted_set", "key": "items:{shop}", "member": "{id}", "score": "price"},
    "aggregate": {"as": "aggregate", "key": "items:{shop}", "count": "n", "sum": {"total": "price"}},
}
SESSIONS = schema_of(id="integer", email="text", price="decimal", until="timestamptz")
SESSION_FORMS = {
    "unique": {"as": "hash", "key": "items:{email}"},
    "expiring": {"as": "hash", "key": "items:{id}", "expires_at": "until"},
    "unique_expiring": {"as": "json", "key": "items:{email}", "expires_at": "until"},
}


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def contents(rig):
    """All of the rig's keys, by what follows its prefix."""
    keys = list(set(rig.cache.scan_iter(f"{rig.name}:*", count=5000)))
    types, values = rig.cache.pipeline(transaction=False), rig.cache.pipeline(transaction=False)
    for key in keys:
        types.type(key)
    readers = {
        "hash": values.hgetall,
        "string": values.get,
        "set": values.smembers,
        "list": lambda key: values.lrange(key, 0, -1),
        "zset": lambda key: values.zrange(key, 0, -1, withscores=True),
    }
    kinds = types.execute()
    for key, kind in zip(keys, kinds, strict=True):
        readers[kind](key)
    found = zip(keys, kinds, values.execute(), strict=True)
    return {key.partition(":")[2]: dict(value) if kind == "zset" else value for key, kind, value in found}


class Driven:
    def __init__(self, rig, settings, schema=ITEMS, beside=None, prefixed=True, pipeline=None, create=True):
        self.rig, self.schema, self._prefixed = rig, schema, prefixed
        self.pipeline, self.origin = pipeline or rig.name, ORIGIN
        self.raw = rig.connect_to_cache()  # takes and gives bytes
        self.topic, self.table = [], {}
        self.configure(settings, beside)
        if create:
            self.create()

    def configure(self, settings, beside=None):
        views = {"items": settings, **(beside or {})}
        self.rig.configure(["items"], cache={name: {"from": "items", **each} for name, each in views.items()})
        if not self._prefixed:
            self.rig.file.write_text(self.rig.file.read_text().replace(f"{self.rig.name}:", ""))
        loaded = self.rig.pipeline().sinks["cache"]
        self.sink = type(loaded)(self.pipeline, "cache", loaded._settings)
        self.view = self.sink.view("items")

    def create(self):
        self.view.create(self.origin, self.schema, self.view.generations())
        [self.generation] = self.view.generations()
        self.offset = 0

    def key(self, rest):
        return f"{self.rig.name}:{rest}"

    def books(self, part, beside=None):
        """On a sharded Redis, name a key for the bookkeeping to be `beside`."""
        if beside is None:
            return f"_cdc:{self.pipeline}:cache:items:{part}"
        bookkeeping = self.view._bookkeeping
        return bookkeeping.key_of(part, bookkeeping.deployment.slot_of(beside))

    def all_books(self, *parts):
        """The bookkeeping keys of these parts that exist, in any hash slot."""
        keys = self.rig.cache.scan_iter(f"_cdc:{self.pipeline}:*", count=5000)
        return [key for key in keys if set(parts) & set(key.split(":"))]

    def edit_entry(self, row, beside=None, **fields):
        entry = json.loads(self.raw.hget(self.books("rows", beside), row))
        self.raw.hset(self.books("rows", beside), row, json.dumps(entry | fields))

    def put(self, unstored=None, **row):
        """Logs a change, which is yet to be applied."""
        key = compact({name: (row | (unstored or {}))[name] for name in self.schema.key})
        return self._log(key, compact(row), unstored and compact(unstored))

    def delete(self, **key):
        return self._log(compact(key), None, None)

    def _log(self, key, row, unstored):
        self.table[key] = Change(key, len(self.topic) + 1, row, self.schema, 0, 0, unstored)
        self.topic.append(self.table[key])
        return self.topic[-1]

    def apply(self, *changes):
        span = range(self.offset, self.offset + len(changes))
        placed = [replace(change, offset=at) for change, at in zip(changes, span, strict=True)]
        rejections = self.view.apply(self.generation, Batch(placed, {0: span}, time.monotonic() + 60))
        self.offset = span.stop
        return rejections

    def replay(self, after_each=lambda: None, step=1):
        """A rebuild up to its switch."""
        self.create()
        rejections = []
        for start in range(0, len(self.topic), step):
            rejections += self.apply(*self.topic[start : start + step])
            after_each()
        return rejections

    def rebuild(self, after_each=lambda: None, step=1):
        self.replay(after_each, step)
        self.view.activate(self.generation)

    def inspector(self):
        return self.view.inspect(self.generation, self.schema)

    def drift(self):
        """By id: what was found, or None."""
        inspector, parts = self.inspector(), defaultdict(list)
        expected = filter(None, inspector.expect([change for change in self.table.values() if change.row]))
        for item in (each for each in expected if not each.expired):
            parts[item.id].append(item.content)
        wanted = {name: inspector.combine(each) if inspector.shared else each[0] for name, each in parts.items()}
        found = {item.id: item for page in inspector.scan() for item in page}
        assert {item.id: item for item in inspector.fetch(list(found.keys() | wanted.keys()))} == found

        def is_right(name, item):
            return (
                item and (item.expired or item.content == wanted.get(name)) and (item.version or 0) <= len(self.topic)
            )

        return {name: found.get(name) for name in found.keys() | wanted.keys() if not is_right(name, found.get(name))}

    def repair(self):
        self.inspector().mend(list(self.drift().items()), len(self.topic))
        self.apply(*[self._log(each.key, each.row, each.unstored) for each in list(self.table.values())])
