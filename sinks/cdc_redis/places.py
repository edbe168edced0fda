"""Finds a view's keys and members among all that a Redis holds, without trusting its bookkeeping."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, Self, TypeVar

import msgspec
import redis

from cdc.batching import batched
from cdc_redis.bookkeeping import Argument, Bookkeeping, require_present
from cdc_redis.client import redis_errors
from cdc_redis.contributions import row_id
from cdc_redis.layout import Layout
from cdc_redis.settings import BOOKKEEPING_PREFIX, RedisViewSettings
from cdc_redis.template import Template

PLACES_A_CALL = 500  # Redis serves nobody else during a script
SETS_A_CALL = 100

T = TypeVar("T")


def pages(things: Iterable[T], size: int = PLACES_A_CALL) -> Iterator[list[T]]:
    return batched(things, size)


def readable(data: bytes) -> str:
    """As text that gives the same bytes back: a backslash is doubled, and what is not UTF-8 becomes `\\xff`."""
    return data.replace(b"\\", b"\\\\").decode(errors="backslashreplace")


def _bytes_of(text: str) -> bytes:
    return re.sub(rb"\\(?:x(..)|\\)", lambda match: bytes([int(match[1] or b"5c", 16)]), text.encode())


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


class Place(msgspec.Struct, frozen=True, gc=False):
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


class Places:
    def __init__(
        self, books: Bookkeeping, settings: RedisViewSettings, layout: Layout, siblings: Iterable[Layout]
    ) -> None:
        self._books = books
        self._client = books.client
        self._form = settings.form
        self._member = None if settings.member is None else Template(settings.member)
        self._layout = layout
        self._siblings = list(siblings)

    def scan(self) -> Iterator[Place]:
        """Each key that the template could have made, and each member of it."""
        if self._member is None:
            return map(Place, self._keys())
        return (place for page in pages(self._keys(), SETS_A_CALL) for place in self._with_members(page))

    def keys_of_no_other_view(self) -> Iterator[bytes]:
        return (key for key in self._keys() if self._ownership(_text(key)) == "o")

    def arguments(self, place: Place, row: bytes | None = None) -> list[Argument]:
        """For a script: key, member, row and flags. The flags tell that there is a member (m), that there is a row
        (r), and that even if the bookkeeping does not say so, the key is ours (o), or is if it has our type (t).
        """
        key = _text(place.key)
        values = self._layout.values_in(key)
        ownership = "" if values is None else self._ownership(key)
        if self._form != "aggregate":
            row = self._row(values or self._layout.template.parse(key), place.member)
        flags = "m" * (place.member is not None) + "r" * (row is not None) + ownership
        return [place.key, place.member or b"", row or b"", flags]

    def mend(self, generation: str, places: Iterable[Sequence[Argument]], highest_version: int | None = None) -> None:
        highest = "" if highest_version is None else highest_version
        for page in pages(places):
            require_present(self._books.run("mend", [generation, highest, *chain.from_iterable(page)]))

    def _keys(self) -> Iterator[bytes]:
        found = self._keys_like(self._layout.template.glob)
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

    def _keys_like(self, glob: str) -> Iterator[bytes]:
        with redis_errors(self._client):
            yield from self._client.scan_iter(glob, count=2000)

    def _with_members(self, keys: list[bytes]) -> Iterator[Place]:
        yield from map(Place, keys)
        cursors = dict.fromkeys(keys, 0)
        while cursors:
            with redis_errors(self._client), self._client.pipeline(transaction=False) as calls:
                scan = calls.sscan if self._form == "set" else calls.zscan
                for key, cursor in cursors.items():
                    scan(key, cursor, count=max(PLACES_A_CALL // len(cursors), 50))
                answers = dict(zip(cursors, _answers(calls, despite="WRONGTYPE"), strict=True))
            cursors = {key: answer[0] for key, answer in answers.items() if answer and answer[0]}
            for key, answer in answers.items():
                for member in answer[1] if answer else ():
                    yield Place(key, member if isinstance(member, bytes) else member[0])

    @cached_property
    def _rivals(self) -> list[Layout]:
        """The other views in this Redis, of any pipeline, that may have keys like ours."""
        with redis_errors(self._client), self._client.pipeline(transaction=False) as calls:
            for key in set(self._keys_like(f"{BOOKKEEPING_PREFIX}*:meta")) - {self._books.meta_key.encode()}:
                calls.hmget(key, ["layout", "definition"])
            metas = list(filter(None, _answers(calls, despite="WRONGTYPE|permission")))
        typed = [Layout.stored(layout) for layout, _ in metas]
        untyped = [*self._siblings, *(Layout.stored(definition) for layout, definition in metas if not layout)]
        # Without its columns' types, a template that spells out less than ours would seem to make all our keys.
        ours = self._layout.template.literals
        closer = [each for each in untyped if each and len("".join(each.template.literals)) >= len("".join(ours))]
        starts = ((each, each.template.literals[0]) for each in (*typed, *closer) if each)
        return [each for each, start in starts if start.startswith(ours[0]) or ours[0].startswith(start)]


def _answers(calls: redis.client.Pipeline, despite: str) -> list[Any]:
    """With None for each error that matches `despite`."""
    answers = calls.execute(raise_on_error=False)
    for answer in answers:
        if isinstance(answer, redis.RedisError) and not re.search(despite, str(answer)):
            raise answer
    return [None if isinstance(answer, redis.RedisError) else answer for answer in answers]
