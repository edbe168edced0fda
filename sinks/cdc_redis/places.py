"""Finds a view's keys and members among all that a Redis holds, without trusting its bookkeeping."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any, Self, TypeVar, cast

import msgspec
import redis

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
    rest = iter(things)
    while page := list(islice(rest, size)):
        yield page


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
    def named(cls, item_id: str, has_members: bool) -> Self:
        key, space, member = item_id.partition(" ") if has_members else (item_id, "", "")
        return cls(_bytes_of(key), _bytes_of(member) if space else None)


class _Definition(msgspec.Struct):
    key: str


class Places:
    def __init__(
        self, books: Bookkeeping, settings: RedisViewSettings, layout: Layout, siblings: Iterable[Template]
    ) -> None:
        self._books = books
        self._client = books.client
        self._form = settings.form
        self._key = Template(settings.key)
        self._member = None if settings.member is None else Template(settings.member)
        self._layout = layout
        self._siblings = list(siblings)

    def scan(self) -> Iterator[Place]:
        """Each key that the template could have made, and each member of it."""
        found = self._keys_like(self._key.glob)
        keys = (key for key in found if self._could_make(key, self._key.parse(_text(key))))
        if self._member is None:
            return map(Place, keys)
        return (place for page in pages(keys, SETS_A_CALL) for place in self._with_members(page))

    def arguments(self, place: Place, row: bytes | None = None) -> list[Argument]:
        """For a script: key, member, row and flags. The flags tell that there is a member (m), that there is a row
        (r), and that the key is ours (o) even if the bookkeeping does not say so.
        """
        key = _text(place.key)
        values = self._key.parse(key)
        ours = self._could_make(place.key, values) and all(rival.parse(key) is None for rival in self._rivals)
        if values is not None and self._form != "aggregate":
            row = self._row(values, place.member)
        flags = "m" * (place.member is not None) + "r" * (row is not None) + "o" * ours
        return [place.key, place.member or b"", row or b"", flags]

    def mend(self, generation: str, places: Iterable[Sequence[Argument]], highest_version: int | None = None) -> None:
        highest = "" if highest_version is None else highest_version
        for page in pages(places):
            require_present(self._books.run("mend", [generation, highest, *(part for each in page for part in each)]))

    def _could_make(self, key: bytes, values: dict[str, str] | None) -> bool:
        return self._layout.allows(values) and not key.startswith(BOOKKEEPING_PREFIX.encode())

    def _row(self, values: dict[str, str], member: bytes | None) -> bytes | None:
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
    def _rivals(self) -> list[Template]:
        """The templates of other views in this Redis, in any pipeline, that spell out as much of a key as ours does."""
        templates = self._siblings.copy()
        with redis_errors(self._client), self._client.pipeline(transaction=False) as calls:
            for key in set(self._keys_like(f"{BOOKKEEPING_PREFIX}*:meta")) - {self._books.meta_key.encode()}:
                calls.hget(cast(str, key), "definition")
            definitions = _answers(calls, despite="WRONGTYPE|permission")
        for definition in filter(None, definitions):
            with suppress(ValueError):  # garbled
                templates.append(Template(msgspec.json.decode(definition, type=_Definition).key))
        start, spelt = self._key.literals[0], len("".join(self._key.literals))
        return [
            each
            for each in templates
            if len("".join(each.literals)) >= spelt
            and (each.literals[0].startswith(start) or start.startswith(each.literals[0]))
        ]


def _answers(calls: redis.client.Pipeline, despite: str) -> list[Any]:
    """With None for each error that matches `despite`."""
    answers = calls.execute(raise_on_error=False)
    for answer in answers:
        if isinstance(answer, redis.RedisError) and not re.search(despite, str(answer)):
            raise answer
    return [None if isinstance(answer, redis.RedisError) else answer for answer in answers]
