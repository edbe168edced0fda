"""Reads a Redis view for `cdc verify`, and repairs it."""

import dataclasses
import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import cached_property
from itertools import chain, compress, islice
from operator import not_
from typing import Any

import msgspec
import structlog
from more_itertools import chunked, constrained_batches

from cdc import Change, Inspector, Item, Schema
from cdc.read_ahead import read_ahead
from cdc.rows import NULL, VERSION_LIMIT, decode_row, joined_key, key_parts
from cdc.sink import StoredRow
from cdc_redis.bookkeeping import ITEMS_PER_CALL, calls_of
from cdc_redis.contributions import UNUSABLE, Contribution, RowEntry, totals
from cdc_redis.keyspace import ItemAddress, Keyspace, ScanPlace, key_text, readable
from cdc_redis.plain_items import PlainItems, has_plain_items

log = structlog.get_logger()

_NEWEST_ROWS_WATCHED = 10_000
_ITEMS_PER_PASS = 100_000  # over all the bookkeeping
_CALLS_AHEAD = 10  # about as many items as a page of the source has rows
_ANSWER_BYTES = 4 << 20  # as in scripts/verify.lua
_CLOCK_MARGIN_MS = 5000  # a key that expires this close to now may or may not be there when it is read
_CONTESTED = "is withheld, since several rows make it"

_encode = msgspec.json.Encoder(order="sorted").encode
_decode_fields = msgspec.json.Decoder(dict[str, str]).decode


