"""A view in Redis is the users' keys, with bookkeeping beside them. This applies batches, and rebuilds it in place."""

import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import msgspec
from more_itertools import chunked

from cdc import CdcError, FatalError, Finding, Schema, TransientError
from cdc.errors import has_errors
from cdc.retry import Interval
from cdc.rows import possible_key_texts
from cdc.sink import Batch, Change, Generation, Inspector, Origin, Rejection, View
from cdc_redis import bookkeeping
from cdc_redis.bookkeeping import ANY_GENERATION, FILLING, LIVE, REPLAYING, Bookkeeping, KeyLayout, ViewMeta
from cdc_redis.checks import check_settings, claim_template, template_conflict
from cdc_redis.client import redis_errors
from cdc_redis.contributions import UNUSABLE, Argument
from cdc_redis.inspector import AggregateInspector, RedisInspector
from cdc_redis.keyspace import ItemAddress, Keyspace
from cdc_redis.settings import RedisViewSettings

_CHANGES_PER_CALL = 250  # Redis serves nobody else during a script
_CONFLICT_CHECK_SECONDS = 10  # views are checked all the time, and a look for conflicts may scan every key
_BLOCKED_NOTE_SECONDS = 600
_OCCUPIED = "Redis holds a key or member in its place that this view did not write. Delete that, or set `adopt: true`."


