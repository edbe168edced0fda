"""A view's bookkeeping on a sharded Redis, where a script reaches only the keys of one hash slot.

Each slot that has keys of the view has the bookkeeping for those keys, so the scripts of a single server run in it
unchanged. One more set of keys, in the view's home slot, has the generation, the offsets, and each row's route.
"""

import re
import time
from binascii import crc_hqx
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, count, islice
from typing import Any

from more_itertools import chunked
from redis.crc import key_slot

from cdc_redis.bookkeeping import (
    ANY_GENERATION,
    DESTROYED,
    ITEMS_PER_CALL,
    PARTS,
    REPLACED,
    Bookkeeping,
    Call,
    entry_from,
    prefix_of,
    script_digest,
    script_source,
    unless_replaced,
)
from cdc_redis.contributions import BOOKKEEPING_PREFIX, Argument
from cdc_redis.deployment import SLOTS, Command, RedisDeployment
from cdc_redis.meta import KeyLayout, ViewMeta

_SMALL_REDIS_PAGES = 10  # a scan of fewer keys is quicker than asking every slot
_ROUTED_SLOT = re.compile(rb'"(\d+)":1\b')
_RECORD = re.compile(rb"(\d+):(\d+) (\d+) (\d+) (\d+) (\d+)")


class ShardedBookkeeping(Bookkeeping):
    """The keys `_cdc:<pipeline>:{<sink>:<view>}:*` at home, and `_cdc:<owner>:*:{<tag>}` in the other slots."""

    def __init__(self, deployment: RedisDeployment, owner: str) -> None:
        super().__init__(deployment, owner)
        pipeline, _, view = owner.partition(":")
        self.keys = [f"{BOOKKEEPING_PREFIX}{pipeline}:{{{view}}}:{part}" for part in (*PARTS, "stamps")]
        self._home = key_slot(self.meta_key.encode())
        self._prefixes = [f"{prefix_of(owner)}{part}:" for part in PARTS]

    def keys_in(self, slot: int) -> Sequence[str]:
        tag = _tags()[slot]
        return [prefix + tag for prefix in self._prefixes]

    def slots(self) -> Sequence[int]:
        found = self._scanned_slots()
        return self._having(range(SLOTS), "meta", "rows") if found is None else sorted(found)

    def slots_with(self, part: str) -> Sequence[int]:
        found = self._scanned_slots()
        return self._having(range(SLOTS) if found is None else found, part)

    def slot_metas(self, slots: Collection[int] | None = None) -> dict[int, ViewMeta]:
        """The metas that exist in these slots, or in any."""
        if slots is None and (slots := self._scanned_slots()) is None:
            slots = range(SLOTS)
        commands = [(slot, ("HGETALL", self._prefixes[0] + _tags()[slot])) for slot in slots]
        answers = zip(slots, self.deployment.execute(commands, despite=["WRONGTYPE"]), strict=True)
        return {
            slot: ViewMeta(found if isinstance(found, dict) else dict(zip(found[::2], found[1::2], strict=True)))
            for slot, found in answers
            if found
        }

    def stamps(self, places: Sequence[tuple[int, int]] | None = None) -> dict[tuple[int, int], list[int]]:
        """The records that `scripts.record` has made for these slots and partitions, or for any."""
        if places is None:
            found: Iterable[tuple[bytes, bytes | None]] = (each[1:] for each in self._scan({self._home: self.keys[-1]}))
        else:
            fields = [b"%d:%d" % place for place in places]
            commands: list[Command] = [
                (self._home, ("HMGET", self.keys[-1], *page)) for page in chunked(fields, ITEMS_PER_CALL)
            ]
            pages = self.deployment.execute(commands, despite=["WRONGTYPE"])
            found = zip(fields, chain(*pages), strict=True) if all(pages) else ()
        records = (_RECORD.fullmatch(b"%b %b" % (field, value or b"")) for field, value in found)
        return {(int(each[1]), int(each[2])): list(map(int, each.groups()[2:])) for each in records if each}

    def open_slots(self, generation: str) -> Sequence[int]:
        return list(self.open(generation, self.slots()))

    def open(self, generation: str, slots: Collection[int]) -> dict[int, bytes]:
        """Brings slots to the generation, and returns their states. It returns none if the generation is gone."""
        meta = self.meta()
        if meta.generation_id != generation.encode() or not meta.generation(meta.definition):
            return {}
        flags = int(meta.is_redefining), int(meta.is_rekeyed)
        arguments: list[Argument] = [ANY_GENERATION, generation, epoch_of(meta), meta.definition, meta.state, *flags]
        answers = dict(zip(slots, self.run_in("open", [(slot, arguments) for slot in slots]), strict=True))
        if [b"ahead"] in answers.values():
            self.run("abandon", [generation])
            return {}
        self.run_pages("list_former", [slot for slot, answer in answers.items() if answer[1:]], generation)
        return {slot: state for slot, (state, *_) in answers.items()}

    def require(self, generation: str) -> ViewMeta:
        meta = self.meta()
        if meta.generation_id != generation.encode() or not meta.generation(meta.definition):
            unless_replaced(REPLACED)
        return meta

    def run(self, script: str, arguments: Sequence[Argument]) -> Any:
        command = ("EVALSHA", script_digest(script), len(self.keys), *self.keys, *arguments)
        return self.deployment.execute([(self._home, command)], script_source(script))[0]

    def run_in(self, script: str, calls: Sequence[Call]) -> list[Any]:
        start = ("EVALSHA", script_digest(script), len(PARTS))
        commands = [(slot, (*start, *self.keys_in(slot), *arguments)) for slot, arguments in calls]
        return self.deployment.execute(commands, script_source(script))

    def read_in(self, script: str, generation: str, calls: Sequence[Call]) -> list[Any]:
        answers = self.run_in(script, [(slot, [ANY_GENERATION, *arguments]) for slot, arguments in calls])
        self.require(generation)
        return answers

    def write_in(self, script: str, generation: str, calls: Sequence[Call]) -> list[Any]:
        self.open(generation, {slot for slot, _ in calls})
        self.require(generation)
        return super().write_in(script, generation, calls)

    def create(self, replaced: ViewMeta, fields: Mapping[str, Argument]) -> None:
        """A slot takes only a generation of a higher epoch than it has, so a worker that lags cannot take it back."""
        epoch = max(_now_ms(), *(epoch_of(meta) + 1 for meta in (replaced, *self.slot_metas().values())))
        self.run("create_home", [replaced.generation_id, "epoch", epoch, *chain.from_iterable(fields.items())])

    def lower_routes(self, generation: str, highest_version: int) -> None:
        routes = ((row, entry_from(text)) for _, row, text in self._scan({self._home: self.keys[PARTS.index("rows")]}))
        ahead = (row for row, route in routes if route and float(route.version) > highest_version)
        for rows in chunked(ahead, ITEMS_PER_CALL):
            unless_replaced(self.run("lower_versions", [generation, highest_version, *rows]))

    def held_rows(self, generation: str, slots: Collection[int]) -> Iterator[Sequence[Argument]]:
        """Yields the id, the version and the slot of each row that these slots have, or have deferred."""
        for part in ("deferred", "rows"):  # in the order in which a row passes through them

            def ask(cursors: Mapping[int, bytes], part: str = part) -> list[Any]:
                answers = self.run_in("held_rows", [(slot, [generation, at, part]) for slot, at in cursors.items()])
                return [(b"0", []) if answer == REPLACED else answer for answer in answers]

            for slot, page in self.deployment.pages({slot: slot for slot in slots}, ask):
                yield from ((row, version, slot) for row, version in page)

    def remove_view(self, adopted: Iterable[bytes] = ()) -> None:
        super().remove_view(adopted)
        self.deployment.execute([(self._home, ("UNLINK", *self.keys))])

    def sharers_of(self, layouts: Sequence[KeyLayout]) -> list[str]:
        return []  # release 0.1.0 ran on no sharded Redis

    def _routed_slots(self, row: bytes) -> Iterable[int]:
        command = ("HGET", self.keys[PARTS.index("rows")], row)
        [route] = self.deployment.execute([(self._home, command)], despite=["WRONGTYPE"])
        return [slot for slot in map(int, _ROUTED_SLOT.findall(route or b"")) if slot < SLOTS]

    def _meta_fields(self) -> dict[bytes, bytes]:
        return {field: value for _, field, value in self._scan({self._home: self.meta_key})}

    def _retire(self) -> Sequence[int]:
        epoch = max(_now_ms(), epoch_of(self.meta()) + 1)
        self.run("retire", [ANY_GENERATION, DESTROYED])
        slots = self.slots()
        self.run_in("retire", [(slot, [ANY_GENERATION, DESTROYED, "epoch", epoch]) for slot in slots])
        return slots

    def _unlink_adopted(self, keys: Sequence[bytes]) -> None:
        if self.meta().generation_id == DESTROYED.encode():
            self.deployment.delete(keys)

    def _having(self, slots: Collection[int], *parts: str) -> list[int]:
        tags, prefixes = _tags(), [self._prefixes[PARTS.index(part)] for part in parts]
        asked = [(slot, ("EXISTS", prefix + tags[slot])) for prefix in prefixes for slot in slots]
        return sorted({slot for (slot, _), exists in zip(asked, self.deployment.execute(asked), strict=True) if exists})

    def _scanned_slots(self) -> set[int] | None:
        """None if Redis has too many keys. It scans twice, since a key that is being moved may pass one scan by."""
        found: set[int] = set()
        for _ in range(2):
            pages = self.deployment.key_pages(f"{prefix_of(self.owner)}*")
            for page in islice(pages, _SMALL_REDIS_PAGES):
                found.update(key_slot(key) for key in page if b"{" in key)
            if next(pages, None) is not None:
                return None
        return found


