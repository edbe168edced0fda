"""Finds a view's keys and members among all that a Redis holds, without trusting its bookkeeping."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Self, TypeVar

import msgspec
from more_itertools import chunked

from cdc_redis.bookkeeping import Argument, Bookkeeping, KeyLayout, neighbours_of, require_present
from cdc_redis.client import answers_of, keys_like, redis_errors
from cdc_redis.contributions import row_id
from cdc_redis.settings import RedisViewSettings
from cdc_redis.template import KeyTemplate

PLACES_A_CALL = 500  # Redis serves nobody else during a script
SETS_A_CALL = 100

T = TypeVar("T")


def pages(things: Iterable[T], size: int = PLACES_A_CALL) -> Iterator[list[T]]:
    return chunked(things, size)


def readable(data: bytes) -> str:
    """As text that gives the same bytes back: a backslash is doubled, and what is not UTF-8 becomes `\\xff`."""
    return data.replace(b"\\", b"\\\\").decode(errors="backslashreplace")


def _bytes_of(text: str) -> bytes:
    return re.sub(rb"\\(?:x(..)|\\)", lambda match: bytes([int(match[1] or b"5c", 16)]), text.encode())


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


class ItemAddress(msgspec.Struct, frozen=True, gc=False):
    """A key, or one member of it."""

    key: bytes
    member: bytes | None = None

    def id(self, has_members: bool) -> str:
        """`product:7`, or `brand:acme 7` for a member."""
        if not has_members:
            return readable(self.key)
        key = readable(self.key).replace(" ", r"\x20")
        return key if self.member is None else f"{key} {readable(self.member)}"

    @classmethod
    def of(cls, key: str, member: str | None) -> Self:
        return cls(key.encode(), None if member is None else member.encode())

    @classmethod
    def named(cls, item_id: str, has_members: bool) -> Self:
        key, space, member = item_id.partition(" ") if has_members else (item_id, "", "")
        return cls(_bytes_of(key), _bytes_of(member) if space else None)


class Keyspace:
    def __init__(
        self, books: Bookkeeping, settings: RedisViewSettings, layout: KeyLayout, siblings: Iterable[KeyLayout]
    ) -> None:
        self._books = books
        self._client = books.client
        self._form = settings.form
        self._adopts = settings.adopt
        self._member = None if settings.member is None else KeyTemplate(settings.member)
        self._layout = layout
        self._siblings = list(siblings)

    def scan(self) -> Iterator[ItemAddress]:
        """Each key that the template could have made, and each member of it."""
        if self._member is None:
            return map(ItemAddress, self._keys())
        return self.with_members(self._keys())

    def with_members(self, keys: Iterable[bytes]) -> Iterator[ItemAddress]:
        return (place for page in pages(keys, SETS_A_CALL) for place in self._with_members(page))

    def keys_of_no_other_view(self) -> Iterator[bytes]:
        return (key for key in self._keys() if self._ownership(_text(key)) == "o")

    def arguments(self, place: ItemAddress, row: bytes | None = None) -> list[Argument]:
        """For a script: key, member, row and flags. The flags tell that there is a member (m), that there is a row
        (r), and that the key is under our template and no other view's (o), or is if it has our type (t).
        """
        key = _text(place.key)
        values = self._layout.values_in(key)
        ownership = "" if values is None else self._ownership(key)
        if self._form != "aggregate":
            row = self._row(values or self._layout.template.parse(key), place.member)
        flags = "m" * (place.member is not None) + "r" * (row is not None) + ownership
        return [place.key, place.member or b"", row or b"", flags]

    def mend(self, generation: str, places: Iterable[Sequence[Argument]], highest_version: int | None = None) -> int:
        """Returns how many strays it left, since the view neither wrote nor adopts them."""
        highest, left = "" if highest_version is None else highest_version, 0
        for page in pages(places):
            answer = self._books.run("mend", [generation, highest, int(self._adopts), *chain.from_iterable(page)])
            require_present(answer)
            left += answer
        return left

    def _keys(self) -> Iterator[bytes]:
        found = keys_like(self._client, self._layout.template.glob)
        return (key for key in found if self._layout.values_in(_text(key)) is not None)

    def _ownership(self, key: str) -> str:
        """The flag for a key that our template could have made."""
        if not self._layout.is_distinctive:
            return ""
        if not (rivals := [rival for rival in self._rivals if rival.values_in(key) is not None]):
            return "o"
        return "" if any(map(self._layout.may_share_a_type, rivals)) else "t"

    def _row(self, values: dict[str, str] | None, member: bytes | None) -> bytes | None:
        if values is None:
            return None
        if self._member:
            if member is None or (more := self._member.parse(_text(member))) is None:
                return None
            values = values | more
        return row_id([values.get(name, "") for name in self._layout.row_key]).encode(errors="surrogateescape")

    def _with_members(self, keys: list[bytes]) -> Iterator[ItemAddress]:
        yield from map(ItemAddress, keys)
        cursors = dict.fromkeys(keys, 0)
        while cursors:
            with redis_errors(self._client), self._client.pipeline(transaction=False) as calls:
                scan = calls.sscan if self._form == "set" else calls.zscan
                for key, cursor in cursors.items():
                    scan(key, cursor, count=max(PLACES_A_CALL // len(cursors), 50))
                answers = dict(zip(cursors, answers_of(calls, despite="WRONGTYPE"), strict=True))
            cursors = {key: answer[0] for key, answer in answers.items() if answer and answer[0]}
            for key, answer in answers.items():
                for member in answer[1] if answer else ():
                    yield ItemAddress(key, member if isinstance(member, bytes) else member[0])

    @cached_property
    def _rivals(self) -> list[KeyLayout]:
        """The other views in this Redis, of any pipeline, that may have keys like ours."""
        metas = neighbours_of(self._books).values()
        typed = [layout for meta in metas for layout in (meta.layout, *meta.former_layouts)]
        untyped = [*self._siblings, *(meta.untyped_layout for meta in metas if not meta.layout)]
        # Without its columns' types, a template that spells out less than ours would seem to make all our keys.
        ours = self._layout.template.literals
        closer = [each for each in untyped if each and len("".join(each.template.literals)) >= len("".join(ours))]
        starts = ((each, each.template.literals[0]) for each in (*typed, *closer) if each)
        return [each for each, start in starts if start.startswith(ours[0]) or ours[0].startswith(start)]
