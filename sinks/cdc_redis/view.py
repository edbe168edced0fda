"""A view in Redis: the users' keys, and bookkeeping beside them. Generations take over in place."""

import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain

import msgspec

from cdc import (
    Batch,
    CdcError,
    Change,
    FatalError,
    Finding,
    Generation,
    Inspector,
    Origin,
    Rejection,
    Schema,
    TransientError,
    View,
)
from cdc.errors import has_errors
from cdc.retry import Interval
from cdc.stored import FORMAT
from cdc_redis.bookkeeping import (
    FILLING,
    LIVE,
    REPLAYING,
    Argument,
    Bookkeeping,
    KeyLayout,
    ViewMeta,
    require_present,
    sharers_of,
)
from cdc_redis.checks import TemplateGuard, check_view
from cdc_redis.client import redis_errors
from cdc_redis.contributions import UNUSABLE, Contributions, row_ids
from cdc_redis.inspector import AggregateInspector, RedisInspector
from cdc_redis.keyspace import ItemAddress, Keyspace, pages
from cdc_redis.removal import remove_view
from cdc_redis.settings import RedisViewSettings

NOTE_SECONDS = 600
CHANGES_A_CALL = 250  # Redis serves nobody else during a script
ADMITTED_SECONDS = 10  # views are checked all the time, and a look for obstacles may scan every key

_OCCUPIED = "Redis holds a key or member in its place that this view did not write. Delete that, or set `adopt: true`."


