"""The keys in which a view records what it has written."""

import math
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any, Self, cast

import msgspec
import redis
from msgspec import Struct
from redis.commands.core import Script

from cdc import Generation, Origin, Schema, TransientError
from cdc.stored import FORMAT, require_format
from cdc_redis import scripts
from cdc_redis.client import answers_of, keys_like, redis_errors
from cdc_redis.numbers import NUMBER
from cdc_redis.settings import BOOKKEEPING_PREFIX, Form, RedisViewSettings
from cdc_redis.template import KeyTemplate

# JOINED: Which keys a view can make, given its template and the types of its columns.

_DATE = r"[+-]?\d{4,}-\d\d-\d\d"
_TIME = r"\d\d:\d\d:\d\d[\d.:+Z-]*"
_SPELLINGS = {
    name: re.compile(pattern, re.ASCII)
    for name, pattern in {
        "boolean": "true|false",
        "integer": r"0|-?[1-9]\d*",
        "float": NUMBER,
        "decimal": NUMBER,
        "date": f"{_DATE}|-?infinity",
        "time": _TIME,
        "timestamp": f"{_DATE}T{_TIME}|-?infinity",
        "timestamptz": f"{_DATE}T{_TIME}|-?infinity",
        "uuid": r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}",
    }.items()
}


class KeyLayout(Struct, frozen=True, dict=True):
    """All that must be known to tell a view's keys from others. It is kept in the view's meta."""

    key: str
    row_key: tuple[str, ...] = ()
    spellings: dict[str, str] = {}  # of the templated columns that cannot hold just any text
    form: Form | None = msgspec.field(default=None, name="as")

    @classmethod
    def of(cls, settings: RedisViewSettings, schema: Schema) -> Self:
        templated = KeyTemplate(settings.key).columns
        spellings = {
            column.name: "uuid" if column.type.name == "uuid" else column.type.kind
            for column in schema.usable_columns
            if column.name in templated and (column.name in schema.key or not schema.open)
        }
        known = {name: each for name, each in spellings.items() if each in _SPELLINGS}
        return cls(settings.key, schema.key, known, settings.form)

    @classmethod
    def stored(cls, data: bytes | None) -> Self | None:
        """None for one that is absent or garbled."""
        try:
            layout = msgspec.json.decode(data or b"", type=cls)
            known = all(
                name in layout.template.columns and each in _SPELLINGS for name, each in layout.spellings.items()
            )
            return layout if layout.template.literals and known else None
        except (ValueError, msgspec.DecodeError):
            return None

    @cached_property
    def template(self) -> KeyTemplate:
        return KeyTemplate(self.key)

    @cached_property
    def is_distinctive(self) -> bool:
        """One that is not, such as `{sku}` or `{tenant}:{id}`, could make nearly any key of an application."""
        return any(map(str.isalnum, "".join(self.template.literals)))

    def has_template_of(self, other: Self) -> bool:
        """Whether the two differ in their columns at most."""
        return self.template.literals == other.template.literals

    def may_share_a_type(self, other: Self) -> bool:
        """Whether the keys of both could have one Redis type."""
        forms = {self.form, other.form}
        return len(forms) == 1 or None in forms or forms == {"hash", "aggregate"}

    def values_in(self, key: str) -> dict[str, str] | None:
        """None if no row could make this key."""
        if key.startswith(BOOKKEEPING_PREFIX) or (values := self.template.parse(key)) is None:
            return None
        well_spelled = all(_SPELLINGS[each].fullmatch(values[name]) for name, each in self.spellings.items())
        return values if well_spelled else None


# JOINED: A view's `meta` hash, any field of which may be absent or garbled.

# A generation is replayed over the one before it. Then it is filling, and at last live. A destroyed view is clearing.
REPLAYING, FILLING, LIVE, CLEARING = b"replaying", b"filling", b"live", b"clearing"

TEMPLATE_FIELDS = (b"layout", b"definition", b"former_layouts", b"claim", b"claimed_us")


