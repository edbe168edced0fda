"""The keys in which a view records what it has written, and the Lua scripts that work on them."""

import hashlib
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from itertools import chain
from operator import itemgetter
from typing import Any

import msgspec
import redis
from more_itertools import chunked, map_reduce

from cdc import TransientError
from cdc.stored import require_format
from cdc_redis.client import redis_errors
from cdc_redis.contributions import BOOKKEEPING_PREFIX, Argument, RowEntry
from cdc_redis.deployment import RedisDeployment
from cdc_redis.meta import BOOKKEEPING_FORMAT, CLEARING, KeyLayout, ViewMeta

PARTS = ("meta", "rows", "deleted", "totals", "recounted", "deferred", "former", "owners", "contested")
ITEMS_PER_CALL = 500  # Redis serves nobody else during a script

# A script's first argument is a generation. If Redis holds another, the script does nothing and answers "replaced".
ANY_GENERATION, REPLACED = "*", b"replaced"
DESTROYED = "destroyed"  # the generation of a view that is being removed

Call = tuple[int, Sequence[Argument]]  # a hash slot, and the arguments of a script that is to run in it

_SCRIPT_FILES = ("apply", "totals", "owners", "generations", "verify", "sharding")
# Redis defines all of a script's functions at each call, so those that run for every batch get only what they need.
_FILES_OF = {"apply": _SCRIPT_FILES[:3], "apply_in_slot": (*_SCRIPT_FILES[:3], "sharding")}
_LAYOUT_FIELDS = (b"layout", b"definition", b"former_layouts", b"claim", b"claimed_us")
# With a `#!lua` line, a Redis that is out of memory refuses the whole script, and not a write within it.
# Those that free memory must run when there is none.
_FLAGS = {
    **dict.fromkeys(["read", "read_plain", "read_total", "served", "count_contested"], " flags=no-writes"),
    **dict.fromkeys(["sweep", "sweep_former", "settle_contests", "unlink_adopted"], " flags=allow-oom"),
    **dict.fromkeys(["expire_tombstones", "retire"], " flags=allow-oom"),
}
_decode_entry = msgspec.json.Decoder(RowEntry).decode