class RedisView(View):
    """One view: the keys under one template."""

    def __init__(
        self, own_keys: Bookkeeping, settings: RedisViewSettings, siblings: Mapping[str, KeyLayout], reachable: bool
    ) -> None:
        self._bookkeeping = own_keys
        self._settings = settings
        self._siblings = siblings
        self._reachable = reachable
        self._contributions = settings.contribution_builder()
        self._apply_script = own_keys.client.register_script(bookkeeping.script_source("apply"))
        self._conflict_check = Interval(_CONFLICT_CHECK_SECONDS)

    def apply(self, generation: Generation, batch: Batch) -> list[Rejection]:
        """Idempotent: `scripts.apply` in scripts/apply.lua skips a change unless it is newer than the row's entry."""
        rejections: list[Rejection] = []
        sent: list[list[Change]] = []
        with redis_errors(self._bookkeeping.client):
            calls = self._calls(generation, batch, sent, rejections)
            answers = list(map(bookkeeping.unless_replaced, self._send(calls)))
        if b"unlisted" in answers:
            self._list_former(generation.id)
            return self.apply(generation, batch)
        if b"behind" in answers:
            raise TransientError("Redis has lost writes.", "They are applied again, from the offsets that it holds.")
        # Or a quiet view would keep the keys of its deleted rows.
        while not batch.changes and self._bookkeeping.run("expire_tombstones", [ANY_GENERATION]):
            batch.require_fresh()
        refused = (changes[number] for changes, numbers in zip(sent, answers, strict=True) for number in numbers)
        return rejections + [Rejection(change, _OCCUPIED) for change in refused]

    def _calls(
        self, generation: Generation, batch: Batch, sent: list[list[Change]], rejections: list[Rejection]
    ) -> Iterator[list[Argument]]:
        """Each call moves the offset past its own changes, so the offset is right whichever of them are lost."""
        by_partition: dict[int, list[Change]] = defaultdict(list)
        for change in batch.changes:
            by_partition[change.partition].append(change)
        for partition, span in batch.spans.items():
            changes, start = by_partition[partition], span.start
            for first in range(0, len(changes) or 1, _CHANGES_PER_CALL):
                rest = first + _CHANGES_PER_CALL
                stop = changes[rest - 1].offset + 1 if rest < len(changes) else span.stop
                arguments: list[Argument] = [generation.id, partition, start, stop, int(self._settings.adopt)]
                sent.append(usable := [])
                for change in changes[first:rest]:
                    try:
                        arguments += self._contributions.arguments(change, generation.id)
                        usable.append(change)
                    except UNUSABLE as reason:
                        rejections.append(Rejection(change, str(reason)))
                batch.require_fresh()
                yield arguments
                start = stop

    def _send(self, calls: Iterator[Sequence[Argument]]) -> list[Any]:
        """Sends each call as soon as it is built, so that Redis works on one while the next is built."""
        script, keys, pool = self._apply_script, self._bookkeeping.keys, self._bookkeeping.client.connection_pool
        answers = [script(keys, first) for first in islice(calls, 1)]  # which loads the script, if need be
        connection: Any = pool.get_connection()
        sent = 0
        try:
            for arguments in calls:
                connection.send_command("EVALSHA", script.sha, len(keys), *keys, *arguments)
                sent += 1
            return answers + [connection.read_response() for _ in range(sent)]
        except BaseException:
            connection.disconnect()  # it may hold answers
            raise
        finally:
            pool.release(connection)

    def offsets(self, generation: Generation) -> Mapping[int, int]:
        meta = self._bookkeeping.meta()
        return meta.offsets() if meta.generation_id == generation.id.encode() else {}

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
            "format": bookkeeping.BOOKKEEPING_FORMAT,
            "generation": secrets.token_hex(4),
            "origin": msgspec.json.encode(origin),
            "definition": self._settings.definition,
            "layout": msgspec.json.encode(layout),
            "created_ms": time.time_ns() // 1_000_000,
            "state": REPLAYING if meta.generation_id or self._bookkeeping.has_rows() else LIVE,
        }
        if fields["state"] == REPLAYING:
            fields |= _redefinition(meta, last, origin, layout, self._settings.definition)
        self._bookkeeping.run("create", [meta.generation_id, *chain.from_iterable(fields.items())])

    def count_visible(self, keys: Sequence[bytes] | None = None) -> int | None:
        if keys is None:
            rows: Iterable[Argument] = (row for row, _ in self._bookkeeping.scan(self._bookkeeping.rows_key))
        elif self._bookkeeping.meta().is_rekeyed:
            return None
        else:
            rows = chain.from_iterable(map(possible_key_texts, keys))
        pages = chunked(rows, bookkeeping.ITEMS_PER_CALL)
        return sum(self._bookkeeping.run("served", [ANY_GENERATION, *page]) for page in pages)

    def activate(self, generation: Generation) -> None:
        self._list_former(generation.id)
        self._apply_deferred(generation.id)  # so that new totals are whole before any is shown
        if self._bookkeeping.run("advance", [generation.id, REPLAYING, FILLING]) != FILLING:
            return
        self._apply_deferred(generation.id)
        self._bookkeeping.run_pages("sweep", generation.id, FILLING)
        if self._settings.form == "aggregate":
            self._bookkeeping.recount(generation.id)
            groups = (ItemAddress(key) for key, _ in self._bookkeeping.scan(self._bookkeeping.totals_key))
            self._keyspace(KeyLayout(self._settings.key)).repair(generation.id, groups)  # which publishes their totals
        self._bookkeeping.sweep_former(generation.id, FILLING)
        # Every row has been written by now, so whatever the bookkeeping does not list is extra. But without the
        # columns' types, a key outside the template could be mistaken for an extra one.
        if self._settings.adopt and (layout := self._bookkeeping.meta().layout):
            keyspace = self._keyspace(layout)
            keyspace.repair(generation.id, keyspace.scan())
        self._bookkeeping.run("advance", [generation.id, FILLING, LIVE])

    def destroy(self) -> None:
        layout = self._bookkeeping.meta().layout
        if layout and self._settings.adopt and layout.key == self._settings.key:
            self._bookkeeping.remove_view(adopted=self._keyspace(layout).keys_of_no_other_view())
        else:
            self._bookkeeping.remove_view()

    def inspect(self, generation: Generation, schema: Schema) -> Inspector:
        kind = AggregateInspector if self._settings.form == "aggregate" else RedisInspector
        return kind(self._keyspace(KeyLayout.of(self._settings, schema)), generation.id)

    def _list_former(self, generation: str) -> None:
        if (meta := self._bookkeeping.meta()).must_list_former:
            left = [each for each in meta.former_layouts if not (meta.layout and meta.layout.has_template_of(each))]
            self._bookkeeping.run_pages("list_former", generation, *self._bookkeeping.sharers_of(left))

    def _apply_deferred(self, generation: str) -> None:
        if answer := self._bookkeeping.run_pages("apply_deferred", generation, int(self._settings.adopt)):
            note = f"{self._bookkeeping.meta_key}:blocked"  # and not in our logs, since a row's key is data
            with redis_errors(self._bookkeeping.client):
                self._bookkeeping.client.set(note, answer.partition(b" ")[2], ex=_BLOCKED_NOTE_SECONDS)
            raise FatalError(
                f"During the rebuild, someone else wrote a key under {self._settings.key} that a row needs.",
                f"`GET {note}` names the row. Delete that key, or set `adopt: true`.",
            )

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