class ViewMeta(msgspec.Struct, frozen=True):
    fields: Mapping[bytes, bytes]

    @property
    def generation_id(self) -> bytes:
        return self.fields.get(b"generation", b"")

    def generation(self, definition: bytes) -> Generation | None:
        """None also if it is garbled or half destroyed, so that a new generation replaces it."""
        fields = self.fields
        try:
            name, origin = fields[b"generation"].decode(), msgspec.json.decode(fields[b"origin"], type=Origin)
            state, as_configured = fields[b"state"], fields.get(b"next_definition", fields[b"definition"]) == definition
            if int(fields[b"format"]) != FORMAT or state not in (REPLAYING, FILLING, LIVE):
                return None
            return Generation(name, name, origin, int(fields[b"created_ms"]), state == LIVE, as_configured)
        except (KeyError, ValueError, msgspec.DecodeError):
            return None

    @property
    def origin(self) -> Origin | None:
        with suppress(ValueError, msgspec.DecodeError):
            return msgspec.json.decode(self.fields.get(b"origin", b""), type=Origin)
        return None

    @property
    def offsets(self) -> dict[int, int]:
        pairs = ((field.removeprefix(b"offset:"), value) for field, value in self.fields.items())
        return {int(partition): int(offset) for partition, offset in pairs if partition.isdigit() and offset.isdigit()}

    @property
    def is_redefining(self) -> bool:
        """Whether readers still see what another definition wrote."""
        return b"next_definition" in self.fields

    @property
    def is_unlisted(self) -> bool:
        """Whether some of that is yet to be listed in `former`."""
        return b"unlisted" in self.fields

    @property
    def is_rekeyed(self) -> bool:
        """Whether it was written for rows with other ids."""
        return b"rekeyed" in self.fields

    @property
    def layout(self) -> KeyLayout | None:
        return KeyLayout.stored(self.fields.get(b"layout"))

    @property
    def untyped_layout(self) -> KeyLayout | None:
        return KeyLayout.stored(self.fields.get(b"definition"))

    @property
    def former_layouts(self) -> list[KeyLayout]:
        with suppress(ValueError, msgspec.DecodeError):
            stored = msgspec.json.decode(self.fields.get(b"former_layouts", b""), type=list[msgspec.Raw])
            return [layout for each in stored if (layout := KeyLayout.stored(bytes(each)))]
        return []

    @property
    def layouts(self) -> list[KeyLayout]:
        """Of all the keys that the view may have, the newest first."""
        return [layout for layout in (self.layout or self.untyped_layout, *self.former_layouts) if layout]

    def holds(self, layout: KeyLayout) -> bool:
        return any(map(layout.has_template_of, self.layouts))

    def claimed_at(self, layout: KeyLayout) -> float:
        """When it asked for this template, if it did."""
        claim, at = KeyLayout.stored(self.fields.get(b"claim")), self.fields.get(b"claimed_us", b"")
        return int(at) if claim and claim.has_template_of(layout) and at.isdigit() else math.inf


# JOINED: The keys in which a view notes what it has written, and the scripts that work on them.

Argument = bytes | str | int

PARTS = ("meta", "rows", "deleted", "totals", "recounted", "deferred", "former")


class RowEntry(msgspec.Struct, omit_defaults=True, gc=False):
    """Enough to take a row's contribution back, with no need for the old row. A deleted row has no `form`."""

    version: str = msgspec.field(name="v")
    generation: str = msgspec.field(name="g")
    form: str | None = msgspec.field(default=None, name="as")
    key: str | None = None
    member: str | None = None
    score: str | None = None
    amounts: dict[str, str] | None = None
    expires: str | None = None  # set by the script, on the server's clock


_decode_entry = msgspec.json.Decoder(RowEntry).decode


def require_present(answer: object) -> None:
    if answer == b"replaced":
        raise TransientError("Redis no longer holds this generation: it was flushed, or rebuilt.")


def prefix_of(owner: str) -> str:
    """An owner is `pipeline:sink:view`."""
    return f"{BOOKKEEPING_PREFIX}{owner}:"


