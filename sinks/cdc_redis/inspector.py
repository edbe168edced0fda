"""What `cdc verify` sees of a Redis view, and how it mends one."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec
import structlog

from cdc import Change, Inspector, Item
from cdc.rows import VERSION_LIMIT, decode_row
from cdc_redis.bookkeeping import Argument, Bookkeeping, require_present
from cdc_redis.contributions import UNUSABLE, Contribution, Contributions
from cdc_redis.keyspace import ItemAddress, Keyspace, pages, readable
from cdc_redis.numbers import total
from cdc_redis.settings import RedisViewSettings

log = structlog.get_logger()

NEWEST_ROWS_WATCHED = 10_000
ITEMS_A_PASS = 100_000  # over all the bookkeeping

_encode = msgspec.json.Encoder(order="sorted").encode
_decode_fields = msgspec.json.Decoder(dict[str, str]).decode


class RedisInspector(Inspector):
    """An item is a key, or a member of a set. Fields in brackets, such as `(type)`, tell what is odd about a key."""

    def __init__(self, books: Bookkeeping, settings: RedisViewSettings, places: Keyspace, generation: str) -> None:
        self._books = books
        self._settings = settings
        self._places = places
        self._generation = generation
        self._has_members = settings.member is not None
        self._contributions = Contributions(settings)

    def expect(self, changes: Sequence[Change]) -> list[Item | None]:
        return [self._expected(change) for change in changes]

    def why_rejected(self, change: Change) -> str | None:
        try:
            self._contributions.of(change)
        except UNUSABLE as reason:
            return str(reason)
        return None

    def scan(self) -> Iterator[Sequence[Item]]:
        yield from self._read(self._places.scan())
        if self._settings.ttl:
            for page in self._read(ItemAddress(entry.key.encode()) for _, entry in self._books.entries() if entry.key):
                yield [item for item in page if item.expired]

    def fetch(self, ids: Sequence[str]) -> Iterator[Item]:
        return chain.from_iterable(self._read(self._named(ids)))

    def mend(self, drifted: Sequence[tuple[str, Item | None]], newest_version: int) -> None:
        places = list(self._named(item_id for item_id, _ in drifted))
        self._mend(map(self._places.arguments, places), newest_version)
        if self._has_members:  # only its members tell whether a key that is set to expire is the view's
            members = self._places.with_members(place.key for place in places if place.member is None)
            self._places.mend(self._generation, map(self._places.arguments, members))

    def withdraw(self, ids: Iterable[str], version: int) -> None:
        for places in map(set, pages(self._named(ids), ITEMS_A_PASS)):
            old = ((row, entry) for row, entry in self._books.entries() if float(entry.version) <= version)
            for rows in pages(
                row for row, entry in old if entry.key and ItemAddress.of(entry.key, entry.member) in places
            ):
                require_present(self._books.run("withdraw", [self._generation, version, *rows]))

    def _mend(self, places: Iterable[Sequence[Argument]], newest_version: int) -> None:
        if left := self._places.mend(self._generation, places, newest_version):
            problem = "The repair leaves keys or members that the view did not write"
            remedy = "Delete them yourself, or give them to the view with `adopt: true`."
            log.warning(problem, template=self._settings.key, strays=left, remedy=remedy)

    def _named(self, ids: Iterable[str]) -> Iterator[ItemAddress]:
        return (ItemAddress.named(item_id, self._has_members) for item_id in ids)

    def _expected(self, change: Change) -> Item | None:
        with suppress(*UNUSABLE):  # `why_rejected` tells of it
            if made := self._contributions.of(change):
                return Item(ItemAddress.of(made.key, made.member).id(self._has_members), self._content(made))
        return None

    def _content(self, made: Contribution) -> bytes:
        return made.document or _encode(made.fields or ({} if made.score is None else {"score": repr(made.score)}))

    def _row_behind(self, place: ItemAddress) -> bytes | None:
        """The row whose version stands for the item's, where the place itself names none."""
        return None

    def _read(self, places: Iterable[ItemAddress]) -> Iterator[list[Item]]:
        for page in pages(places):
            while page:
                arguments = (part for place in page for part in self._places.arguments(place, self._row_behind(place)))
                require_present(answer := self._books.run("read", [self._generation, *arguments]))
                done, answers = answer
                yield self._items(page, answers)
                del page[:done]

    def _items(self, places: Sequence[ItemAddress], answers: Iterable[tuple[int, bytes, bytes, Any]]) -> list[Item]:
        return [
            Item(
                places[number].id(self._has_members),
                self._found(oddity, value),
                int(min(float(version), VERSION_LIMIT)) if version else None,
                expired=oddity == b"expired",
            )
            for number, version, oddity, value in answers
        ]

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
    shared = True

    # Each takes a pass over all rows, so each is done once after a scan.
    _newest_rows: dict[bytes, bytes] | None = None
    _rows_ahead: dict[bytes | None, list[bytes]] | None = None

    def combine(self, contents: Iterable[bytes]) -> bytes:
        totals: dict[str, str] = {}
        for page in pages(contents):
            amounts = defaultdict(list)
            for fields in chain([totals], map(_decode_fields, page)):
                for field, amount in fields.items():
                    amounts[field].append(amount)
            totals = {field: total(each) for field, each in amounts.items()}
        return _encode(totals)

    def scan(self) -> Iterator[Sequence[Item]]:
        self._newest_rows = self._rows_ahead = None
        return super().scan()

    def mend(self, drifted: Sequence[tuple[str, Item | None]], newest_version: int) -> None:
        if self._rows_ahead is None:
            self._books.recount(self._generation)
            self._rows_ahead = defaultdict(list)
            for row, entry in self._books.entries():
                if float(entry.version) > newest_version:
                    self._rows_ahead[None if entry.key is None else entry.key.encode()].append(row)
        arguments = []
        for place in self._named(item_id for item_id, _ in drifted):
            # A row that is in no group may be the one that this group lacks.
            rows = self._rows_ahead.pop(place.key, []) + self._rows_ahead.pop(None, [])
            arguments += [self._places.arguments(place, row) for row in (None, *rows)]
        self._mend(arguments, newest_version)

    def _content(self, made: Contribution) -> bytes:
        count = {} if self._settings.count is None else {self._settings.count: "1"}
        return _encode(count | (made.amounts or {}))

    def _row_behind(self, place: ItemAddress) -> bytes | None:
        if self._newest_rows is None:
            # A version that was pushed ahead is among the highest of all.
            entries = ((float(entry.version), entry.key, row) for row, entry in self._books.entries() if entry.key)
            newest = heapq.nlargest(NEWEST_ROWS_WATCHED, entries)
            self._newest_rows = {key.encode(): row for _, key, row in reversed(newest)}
        return self._newest_rows.get(place.key)


def _hash_fields(flat: list[bytes]) -> dict[str, str]:
    fields = {}
    for name, value in zip(flat[::2], flat[1::2], strict=True):
        try:
            fields[name.decode()] = value.decode()
        except UnicodeDecodeError:
            fields[f"{readable(name)} (not UTF-8)"] = readable(value)
    return fields