def bookkeeping_of(deployment: RedisDeployment, owner: str) -> Bookkeeping:
    return (ShardedBookkeeping if deployment.is_sharded else Bookkeeping)(deployment, owner)


def views_with_bookkeeping(deployment: RedisDeployment, pipeline: str, sink: str) -> set[str]:
    start, parts = f"{BOOKKEEPING_PREFIX}{pipeline}:", "|".join(PARTS)
    spellings = [rf"{sink}:([^:]+):(?:{parts})"]
    if deployment.is_sharded:
        spellings = [rf"{spellings[0]}:\{{\d+\}}", rf"\{{{sink}:([^:]+)\}}:(?:{parts})"]
    keys = (key.decode(errors="replace").removeprefix(start) for key in deployment.keys_like(f"{start}*"))
    return {found[1] for key in keys for spelling in spellings if (found := re.fullmatch(spelling, key))}


def epoch_of(meta: ViewMeta) -> int:
    return max(meta.numbers(b"epoch"), default=0)


def _now_ms() -> int:
    return time.time_ns() // 1_000_000


@cache
def _tags() -> dict[int, str]:
    """A hash tag for each slot: the lowest number that hashes to it. Stored keys have these, so they are fixed."""
    tags: dict[int, str] = {}
    for number in count():
        if len(tags) == SLOTS:
            break
        if (slot := crc_hqx(b"%d" % number, 0) % SLOTS) not in tags:
            tags[slot] = f"{{{number}}}"
    return tags
