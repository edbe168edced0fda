"""Reads an index for `cdc verify`, and repairs it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

import msgspec
from msgspec import Raw

from cdc import Change, Inspector, Item, TransientError
from cdc.read_ahead import read_ahead
from cdc.rows import decode_row, key_texts
from cdc.sink import StoredRow
from cdc_elasticsearch.client import BulkAction, DocumentAddress, SearchClient
from cdc_elasticsearch.documents import DocumentBuilder, WouldBeTruncated, document_id, document_ids
from cdc_elasticsearch.index_mapping import FieldPath
from cdc_elasticsearch.index_reader import SCAN_START, Hit, IndexReader
from cdc_elasticsearch.indexes import (
    ViewIndex,
    drop_tombstones,
    refresh,
    require_plain_alias,
    restore_gc_deletes,
    routing_per_shard,
)
from cdc_elasticsearch.ingest import IngestPipeline
from cdc_elasticsearch.settings import IndexSettings
from cdc_elasticsearch.vectors import expected_summary, fields_of, found_summary

_DROP_ATTEMPTS = 5
_CURRENT_VERSION = re.compile(r".*current version \[(\d+)\]", re.DOTALL)

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class IndexInspector(Inspector):
    """The inspector of one index. An item is a document, named by its id, or by `["id","routing"]`."""

    def __init__(self, client: SearchClient, index: ViewIndex, settings: IndexSettings) -> None:
        self._client = client
        self._index = index
        self._documents = DocumentBuilder(client, index.name, settings.routing)
        self._reader = IndexReader(client, index.name)
        self._pipeline = IngestPipeline(client, settings.pipeline, index.name) if settings.pipeline else None
        self._vectors = fields_of(index)
        self._volatile: set[FieldPath] = set()  # the fields that differ at each run of the pipeline, as a timestamp

    def expect(self, changes: Sequence[Change]) -> list[Item | None]:
        is_plain = changes and not (self._pipeline or self._vectors or self._documents.routing)
        if is_plain and all(change.schema is changes[0].schema for change in changes):
            return self._expect_plain(changes)
        upserts = [BulkAction(self._documents.address(change), 0, self._source(change)) for change in changes]
        return [
            None if source is None else self._item(upsert.address, source)
            for upsert, source in zip(upserts, self._ingested(upserts), strict=True)
        ]

    def require_visible(self) -> None:
        require_plain_alias(self._client, self._index)

    def scan(self) -> Iterator[Sequence[Item]]:
        refresh(self._client, self._index.name)
        with closing(read_ahead(self._reader.scan())) as pages:
            for hits in pages:
                yield self._all_found(hits)

    def scan_after(self, cursor: bytes, most: int) -> Iterator[tuple[Sequence[Item], bytes]]:
        if not cursor:
            refresh(self._client, self._index.name)
        for hits, place in self._reader.scan_after(msgspec.json.decode(cursor) if cursor else SCAN_START, most):
            yield [self._found(hit) for hit in hits], msgspec.json.encode(place)

    def rows_of(self, item_id: str) -> Sequence[str] | None:
        text = _address_of(item_id).id
        return [text] if document_id(text) == text else None  # a hash does not tell

    def fetch(self, ids: Sequence[str]) -> Iterator[Item]:
        hits = self._reader.fetch([_address_of(name) for name in ids])
        return (self._found(hit) for address, hit in hits if hit.address == address)

    def look_up(self, delete: Change, ids: Sequence[str]) -> StoredRow:
        addresses = [self._documents.address(delete)]
        if self._documents.can_move(delete.schema):
            routings = routing_per_shard(self._client, self._index.name)
            addresses = [DocumentAddress(addresses[0].id, routing) for routing in routings]
        hits = [hit for _, hit in self._reader.fetch(addresses)]
        return StoredRow(list(map(self._found, hits)), max((hit.version or 0 for hit in hits), default=None))

    def owner_of(self, item_id: str) -> str | None:
        with suppress(msgspec.DecodeError, TypeError, UnicodeError):  # it only starts like an id with a routing
            return super().owner_of(item_id)
        return None

    def why_left_out(self, change: Change) -> str:
        return "the view's ingest `pipeline`, which drops it"

    def mend(self, drifted: Sequence[tuple[str, Item | None]], newest_version: int) -> None:
        """Deletes each drifted document: an extra one looks like any other, and only a delete's version can go."""
        if self._index.drops_tombstones:
            restore_gc_deletes(self._client, self._index)
        # At the version that was fetched, so that a write which has landed since stays.
        found = [(_address_of(name), item.version or 0) for name, item in drifted if item]
        self._client.bulk_delete(self._index.name, [BulkAction(*each, None, b"external_gte") for each in found])
        self._drop_tombstones_above([_address_of(name) for name, _ in drifted], newest_version)
        refresh(self._client, self._index.name)

    def _drop_tombstones_above(self, addresses: Sequence[DocumentAddress], version: int) -> None:
        """A delete with a version ahead of the topic's would make the index refuse every write of its row."""
        for _ in range(_DROP_ATTEMPTS):  # a worker may restore `gc_deletes` too early
            # Only the refusal of a write tells a tombstone's version, and version 0 replaces nothing.
            results = self._client.bulk_delete(self._index.name, [BulkAction(address, 0) for address in addresses])
            held = (_CURRENT_VERSION.match(result.error["reason"]) if result.error else None for result in results)
            ahead = [address for address, each in zip(addresses, held, strict=True) if each and int(each[1]) > version]
            written_since = {address for address, _ in self._reader.fetch(ahead)}
            if not (addresses := [address for address in ahead if address not in written_since]):
                return
            drop_tombstones(self._client, self._index)
        raise TransientError(
            f"The index {self._index.name} keeps the tombstone of {_name_of(addresses[0])}, whose version is too high.",
            "Repair again, or run `cdc rebuild`.",
        )

    def _expect_plain(self, changes: Sequence[Change]) -> list[Item | None]:
        """Only for speed: works on a whole page of one schema, where a document is just its row."""
        schema, sources = changes[0].schema, [change.row or b"{}" for change in changes]
        ids = document_ids(key_texts([change.key for change in changes], [kind for _, kind in schema.key_kinds]))
        names = [_name_of(DocumentAddress(each)) for each in ids] if '["' in "".join(ids) else ids
        if not self._documents.keeps_unchanged(schema, sources):
            sources = list(map(self._columns, changes))
        return list(map(Item, names, sources))

    def _all_found(self, hits: Sequence[Hit]) -> list[Item]:
        if self._vectors or self._pipeline or '["' in "".join([hit.id for hit in hits]):
            return list(map(self._found, hits))
        return [self._found(hit) if hit.routing else Item(hit.id, bytes(hit.source), hit.version) for hit in hits]

    def _found(self, hit: Hit) -> Item:
        source = bytes(hit.source)
        return self._item(hit.address, found_summary(source, self._vectors) if self._vectors else source, hit.version)

    def _source(self, change: Change) -> bytes:
        source = self._columns(change)
        return expected_summary(source, change, self._vectors) if self._vectors else source

    def _columns(self, change: Change) -> bytes:
        with suppress(WouldBeTruncated):  # it is then missing, as is any row that the server refuses
            return self._documents.source(change.schema, change.row or b"{}")
        return self._documents.source(change.schema, change.row or b"{}", convert=False)

    def _ingested(self, upserts: Sequence[BulkAction]) -> Sequence[bytes | None]:
        if not self._pipeline:
            return [upsert.source for upsert in upserts]
        sources, again = self._pipeline.sources(upserts), self._pipeline.sources(upserts)
        for one, other in zip(sources, again, strict=True):
            if one and other and one != other:
                self._volatile.update(_differences(one, other))
        return sources

    def _item(self, address: DocumentAddress, source: bytes, version: int | None = None) -> Item:
        return Item(_name_of(address), _without(self._volatile, source) if self._pipeline else source, version)


def _name_of(address: DocumentAddress) -> str:
    if address.routing is None and not address.id.startswith('["'):
        return address.id
    return msgspec.json.encode((address.id, address.routing)).decode()


def _address_of(name: str) -> DocumentAddress:
    return DocumentAddress(*msgspec.json.decode(name)) if name.startswith('["') else DocumentAddress(name)


def _differences(once: bytes, again: bytes) -> Iterator[FieldPath]:
    """The fields in which two objects differ."""
    first, second = decode_row(once), decode_row(again)
    for name in first.keys() | second.keys():
        one, other = bytes(first.get(name, b"")), bytes(second.get(name, b""))
        if one != other and one[:1] == other[:1] == b"{":
            yield from ((name, *path) for path in _differences(one, other))
        elif one != other:
            yield (name,)


def _without(paths: set[FieldPath], source: bytes) -> bytes:
    fields = {name: value for name, value in decode_row(source).items() if (name,) not in paths}
    for name in {path[0] for path in paths} & fields.keys():
        if (value := bytes(fields[name])).startswith(b"{"):
            fields[name] = Raw(_without({path[1:] for path in paths if path[0] == name}, value))
    return _encode_sorted(fields)