class RedisView(View):
    def __init__(
        self, books: Bookkeeping, settings: RedisViewSettings, siblings: Mapping[str, KeyLayout], reachable: bool = True
    ) -> None:
        self._books = books
        self._settings = settings
        self._siblings = siblings
        self._reachable = reachable
        self._contributions = Contributions(settings)
        self._admission = TemplateGuard(books, settings, siblings)
        self._next_look = Interval(ADMITTED_SECONDS)

    def check(self, schema: Schema) -> list[Finding]:
        findings = check_view(self._settings, schema, self._siblings)
        if self._reachable and self._next_look.due() and not has_errors(findings):
            with suppress(CdcError):  # the sink's check tells of it, and `create` looks again
                if obstacle := self._admission.obstacle(KeyLayout.of(self._settings, schema)):
                    self._next_look.expire()
                    findings.append(obstacle)
        return findings

    def generations(self) -> list[Generation]:
        generation = self._books.meta().generation(self._settings.definition)
        return [generation] if generation else []

    def create(self, origin: Origin, schema: Schema, known: Collection[Generation]) -> None:
        meta, layout = self._books.meta(), KeyLayout.of(self._settings, schema)
        last = meta.generation(self._settings.definition)
        if last and last.id not in {each.id for each in known}:
            return
        if obstacle := self._admission.claim(meta, layout):
            self._next_look.expire()
            raise FatalError(obstacle.problem, obstacle.remedy)
        fields: dict[str, Argument] = {
            "format": FORMAT,
            "generation": secrets.token_hex(4),
            "origin": msgspec.json.encode(origin),
            "definition": self._settings.definition,
            "layout": msgspec.json.encode(layout),
            "created_ms": time.time_ns() // 1_000_000,
            "state": REPLAYING if meta.generation_id or self._books.has_rows() else LIVE,
        }
        if fields["state"] == REPLAYING:
            fields |= _redefinition(meta, last, origin, layout, self._settings.definition)
        self._books.run("create", [meta.generation_id, *(part for pair in fields.items() for part in pair)])

    def apply(self, generation: Generation, batch: Batch) -> list[Rejection]:
        rejections: list[Rejection] = []
        sent: list[list[Change]] = []
        answers = self._books.run_each("apply", self._calls(generation, batch, sent, rejections))
        for answer in answers:
            require_present(answer)
        if b"unlisted" in answers:
            self._list_former(generation.id)
            return self.apply(generation, batch)
        if b"behind" in answers:
            raise TransientError("Redis has lost writes.", "They are applied again, from the offsets that it holds.")
        while not batch.changes and self._books.run("forget", []):  # or a quiet view would keep deleted rows' keys
            batch.require_fresh()
        refused = (changes[number] for changes, numbers in zip(sent, answers, strict=True) for number in numbers)
        return rejections + [Rejection(change, _OCCUPIED) for change in refused]

    def offsets(self, generation: Generation) -> Mapping[int, int]:
        meta = self._books.meta()
        return meta.offsets if meta.generation_id == generation.id.encode() else {}

    def served(self, keys: Sequence[bytes] | None = None) -> int | None:
        if keys is not None and self._books.meta().is_rekeyed:
            return None
        rows: Iterable[Argument] = self._books.rows() if keys is None else chain.from_iterable(map(row_ids, keys))
        return sum(self._books.run("served", page) for page in pages(rows))

    def activate(self, generation: Generation) -> None:
        self._list_former(generation.id)
        self._release(generation.id)  # so that new totals are whole before any is shown
        if self._books.run("advance", [generation.id, REPLAYING, FILLING]) == FILLING:
            self._release(generation.id)
            self._books.run_pages("sweep", generation.id, FILLING)
            if self._settings.form == "aggregate":
                self._publish_totals(generation.id)
            self._books.sweep_former(generation.id, FILLING)
            self._remove_strays(generation.id)
            self._books.run("advance", [generation.id, FILLING, LIVE])

    def destroy(self) -> None:
        layout = self._books.meta().layout
        if layout and self._settings.adopt and layout.key == self._settings.key:
            remove_view(self._books, adopted=self._places(layout).keys_of_no_other_view())
        else:
            remove_view(self._books)

    def inspect(self, generation: Generation, schema: Schema) -> Inspector:
        kind = AggregateInspector if self._settings.form == "aggregate" else RedisInspector
        return kind(self._books, self._settings, self._places(KeyLayout.of(self._settings, schema)), generation.id)

    def _calls(
        self, generation: Generation, batch: Batch, sent: list[list[Change]], rejections: list[Rejection]
    ) -> Iterator[list[Argument]]:
        """Each call moves the offset past its own changes, so the offset is right whichever of them are lost."""
        by_partition: dict[int, list[Change]] = defaultdict(list)
        for change in batch.changes:
            by_partition[change.partition].append(change)
        for partition, span in batch.spans.items():
            changes, start = by_partition[partition], span.start
            for first in range(0, len(changes) or 1, CHANGES_A_CALL):
                rest = first + CHANGES_A_CALL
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

    def _list_former(self, generation: str) -> None:
        meta = self._books.meta()
        if meta.is_unlisted:
            left = [each for each in meta.former_layouts if not (meta.layout and meta.layout.has_template_of(each))]
            self._books.run_pages("list", generation, *sharers_of(self._books, left))

    def _release(self, generation: str) -> None:
        if answer := self._books.run_pages("release", generation, int(self._settings.adopt)):
            note = f"{self._books.meta_key}:blocked"  # and not in the log, since a row's key is data
            with redis_errors(self._books.client):
                self._books.client.set(note, answer.partition(b" ")[2], ex=NOTE_SECONDS)
            raise FatalError(
                f"During the rebuild, someone else wrote a key under {self._settings.key} that a row needs.",
                f"`GET {note}` names the row. Delete that key, or set `adopt: true`.",
            )

    def _publish_totals(self, generation: str) -> None:
        self._books.recount(generation)
        places = self._places(KeyLayout(self._settings.key))
        places.mend(generation, (places.arguments(ItemAddress(key)) for key in self._books.groups()))

    def _remove_strays(self, generation: str) -> None:
        """Every row has been written by now, so whatever the bookkeeping does not list is someone else's."""
        # Without the columns' types, a key outside the template could be taken for a stray.
        if self._settings.adopt and (layout := self._books.meta().layout):
            places = self._places(layout)
            places.mend(generation, map(places.arguments, places.scan()))

    def _places(self, layout: KeyLayout) -> Keyspace:
        return Keyspace(self._books, self._settings, layout, self._siblings.values())


def _redefinition(
    meta: ViewMeta, last: Generation | None, origin: Origin, layout: KeyLayout, definition: bytes
) -> dict[str, Argument]:
    """The fields of a generation that replaces what another definition wrote. Empty if nothing has changed."""
    same_rows = (
        last is not None
        and _keying(last.origin) == _keying(origin)
        and (meta.layout or layout).row_key == layout.row_key
        and not meta.is_rekeyed
    )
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
