"""A view in Elasticsearch: an alias over one index for each generation."""

import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, count
from typing import Any

import msgspec
from more_itertools import chunked
from msgspec.structs import replace

from cdc import Batch, FatalError, Finding, Generation, Inspector, Origin, Rejection, Schema, TransientError, View
from cdc.settings import did_you_mean
from cdc_elasticsearch import bulk, index_settings, mappings, overrides, refusals, tombstones
from cdc_elasticsearch.bulk import BulkAction, BulkOutcome, BulkResult
from cdc_elasticsearch.client import HttpRefusal, SearchClient, describe
from cdc_elasticsearch.documents import DocumentAddress, DocumentBuilder, possible_ids
from cdc_elasticsearch.forms import WouldBeTruncated
from cdc_elasticsearch.index_mapping import IndexMapping
from cdc_elasticsearch.indexes import META_KEY, IndexMeta, ViewIndex, ViewIndexes, refresh, write_alias
from cdc_elasticsearch.ingest import IngestPipeline
from cdc_elasticsearch.inspector import IndexInspector
from cdc_elasticsearch.settings import OWN_KEYS, IndexSettings
from cdc_elasticsearch.shards import shards_of

# JOINED: Applies a batch to an index, and leaves each row in one place at most.

CHANGES_A_REQUEST = 1000
REQUESTS_IN_FLIGHT = 4
_DELETES_A_REQUEST = 10_000


class IndexWriter:
    def __init__(self, client: SearchClient, documents: DocumentBuilder, pipeline: str | None) -> None:
        self._client = client
        self._documents = documents
        self._pipeline = pipeline
        self._routings: dict[str, list[str]] = {}
        self._mappings: dict[str, IndexMapping] = {}

    def write(self, generation: Generation, batch: Batch) -> list[Rejection]:
        """Versions make the order of the requests irrelevant. None is in flight once this has ended."""
        self._mappings.setdefault(generation.id, IndexMapping(self._client, generation.name))
        self._mappings[generation.id].add_large_integers(batch.changes)
        parts = [replace(batch, changes=changes) for changes in chunked(batch.changes, CHANGES_A_REQUEST)]
        if len(parts) == 1:
            return self._write_part(generation, batch)
        with ThreadPoolExecutor(REQUESTS_IN_FLIGHT) as threads:
            return [each for part in threads.map(partial(self._write_part, generation), parts) for each in part]

    def _write_part(self, generation: Generation, batch: Batch) -> list[Rejection]:
        mapping = self._mappings[generation.id]
        changes, writes, rejections = [], [], []
        for change in batch.changes:
            try:
                source = change.row and self._documents.source(change.schema, mapping.form(change.schema)(change.row))
            except WouldBeTruncated as why:
                rejections.append(Rejection(change, str(why)))
            else:
                changes.append(change)
                writes.append(BulkAction(self._documents.place(change), change.version, source))
        return rejections + self._send(generation, replace(batch, changes=changes), writes)

    def _send(self, generation: Generation, batch: Batch, writes: Sequence[BulkAction]) -> list[Rejection]:
        index = generation.name
        if self._pipeline:
            results = IngestPipeline(self._client, self._pipeline, index).write(writes, batch.require_fresh)
        else:
            results = bulk.send(self._client, index, writes, batch.require_fresh)
        # Only for speed: nearly every part is like this, and `_settle` would find nothing to do in it.
        if not self._documents.are_routed and len(results) == len(writes) and bulk.all_applied(index, results):
            return []
        return self._settle(generation, batch, writes, results)

    def _settle(
        self, generation: Generation, batch: Batch, writes: Sequence[BulkAction], results: Sequence[BulkResult]
    ) -> list[Rejection]:
        """Raises if the batch needs a second try. Deletes what rows that moved or were dropped have left behind."""
        client, index = self._client, generation.name
        rejections, deletes = [], []
        for change, write, result in zip(batch.changes, writes, results, strict=True):
            outcome = bulk.settle(client, index, result)
            if outcome is BulkOutcome.REJECTED:
                rejections.append(Rejection(change, describe(result.error)))
            elif self._documents.can_move(change.schema) and len(routings := self._one_routing_a_shard(generation)) > 1:
                # Each shard gets each version, as the row or as a delete, and so converges by itself. The row's
                # own shard has this version by now, and refuses the delete.
                deletes += [BulkAction(DocumentAddress(write.place.id, routing), write.version) for routing in routings]
            elif outcome is BulkOutcome.DROPPED:
                deletes.append(BulkAction(write.place, write.version))
        for some in chunked(deletes, _DELETES_A_REQUEST):
            bulk.delete(client, index, some, batch.require_fresh)
        return rejections

    def _one_routing_a_shard(self, generation: Generation) -> list[str]:
        if generation.id not in self._routings:
            unmet, routings = shards_of(self._client, generation.name), []
            for routing in map(str, count()):
                if met := unmet & shards_of(self._client, generation.name, routing=routing):
                    routings.append(routing)
                    unmet -= met
                if not unmet:
                    break
            self._routings[generation.id] = routings
        return self._routings[generation.id]


