"""A view in Redis: the users' keys, and bookkeeping beside them. Generations take over in place."""

import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from importlib.resources import files
from typing import cast

import msgspec
import redis
from redis.commands.core import Script

from cdc import Batch, Change, Finding, Generation, Origin, Rejection, Schema, TransientError, View
from cdc.config.settings import suggest
from cdc.stored import FORMAT, require_format
from cdc_redis.client import redis_errors
from cdc_redis.contributions import BOOKKEEPING_PREFIX, Argument, Contributions, Unusable
from cdc_redis.settings import RedisViewSettings
from cdc_redis.template import Template

CHANGES_A_CALL = 250  # Redis serves nobody else during a script

# A generation is live, or is filled over the one before, or must first clear that one away.
LIVE, FILLING, CLEARING = "live", "filling", "clearing"


class RedisView(View):
    def __init__(self, client: redis.Redis, owner: str, settings: RedisViewSettings) -> None:
        self._client = client
        self._settings = settings
        self._definition = msgspec.json.encode({"as": settings.form, "key": settings.key})
        self._keys = [f"{BOOKKEEPING_PREFIX}{owner}:{part}" for part in ("meta", "rows", "deleted")]
        self._apply, self._create = self._script("apply"), self._script("create")
        # These free memory, so they must run when there is none.
        self._sweep, self._retire = (self._script(name, " flags=allow-oom") for name in ("sweep", "retire"))
        self._contributions: dict[int, tuple[Schema, Contributions]] = {}

    def check(self, schema: Schema) -> list[Finding]:
        names = [column.name for column in schema.columns]
        templated = Template(self._settings.key).columns
        if unknown := [name for name in templated if name not in names]:
            return [Finding(f"The rows have no column '{unknown[0]}'.", suggest(unknown[0], names), ("key",))]
        if absent := [name for name in schema.key if name not in templated]:
            problem = f"The key must hold the rows' whole key ({', '.join(schema.key)}), or two rows would share it."
            return [Finding(problem, f"Add {{{absent[0]}}} to it.", ("key",))]
        return []

    def generations(self) -> list[Generation]:
        if not (meta := self._meta()):
            return []
        generation = meta[b"generation"].decode()
        origin = msgspec.json.decode(meta[b"origin"], type=Origin)
        live, as_configured = meta[b"state"].decode() == LIVE, meta[b"definition"] == self._definition
        return [Generation(generation, generation, origin, int(meta[b"created_ms"]), live, as_configured)]

    def create(self, origin: Origin, schema: Schema, known: Collection[Generation]) -> None:
        former = next(iter(known), None)
        with redis_errors(self._client):
            if former is None:
                state = CLEARING if self._client.exists(self._keys[1]) else LIVE
            else:
                # Under another key or template, one row's old key can be another's new one: sweeping last would hit it.
                was = former.origin
                same_keys = former.as_configured and (was.topic, was.key_since) == (origin.topic, origin.key_since)
                state = FILLING if same_keys and self._meta().get(b"state") != CLEARING.encode() else CLEARING
            meta: dict[str, Argument] = {
                "format": FORMAT,
                "generation": secrets.token_hex(4),
                "origin": msgspec.json.encode(origin),
                "definition": self._definition,
                "created_ms": time.time_ns() // 1_000_000,
                "state": state,
            }
            self._create(self._keys, [former.id if former else "", *(part for pair in meta.items() for part in pair)])

    def apply(self, generation: Generation, batch: Batch) -> list[Rejection]:
        rejections: list[Rejection] = []
        with redis_errors(self._client), self._client.pipeline(transaction=False) as calls:
            for arguments in self._calls(generation, batch, rejections):
                self._apply(self._keys, arguments, calls)
            batch.require_fresh()
            answers = set(calls.execute())
        if b"replaced" in answers:
            raise TransientError("Redis no longer holds this generation: it was flushed, or rebuilt.")
        if b"clearing" in answers:
            self._sweep_all(generation.id, CLEARING, FILLING)
            return self.apply(generation, batch)
        if b"behind" in answers:
            raise TransientError("Redis has lost writes.", "They are applied again, from the offsets that it holds.")
        return rejections

    def offsets(self, generation: Generation) -> Mapping[int, int]:
        meta = self._meta()
        if meta.get(b"generation") != generation.id.encode():
            return {}
        return {int(field[7:]): int(value) for field, value in meta.items() if field.startswith(b"offset:")}

    def activate(self, generation: Generation) -> None:
        self._sweep_all(generation.id, CLEARING, FILLING)
        self._sweep_all(generation.id, FILLING, LIVE)

    def destroy(self) -> None:
        with redis_errors(self._client):
            self._retire(self._keys, ["destroyed", FILLING])
            self._sweep_all("destroyed", FILLING, LIVE)
            self._client.unlink(*self._keys)

    def _calls(self, generation: Generation, batch: Batch, rejections: list[Rejection]) -> Iterator[list[Argument]]:
        """Each call moves the offset past its own changes, so the offset is right whichever of them are lost."""
        by_partition: dict[int, list[Change]] = defaultdict(list)
        for change in batch.changes:
            by_partition[change.partition].append(change)
        for partition, span in batch.spans.items():
            changes, start = by_partition[partition], span.start
            for first in range(0, len(changes) or 1, CHANGES_A_CALL):
                rest = first + CHANGES_A_CALL
                stop = changes[rest - 1].offset + 1 if rest < len(changes) else span.stop
                arguments: list[Argument] = [generation.id, partition, start, stop]
                for change in changes[first:rest]:
                    try:
                        arguments += self._contributions_of(change.schema).arguments(change, generation.id)
                    except (Unusable, UnicodeError, msgspec.DecodeError, RecursionError) as reason:
                        rejections.append(Rejection(change, str(reason)))
                yield arguments
                start = stop

    def _contributions_of(self, schema: Schema) -> Contributions:
        known = self._contributions.get(schema.id)
        if known is None or known[0] is not schema:
            known = self._contributions[schema.id] = (schema, Contributions(self._settings, schema))
        return known[1]

    def _sweep_all(self, generation: str, state: str, then: str) -> None:
        cursor = b"0"
        with redis_errors(self._client):
            while (cursor := self._sweep(self._keys, [generation, cursor, state, then])) != b"0":
                pass

    def _meta(self) -> dict[bytes, bytes]:
        with redis_errors(self._client):
            meta = cast(dict[bytes, bytes], self._client.hgetall(self._keys[0]))
        if b"format" not in meta:
            return {}
        require_format(int(meta[b"format"]), f"The key {self._keys[0]}")
        return meta

    def _script(self, name: str, flags: str = "") -> Script:
        parts = (files(__package__).joinpath(f"{part}.lua").read_text() for part in ("bookkeeping", name))
        # The first line makes Redis refuse the whole script, and not a write within it, when it is out of memory.
        return self._client.register_script(f"#!lua{flags}\n" + "".join(parts))
