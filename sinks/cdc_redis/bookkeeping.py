"""The keys in which a view records what it has written, and the Lua scripts that work on them."""

import math
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from importlib.resources import files
from typing import Any, Self

import msgspec
import redis
from more_itertools import chunked

from cdc import Generation, Origin, Schema, TransientError
from cdc.stored import require_format
from cdc_redis.client import answers_of, keys_like, redis_errors
from cdc_redis.contributions import BOOKKEEPING_PREFIX, NUMBER, Argument, Form, KeyTemplate, RowEntry
from cdc_redis.settings import RedisViewSettings

BOOKKEEPING_FORMAT = 1
PARTS = ("meta", "rows", "deleted", "totals", "recounted", "deferred", "former")
ITEMS_PER_CALL = 500  # Redis serves nobody else during a script

# A generation is replayed over the one before it. Then it is filling, and at last live. A destroyed view is clearing.
REPLAYING, FILLING, LIVE, CLEARING = b"replaying", b"filling", b"live", b"clearing"

# A script's first argument is a generation. If Redis holds another, the script does nothing and answers "replaced".
ANY_GENERATION, _REPLACED = "*", b"replaced"

_DESTROYED = "destroyed"
_LAYOUT_FIELDS = (b"layout", b"definition", b"former_layouts", b"claim", b"claimed_us")
# With a `#!lua` line, a Redis that is out of memory refuses the whole script, and not a write within it.
# Those that free memory must run when there is none.
_FLAGS = {
    **dict.fromkeys(["read", "served"], " flags=no-writes"),
    **dict.fromkeys(["sweep", "sweep_former", "unlink_adopted", "expire_tombstones", "retire"], " flags=allow-oom"),
}
_DATE = r"[+-]?\d{4,}-\d\d-\d\d"
_TIME = r"\d\d:\d\d:\d\d[\d.:+Z-]*"
_PATTERNS = {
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

_decode_entry = msgspec.json.Decoder(RowEntry).decode


class KeyLayout(msgspec.Struct, frozen=True, dict=True):
    """Which keys a view can make, by its template and its columns' types. It is stored in the view's meta."""

    key: str
    row_key: tuple[str, ...] = ()
    column_types: dict[str, str] = msgspec.field(default={}, name="spellings")  # where the type limits a key's text
    form: Form | None = msgspec.field(default=None, name="as")

    @classmethod
    def of(cls, settings: RedisViewSettings, schema: Schema) -> Self:
        templated = KeyTemplate(settings.key).columns
        types = {
            column.name: "uuid" if column.type.name == "uuid" else column.type.kind
            for column in schema.usable_columns
            if column.name in templated and (column.name in schema.key or not schema.open)
        }
        known = {name: each for name, each in types.items() if each in _PATTERNS}
        return cls(settings.key, schema.key, known, settings.form)

    @classmethod
    def stored(cls, data: bytes | None) -> Self | None:
        """Decodes a stored layout. Returns None if it is absent or garbled."""
        with suppress(ValueError, msgspec.DecodeError):
            layout = msgspec.json.decode(data or b"", type=cls)
            columns = layout.template.columns
            if all(name in columns and each in _PATTERNS for name, each in layout.column_types.items()):
                return layout
        return None

    @cached_property
    def template(self) -> KeyTemplate:
        return KeyTemplate(self.key)

    @cached_property
    def is_distinctive(self) -> bool:
        """Whether the template has a fixed word. `{sku}` or `{tenant}:{id}` could make nearly any key."""
        return any(map(str.isalnum, "".join(self.template.literals)))

    def has_template_of(self, other: Self) -> bool:
        """Whether the two differ in their columns at most."""
        return self.template.literals == other.template.literals

    def may_share_a_type(self, other: Self) -> bool:
        """Whether the keys of both could have one Redis type."""
        forms = {self.form, other.form}
        return len(forms) == 1 or None in forms or forms == {"hash", "aggregate"}

    def values_in(self, key: str) -> dict[str, str] | None:
        """Parses a key into its columns' values. Returns None if no row could make it."""
        if key.startswith(BOOKKEEPING_PREFIX) or (values := self.template.parse(key)) is None:
            return None
        return values if all(_PATTERNS[t].fullmatch(values[name]) for name, t in self.column_types.items()) else None


class ViewMeta:
    """A view's `meta` hash, any field of which may be absent or garbled."""

    def __init__(self, fields: Mapping[bytes, bytes]) -> None:
        self._fields = fields
        self.generation_id = fields.get(b"generation", b"")
        self.origin: Origin | None = self._decoded(b"origin", Origin)
        self.is_redefining = b"next_definition" in fields  # readers still see what an earlier definition wrote
        self.must_list_former = b"unlisted" in fields  # some of that is not yet in the hash `former`
        self.is_rekeyed = b"rekeyed" in fields  # it was written for rows with other ids
        self.layout = KeyLayout.stored(fields.get(b"layout"))
        self.untyped_layout = KeyLayout.stored(fields.get(b"definition"))
        former = self._decoded(b"former_layouts", list[msgspec.Raw]) or []
        self.former_layouts = [layout for each in former if (layout := KeyLayout.stored(bytes(each)))]
        # The layouts of all the keys that the view may have, the newest first.
        self.layouts = [layout for layout in (self.layout or self.untyped_layout, *self.former_layouts) if layout]

    def generation(self, definition: bytes) -> Generation | None:
        """Returns None if it is absent, garbled or half destroyed, so that a new generation replaces it."""
        fields = self._fields
        with suppress(KeyError, ValueError):
            name, state, created_ms = fields[b"generation"].decode(), fields[b"state"], int(fields[b"created_ms"])
            as_configured = fields.get(b"next_definition", fields[b"definition"]) == definition
            if self.origin and int(fields[b"format"]) == BOOKKEEPING_FORMAT and state in (REPLAYING, FILLING, LIVE):
                return Generation(name, name, self.origin, created_ms, state == LIVE, as_configured)
        return None

    def offsets(self) -> dict[int, int]:
        pairs = ((field.removeprefix(b"offset:"), value) for field, value in self._fields.items())
        return {int(partition): int(offset) for partition, offset in pairs if partition.isdigit() and offset.isdigit()}

    def has_template_of(self, layout: KeyLayout) -> bool:
        return any(map(layout.has_template_of, self.layouts))

    def claimed_at(self, layout: KeyLayout) -> float:
        """When the view asked for this template, or infinity if it has not."""
        claim, at = KeyLayout.stored(self._fields.get(b"claim")), self._fields.get(b"claimed_us", b"")
        return int(at) if claim and claim.has_template_of(layout) and at.isdigit() else math.inf

    def _decoded(self, field: bytes, shape: Any) -> Any:
        with suppress(ValueError, msgspec.DecodeError):
            return msgspec.json.decode(self._fields.get(field, b""), type=shape)


class Bookkeeping:
    """The keys `_cdc:<owner>:*` of one view, where the owner is `pipeline:sink:view`."""

    def __init__(self, client: redis.Redis, owner: str) -> None:
        self.client = client
        self.owner = owner
        self.keys = [prefix_of(owner) + part for part in PARTS]
        self.meta_key, self.rows_key, _, self.totals_key, *_, self._former_key = self.keys

    def run(self, script: str, arguments: Sequence[Argument]) -> Any:
        with redis_errors(self.client):
            return self.client.register_script(script_source(script))(self.keys, arguments)

    def run_or_raise(self, script: str, arguments: Sequence[Argument]) -> Any:
        return unless_replaced(self.run(script, arguments))

    def run_pages(self, script: str, generation: str, *arguments: Argument) -> bytes | None:
        """Runs a script that takes a cursor until it is done. If the script gives up, this returns why."""
        cursor = b"0"
        while (cursor := self.run(script, [generation, cursor, *arguments])) not in (b"0", _REPLACED):
            if not cursor.isdigit():
                return bytes(cursor)
        return None

    def recount(self, generation: str) -> None:
        """Works out every group's totals again from the rows' entries, while workers go on writing."""
        self.run_pages("recount", generation, secrets.token_hex(4))

    def sweep_former(self, generation: str, state: bytes) -> None:
        """Members go first: a key's own record is what lets a worker write to it while it has another type."""
        for part in ("members", "keys"):
            self.run_pages("sweep_former", generation, state, part)

    def remove_view(self, adopted: Iterable[bytes] = ()) -> None:
        """Removes all that the view wrote. The meta goes last, so that a removal which was cut short can run again."""
        sharers = self.sharers_of(self.meta().layouts)
        self.run("retire", [ANY_GENERATION, _DESTROYED])
        self.run_pages("sweep", _DESTROYED, CLEARING, *sharers)
        self.sweep_former(_DESTROYED, CLEARING)
        for keys in chunked(adopted, ITEMS_PER_CALL):
            self.run("unlink_adopted", [_DESTROYED, *keys])
        with redis_errors(self.client):
            self.client.unlink(*self.keys)

    def meta(self) -> ViewMeta:
        fields = dict(self.scan(self.meta_key))
        if fields.get(b"format", b"").isdigit():
            require_format(int(fields[b"format"]), BOOKKEEPING_FORMAT, f"The key {self.meta_key}")
        return ViewMeta(fields)

    def has_rows(self) -> bool:
        with redis_errors(self.client):
            return bool(self.client.exists(self.rows_key, self.totals_key, self._former_key))

    def entries(self) -> Iterator[tuple[bytes, RowEntry]]:
        """Yields each row's id and entry. A garbled entry is skipped, as the scripts skip it."""
        for row, text in self.scan(self.rows_key):
            with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
                if (entry := _decode_entry(text)).version.isdecimal():
                    yield row, entry

    def scan(self, key: str) -> Iterator[tuple[bytes, bytes]]:
        with redis_errors(self.client):
            try:
                yield from self.client.hscan_iter(key, count=1000)
            except redis.ResponseError as error:
                if "WRONGTYPE" not in str(error):  # if it is not a hash, the next script that writes removes it
                    raise

    def other_views(self) -> dict[str, ViewMeta]:
        """Reads the layouts of the other views in this Redis, of any pipeline, by owner, as far as we may."""
        keys = sorted(set(keys_like(self.client, f"{BOOKKEEPING_PREFIX}*:meta")) - {self.meta_key.encode()})
        with redis_errors(self.client), self.client.pipeline(transaction=False) as calls:
            for key in keys:
                calls.hmget(key, _LAYOUT_FIELDS)
            answers = answers_of(calls, despite="WRONGTYPE|permission")
        owners = (key.decode(errors="replace").removeprefix(BOOKKEEPING_PREFIX).removesuffix(":meta") for key in keys)
        return {
            owner: ViewMeta({field: value for field, value in zip(_LAYOUT_FIELDS, values, strict=True) if value})
            for owner, values in zip(owners, answers, strict=True)
            if values
        }

    def sharers_of(self, layouts: Sequence[KeyLayout]) -> list[str]:
        """The bookkeeping prefixes of the views that have one of these templates too, as release 0.1.0 allowed."""
        others = self.other_views() if layouts else {}
        return [prefix_of(owner) for owner, meta in others.items() if any(map(meta.has_template_of, layouts))]


def prefix_of(owner: str) -> str:
    return f"{BOOKKEEPING_PREFIX}{owner}:"


def unless_replaced(answer: Any) -> Any:
    if answer == _REPLACED:
        raise TransientError("Redis no longer holds this generation: it was flushed, or rebuilt.")
    return answer


@cache
def script_source(name: str) -> str:
    """Joins the files in scripts/, and appends a call of one of their functions, such as `scripts.apply`."""
    folder = files("cdc_redis") / "scripts"
    library = "".join((folder / f"{part}.lua").read_text() for part in ("apply", "totals", "generations", "verify"))
    return f"#!lua{_FLAGS.get(name, '')}\n{library}return scripts.{name}(unpack(ARGV, 2))"