# JOINED: A view in Elasticsearch: an alias over one index a generation.

IDS_A_COUNT = 5000


def _whole_count(answer: dict[str, Any]) -> int:
    if answer["_shards"]["successful"] < answer["_shards"]["total"]:
        raise TransientError("Some shards of the live index could not be counted.")
    return int(answer["count"])


class ElasticsearchView(View):
    def __init__(self, client: SearchClient, alias: str, owner: str, settings: IndexSettings) -> None:
        self._client = client
        self._owner = owner
        self._settings = settings
        self._definition = settings.definition
        self._indexes = ViewIndexes(client, alias, owner)
        self._defaults = mappings.Defaults(client.dialect)
        self._documents = DocumentBuilder(settings.routing)
        self._writer = IndexWriter(client, self._documents, settings.pipeline)
        self._forgetful: dict[str, ViewIndex] = {}  # left so by a repair that was killed

    def check(self, schema: Schema) -> list[Finding]:
        names = [column.name for column in schema.usable_columns]
        if (routing := self._settings.routing) is None or routing in names or schema.open:
            return []
        return [Finding(f"`routing` names {routing}, which is no column.", did_you_mean(routing, names), ("routing",))]

    def generations(self) -> list[Generation]:
        indexes = self._indexes.all()
        self._forgetful = {index.name: index for index in indexes if index.gc_deletes == tombstones.FORGET_AT_ONCE}
        current = [index for index in indexes if index.written or (index.restored and self._is_read(index))]
        current = current or [index for index in indexes if index.restored]  # without their aliases
        return sorted((self._generation(index, indexes) for index in current), key=lambda each: not each.live)

    def previous(self) -> Generation | None:
        indexes = self._indexes.all()
        kept = [index for index in indexes if self._indexes.previous_alias in index.aliases]
        newest = max(kept, key=lambda index: (not index.restored, index.number), default=None)
        return self._generation(newest, indexes) if newest else None

    def create(self, origin: Origin, schema: Schema, known: Collection[Generation]) -> None:
        indexes = self._indexes.all()
        if {index.identity for index in indexes if index.written} - {generation.id for generation in known}:
            return
        # Two workers that get here together choose the same name, and one of them wins.
        name = self._indexes.next_name(indexes)
        meta = IndexMeta(self._owner, origin, self._definition, time.time_ns() // 1_000_000)
        root = self._defaults.root(schema.columns, dynamic=schema.open or self._settings.pipeline is not None)
        root["_meta"] = {META_KEY: msgspec.to_builtins(meta)}
        aliases = [write_alias(name)]
        if not any(map(self._is_read, indexes)):
            aliases.append(self._indexes.alias)  # the first is live at once
        body = {
            "aliases": {alias: {} for alias in aliases},
            "mappings": overrides.merge_root(root, self._settings.mappings),
        }
        self._indexes.delete_strays()
        self._make_index(name, body)
        self._indexes.fill_only(name, indexes)
        self._indexes.note_uuid(self._index(name))

    def reopen(self, generation: Generation) -> None:
        indexes = self._indexes.all()
        if generation.restored or all(index.identity != generation.id for index in indexes):
            raise FatalError(
                f"The index {generation.name} was deleted, or restored from a snapshot, and cannot be caught up.",
                "Run `cdc rebuild` with the settings that you want back.",
            )
        self._indexes.delete_strays()
        self._indexes.fill_only(generation.name, indexes)

    def follow(self, generation: Generation, schema: Schema) -> None:
        self._indexes.note_uuid(self._index(generation.name))
        fields = IndexMapping(self._client, generation.name).missing(schema)
        if fields and (refused := self._put(f"/{generation.name}/_mapping", {"properties": fields})):
            raise refusals.explained(self._client, self._owner, refused)

    def needs_rebuild(self, generation: Generation, schema: Schema) -> str | None:
        misfit = IndexMapping(self._client, generation.name).misfit(schema)
        return misfit and f"The index {generation.name} needs a rebuild: {misfit}."

    def apply(self, generation: Generation, batch: Batch) -> list[Rejection]:
        if not batch.changes:
            return []
        if generation.name in self._forgetful:
            tombstones.remember(self._client, self._forgetful[generation.name])
            del self._forgetful[generation.name]
        try:
            return self._writer.write(generation, batch)
        except bulk.IndexGone:
            self._indexes.delete_strays()
            raise

    def activate(self, generation: Generation) -> None:
        indexes = self._indexes.all()
        for index in indexes:
            if index.identity == generation.id and index.written and not self._generation(index, indexes).live:
                self.make_readable(generation)
                self._indexes.switch_to(index, indexes)

    def make_readable(self, generation: Generation) -> None:
        refresh(self._client, generation.name)

    def served(self, keys: Sequence[bytes] | None = None) -> int:
        if not any(map(self._is_read, self._indexes.all())):
            return 0
        ids = chunked(chain.from_iterable(map(possible_ids, keys or ())), IDS_A_COUNT)
        queries = [{"match_all": {}}] if keys is None else ({"ids": {"values": some}} for some in ids)
        answers = (self._client.request("POST", f"/{self._indexes.alias}/_count", {"query": each}) for each in queries)
        return sum(map(_whole_count, answers))

    def as_built(self, generation: Generation) -> tuple[View, Mapping[str, Any]]:
        definition = self._index(generation.name).meta.definition
        own = {name: definition[name] for name in OWN_KEYS if name in definition}
        settings = IndexSettings.model_construct(**own)
        shaping = {name: value for name, value in definition.items() if name not in own}
        return ElasticsearchView(self._client, self._indexes.alias, self._owner, settings), shaping

    def discard(self, generation: Generation) -> None:
        for index in self._indexes.all():
            if index.identity == generation.id and not self._is_read(index):
                self._indexes.discard(index)

    def inspect(self, generation: Generation, schema: Schema) -> Inspector:
        return IndexInspector(self._client, self._index(generation.name), self._documents, self._settings.pipeline)

    def destroy(self) -> None:
        self._indexes.destroy()

    def _is_read(self, index: ViewIndex) -> bool:
        return self._indexes.alias in index.aliases

    def _generation(self, index: ViewIndex, indexes: Collection[ViewIndex]) -> Generation:
        # A restore can bring the view's alias back on a second index. Ours must then be activated again.
        shares_alias = any(other.restored and self._is_read(other) for other in indexes)
        return Generation(
            index.identity,
            index.name,
            index.meta.origin,
            index.meta.created_ms,
            live=self._is_read(index) and (index.restored or not shares_alias),
            as_configured=index.meta.definition == self._definition,
            restored=index.restored,
        )

    def _index(self, name: str) -> ViewIndex:
        for index in self._indexes.all():
            if index.name == name:
                return index
        raise TransientError(f"The index {name} is gone.")

    def _make_index(self, name: str, body: dict[str, Any]) -> None:
        given, theirs = self._settings.settings, self._settings.mappings
        settings = index_settings.with_defaults(given)
        if mappings.has_vectors(theirs.get("properties", {})) or "dynamic_templates" in theirs:
            settings[index_settings.EXCLUDE_VECTORS] = False
        while refused := self._put(f"/{name}", body | {"settings": settings}):
            if (instead := index_settings.adapted(settings, given, refused.reason)) is None:
                raise refusals.explained(self._client, self._owner, refused)
            settings = instead

    def _put(self, path: str, body: dict[str, Any]) -> HttpRefusal | None:
        try:
            self._client.request("PUT", path, body, expect=(400,))
        except HttpRefusal as refused:
            if refused.kind == "index_closed_exception":
                raise self._client.failure(refused) from None
            if refused.kind != "resource_already_exists_exception":
                return refused
        return None
