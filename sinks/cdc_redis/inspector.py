"""Reads a Redis view for `cdc verify`, and repairs it."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec
import structlog
from more_itertools import chunked

from cdc import Change, Inspector, Item
from cdc.rows import VERSION_LIMIT, decode_row
from cdc_redis.bookkeeping import ITEMS_PER_CALL
from cdc_redis.contributions import UNUSABLE, Contribution, totals
from cdc_redis.keyspace import ItemAddress, Keyspace, readable

log = structlog.get_logger()

_NEWEST_ROWS_WATCHED = 10_000
_ITEMS_PER_PASS = 100_000  # over all the bookkeeping

_encode = msgspec.json.Encoder(order="sorted").encode
_decode_fields = msgspec.json.Decoder(dict[str, str]).decode


class RedisInspector(Inspector):
    """The inspector of one view. An item is a key or a member. Fields such as `(type)` tell what is odd about it."""

    def __init__(self, keyspace: Keyspace, generation: str) -> None:
        self._keyspace = keyspace
        self._bookkeeping = keyspace.bookkeeping
        self._settings = keyspace.settings
        self._generation = generation
        self._contributions = keyspace.settings.contribution_builder()

    def expect(self, changes: Sequence[Change]) -> list[Item | None]:
        return [self._expected(change) for change in changes]

    def why_rejected(self, change: Change) -> str | None:
        try:
            self._contributions.of(change)
        except UNUSABLE as reason:
            return str(reason)
        return None

    def scan(self) -> Iterator[Sequence[Item]]:
        yield from self._read(self._keyspace.scan())
        if self._settings.ttl:
            keys = (entry.key.encode() for _, entry in self._bookkeeping.entries() if entry.key)
            for page in self._read(map(ItemAddress, keys)):
                yield [item for item in page if item.expired]

    def fetch(self, ids: Sequence[str]) -> Iterator[Item]:
        return chain.from_iterable(self._read(map(self._keyspace.address_of, ids)))

    def mend(self, drifted: Sequence[tuple[str, Item | None]], newest_version: int) -> None:
        items = [self._keyspace.address_of(item_id) for item_id, _ in drifted]
        if left := self._keyspace.repair(self._generation, self._to_repair(items, newest_version), newest_version):
            problem = "The repair leaves keys or members that the view did not write"
            remedy = "Delete them yourself, or give them to the view with `adopt: true`."
            log.warning(problem, template=self._settings.key, extra_keys=left, remedy=remedy)
        if self._settings.member is not None:  # only its members tell whether a key that is set to expire is the view's
            members = self._keyspace.with_members(item.key for item in items if item.member is None)
            self._keyspace.repair(self._generation, members)

    def withdraw(self, ids: Iterable[str], version: int) -> None:
        for items in map(set, chunked(map(self._keyspace.address_of, ids), _ITEMS_PER_PASS)):
            old = ((row, entry) for row, entry in self._bookkeeping.entries() if float(entry.version) <= version)
            rows = (row for row, entry in old if entry.key and ItemAddress.of(entry.key, entry.member) in items)
            for page in chunked(rows, ITEMS_PER_CALL):
                self._bookkeeping.run_or_raise("withdraw", [self._generation, version, *page])

    def _to_repair(self, items: Iterable[ItemAddress], newest_version: int) -> Iterable[ItemAddress]:
        return items

    def _expected(self, change: Change) -> Item | None:
        with suppress(*UNUSABLE):  # `why_rejected` reports it
            if made := self._contributions.of(change):
                return Item(self._keyspace.id_of(ItemAddress.of(made.key, made.member)), self._content(made))
        return None

    def _content(self, made: Contribution) -> bytes:
        return made.document or _encode(made.fields or ({} if made.score is None else {"score": repr(made.score)}))

    def _read(self, items: Iterable[ItemAddress]) -> Iterator[list[Item]]:
        for page in chunked(items, ITEMS_PER_CALL):
            while page:
                arguments = [self._generation, *self._keyspace.arguments(page)]
                done, answers = self._bookkeeping.run_or_raise("read", arguments)
                yield [self._item(page[number], *found) for number, *found in answers]
                del page[:done]

    def _item(self, address: ItemAddress, version: bytes, oddity: bytes, value: bytes | list[bytes]) -> Item:
        held = int(min(float(version), VERSION_LIMIT)) if version else None
        return Item(self._keyspace.id_of(address), self._found(oddity, value), held, expired=oddity == b"expired")

    def _found(self, oddity: bytes, value: bytes | list[bytes]) -> bytes:
        fields: Mapping[str, Any] = {}
        if oddity == b"expired":
            return b"{}"
        if isinstance(value, list):
            fields = _hash_fields(value)
        elif oddity == b"type":
            return _encode({"(type)": value.decode()})
        elif self._settings.form == "json":
            try:
                fields = decode_row(value.decode())
                if not oddity:
                    return value
            except (ValueError, msgspec.DecodeError, RecursionError):
                fields = {"(not a JSON object)": readable(value)}
        elif value:
            fields = {"score": repr(float(value) + 0.0)}
        return _encode({**fields, "(key)": oddity.decode()} if oddity else fields)


class AggregateInspector(RedisInspector):
    """The inspector of an aggregate, where many rows make one item."""

    shared = True

    # Each takes a pass over all rows, so each is done once after a scan.
    _newest_rows: dict[bytes, bytes] | None = None
    _rows_ahead: dict[bytes | None, list[bytes]] | None = None

    def combine(self, contents: Iterable[bytes]) -> bytes:
        return _encode(totals(map(_decode_fields, contents)))

    def scan(self) -> Iterator[Sequence[Item]]:
        self._newest_rows = self._rows_ahead = None
        return super().scan()

    def _to_repair(self, items: Iterable[ItemAddress], newest_version: int) -> Iterator[ItemAddress]:
        if self._rows_ahead is None:
            self._bookkeeping.recount(self._generation)
            self._rows_ahead = defaultdict(list)
            for row, entry in self._bookkeeping.entries():
                if float(entry.version) > newest_version:
                    self._rows_ahead[None if entry.key is None else entry.key.encode()].append(row)
        for item in items:
            # A row that is in no group may be the one that this group lacks.
            rows = self._rows_ahead.pop(item.key, []) + self._rows_ahead.pop(None, [])
            yield from (ItemAddress(item.key, row=row) for row in (None, *rows))

    def _content(self, made: Contribution) -> bytes:
        count = {} if self._settings.count is None else {self._settings.count: "1"}
        return _encode(count | (made.amounts or {}))

    def _read(self, items: Iterable[ItemAddress]) -> Iterator[list[Item]]:
        return super()._read(map(self._with_newest_row, items))

    def _with_newest_row(self, item: ItemAddress) -> ItemAddress:
        if self._newest_rows is None:
            # A version that was pushed ahead is among the highest of all.
            entries = ((float(each.version), each.key, row) for row, each in self._bookkeeping.entries() if each.key)
            newest = heapq.nlargest(_NEWEST_ROWS_WATCHED, entries)
            self._newest_rows = {key.encode(): row for _, key, row in reversed(newest)}
        return ItemAddress(item.key, row=self._newest_rows.get(item.key))


def _hash_fields(flat: list[bytes]) -> dict[str, str]:
    fields = {}
    for name, value in zip(flat[::2], flat[1::2], strict=True):
        try:
            fields[name.decode()] = value.decode()
        except UnicodeDecodeError:
            fields[f"{readable(name)} (not UTF-8)"] = readable(value)
    return fields
