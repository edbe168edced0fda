"""A view in Elasticsearch is an alias over one index for each generation. This applies batches, and switches it."""

import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import chain
from typing import Any, TypeVar

import msgspec
from more_itertools import chunked

from cdc import FatalError, Finding, Schema, TransientError
from cdc.rows import possible_key_texts
from cdc.settings import did_you_mean
from cdc.sink import Batch, Change, Generation, Inspector, Origin, Rejection, View
from cdc_elasticsearch.client import BulkAction, BulkOutcome, DocumentAddress, IndexGone, SearchClient, describe
from cdc_elasticsearch.documents import DocumentBuilder, WouldBeTruncated, document_id
from cdc_elasticsearch.embeddings.loading import SinkModels
from cdc_elasticsearch.embeddings.settings import VectorSettings
from cdc_elasticsearch.index_mapping import IndexMapping
from cdc_elasticsearch.indexes import IndexMeta, ViewIndex, ViewIndexes, refresh, restore_gc_deletes, routing_per_shard
from cdc_elasticsearch.ingest import IngestPipeline
from cdc_elasticsearch.inspector import IndexInspector
from cdc_elasticsearch.mappings import META_KEY, default_root, merge_root
from cdc_elasticsearch.settings import INDEX_KEYS, IndexSettings
from cdc_elasticsearch.vectors import EmbeddedPart, VectorField, ViewVectors, vector_findings

T = TypeVar("T")

_CHANGES_PER_REQUEST = 1000
_REQUESTS_IN_FLIGHT = 4
_DELETES_PER_REQUEST = 10_000
_IDS_PER_COUNT = 5000


def request_size(changes: int) -> int:
    """Splits a large batch evenly, so that a slow server is not left with one last request while the others idle."""
    rounds = math.ceil(changes / (_CHANGES_PER_REQUEST * _REQUESTS_IN_FLIGHT))
    return math.ceil(changes / (rounds * _REQUESTS_IN_FLIGHT))


def _encoded(changes: Iterable[Change], encode: Callable[[Change], T]) -> tuple[list[Change], list[T], list[Rejection]]:
    """The changes that can be sent, what `encode` makes of each, and the others."""
    usable, encoded, rejections = [], [], []
    for change in changes:
        try:
            encoded.append(encode(change))
            usable.append(change)
        except WouldBeTruncated as reason:
            rejections.append(Rejection(change, str(reason)))
    return usable, encoded, rejections


class IndexWriter:
    """Applies batches to one index, and leaves each row in one shard at most.

    Writes are idempotent, and their order does not matter, because each carries its change's version. The index
    refuses one that is not newer than the document, or than its delete for as long as `index.gc_deletes`.
    """

    def __init__(self, client: SearchClient, index: str, settings: IndexSettings) -> None:
        self._client = client
        self._index = index
        self._documents = DocumentBuilder(client, index, settings.routing)
        self._pipeline = IngestPipeline(client, settings.pipeline, index) if settings.pipeline else None
        self._routing_per_shard = cache(partial(routing_per_shard, client, index))

    def write(self, batch: Batch) -> list[Rejection]:
        """No request is in flight once this has ended."""
        self._documents.prepare_mapping(batch.changes)
        if len(batch.changes) <= _CHANGES_PER_REQUEST:
            return self._write(batch, batch.changes)
        with ThreadPoolExecutor(_REQUESTS_IN_FLIGHT) as threads:
            parts = chunked(batch.changes, request_size(len(batch.changes)))
            return list(chain.from_iterable(threads.map(partial(self._write, batch), parts)))

    def write_parts(self, batch: Batch, parts: Iterable[EmbeddedPart]) -> list[Rejection]:
        """Like `write`. Each part is written while the model works on the next."""
        self._documents.prepare_mapping(batch.changes)
        rejections, writing = [], None
        with ThreadPoolExecutor(1) as thread:
            for part in parts:
                rejections += [*part.rejections, *(writing.result() if writing else ())]
                writing = thread.submit(self._write, batch, part.changes, part.fields)
        return rejections + (writing.result() if writing else [])

    def id_of(self, change: Change) -> str:
        return self._documents.address(change).id

    def _write(
        self, batch: Batch, changes: Sequence[Change], vectors: Mapping[bytes, Mapping[str, bytes]] | None = None
    ) -> list[Rejection]:
        client, index, documents = self._client, self._index, self._documents
        fields = vectors or {}
        if self._pipeline or fields:
            sent, actions, rejections = _encoded(changes, lambda each: documents.action(each, fields.get(each.key)))
            send = self._pipeline.write if self._pipeline else partial(client.bulk, index)
            results = send(actions, batch.require_fresh)
        else:
            sent, lines, rejections = _encoded(changes, documents.lines)
            results = client.bulk_lines(index, lines, batch.require_fresh)
        # Only for speed: nearly every request is like this, and the rest would find nothing to do.
        applied = [each for each in results if each.error is None and each.index == index and each.result != "noop"]
        if len(applied) == len(results) == len(sent) and documents.routing is None:
            return rejections

        deletes = []  # of the documents that rows left behind when they moved to another shard, or were dropped
        for change, result in zip(sent, results, strict=True):
            outcome = client.final_outcome(index, result)
            if outcome is BulkOutcome.REJECTED:
                rejections.append(Rejection(change, describe(result.error)))
            elif documents.can_move(change.schema) and len(self._routing_per_shard()) > 1:
                # Each shard gets each version, as the row or as a delete, and so converges by itself. The row's
                # own shard has this version by now, and refuses the delete.
                own_id = self.id_of(change)
                everywhere = (DocumentAddress(own_id, routing) for routing in self._routing_per_shard())
                deletes += [BulkAction(address, change.version) for address in everywhere]
            elif outcome is BulkOutcome.DROPPED:
                deletes.append(BulkAction(documents.address(change), change.version))
        for some in chunked(deletes, _DELETES_PER_REQUEST):
            client.bulk_delete(index, some, batch.require_fresh)
        return rejections


