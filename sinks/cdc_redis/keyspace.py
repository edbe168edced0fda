"""Finds a view's keys and members among all that a Redis holds, without trusting its bookkeeping."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import msgspec
from more_itertools import chunked, map_reduce

from cdc.rows import joined_key
from cdc_redis.bookkeeping import ITEMS_PER_CALL, Bookkeeping
from cdc_redis.contributions import Argument, KeyTemplate
from cdc_redis.meta import KeyLayout
from cdc_redis.settings import RedisViewSettings

_SETS_PER_CALL = 100


class ItemAddress(msgspec.Struct, frozen=True, gc=False):
    """A key, or one member of it."""

    key: bytes
    member: bytes | None = None
    row: bytes | None = None  # for an aggregate's key, which names no row: one whose version is to stand for it

    @classmethod
    def of(cls, key: str, member: str | None) -> Self:
        return cls(key.encode(), None if member is None else member.encode())


class ScanPlace(msgspec.Struct, frozen=True):
    """How far a scan has come, for any process to resume it."""

    scope: str = ""  # in which the cursors hold
    node: int | None = 0  # None once all keys have been listed
    cursor: int = 0
    sets: list[tuple[bytes, bytes]] = []  # those whose members are yet to be listed to the end, with their cursors


@dataclass
class Keyspace:
    """The keys under one view's template."""

    bookkeeping: Bookkeeping
    settings: RedisViewSettings
    layout: KeyLayout
    siblings: Mapping[str, KeyLayout]  # the sink's other views
    knows_other_pipelines: bool = True  # finding their views takes a scan of all keys

    def id_of(self, item: ItemAddress) -> str:
        """`product:7`, or `brand:acme 7` for a member."""
        key = readable(item.key).replace(" ", r"\x20") if self._member else readable(item.key)
        return key if item.member is None else f"{key} {readable(item.member)}"

    def address_of(self, item_id: str) -> ItemAddress:
        key, space, member = item_id.partition(" ") if self._member else (item_id, "", "")
        return ItemAddress(_bytes_of(key), _bytes_of(member) if space else None)

    def scan(self) -> Iterator[ItemAddress]:
        """Each key that the template could have made, and each member of it."""
        return self.with_members(self._keys()) if self._member else map(ItemAddress, self._keys())

    def scan_after(self, place: ScanPlace) -> Iterator[tuple[list[ItemAddress], ScanPlace]]:
        """Like `scan`, in steps. It starts again when the cursors have lost their meaning."""
        deployment = self.bookkeeping.deployment
        while True:
            if (scope := deployment.cursor_scope()) != place.scope:
                place = ScanPlace(scope)
            node, cursor, sets = place.node, place.cursor, place.sets
            if not sets:
                if node is None:
                    return
                found, node, cursor = deployment.scan_step(self.layout.template.glob, node, cursor)
                keys = [key for key in found if self.layout.values_in(key_text(key)) is not None]
                yield list(map(ItemAddress, keys)), place
                sets = [(key, b"0") for key in keys if self._member]
            unfinished = []
            for cursors in map(dict, chunked(sets, _SETS_PER_CALL)):
                members = []
                for key, (at, page) in zip(cursors, self._member_pages(cursors), strict=True):
                    members += [ItemAddress(key, member) for member in page]
                    unfinished += [] if at == b"0" else [(key, at)]
                yield members, place
            place = ScanPlace(scope, node, cursor, unfinished)
            yield [], place

    def row_of(self, item: ItemAddress) -> str | None:
        """The id of the row that could make an item, in a view whose keys and members hold the rows' whole key."""
        row = self._row(self.layout.template.parse(key_text(item.key)), item.member)
        return None if row is None else key_text(row)

    def keys_with_rows(self) -> Iterator[tuple[str, str]]:
        """Works like `scan` where each key names a row, and gives that row's id too. Both are as from `key_text`."""
        keys = map(key_text, self.bookkeeping.deployment.keys_like(self.layout.template.glob))
        if len(self.layout.template.columns) == 1:
            matches = filter(None, map(self.layout.only_value_pattern().fullmatch, keys))
            return ((match.string, match[1]) for match in matches)
        parsed = ((key, self.layout.values_in(key)) for key in keys)
        return ((key, joined_key([each[name] for name in self.layout.row_key])) for key, each in parsed if each)

    def with_members(self, keys: Iterable[bytes]) -> Iterator[ItemAddress]:
        deployment = self.bookkeeping.deployment
        for page in chunked(keys, _SETS_PER_CALL):
            yield from map(ItemAddress, page)
            for key, found in deployment.pages({key: deployment.slot_of(key) for key in page}, self._member_pages):
                yield from (ItemAddress(key, member) for member in found)

    def keys_of_no_other_view(self) -> Iterator[bytes]:
        return (key for key in self._keys() if self._ownership(key_text(key)) == "o")

    def arguments(self, items: Iterable[ItemAddress]) -> Iterator[Argument]:
        """Yields each item's key, member, row and flags for scripts/verify.lua, which explains the flags."""
        for item in items:
            key, row = key_text(item.key), item.row
            values = self.layout.values_in(key)
            ownership = "" if values is None else self._ownership(key)
            is_unique = self.layout.relies_on_uniqueness
            if self.settings.form != "aggregate" and not is_unique:
                row = self._row(values or self.layout.template.parse(key), item.member)
            flags = "m" * (item.member is not None) + "r" * (row is not None) + "u" * is_unique + ownership
            yield from (item.key, item.member or b"", row or b"", flags)

    def repair(self, generation: str, items: Iterable[ItemAddress], highest_version: int | None = None) -> int:
        """Repairs items. Returns how many extra keys it left, since the view neither wrote nor adopts them."""
        highest, adopts = "" if highest_version is None else highest_version, int(self.settings.adopt)
        left = 0
        for page in map(self.by_slot, chunked(items, ITEMS_PER_CALL)):
            calls = [(slot, [highest, adopts, *self.arguments(each)]) for slot, each in page.items()]
            left += sum(self.bookkeeping.write_in("repair", generation, calls))
        return left

    def fixed_item(self, values: Mapping[str, str]) -> ItemAddress | None:
        """The item that a row makes, if these columns of it are enough to tell."""
        key, member = self.layout.template.fill(values), self._member.fill(values) if self._member else None
        return None if key is None or (self._member and member is None) else ItemAddress.of(key, member)

    def by_slot(self, items: Iterable[ItemAddress]) -> dict[int, list[ItemAddress]]:
        return map_reduce(items, lambda item: self.bookkeeping.deployment.slot_of(item.key))

    def _member_pages(self, cursors: Mapping[bytes, bytes]) -> list[tuple[bytes, list[bytes]]]:
        """Each key's next cursor and members."""
        deployment, count = self.bookkeeping.deployment, max(ITEMS_PER_CALL // len(cursors), 50)
        scan, step = ("SSCAN", 1) if self.settings.form == "set" else ("ZSCAN", 2)
        commands = [(deployment.slot_of(key), (scan, key, at, "COUNT", count)) for key, at in cursors.items()]
        answers = deployment.execute(commands, despite=["WRONGTYPE"])
        return [(each[0], each[1][::step]) if each else (b"0", []) for each in answers]

    def _keys(self) -> Iterator[bytes]:
        found = self.bookkeeping.deployment.keys_like(self.layout.template.glob)
        return (key for key in found if self.layout.values_in(key_text(key)) is not None)

    def _ownership(self, key: str) -> str:
        """The flag for a key that our template could have made."""
        if not self.layout.is_distinctive:
            return ""
        if not (others := [other for other in self._similar_layouts if other.values_in(key) is not None]):
            return "o"
        return "" if any(map(self.layout.may_share_a_type, others)) else "t"

    def _row(self, values: dict[str, str] | None, member: bytes | None) -> bytes | None:
        if values is None:
            return None
        if self._member:
            if member is None or (more := self._member.parse(key_text(member))) is None:
                return None
            values = values | more
        return joined_key([values.get(name, "") for name in self.layout.row_key]).encode(errors="surrogateescape")

    @cached_property
    def _member(self) -> KeyTemplate | None:
        return None if self.settings.member is None else KeyTemplate(self.settings.member)

    @cached_property
    def _similar_layouts(self) -> list[KeyLayout]:
        """The layouts of the other views in this Redis, of any pipeline, that may have keys like ours."""
        metas = list(self.bookkeeping.other_views().values()) if self.knows_other_pipelines else []
        typed = [layout for meta in metas for layout in (meta.layout, *meta.former_layouts)]
        untyped = [*self.siblings.values(), *(meta.untyped_layout for meta in metas if not meta.layout)]
        # Without its columns' types, a template that spells out less than ours would seem to make all our keys.
        ours = self.layout.template.literals
        closer = [each for each in untyped if each and len("".join(each.template.literals)) >= len("".join(ours))]
        starts = ((each, each.template.literals[0]) for each in (*typed, *closer) if each)
        return [each for each, start in starts if start.startswith(ours[0]) or ours[0].startswith(start)]


def key_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def readable(data: bytes) -> str:
    """Decodes bytes reversibly: a backslash is doubled, and what is not UTF-8 becomes `\\xff`."""
    return data.replace(b"\\", b"\\\\").decode(errors="backslashreplace")


def _bytes_of(text: str) -> bytes:
    return re.sub(rb"\\(?:x(..)|\\)", lambda match: bytes([int(match[1] or b"5c", 16)]), text.encode())
