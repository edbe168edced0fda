"""What a hand can do to each form of view. Each damage returns the (kind, id) that verify must report for it."""

import json
import random
from itertools import cycle

from tests.verify.shop import BRAND_SIZE, quiet_brands

AHEAD = 2**53 - 1000


class Document:
    def __init__(self, rig, form):
        self._search, self._index = rig.search, f"{rig.name}-{form}"

    def edited(self, row):
        held = self._search.get(index=self._index, id=row)
        self._search.index(index=self._index, id=row, document={**held["_source"], "meta": {"tags": ["b"]}})
        return {("different", str(row))}

    def deleted(self, row):
        self._search.delete(index=self._index, id=row)
        return {("missing", str(row))}

    def stray(self, row):
        self._search.index(index=self._index, id=f"stray-{row}", document={"name": "stray"})
        return {("extra", f"stray-{row}")}

    def stray_and_ahead(self, row):
        self._push(-row, {"id": -row})
        return {("extra", str(-row))}

    def ahead(self, row):
        self._push(row, self._search.get(index=self._index, id=row)["_source"])
        return {("different", str(row))}

    def edited_and_ahead(self, row):
        self._push(row, {"name": "edited"})
        return {("different", str(row))}

    def deleted_and_ahead(self, row):
        self._search.delete(index=self._index, id=row, version=AHEAD, version_type="external")
        return {("missing", str(row))}

    def _push(self, row, document):
        self._search.index(index=self._index, id=row, document=document, version=AHEAD, version_type="external")


class Hash:
    def __init__(self, rig, form):
        self._cache, self._prefix = rig.cache, f"{rig.name}:{form}:"
        self._bookkeeping = f"_cdc:{rig.name}:cache:{form}:rows"

    def edited(self, row):
        self._write(self._key(row), row)
        return {("different", self._id(row))}

    def deleted(self, row):
        self._cache.delete(self._key(row))
        return {("missing", self._id(row))}

    def stray(self, row):
        self._write(self._key(-row), -row)
        return {("extra", self._id(-row))}

    def wrong_type(self, row):
        self._make_list(row)
        return {("different", self._id(row))}

    def ahead(self, row):
        entry = json.loads(self._cache.hget(self._bookkeeping, row))
        self._cache.hset(self._bookkeeping, row, json.dumps({**entry, "v": str(AHEAD)}))
        return {("different", self._id(row))}

    def edited_and_ahead(self, row):
        self.ahead(row)
        return self.edited(row)

    def deleted_and_ahead(self, row):
        self.ahead(row)
        return self.deleted(row)

    def _key(self, row):
        return f"{self._prefix}{row}"

    def _id(self, row):
        return self._key(row)

    def _write(self, key, row):
        self._cache.hset(key, "n", -1)

    def _make_list(self, row):
        self._cache.pipeline().delete(self._key(row)).rpush(self._key(row), "a list").execute()


class Json(Hash):
    def _write(self, key, row):
        self._cache.set(key, '{"n": -1}')


class Aggregate(Hash):
    def _key(self, row):
        return f"{self._prefix}{row // BRAND_SIZE}"


class SortedSet(Aggregate):
    def deleted(self, row):
        self._cache.zrem(self._key(row), row)
        return {("missing", self._id(row))}

    def stray_member(self, row):
        self._write(self._key(row), -row)
        return {("extra", f"{self._key(row)} {-row}")}

    def wrong_type(self, row):
        self._make_list(row)
        first = row - row % BRAND_SIZE
        return {("extra", self._key(row)), *(("missing", self._id(each)) for each in range(first, first + BRAND_SIZE))}

    def _id(self, row):
        return f"{self._key(row)} {row}"

    def _write(self, key, row):
        self._cache.zadd(key, {row: -1})


class Set(SortedSet):
    edited = edited_and_ahead = None  # a member has no content

    def deleted(self, row):
        self._cache.srem(self._key(row), row)
        return {("missing", self._id(row))}

    def _write(self, key, row):
        self._cache.sadd(key, row)


_FORMS = {"document": Document, "hash": Hash, "json": Json, "set": Set, "sorted_set": SortedSet, "aggregate": Aggregate}
_FORMS["unique"] = Hash  # whose key is made of a unique column with the same value as the id


def plant(rig, form, rows, count, seed=0, among=slice(None)):
    """Each kind in turn, on random rows that nobody writes, and no two in one brand."""
    chance, view = random.Random(seed), _FORMS[form](rig, form)
    kinds = [damage for name in dir(view) if not name.startswith("_") and (damage := getattr(view, name))]
    planted = set()
    for brand, damage in zip(chance.sample(quiet_brands(rows)[1:][among], count), cycle(kinds), strict=False):
        planted |= damage(brand * BRAND_SIZE + chance.randrange(BRAND_SIZE))
    return planted