class Bookkeeping:
    """The keys `_cdc:<owner>:*` of one view, where the owner is `pipeline:sink:view`.

    A script reaches only the keys of one hash slot. A single server has just the slot 0, which `ShardedBookkeeping`
    replaces by many.
    """

    def __init__(self, deployment: RedisDeployment, owner: str) -> None:
        self.deployment = deployment
        self.owner = owner
        self.keys = [prefix_of(owner) + part for part in PARTS]

    @property
    def meta_key(self) -> str:
        return self.keys[0]

    def keys_in(self, slot: int) -> Sequence[str]:
        return self.keys

    def slots(self) -> Sequence[int]:
        """The slots in which the view has bookkeeping."""
        return [0]

    def slots_with(self, part: str) -> Sequence[int]:
        """The slots that may have this one of the `PARTS`."""
        return [0]

    def open_slots(self, generation: str) -> Sequence[int]:
        """Makes the scripts of this generation run in all `slots`, with what earlier definitions wrote listed."""
        if (meta := self.meta()).must_list_former:
            left = [each for each in meta.former_layouts if not (meta.layout and meta.layout.has_template_of(each))]
            self.run_pages("list_former", [0], generation, *self.sharers_of(left))
        return [0]

    def run(self, script: str, arguments: Sequence[Argument]) -> Any:
        """Runs a script beside the view's meta."""
        with redis_errors(client := self.deployment.client):
            return client.register_script(script_source(script))(self.keys, arguments)

    def run_in(self, script: str, calls: Sequence[Call]) -> list[Any]:
        return [self.run(script, arguments) for _, arguments in calls]

    def read_in(self, script: str, generation: str, calls: Sequence[Call]) -> list[Any]:
        """Runs a script that changes nothing, with the generation before its arguments. Raises if that is gone."""
        return self.write_in(script, generation, calls)

    def write_in(self, script: str, generation: str, calls: Sequence[Call]) -> list[Any]:
        """As `read_in`, for a script that writes."""
        answers = self.run_in(script, [(slot, [generation, *arguments]) for slot, arguments in calls])
        return list(map(unless_replaced, answers))

    def run_pages(self, script: str, slots: Iterable[int], generation: str, *arguments: Argument) -> bytes | None:
        """Runs a script that takes a cursor until it is done in each slot. If the script gives up, this returns why."""

        def ask(cursors: Mapping[int, bytes]) -> list[tuple[bytes, bytes | None]]:
            calls = [(slot, [generation, cursor, *arguments]) for slot, cursor in cursors.items()]
            return [(each, None) if each.isdigit() else (b"0", each) for each in self.run_in(script, calls)]

        reasons = (reason for _, reason in self.deployment.pages({slot: slot for slot in slots}, ask))
        return next((reason for reason in reasons if reason not in (None, REPLACED)), None)

    def create(self, replaced: ViewMeta, fields: Mapping[str, Argument]) -> None:
        self.run("create", [replaced.generation_id, *chain.from_iterable(fields.items())])

    def recount(self, slots: Iterable[int], generation: str) -> None:
        """Works out every group's totals again from the rows' entries, while workers go on writing."""
        self.run_pages("recount", slots, generation, secrets.token_hex(4))

    def sweep_former(self, slots: Sequence[int], generation: str, state: bytes) -> None:
        """Members go first: a key's own record is what lets a worker write to it while it has another type."""
        for part in ("members", "keys"):
            self.run_pages("sweep_former", slots, generation, state, part)

    def lower_routes(self, generation: str, highest_version: int) -> None:
        """Lowers the versions above this one that are kept apart from the rows' entries."""

    def remove_view(self, adopted: Iterable[bytes] = ()) -> None:
        """Removes all that the view wrote. The meta goes last, so that a removal which was cut short can run again."""
        sharers = self.sharers_of(self.meta().layouts)
        slots = self._retire()
        self.run_pages("sweep", slots, DESTROYED, CLEARING, *sharers)
        self.run_pages("settle_contests", slots, DESTROYED)
        self.sweep_former(slots, DESTROYED, CLEARING)
        for keys in chunked(adopted, ITEMS_PER_CALL):
            self._unlink_adopted(keys)
        self.deployment.execute([(slot, ("UNLINK", *self.keys_in(slot))) for slot in slots])

    def meta(self) -> ViewMeta:
        fields = self._meta_fields()
        if fields.get(b"format", b"").isdigit():
            require_format(int(fields[b"format"]), BOOKKEEPING_FORMAT, f"The key {self.meta_key}")
        return ViewMeta(fields)

    def has_rows(self) -> bool:
        asked = [(slot, [self.key_of(part, slot) for part in ("rows", "totals", "former")]) for slot in self.slots()]
        return any(self.deployment.execute([(slot, ("EXISTS", *keys)) for slot, keys in asked]))

    def entries(self) -> Iterator[tuple[int, bytes, RowEntry]]:
        """Yields each row's slot, id and entry. A garbled entry is skipped, as the scripts skip it."""
        for slot, row, text in self.scan("rows"):
            if entry := entry_from(text):
                yield slot, row, entry

    def scan(self, part: str) -> Iterator[tuple[int, bytes, bytes]]:
        """Yields the slot, the name and the value of each field in one of the `PARTS`."""
        return self._scan({slot: self.key_of(part, slot) for slot in self.slots_with(part)})

    def field(self, part: str, slot: int, name: bytes) -> bytes | None:
        command = ("HGET", self.key_of(part, slot), name)
        value: bytes | None = self.deployment.execute([(slot, command)], despite=["WRONGTYPE"])[0]
        return value

    def entry(self, row: bytes, slots: Iterable[int]) -> RowEntry | None:
        """A row's newest entry in these slots, and in any that it was routed to."""
        texts = (self.field("rows", slot, row) for slot in {*slots, *self._routed_slots(row)})
        entries = filter(None, map(entry_from, filter(None, texts)))
        return max(entries, key=lambda each: (int(each.version), each.key is not None), default=None)

    def key_of(self, part: str, slot: int) -> str:
        return self.keys_in(slot)[PARTS.index(part)]

    def other_views(self) -> dict[str, ViewMeta]:
        """Reads the layouts of the other views in this Redis, of any pipeline, by owner, as far as we may."""
        deployment = self.deployment
        found = set(deployment.keys_like(f"{BOOKKEEPING_PREFIX}*:meta")) - {self.meta_key.encode()}
        keys = sorted(key for key in found if (b"{" in key) == deployment.is_sharded)
        commands = [(deployment.slot_of(key), ("HMGET", key, *_LAYOUT_FIELDS)) for key in keys]
        answers = deployment.execute(commands, despite=["WRONGTYPE", "NoPermission"])
        names = (key.translate(None, b"{}").decode(errors="replace") for key in keys)
        owners = (name.removeprefix(BOOKKEEPING_PREFIX).removesuffix(":meta") for name in names)
        return {
            owner: ViewMeta({field: value for field, value in zip(_LAYOUT_FIELDS, values, strict=True) if value})
            for owner, values in zip(owners, answers, strict=True)
            if values
        }

    def sharers_of(self, layouts: Sequence[KeyLayout]) -> list[str]:
        """The bookkeeping prefixes of the views that have one of these templates too, as release 0.1.0 allowed."""
        others = self.other_views() if layouts else {}
        return [prefix_of(owner) for owner, meta in others.items() if any(map(meta.has_template_of, layouts))]

    def _routed_slots(self, row: bytes) -> Iterable[int]:
        return [0]

    def _meta_fields(self) -> dict[bytes, bytes]:
        with redis_errors(client := self.deployment.client):
            try:
                return dict(client.hscan_iter(self.meta_key, count=1000))
            except redis.ResponseError as error:
                if "WRONGTYPE" not in str(error):
                    raise
                return {}

    def _scan(self, keys: Mapping[int, str]) -> Iterator[tuple[int, bytes, bytes]]:
        def ask(cursors: Mapping[int, bytes]) -> list[Any]:
            commands = [(slot, ("HSCAN", keys[slot], cursor, "COUNT", 1000)) for slot, cursor in cursors.items()]
            # If it is not a hash, the next script that writes removes it.
            return [each or (b"0", []) for each in self.deployment.execute(commands, despite=["WRONGTYPE"])]

        for slot, page in self.deployment.pages({slot: slot for slot in keys}, ask):
            yield from ((slot, field, value) for field, value in zip(page[::2], page[1::2], strict=True))

    def _retire(self) -> Sequence[int]:
        self.run("retire", [ANY_GENERATION, DESTROYED])
        return [0]

    def _unlink_adopted(self, keys: Sequence[bytes]) -> None:
        self.run("unlink_adopted", [DESTROYED, *keys])