class RedisInspector(Inspector):
    """The inspector of one view. An item is a key or a member. Fields such as `(type)` tell what is odd about it."""

    def __init__(self, keyspace: Keyspace, generation: str, schema: Schema) -> None:
        self._keyspace = keyspace
        self._bookkeeping = keyspace.bookkeeping
        self._settings = keyspace.settings
        self._generation = generation
        self._contributions = keyspace.settings.contribution_builder()
        self._schema = schema
        self._slots_at_once = 1
        self._rows_ahead: dict[bytes | None, list[tuple[int, bytes]]] | None = None  # found once after each scan

    def expect(self, changes: Sequence[Change]) -> list[Item | None]:
        now_ms = self._now_ms() if self._settings.expires_at and changes else 0
        plain = self._plain.expect(changes) if self._plain else [None] * len(changes)
        return [item or self._expected(change, now_ms) for change, item in zip(changes, plain, strict=True)]

    def why_rejected(self, change: Change) -> str | None:
        try:
            self._contributions.of(change)
        except UNUSABLE as reason:
            return str(reason)
        return None

    def scan(self) -> Iterator[Sequence[Item]]:
        self._rows_ahead = None
        if self._plain and not self._bookkeeping.deployment.is_sharded:  # where a script has few keys to save on
            yield from self._scan_plain(self._plain)
        else:
            yield from self._read(self._keyspace.scan())
        if self._keyspace.layout.relies_on_uniqueness:
            yield from self._read(ItemAddress(key) for _, key, _ in self._bookkeeping.scan("contested"))
        if self._settings.ttl:
            keys = (entry.key.encode() for *_, entry in self._bookkeeping.entries() if entry.key)
            for page in self._read(map(ItemAddress, keys)):
                yield [item for item in page if item.expired]

    def scan_after(self, cursor: bytes, most: int) -> Iterator[tuple[Sequence[Item], bytes]]:
        place = msgspec.msgpack.decode(cursor, type=ScanPlace) if cursor else ScanPlace()
        for addresses, after in self._keyspace.scan_after(place):
            for some in chunked(addresses, most):
                yield from ((page, cursor) for page in self._read(some))
            yield [], (cursor := msgspec.msgpack.encode(after))
        if self._keyspace.layout.relies_on_uniqueness:
            contested = (ItemAddress(key) for _, key, _ in self._bookkeeping.scan("contested"))
            yield from ((page, cursor) for page in self._read(contested))

    def rows_of(self, item_id: str) -> Sequence[str] | None:
        if self.shared or self._keyspace.layout.relies_on_uniqueness:
            return None
        row = self._keyspace.row_of(self._keyspace.address_of(item_id))
        return [] if row is None else [row]

    def fetch(self, ids: Sequence[str]) -> Iterator[Item]:
        return chain.from_iterable(self._read(map(self._keyspace.address_of, ids)))

    def look_up(self, delete: Change, ids: Sequence[str]) -> StoredRow:
        parts = key_parts(delete.key, [kind for _, kind in delete.schema.key_kinds])
        fixed = self._keyspace.fixed_item(dict(zip(delete.schema.key, parts, strict=True)))
        items = [*map(self._keyspace.address_of, ids), *([fixed] if fixed else [])]
        entry = self._bookkeeping.entry(row := joined_key(parts).encode(), self._keyspace.by_slot(items))
        return self._stored_row(row, entry, items)

    def owner_of(self, item_id: str) -> str | None:
        with suppress(ValueError):  # a backslash that `id_of` would not write
            if not self._keyspace.layout.relies_on_uniqueness:
                return super().owner_of(item_id)
            if (row := self._about("owners", self._keyspace.address_of(item_id))) is not None:
                return key_text(row)
        return None

    def why_left_out(self, change: Change) -> str:
        if self._contributions.of(change):
            return f"the view's `expires_at: {self._settings.expires_at}`, which has passed"
        values = decode_row(change.row or b"{}") | decode_row(change.unstored or b"{}")
        names = (name for name in self._settings.used_fields if name not in change.schema.key)
        if lacking := [name for name in dict.fromkeys(names) if bytes(values.get(name, NULL)) in (NULL, b'"NaN"')]:
            return f"the view's need for a value in {' and '.join(lacking)}"
        return "Redis, which keeps no hash whose fields are all NULL"

    def mend(self, drifted: Sequence[tuple[str, Item | None]], newest_version: int) -> None:
        items = [self._keyspace.address_of(item_id) for item_id, _ in drifted]
        self._lower_versions(items, newest_version)
        if left := self._keyspace.repair(self._generation, items, newest_version):
            problem = "The repair leaves keys or members that the view did not write"
            remedy = "Delete them yourself, or give them to the view with `adopt: true`."
            log.warning(problem, template=self._settings.key, extra_keys=left, remedy=remedy)
        if self._settings.member is not None:  # only its members tell whether a key that is set to expire is the view's
            members = self._keyspace.with_members(item.key for item in items if item.member is None)
            self._keyspace.repair(self._generation, members)

    def withdraw(self, ids: Iterable[str], version: int) -> None:
        for items in map(set, chunked(map(self._keyspace.address_of, ids), _ITEMS_PER_PASS)):
            old = (each for each in self._bookkeeping.entries() if float(each[2].version) <= version)
            rows = ((slot, row) for slot, row, at in old if at.key and ItemAddress.of(at.key, at.member) in items)
            for calls in calls_of(rows, version):
                self._bookkeeping.write_in("withdraw", self._generation, calls)

    def _stored_row(self, row: bytes, entry: RowEntry | None, items: Sequence[ItemAddress]) -> StoredRow:
        keyspace = dataclasses.replace(self._keyspace, knows_other_pipelines=False)
        own = [ItemAddress.of(entry.key, entry.member)] if entry and entry.key is not None else []
        if keyspace.layout.relies_on_uniqueness:  # another row may still hold a key that this one is to take
            items = [item for item in items if self._about("owners", item) is self._about("contested", item) is None]
            if any(self._about("contested", item) for item in own):
                return StoredRow(version=int(entry.version) if entry else None, is_contested=True)
        pages = RedisInspector(keyspace, self._generation, self._schema)._read(dict.fromkeys([*own, *items]))
        return StoredRow(list(chain.from_iterable(pages)), int(entry.version) if entry else None)

    def _about(self, part: str, item: ItemAddress) -> bytes | None:
        return self._bookkeeping.field(part, self._bookkeeping.deployment.slot_of(item.key), item.key)

    @cached_property
    def _plain(self) -> PlainItems | None:
        keyspace, schema = self._keyspace, self._schema
        return PlainItems(keyspace, self._generation, schema) if has_plain_items(keyspace, schema) else None

    def _scan_plain(self, plain: PlainItems) -> Iterator[list[Item]]:
        calls = constrained_batches(plain.scan(), _ANSWER_BYTES, _CALLS_AHEAD, lambda page: page.size, strict=False)
        with closing(read_ahead(calls)) as ahead:
            for page in chain.from_iterable(ahead):
                items = plain.found(page)
                yield list(filter(None, items))
                others = compress(page.keys, map(not_, items))
                yield from self._read(ItemAddress(key.encode(errors="surrogateescape")) for key in others)

    def _lower_versions(self, items: Iterable[ItemAddress], newest_version: int) -> None:
        """Lowers the versions that `repair` cannot find from an item, since its key names no row."""
        if self._rows_ahead is None:
            self._bookkeeping.lower_routes(self._generation, newest_version)
            self._rows_ahead = defaultdict(list)
            if self.shared or self._keyspace.layout.relies_on_uniqueness:
                for slot, row, entry in self._bookkeeping.entries():
                    if float(entry.version) > newest_version:
                        self._rows_ahead[None if entry.key is None else entry.key.encode()].append((slot, row))
        # A row that makes no key may be the one that an item lacks.
        rows = [row for key in (None, *(item.key for item in items)) for row in self._rows_ahead.pop(key, [])]
        for calls in calls_of(rows, newest_version):
            self._bookkeeping.write_in("lower_versions", self._generation, calls)

    def _now_ms(self) -> int:
        [(seconds, microseconds)] = self._bookkeeping.deployment.execute([(0, ["TIME"])])
        return int(seconds) * 1000 + int(microseconds) // 1000

    def _expected(self, change: Change, now_ms: int) -> Item | None:
        with suppress(*UNUSABLE):  # `why_rejected` reports it
            if made := self._contributions.of(change):
                item_id = self._keyspace.id_of(ItemAddress.of(made.key, made.member))
                if made.deadline is None:
                    return Item(item_id, self._content(made))
                if made.deadline > now_ms - _CLOCK_MARGIN_MS:
                    content = _with_deadline(self._content(made), made.deadline)
                    return Item(item_id, content, expired=made.deadline < now_ms + _CLOCK_MARGIN_MS)
        return None

    def _content(self, made: Contribution) -> bytes:
        return made.document or _encode(made.fields or ({} if made.score is None else {"score": repr(made.score)}))

    def _read(self, items: Iterable[ItemAddress]) -> Iterator[list[Item]]:
        keyspace, definition = self._keyspace, self._settings.definition
        for page in chunked(items, ITEMS_PER_CALL):
            unread = keyspace.by_slot(page)
            while slots := list(islice(unread, self._slots_at_once)):
                calls = [(slot, [definition, *keyspace.arguments(unread[slot])]) for slot in slots]
                answers = dict(zip(slots, self._bookkeeping.read_in("read", self._generation, calls), strict=True))
                yield [
                    self._item(unread[slot][number], *found)
                    for slot, (_, _, each) in answers.items()
                    for number, *found in each
                ]
                for slot, (done, _, _) in answers.items():
                    del unread[slot][:done]
                    if not unread[slot]:
                        del unread[slot]
                # Each slot's answer has a bounded size. This keeps them all together near that bound.
                largest = max(size for _, size, _ in answers.values())
                self._slots_at_once = max(
                    1, min(4 * self._slots_at_once, ITEMS_PER_CALL, _ANSWER_BYTES // (largest + 1))
                )

    def _item(
        self, address: ItemAddress, version: bytes, oddity: bytes, value: bytes | list[bytes], deadline: bytes
    ) -> Item:
        held = int(min(float(version), VERSION_LIMIT)) if version else None
        content = _with_deadline(self._found(oddity, value), int(deadline)) if deadline else self._found(oddity, value)
        return Item(self._keyspace.id_of(address), content, held, expired=oddity == b"expired")

    def _found(self, oddity: bytes, value: bytes | list[bytes]) -> bytes:
        fields: Mapping[str, Any] = {}
        if oddity == b"expired":
            return b"{}"
        if oddity == b"contested":
            return _encode({"(key)": _CONTESTED})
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

    _newest_rows: dict[bytes, bytes] | None = None  # it takes a pass over all rows, so it is found once after a scan

    def combine(self, contents: Iterable[bytes]) -> bytes:
        return _encode(totals(map(_decode_fields, contents)))

    def scan(self) -> Iterator[Sequence[Item]]:
        self._newest_rows = None
        return super().scan()

    def mend(self, drifted: Sequence[tuple[str, Item | None]], newest_version: int) -> None:
        if self._rows_ahead is None:
            self._bookkeeping.recount(self._bookkeeping.slots(), self._generation)
        super().mend(drifted, newest_version)

    def _content(self, made: Contribution) -> bytes:
        count = {} if self._settings.count is None else {self._settings.count: "1"}
        return _encode(count | (made.amounts or {}))

    def _read(self, items: Iterable[ItemAddress]) -> Iterator[list[Item]]:
        return super()._read(map(self._with_newest_row, items))

    def _stored_row(self, row: bytes, entry: RowEntry | None, items: Sequence[ItemAddress]) -> StoredRow:
        keys, parts = [item.key for item in items], []
        if entry and entry.key is not None:
            keys.append(entry.key.encode())
            content = self._content(Contribution(entry.key, amounts=entry.amounts))
            parts.append(Item(readable(keys[-1]), content, int(entry.version)))
        return StoredRow(parts, int(entry.version) if entry else None, list(map(self._total, dict.fromkeys(keys))))

    def _total(self, key: bytes) -> tuple[Item | None, Item | None]:
        call = self._bookkeeping.deployment.slot_of(key), [key]
        [(recorded, kind, fields)] = self._bookkeeping.read_in("read_total", self._generation, [call])
        found = self._found(b"", fields) if kind == b"hash" else self._found(b"type", kind)
        written = Item(readable(key), self._found(b"", recorded)) if recorded else None
        return written, None if kind == b"none" else Item(readable(key), found)

    def _with_newest_row(self, item: ItemAddress) -> ItemAddress:
        if self._newest_rows is None:
            # A version that was pushed ahead is among the highest of all.
            entries = ((float(each.version), each.key, row) for _, row, each in self._bookkeeping.entries() if each.key)
            newest = heapq.nlargest(_NEWEST_ROWS_WATCHED, entries)
            self._newest_rows = {key.encode(): row for _, key, row in reversed(newest)}
        return ItemAddress(item.key, row=self._newest_rows.get(item.key))


def _with_deadline(content: bytes, milliseconds: int) -> bytes:
    """Adds a field to a JSON object, so that a wrong expiry shows even if the view does not store its column."""
    fields = content.strip()[1:].lstrip()
    return b'{"(expires_at)":%d%b%b' % (milliseconds, b"" if fields == b"}" else b",", fields)


def _hash_fields(flat: list[bytes]) -> dict[str, str]:
    fields = {}
    for name, value in zip(flat[::2], flat[1::2], strict=True):
        try:
            fields[name.decode()] = value.decode()
        except UnicodeDecodeError:
            fields[f"{readable(name)} (not UTF-8)"] = readable(value)
    return fields