class ElasticsearchView(View):
    """One view: the alias that applications search, and the indexes behind it."""

    def __init__(
        self, client: SearchClient, alias: str, owner: str, settings: IndexSettings, models: SinkModels
    ) -> None:
        self.has_costly_writes = bool(settings.vectors)
        self._client = client
        self._settings = settings
        self._definition = settings.definition
        self._indexes = ViewIndexes(client, alias, owner)
        self._models = models
        self._vectors = ViewVectors(client, self._indexes, settings.vectors, models)
        self._writers: dict[str, IndexWriter] = {}  # by generation
        self._dropping_tombstones: dict[str, ViewIndex] = {}  # left so by a repair that was killed

    def apply(self, generation: Generation, batch: Batch) -> list[Rejection]:
        if not batch.changes:
            return []
        if generation.name in self._dropping_tombstones:
            restore_gc_deletes(self._client, self._dropping_tombstones[generation.name])
            del self._dropping_tombstones[generation.name]
        try:
            if generation.id not in self._writers:
                self._writers[generation.id] = IndexWriter(self._client, generation.name, self._settings)
            writer = self._writers[generation.id]
            if self._settings.vectors:
                return writer.write_parts(batch, self._vectors.embedded(generation.name, batch, writer.id_of))
            return writer.write(batch)
        except IndexGone:
            self._indexes.delete_accidental_indexes()
            raise

    def check(self, schema: Schema) -> list[Finding]:
        names = [column.name for column in schema.usable_columns]
        findings = list(vector_findings(self._settings.vectors, schema))
        if (routing := self._settings.routing) is not None and routing not in names and not schema.open:
            problem = f"`routing` names {routing}, which is no column."
            findings.append(Finding(problem, did_you_mean(routing, names), ("routing",)))
        return findings

    def try_out(self, schema: Schema, changes: Sequence[Change]) -> list[Rejection]:
        settings = self._settings
        if not (settings.mappings or settings.settings or settings.pipeline or settings.vectors or schema.open):
            return []  # the default mappings refuse nothing
        batch = Batch.out_of_turn(changes, math.inf)
        vectors, part = self._vectors.trial(batch.changes)
        with self._indexes.trial(merge_root(self._default_root(schema, vectors), settings.mappings), settings) as index:
            return IndexWriter(self._client, index, settings).write_parts(batch, [part])

    def generations(self) -> list[Generation]:
        indexes = self._indexes.all()
        self._dropping_tombstones = {index.name: index for index in indexes if index.drops_tombstones}
        current = [index for index in indexes if index.writable or (index.restored and index.searched)]
        current = current or [index for index in indexes if index.restored]  # without their aliases
        return sorted((self._generation(index, indexes) for index in current), key=lambda each: not each.live)

    def previous(self) -> Generation | None:
        indexes = self._indexes.all()
        kept = [index for index in indexes if self._indexes.previous_alias in index.aliases]
        newest = max(kept, key=lambda index: (not index.restored, index.number), default=None)
        return self._generation(newest, indexes) if newest else None

    def create(self, origin: Origin, schema: Schema, known: Collection[Generation]) -> None:
        indexes = self._indexes.all()
        if {index.identity for index in indexes if index.writable} - {generation.id for generation in known}:
            return
        vectors = self._vectors.fields_for_new_index(indexes)
        models = {each.name: each.model for each in vectors}
        meta = IndexMeta(self._indexes.owner, origin, self._definition, time.time_ns() // 1_000_000, models=models)
        root = self._default_root(schema, vectors)
        root["_meta"] = {META_KEY: msgspec.to_builtins(meta)}
        self._indexes.create(indexes, merge_root(root, self._settings.mappings), self._settings)

    def reopen(self, generation: Generation) -> None:
        indexes = self._indexes.all()
        if generation.restored or all(index.identity != generation.id for index in indexes):
            raise FatalError(
                f"The index {generation.name} was deleted, or restored from a snapshot, and cannot be caught up.",
                "Run `cdc rebuild` with the settings that you want back.",
            )
        self._indexes.delete_accidental_indexes()
        self._indexes.fill_only(generation.name, indexes)

    def follow(self, generation: Generation, schema: Schema) -> None:
        self._indexes.record_uuid(generation.name)
        if fields := IndexMapping(self._client, generation.name).missing(schema):
            self._indexes.add_fields(generation.name, fields)

    def needs_rebuild(self, generation: Generation, schema: Schema) -> str | None:
        mapping = IndexMapping(self._client, generation.name)
        reason = mapping.rebuild_reason(schema)
        if any(each.choice.is_folder for each in self._settings.vectors.values()):
            reason = reason or self._vectors.rebuild_reason(self._indexes.get(generation.name))
        for path in schema.null_since(generation.created_ms):
            if self._settings.pipeline or mapping.may_show_null(path, schema):
                reason = reason or f"its documents were written before {'.'.join(path)} came or went, whose NULL shows"
        return reason and f"The index {generation.name} needs a rebuild: {reason}."

    def activate(self, generation: Generation) -> None:
        indexes = self._indexes.all()
        for index in indexes:
            if index.identity == generation.id and index.writable and not self._generation(index, indexes).live:
                self.make_readable(generation)
                self._indexes.switch_to(index, indexes)

    def make_readable(self, generation: Generation) -> None:
        refresh(self._client, generation.name)

    def count_visible(self, keys: Sequence[bytes] | None = None) -> int:
        if not any(index.searched for index in self._indexes.all()):
            return 0
        if keys is None:
            return self._count({"match_all": {}})
        ids = (document_id(text) for key in keys for text in possible_key_texts(key))
        return sum(self._count({"ids": {"values": some}}) for some in chunked(ids, _IDS_PER_COUNT))

    def with_stored_settings(self, generation: Generation) -> tuple[View, Mapping[str, Any]]:
        shaping = dict(self._indexes.get(generation.name).meta.definition)
        given = {name: shaping.pop(name) for name in INDEX_KEYS if name in shaping}
        vectors = {name: VectorSettings(**each) for name, each in shaping.pop("vectors", {}).items()}
        settings, indexes = IndexSettings.model_construct(**given, vectors=vectors), self._indexes
        return ElasticsearchView(self._client, indexes.alias, indexes.owner, settings, self._models), shaping

    def discard(self, generation: Generation) -> None:
        for index in self._indexes.all():
            if index.identity == generation.id and not index.searched:
                self._indexes.discard(index)

    def inspect(self, generation: Generation, schema: Schema) -> Inspector:
        return IndexInspector(self._client, self._indexes.get(generation.name), self._settings)

    def destroy(self) -> None:
        self._indexes.destroy()

    def _default_root(self, schema: Schema, vectors: Iterable[VectorField]) -> dict[str, Any]:
        product = self._client.product
        root = default_root(schema.columns, product, schema.open or self._settings.pipeline is not None)
        root["properties"] |= {each.name: each.mapping(product) for each in vectors}
        return root

    def _count(self, query: Mapping[str, Any]) -> int:
        answer = self._client.request("POST", f"/{self._indexes.alias}/_count", {"query": query})
        if answer["_shards"]["successful"] < answer["_shards"]["total"]:
            raise TransientError("Some shards of the live index could not be counted.")
        return int(answer["count"])

    def _generation(self, index: ViewIndex, indexes: Collection[ViewIndex]) -> Generation:
        # A restore can bring the view's alias back on a second index. Ours must then be activated again.
        shares_alias = any(other.restored and other.searched for other in indexes)
        return Generation(
            index.identity,
            index.name,
            index.meta.origin,
            index.meta.created_ms,
            live=index.searched and (index.restored or not shares_alias),
            as_configured=index.meta.definition == self._definition,
            restored=index.restored,
        )
