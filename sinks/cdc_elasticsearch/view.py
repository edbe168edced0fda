"""A view in Elasticsearch: an alias over one index a generation.

An index that is being written has a write alias of its own. So no write can reach another generation, and none
can take the view's name if the index is deleted.
"""

import re
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct

from cdc import Batch, FatalError, Generation, Origin, Rejection, Schema, TransientError, View
from cdc.stored import FORMAT, open_stored
from cdc_elasticsearch import bulk, mappings
from cdc_elasticsearch.client import Client, Refused

META_KEY = "headrace"

_INDEX_SETTINGS = {
    "gc_deletes": "10m",  # well past the lifetime of a batch, and no longer, since remembered deletes take heap
    "mapping.total_fields.limit": mappings.MAX_FIELDS,
    "auto_expand_replicas": "0-1",
}
_LISTED = "*.aliases,*.mappings._meta,*.settings.index.uuid,*.settings.index.history"


class Meta(Struct, frozen=True):
    owner: str
    origin: Origin
    definition: dict[str, Any]
    created_ms: int
    format: int = FORMAT


@dataclass(frozen=True)
class Index:
    name: str
    number: int
    identity: str
    aliases: Collection[str]
    meta: Meta

    @property
    def write_alias(self) -> str:
        return write_alias(self.name)


def write_alias(index: str) -> str:
    return f"{index}-write"


