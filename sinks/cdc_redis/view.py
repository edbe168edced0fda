"""A view in Redis is the users' keys, with bookkeeping beside them. It is rebuilt in place."""

import secrets
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from cdc import CdcError, FatalError, Finding, Schema
from cdc.errors import has_errors
from cdc.retry import Interval
from cdc.rows import possible_key_texts
from cdc.sink import Batch, Generation, Inspector, Origin, Rejection, View
from cdc_redis.bookkeeping import ANY_GENERATION, Bookkeeping, calls_of
from cdc_redis.checks import check_settings, claim_template, template_conflict
from cdc_redis.contests import ContestMonitor
from cdc_redis.contributions import Argument
from cdc_redis.deployment import RedisDeployment
from cdc_redis.inspector import AggregateInspector, RedisInspector
from cdc_redis.keyspace import Keyspace
from cdc_redis.meta import BOOKKEEPING_FORMAT, LIVE, REPLAYING, KeyLayout, ViewMeta
from cdc_redis.settings import RedisViewSettings
from cdc_redis.sharded.bookkeeping import ShardedBookkeeping, bookkeeping_of
from cdc_redis.sharded.writer import ShardedWriter
from cdc_redis.switch import InPlaceSwitch
from cdc_redis.writer import SingleServerWriter

_CONFLICT_CHECK_SECONDS = 10  # views are checked all the time, and a look for conflicts may scan every key


class _ViewParts(NamedTuple):
    """What depends on whether Redis is sharded."""

    bookkeeping: Bookkeeping
    writer: SingleServerWriter | ShardedWriter
    contests: ContestMonitor