class Bookkeeping:
    def __init__(self, client: redis.Redis, owner: str) -> None:
        self.client = client
        self.owner = owner
        self.keys = [prefix_of(owner) + part for part in PARTS]
        self.meta_key, self._rows, _, self._totals, *_, self._former = self.keys
        self._scripts: dict[str, Script] = {}

    def run(self, script: str, arguments: Sequence[Argument]) -> Any:
        if script not in self._scripts:
            self._scripts[script] = self.client.register_script(scripts.source(script))
        with redis_errors(self.client):
            return self._scripts[script](self.keys, arguments)

    def run_each(self, script: str, calls: Iterator[Sequence[Argument]]) -> list[Any]:
        """In order. Each is sent as soon as it is made, so Redis works on one while the next is built."""
        answers = [self.run(script, first) for first in islice(calls, 1)]  # which loads the script, if need be
        pool, sent = self.client.connection_pool, 0
        with redis_errors(self.client):
            connection: Any = pool.get_connection()
            try:
                for arguments in calls:
                    connection.send_command(
                        "EVALSHA", self._scripts[script].sha, len(self.keys), *self.keys, *arguments
                    )
                    sent += 1
                return answers + [connection.read_response() for _ in range(sent)]
            except BaseException:
                connection.disconnect()  # it may hold answers
                raise
            finally:
                pool.release(connection)

    def run_pages(self, script: str, *arguments: Argument) -> bytes | None:
        """For a script that takes a cursor first, and returns the next. If it gives up, this returns why."""
        cursor = b"0"
        while (cursor := self.run(script, [cursor, *arguments])) != b"0":
            if not cursor.isdigit():
                return bytes(cursor)
        return None

    def recount(self, generation: str) -> None:
        """Work out every group's totals anew from the rows' entries, while workers go on writing."""
        self.run_pages("recount", generation, secrets.token_hex(4))

    def sweep_former(self, generation: str, state: bytes) -> None:
        """Members first: a key's own record is what lets a worker write to it while it has another type."""
        for part in ("members", "keys"):
            self.run_pages("sweep_former", generation, state, part)

    def meta(self) -> ViewMeta:
        meta = {field: value for page in self._pages(self.meta_key) for field, value in page.items()}
        if meta.get(b"format", b"").isdigit():
            require_format(int(meta[b"format"]), f"The key {self.meta_key}")
        return ViewMeta(meta)

    def has_rows(self) -> bool:
        with redis_errors(self.client):
            return bool(self.client.exists(self._rows, self._totals, self._former))

    def entries(self) -> Iterator[tuple[bytes, RowEntry]]:
        """By row. One that is garbled counts as none, as it does for the scripts."""
        for page in self._pages(self._rows):
            for row, text in page.items():
                with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
                    if (entry := _decode_entry(text)).version.isdecimal():
                        yield row, entry

    def rows(self) -> Iterator[bytes]:
        for page in self._pages(self._rows):
            yield from page

    def groups(self) -> Iterator[bytes]:
        for page in self._pages(self._totals):
            yield from page

    def _pages(self, key: str) -> Iterator[dict[bytes, bytes]]:
        cursor = 0
        with redis_errors(self.client):
            while True:
                try:
                    cursor, page = cast(tuple[int, dict[bytes, bytes]], self.client.hscan(key, cursor, count=1000))
                except redis.ResponseError as error:
                    if "WRONGTYPE" in str(error):  # the next script that writes removes it
                        return
                    raise
                yield page
                if not cursor:
                    return


# JOINED: The other views in one Redis, of any pipeline, as far as our user may read their meta.


def neighbours_of(books: Bookkeeping) -> dict[str, ViewMeta]:
    """By owner, with only the fields that tell of templates."""
    client = books.client
    keys = sorted(set(keys_like(client, f"{BOOKKEEPING_PREFIX}*:meta")) - {books.meta_key.encode()})
    with redis_errors(client), client.pipeline(transaction=False) as calls:
        for key in keys:
            calls.hmget(key, TEMPLATE_FIELDS)
        answers = answers_of(calls, despite="WRONGTYPE|permission")
    owners = (key.decode(errors="replace").removeprefix(BOOKKEEPING_PREFIX).removesuffix(":meta") for key in keys)
    return {
        owner: ViewMeta({field: value for field, value in zip(TEMPLATE_FIELDS, values, strict=True) if value})
        for owner, values in zip(owners, answers, strict=True)
        if values
    }


def sharers_of(books: Bookkeeping, layouts: Sequence[KeyLayout]) -> list[str]:
    """The bookkeeping prefixes of those that have one of these templates too, as release 0.1.0 allowed."""
    neighbours = neighbours_of(books) if layouts else {}
    return [prefix_of(owner) for owner, meta in neighbours.items() if any(map(meta.holds, layouts))]