def prefix_of(owner: str) -> str:
    return f"{BOOKKEEPING_PREFIX}{owner}:"


def entry_from(text: bytes) -> RowEntry | None:
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        if (entry := _decode_entry(text)).version.isdecimal():
            return entry
    return None


def calls_of(items: Iterable[tuple[int, Argument]], *first: Argument) -> Iterator[list[Call]]:
    """Yields, a page at a time, one call for each slot: the `first` arguments, and then that slot's items."""
    for page in chunked(items, ITEMS_PER_CALL):
        by_slot = map_reduce(page, itemgetter(0), itemgetter(1))
        yield [(slot, [*first, *each]) for slot, each in by_slot.items()]


def unless_replaced(answer: Any) -> Any:
    if answer == REPLACED:
        raise TransientError("Redis no longer holds this generation: it was flushed, or rebuilt.")
    return answer


@cache
def script_source(name: str) -> str:
    """Joins the files in scripts/, and appends a call of one of their functions, such as `scripts.apply`."""
    folder = files("cdc_redis") / "scripts"
    library = "".join((folder / f"{part}.lua").read_text() for part in _FILES_OF.get(name, _SCRIPT_FILES))
    return f"#!lua{_FLAGS.get(name, '')}\n{library}return scripts.{name}(unpack(ARGV, 2))"


@cache
def script_digest(name: str) -> str:
    return hashlib.sha1(script_source(name).encode(), usedforsecurity=False).hexdigest()