class RedisView(View):
    """One view: the keys under one template."""

    def __init__(
        self,
        deployment: RedisDeployment,
        owner: str,
        settings: RedisViewSettings,
        siblings: Mapping[str, KeyLayout],
        reachable: bool,
    ) -> None:
        self._deployment = deployment
        self._owner = owner
        self._settings = settings
        self._siblings = siblings
        self._reachable = reachable
        self._conflict_check = Interval(_CONFLICT_CHECK_SECONDS)
        self._parts: _ViewParts | None = None

    def apply(self, generation: Generation, batch: Batch) -> list[Rejection]:
        return self._connected().writer.apply(generation.id, batch)

    def offsets(self, generation: Generation) -> Mapping[int, int]:
        return self._connected().writer.offsets(generation.id)

    def problem(self, generation: Generation) -> FatalError | None:
        return self._connected().contests.problem(generation.id)

    def confirm(self, generation: Generation) -> None:
        _, writer, contests = self._connected()
        contests.require_settled(generation.id)
        if isinstance(writer, ShardedWriter):
            writer.require_no_lost_writes(generation.id)

    def check(self, schema: Schema) -> list[Finding]:
        findings = check_settings(self._settings, schema, self._siblings)
        if self._reachable and self._conflict_check.due() and not has_errors(findings):
            with suppress(CdcError):  # the sink's check reports it, and `create` looks again
                if conflict := template_conflict(self._keyspace(KeyLayout.of(self._settings, schema))):
                    self._conflict_check.expire()
                    findings.append(conflict)
        return findings

    def generations(self) -> list[Generation]:
        generation = self._bookkeeping.meta().generation(self._settings.definition)
        return [generation] if generation else []

    def create(self, origin: Origin, schema: Schema, known: Collection[Generation]) -> None:
        meta, layout = self._bookkeeping.meta(), KeyLayout.of(self._settings, schema)
        last = meta.generation(self._settings.definition)
        if last and last.id not in {each.id for each in known}:
            return
        if conflict := claim_template(self._keyspace(layout), meta):
            self._conflict_check.expire()
            raise FatalError(conflict.problem, conflict.remedy)
        fields: dict[str, Argument] = {
            "format": BOOKKEEPING_FORMAT,
            "generation": secrets.token_hex(4),
            "origin": msgspec.json.encode(origin),
            "definition": self._settings.definition,
            "layout": msgspec.json.encode(layout),
            "created_ms": time.time_ns() // 1_000_000,
            "state": REPLAYING if meta.generation_id or self._bookkeeping.has_rows() else LIVE,
        }
        if fields["state"] == REPLAYING:
            fields |= _redefinition(meta, last, origin, layout, self._settings.definition)
        self._bookkeeping.create(meta, fields)

    def count_visible(self, keys: Sequence[bytes] | None = None) -> int | None:
        bookkeeping = self._bookkeeping
        rows: Iterable[tuple[int, Argument]] = ((slot, row) for slot, row, _ in bookkeeping.scan("rows"))
        if keys is not None:
            if bookkeeping.meta().is_rekeyed:
                return None
            wanted = {text.encode() for key in keys for text in possible_key_texts(key)}
            if self._deployment.is_sharded:  # where only a scan tells a row's slot
                rows = ((slot, row) for slot, row in rows if row in wanted)
            else:
                rows = ((0, row) for row in wanted)
        return sum(sum(bookkeeping.run_in("served", calls)) for calls in calls_of(rows, ANY_GENERATION))

    def activate(self, generation: Generation) -> None:
        # Without the columns' types, a key outside the template could be mistaken for an extra one.
        layout = self._bookkeeping.meta().layout if self._settings.adopt else None
        InPlaceSwitch(self._bookkeeping, self._settings, generation.id).run(self._keyspace(layout) if layout else None)

    def destroy(self) -> None:
        layout = self._bookkeeping.meta().layout
        if layout and self._settings.adopt and layout.key == self._settings.key:
            self._bookkeeping.remove_view(adopted=self._keyspace(layout).keys_of_no_other_view())
        else:
            self._bookkeeping.remove_view()

    def inspect(self, generation: Generation, schema: Schema) -> Inspector:
        kind = AggregateInspector if self._settings.form == "aggregate" else RedisInspector
        return kind(self._keyspace(KeyLayout.of(self._settings, schema)), generation.id, schema)

    @property
    def _bookkeeping(self) -> Bookkeeping:
        return self._connected().bookkeeping

    def _connected(self) -> _ViewParts:
        """Not made sooner, since it takes a request to tell which kinds are needed."""
        if self._parts is None:
            bookkeeping = bookkeeping_of(self._deployment, self._owner)
            writer: SingleServerWriter | ShardedWriter
            if isinstance(bookkeeping, ShardedBookkeeping):
                writer = ShardedWriter(bookkeeping, self._settings)
            else:
                writer = SingleServerWriter(bookkeeping, self._settings)
            self._parts = _ViewParts(bookkeeping, writer, ContestMonitor(bookkeeping))
        return self._parts

    def _keyspace(self, layout: KeyLayout) -> Keyspace:
        return Keyspace(self._bookkeeping, self._settings, layout, self._siblings)


def _redefinition(
    meta: ViewMeta, last: Generation | None, origin: Origin, layout: KeyLayout, definition: bytes
) -> dict[str, Argument]:
    """The fields of a generation that replaces what another definition wrote. Empty if nothing has changed."""
    same_key = not meta.is_rekeyed and (meta.layout or layout).row_key == layout.row_key
    same_rows = last is not None and same_key and _keying(last.origin) == _keying(origin)
    if last and last.as_configured and same_rows and not meta.is_redefining:
        return {}
    fields: dict[str, Argument] = {
        "definition": "",  # which stops a worker of release 0.1.0, that knows nothing of `former`
        "next_definition": definition,
        "former_layouts": msgspec.json.encode(list({each.key: each for each in meta.layouts}.values())),
        "unlisted": 1,
    }
    return fields if same_rows else fields | {"rekeyed": 1}


def _keying(origin: Origin) -> object:
    """All that decides the rows' ids."""
    return origin.topic, origin.key_since, origin.reading and origin.reading.key