class ElasticsearchView(View):
    def __init__(self, client: Client, alias: str, owner: str) -> None:
        self._client = client
        self._alias = alias
        self._owner = owner
        self._definition: dict[str, Any] = {}
        self._documents: dict[int, tuple[Schema, bulk.Documents]] = {}

    def generations(self) -> list[Generation]:
        return [
            Generation(
                index.identity,
                index.name,
                index.meta.origin,
                index.meta.created_ms,
                live=self._alias in index.aliases,
                as_configured=index.meta.definition == self._definition,
            )
            for index in self._indexes()
            if index.write_alias in index.aliases
        ]

    def create(self, origin: Origin, schema: Schema, known: Collection[Generation]) -> None:
        indexes = self._indexes()
        written = [index for index in indexes if index.write_alias in index.aliases]
        if {index.identity for index in written} - {generation.id for generation in known}:
            return
        # Two workers that get here together choose the same name, and one of them wins.
        name = f"{self._alias}-cdc-{max((index.number for index in indexes), default=0) + 1}"
        live = any(self._alias in index.aliases for index in indexes)
        meta = Meta(self._owner, origin, self._definition, time.time_ns() // 1_000_000)
        body = {
            "settings": _INDEX_SETTINGS,
            "aliases": {write_alias(name): {}} | ({} if live else {self._alias: {}}),
            "mappings": {
                "dynamic": False,
                "_meta": {META_KEY: msgspec.to_builtins(meta)},
                "properties": mappings.properties(schema.columns),
            },
        }
        self._delete_strays()
        try:
            self._client.request("PUT", f"/{name}", body, expect=(400,))
        except Refused as refused:
            if refused.kind != "resource_already_exists_exception":
                raise self._client.failure(refused) from None
        for abandoned in written:
            if self._alias not in abandoned.aliases:
                self._delete(abandoned.name)

    def follow(self, generation: Generation, schema: Schema) -> None:
        if fields := mappings.missing(mappings.properties(schema.columns), self._properties(generation)):
            self._client.request("PUT", f"/{generation.name}/_mapping", {"properties": fields})

    def needs_rebuild(self, generation: Generation, schema: Schema) -> str | None:
        for field, was, wanted in mappings.conflicts(mappings.properties(schema.columns), self._properties(generation)):
            return f"The index {generation.name} needs a rebuild: it maps {field} as {was}, and that is now {wanted}."
        return None

    def apply(self, generation: Generation, batch: Batch) -> list[Rejection]:
        if not batch.changes:
            return []
        alias = write_alias(generation.name)
        try:
            return bulk.write(self._client, alias, generation.name, batch, self._documents_of)
        except bulk.IndexGone:
            self._delete_strays()
            raise

    def activate(self, generation: Generation) -> None:
        """The index that was live is kept, and any older one goes."""
        indexes = self._indexes()
        if not any(index.identity == generation.id and self._alias not in index.aliases for index in indexes):
            return
        self.make_readable(generation)
        actions: list[dict[str, Any]] = [{"add": {"index": generation.name, "alias": self._alias}}]
        for index in indexes:
            if self._alias in index.aliases:
                ours = [alias for alias in (self._alias, index.write_alias) if alias in index.aliases]
                actions.append({"remove": {"index": index.name, "aliases": ours, "must_exist": True}})
            elif index.name != generation.name:
                actions.append({"remove_index": {"index": index.name}})
        self._client.request("POST", "/_aliases", {"actions": actions})

    def make_readable(self, generation: Generation) -> None:
        if self._client.request("POST", f"/{generation.name}/_refresh")["_shards"]["failed"]:
            raise TransientError(f"Some shards of {generation.name} failed to refresh.")

    def destroy(self) -> None:
        self._delete_strays()
        for index in self._indexes():
            self._delete(index.name)

    def _indexes(self) -> list[Index]:
        """Ours, oldest first. Anything else that has one of our names stops the view."""
        path = f"/{self._alias},{self._alias}-cdc-*"
        listed = self._client.request(
            "GET", path, ignore_unavailable="true", expand_wildcards="all", filter_path=_LISTED
        )
        indexes = []
        for name, description in listed.items():
            aliases = description.get("aliases", {})
            numbered = re.fullmatch(rf"{re.escape(self._alias)}-cdc-(\d+)", name)
            if not (numbered or name == self._alias or self._alias in aliases):
                continue
            stored = description.get("mappings", {}).get("_meta", {}).get(META_KEY)
            meta = open_stored(msgspec.json.encode(stored), Meta, f"The _meta of {name}") if stored else None
            if not (numbered and meta and meta.owner == self._owner):
                raise self._taken_by(name)
            # Restored from a snapshot, an index gets a new uuid or a new history, and so loses its positions.
            settings = description["settings"]["index"]
            identity = settings.get("history", settings)["uuid"]
            indexes.append(Index(name, int(numbered[1]), identity, aliases, meta))
        return sorted(indexes, key=lambda index: index.number)

    def _properties(self, generation: Generation) -> dict[str, mappings.Field]:
        answer = self._client.request("GET", f"/{generation.name}/_mapping")
        return dict(answer[generation.name]["mappings"].get("properties", {}))

    def _documents_of(self, schema: Schema) -> bulk.Documents:
        known = self._documents.get(schema.id)
        if known is None or known[0] is not schema:
            known = self._documents[schema.id] = (schema, bulk.Documents(schema))
        return known[1]

    def _delete_strays(self) -> None:
        """The indexes that late deletes make under a write alias's name. They hold no document."""
        path = f"/{write_alias(f'{self._alias}-cdc-*')}"
        for name in self._client.request("GET", path, expand_wildcards="all", filter_path="*.settings.index.uuid"):
            if not re.fullmatch(write_alias(rf"{re.escape(self._alias)}-cdc-\d+"), name):
                continue
            if self._holds_documents(name):
                raise self._taken_by(name)
            with suppress(Refused):  # another worker was first, and the name may be an alias by now
                self._client.request("DELETE", f"/{name}", expect=(400, 404))

    def _holds_documents(self, index: str) -> bool:
        self._client.request("POST", f"/{index}/_refresh")
        return bool(self._client.request("GET", f"/{index}/_count")["count"])

    def _taken_by(self, index: str) -> FatalError:
        return FatalError(
            f"The name {self._alias} is taken by the index {index}, which {self._owner} did not make.",
            "Choose another with `index:`, or remove that index or its alias.",
        )

    def _delete(self, index: str) -> None:
        self._client.request("DELETE", f"/{index}", ignore_unavailable="true")
