"""A view in Redis: the users' keys, and bookkeeping beside them. Generations take over in place."""

import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import chain

import msgspec

from cdc import Batch, Change, Finding, Generation, Inspector, Origin, Rejection, Schema, TransientError, View
from cdc.stored import FORMAT
from cdc_redis.bookkeeping import Argument, Bookkeeping, require_present
from cdc_redis.checks import check_view
from cdc_redis.client import redis_errors
from cdc_redis.contributions import UNUSABLE, Contributions
from cdc_redis.inspector import AggregateInspector, RedisInspector
from cdc_redis.layout import Layout
from cdc_redis.places import Place, Places, pages
from cdc_redis.settings import RedisViewSettings

CHANGES_A_CALL = 250  # Redis serves nobody else during a script

# A generation either clears the one before it away, or is replayed over it. Then it is filling, and at last live.
CLEARING, REPLAYING, FILLING, LIVE = b"clearing", b"replaying", b"filling", b"live"


class RedisView(View):
    def __init__(self, books: Bookkeeping, settings: RedisViewSettings, siblings: Mapping[str, Layout]) -> None:
        self._books = books
        self._client = books.client
        self._settings = settings
        self._siblings = siblings
        self._contributions = Contributions(settings)

    def check(self, schema: Schema) -> list[Finding]:
        return check_view(self._settings, schema, self._siblings)

    def generations(self) -> list[Generation]:
        generation = self._generation(self._books.meta())
        return [generation] if generation else []

    def create(self, origin: Origin, schema: Schema, known: Collection[Generation]) -> None:
        meta = self._books.meta()
        if (former := self._generation(meta)) is None:
            state = CLEARING if meta or self._books.has_rows() else LIVE
        elif former.id not in {each.id for each in known}:
            return
        else:
            # Under another key or template, one row's old key can be another's new one: sweeping last would hit it.
            same_keys = former.as_configured and _keying(former.origin) == _keying(origin)
            state = REPLAYING if same_keys and meta[b"state"] != CLEARING else CLEARING
        fields: dict[str, Argument] = {
            "format": FORMAT,
            "generation": secrets.token_hex(4),
            "origin": msgspec.json.encode(origin),
            "definition": self._settings.definition,
            "layout": msgspec.json.encode(Layout.of(self._settings, schema)),
            "created_ms": time.time_ns() // 1_000_000,
            "state": state,
        }
        # A generation that was still clearing has written nothing, so the keys are those of the one before it.
        former_layout = meta.get(b"former_layout" if meta.get(b"state") == CLEARING else b"layout")
        if state == CLEARING and former_layout:
            fields["former_layout"] = former_layout
        self._books.run("create", [meta.get(b"generation", b""), *(part for pair in fields.items() for part in pair)])

    def apply(self, generation: Generation, batch: Batch) -> list[Rejection]:
        rejections: list[Rejection] = []
        answers = set(self._books.run_each("apply", self._calls(generation, batch, rejections)))
        for answer in answers:
            require_present(answer)
        if CLEARING in answers:
            self._clear(generation.id)
            return self.apply(generation, batch)
        if b"behind" in answers:
            raise TransientError("Redis has lost writes.", "They are applied again, from the offsets that it holds.")
        return rejections

    def offsets(self, generation: Generation) -> Mapping[int, int]:
        meta = self._books.meta()
        if meta.get(b"generation") != generation.id.encode():
            return {}
        pairs = ((field.removeprefix(b"offset:"), value) for field, value in meta.items())
        return {int(partition): int(offset) for partition, offset in pairs if partition.isdigit() and offset.isdigit()}

    def activate(self, generation: Generation) -> None:
        self._clear(generation.id)
        if self._books.run("advance", [generation.id, REPLAYING, FILLING]) == FILLING:
            self._books.run_pages("release", generation.id)
            self._books.run_pages("sweep", generation.id, FILLING)
            self._remove_strays(generation.id)
            self._books.run("advance", [generation.id, FILLING, LIVE])

    def destroy(self) -> None:
        self._books.run("retire", ["destroyed"])
        self._books.run_pages("sweep", "destroyed", CLEARING)
        with redis_errors(self._client):
            self._client.unlink(*self._books.keys)

    def inspect(self, generation: Generation, schema: Schema) -> Inspector:
        kind = AggregateInspector if self._settings.form == "aggregate" else RedisInspector
        return kind(self._books, self._settings, self._places(Layout.of(self._settings, schema)), generation.id)

    def _generation(self, meta: Mapping[bytes, bytes]) -> Generation | None:
        """None also if the meta is garbled, so that a new generation replaces it."""
        try:
            name, origin = meta[b"generation"].decode(), msgspec.json.decode(meta[b"origin"], type=Origin)
            state, as_configured = meta[b"state"], meta[b"definition"] == self._settings.definition
            if int(meta[b"format"]) != FORMAT or state not in (CLEARING, REPLAYING, FILLING, LIVE):
                return None
            return Generation(name, name, origin, int(meta[b"created_ms"]), state == LIVE, as_configured)
        except (KeyError, ValueError, msgspec.DecodeError):
            return None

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
                        arguments += self._contributions.arguments(change, generation.id)
                    except UNUSABLE as reason:
                        rejections.append(Rejection(change, str(reason)))
                batch.require_fresh()
                yield arguments
                start = stop

    def _clear(self, generation: str) -> None:
        self._books.run_pages("sweep", generation, CLEARING)
        meta = self._books.meta()
        if meta.get(b"state") == CLEARING and (former := Layout.stored(meta.get(b"former_layout"))):
            for keys in pages(self._places(former).keys_of_no_other_view()):  # that the bookkeeping had lost
                self._books.run("discard", [generation, *keys])
        self._books.run("advance", [generation, CLEARING, FILLING])

    def _remove_strays(self, generation: str) -> None:
        """Every row has been written by now, so whatever the bookkeeping does not list was put there by hand."""
        if not (layout := Layout.stored(self._books.meta().get(b"layout"))):
            return  # without the columns' types, an application's key could be taken for ours
        places = self._places(layout)
        found = places.scan()
        if self._settings.form == "aggregate":
            self._books.recount(generation)
            found = chain(found, map(Place, self._books.groups()))
        places.mend(generation, map(places.arguments, found))

    def _places(self, layout: Layout) -> Places:
        return Places(self._books, self._settings, layout, self._siblings.values())


def _keying(origin: Origin) -> object:
    """All that decides the rows' ids."""
    return origin.topic, origin.key_since, origin.reading and origin.reading.key
