"""Creates, lists and deletes the indexes of one view, and moves the aliases that give each its role.

An index that is being written has a write alias of its own. So no write can reach another generation, and none
can take the view's name if the index is deleted.
"""

import math
import re
import secrets
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import msgspec
from more_itertools import constrained_batches
from msgspec import Struct

from cdc import CdcError, FatalError, Origin, TransientError
from cdc.stored import open_stored
from cdc_elasticsearch.client import HttpRefusal, SearchClient, write_alias
from cdc_elasticsearch.embeddings.loading import ModelIdentity
from cdc_elasticsearch.mappings import MAX_DEPTH, MAX_FIELDS, META_KEY, Fields, has_vectors
from cdc_elasticsearch.settings import DERIVE_VECTORS, EXCLUDE_VECTORS, GC_DELETES, KNN, IndexSettings

_META_FORMAT = 1
_DROP_AT_ONCE = "-1"  # a `gc_deletes` that no user can set, so a worker that finds it knows to restore it
_REPLICAS, _AUTO_EXPAND = "index.number_of_replicas", "index.auto_expand_replicas"
_DEFAULT_SETTINGS = {
    GC_DELETES: "10m",  # well past the lifetime of a batch, and no longer, since tombstones take heap
    "index.mapping.total_fields.limit": MAX_FIELDS,
    "index.mapping.depth.limit": MAX_DEPTH,
}
_LISTED = "*.aliases,*.mappings._meta,*.settings.index.uuid,*.settings.index.history,*.settings.index.gc_deletes"
_TRIAL_SETTINGS = {"index.hidden": True, "index.refresh_interval": -1}  # so that no search finds its rows
_TRIAL_SECONDS = 600  # an older trial index was left by a check that was killed
_NO_ROOM = re.compile(r"would add \[\d+\] (total )?shards")
_ZONES = re.compile(r"multiple of total awareness attributes \[(\d+)\]")  # as on Amazon's Multi-AZ with Standby
_FOR_DATA_STREAMS = re.compile(r"name \[(.*)\], because it matches with template \[(.*)\] that creates data streams")

_PATH_BYTES = 3000  # the server takes a request line of 4 kB


class IndexMeta(Struct, frozen=True):
    """What Headrace stores in the `_meta` of an index's mapping."""

    owner: str
    origin: Origin
    definition: dict[str, Any]
    created_ms: int
    uuid: str | None = None  # of the index that we made, recorded before its first write. A copy has another.
    format: int = _META_FORMAT
    models: dict[str, ModelIdentity] = {}  # by vector


@dataclass(frozen=True)
class ViewIndex:
    """One index of a view, as the server lists it."""

    name: str
    number: int | None  # None for a copy that someone else has named
    uuid: str
    history: str | None  # only on an index that a snapshot was restored over
    aliases: Collection[str]
    meta: IndexMeta
    searched: bool  # it has the view's alias
    drops_tombstones: bool
    view_alias: str

    @property
    def identity(self) -> str:
        return self.history or self.uuid

    @property
    def restored(self) -> bool:
        return self.number is None or self.history is not None or self.meta.uuid not in (None, self.uuid)

    @property
    def writable(self) -> bool:
        return write_alias(self.name) in self.aliases


class ViewIndexes:
    """The indexes `<alias>-cdc-<number>` of one view."""

    def __init__(self, client: SearchClient, alias: str, owner: str) -> None:
        self.alias = alias
        self.previous_alias = f"{alias}-cdc-previous"
        self.owner = owner
        self._client = client
        self._numbered = rf"{re.escape(alias)}-cdc-(\d+)"

    def all(self) -> list[ViewIndex]:
        """Lists the indexes, oldest first. Anything that has one of our names and is not ours stops the view."""
        path, query = f"/{self.alias},{self.alias}-cdc-*", {"ignore_unavailable": "true", "expand_wildcards": "all"}
        indexes = []
        for name, description in self._client.request("GET", path, None, (), **query, filter_path=_LISTED).items():
            aliases = description.get("aliases", {})
            numbered, searched = re.fullmatch(self._numbered, name), self.alias in aliases
            if not (numbered or searched or name == self.alias):
                continue
            stored = description.get("mappings", {}).get("_meta", {}).get(META_KEY)
            meta = stored and open_stored(msgspec.json.encode(stored), IndexMeta, f"The _meta of {name}")
            if name == self.alias or not meta or meta.owner != self.owner:
                raise self._taken_by(name)
            settings = description["settings"]["index"]
            number, history = int(numbered[1]) if numbered else None, settings.get("history", {}).get("uuid")
            drops_tombstones = settings.get("gc_deletes") == _DROP_AT_ONCE
            indexes.append(
                ViewIndex(
                    name, number, settings["uuid"], history, aliases, meta, searched, drops_tombstones, self.alias
                )
            )
        return sorted(indexes, key=lambda index: index.number or 0)

    def get(self, name: str) -> ViewIndex:
        for index in self.all():
            if index.name == name:
                return index
        raise TransientError(f"The index {name} is gone.")

    def create(self, indexes: Collection[ViewIndex], mappings: Mapping[str, Any], view: IndexSettings) -> None:
        """Adds the next index. Two workers that get here together choose the same name, and one of them wins."""
        name = f"{self.alias}-cdc-{max((index.number or 0 for index in indexes), default=0) + 1}"
        aliases: dict[str, Any] = {write_alias(name): {}}
        if not any(index.searched for index in indexes):
            aliases[self.alias] = {}  # the first is live at once
        self.delete_accidental_indexes()
        if refused := self._create(name, {"aliases": aliases, "mappings": mappings}, view, _DEFAULT_SETTINGS):
            raise self._explained(refused)
        self.fill_only(name, indexes)
        self.record_uuid(name)

    @contextmanager
    def trial(self, mappings: Mapping[str, Any], view: IndexSettings) -> Iterator[str]:
        """An index as `create` would make it, for the length of the block. No worker takes it for a generation.

        The server's own dry run needs a privilege on the whole cluster, and takes no documents.
        """
        self._delete_trials(older_than=time.time() - _TRIAL_SECONDS)
        name = f"{self.alias}-cdc-check-{int(time.time())}-{secrets.token_hex(4)}"
        meta = {META_KEY: {"trial_of": self.owner, "definition": view.definition}}
        body = {"aliases": {write_alias(name): {}}, "mappings": {**mappings, "_meta": meta}}
        try:
            if refused := self._create(name, body, view, _DEFAULT_SETTINGS | _TRIAL_SETTINGS):
                if _NO_ROOM.search(refused.reason):  # which says nothing against an index that exists
                    raise TransientError(f"{self._client.server} has no room for another index: {refused.reason}")
                raise self._explained(refused)
            yield name
        finally:
            with suppress(CdcError):  # a later check deletes it
                self._client.request("DELETE", f"/{name}", ignore_unavailable="true")

    def add_fields(self, name: str, fields: Fields) -> None:
        if refused := self._put(f"/{name}/_mapping", {"properties": fields}):
            raise self._explained(refused)

    def record_uuid(self, name: str) -> None:
        if (index := self.get(name)).meta.uuid is None:
            meta = self._client.request("GET", f"/{name}/_mapping")[name]["mappings"]["_meta"]
            meta[META_KEY]["uuid"] = index.uuid
            self._client.request("PUT", f"/{name}/_mapping", {"_meta": meta})

    def switch_to(self, target: ViewIndex, indexes: Collection[ViewIndex]) -> None:
        """Moves the alias atomically. The live index becomes the previous one, and any other of ours is deleted."""
        others = [index for index in indexes if index is not target]
        # If the target is live already, the others were restored beside it, and the previous one stays what it is.
        role = self.previous_alias if target.searched else self.alias
        candidates = [index for index in others if role in index.aliases and index.number is not None]
        kept = min(candidates, key=lambda index: index.restored, default=None)
        actions = self._assign(target, self.alias, write_alias(target.name))
        for index in others:
            if index is kept:
                actions += self._assign(index, self.previous_alias)
            else:
                actions += self._assign(index) if index.number is None else [{"remove_index": {"index": index.name}}]
        self._client.request("POST", "/_aliases", {"actions": actions})

    def fill_only(self, target: str, indexes: Iterable[ViewIndex]) -> None:
        """Gives the target its write alias, and abandons any other index that is being filled."""
        actions: list[dict[str, Any]] = [{"add": {"index": target, "alias": write_alias(target)}}]
        for index in indexes:
            if index.name == target or not index.writable or index.searched:
                continue
            if self.previous_alias in index.aliases:
                actions += self._assign(index, self.previous_alias)
            else:
                actions.append({"remove_index": {"index": index.name}})
        self._client.request("POST", "/_aliases", {"actions": actions})

    def discard(self, index: ViewIndex) -> None:
        """Deletes an index, unless a rollback had reopened it. It then becomes the previous one again."""
        if index.writable and self.previous_alias in index.aliases:
            self._client.request("POST", "/_aliases", {"actions": self._assign(index, self.previous_alias)})
        elif index.number is not None:
            self._client.request("DELETE", f"/{index.name}", ignore_unavailable="true")

    def destroy(self) -> None:
        self.delete_accidental_indexes()
        self._delete_trials(older_than=math.inf)
        for index in self.all():
            if index.number is None:
                self._client.request("POST", "/_aliases", {"actions": self._assign(index)})
            else:
                self._client.request("DELETE", f"/{index.name}", ignore_unavailable="true")

    def delete_accidental_indexes(self) -> None:
        """Deletes the indexes that late deletes create under a write alias's name. They hold no document."""
        path = f"/{write_alias(f'{self.alias}-cdc-*')}"
        for name in self._client.request("GET", path, expand_wildcards="all", filter_path="*.settings.index.uuid"):
            if not re.fullmatch(write_alias(self._numbered), name):
                continue
            refresh(self._client, name)
            if self._client.request("GET", f"/{name}/_count")["count"]:
                raise self._taken_by(name)
            with suppress(HttpRefusal):  # another worker was first, and the name may be an alias by now
                self._client.request("DELETE", f"/{name}", expect=(400, 404))

    def _create(
        self, name: str, body: dict[str, Any], view: IndexSettings, ours: Mapping[str, Any]
    ) -> HttpRefusal | None:
        # The server would let `_AUTO_EXPAND` override a number of replicas that the user chose.
        settings = {**ours, **({} if _REPLICAS in view.settings else {_AUTO_EXPAND: "0-1"}), **view.settings}
        if view.vectors and self._client.product == "OpenSearch":
            settings |= {KNN: True, DERIVE_VECTORS: False}
        elif view.vectors or has_vectors(view.mappings.get("properties", {})) or "dynamic_templates" in view.mappings:
            settings[EXCLUDE_VECTORS] = False
        while refused := self._put(f"/{name}", body | {"settings": settings}):
            # A setting that we chose, and not the view, gives way to what the server wants.
            newer = settings.keys() & {EXCLUDE_VECTORS, DERIVE_VECTORS}
            if unknown := [setting for setting in newer if f"unknown setting [{setting}]" in refused.reason]:
                del settings[unknown[0]]
            elif (zones := _ZONES.search(refused.reason)) and _AUTO_EXPAND in settings.keys() - view.settings.keys():
                del settings[_AUTO_EXPAND]
                settings[_REPLICAS] = int(zones[1]) - 1
            else:
                break
        return refused

    def _delete_trials(self, older_than: float) -> None:
        prefix = f"{self.alias}-cdc-check-"
        query = {"expand_wildcards": "all", "filter_path": f"*.mappings._meta.{META_KEY}.trial_of"}
        for name, description in self._client.request("GET", f"/{prefix}*/_mapping", None, (), **query).items():
            made = re.fullmatch(rf"{re.escape(prefix)}(\d+)-\w+", name)
            if (
                made
                and int(made[1]) < older_than
                and description["mappings"]["_meta"][META_KEY]["trial_of"] == self.owner
            ):
                self._client.request("DELETE", f"/{name}", ignore_unavailable="true")

    def _assign(self, index: ViewIndex, *wanted: str) -> list[dict[str, Any]]:
        """The actions that leave it with just these of our aliases. They fail if another worker was first."""
        actions: list[dict[str, Any]] = [
            {"add": {"index": index.name, "alias": alias}} for alias in wanted if alias not in index.aliases
        ]
        for alias in index.aliases:
            ours = alias in (self.alias, self.previous_alias) or re.fullmatch(write_alias(self._numbered), alias)
            if ours and alias not in wanted:
                actions.append({"remove": {"index": index.name, "alias": alias, "must_exist": True}})
        return actions

    def _put(self, path: str, body: dict[str, Any]) -> HttpRefusal | None:
        try:
            self._client.request("PUT", path, body, expect=(400,))
        except HttpRefusal as refused:
            if refused.kind == "index_closed_exception":
                raise self._client.failure(refused) from None
            if refused.kind != "resource_already_exists_exception":
                return refused
        return None

    def _explained(self, refused: HttpRefusal) -> FatalError:
        if "in serverless mode" in refused.reason:
            return serverless_error(self._client)
        if names := _FOR_DATA_STREAMS.search(refused.reason):
            return data_stream_error(self._client, names[1], names[2])
        if f"unknown setting [{KNN}]" in refused.reason and self._client.product == "OpenSearch":
            problem = f"{self._client.server} lacks the k-NN plugin, which the vectors of {self.owner} need."
            return FatalError(problem, "Install opensearch-knn. The standard distribution has it.")
        remedy = "Correct the view's `mappings` or `settings`, or the limit that the server names."
        return FatalError(f"{self._client.server} refused the index of {self.owner}: {refused.reason}", remedy)

    def _taken_by(self, index: str) -> FatalError:
        problem = f"The name {self.alias} is taken by the index {index}, which {self.owner} did not make."
        return FatalError(problem, "Choose another with `index:`, or remove that index or its alias.")


def require_plain_alias(client: SearchClient, index: ViewIndex) -> None:
    """Raises unless a request to the view's alias finds just what one to this index does."""
    alias = index.view_alias
    listed = client.request("GET", f"/{alias}/_alias", ignore_unavailable="true")
    held = {name: each["aliases"][alias] for name, each in listed.items() if alias in each["aliases"]}
    if index.name not in held:
        raise TransientError(f"The alias {alias} has left the index {index.name}.")
    if others := sorted(held.keys() - {index.name}):
        raise FatalError(
            f"The alias {alias} also leads to {', '.join(others)}, so searches find documents that are not the view's.",
            f"Remove it there: DELETE /{','.join(others)}/_alias/{alias}",
        )
    if narrowing := [key for key in ("filter", "search_routing", "index_routing") if key in held[index.name]]:
        raise FatalError(
            f"The alias {alias} has {' and '.join(narrowing)} set, which can hide documents from its readers.",
            f"Give that to an alias of your own, or use the view's `where`. Then reset this one: "
            f"PUT /{index.name}/_alias/{alias}",
        )


def refresh(client: SearchClient, index: str) -> None:
    if client.request("POST", f"/{index}/_refresh")["_shards"]["failed"]:
        raise TransientError(f"Some shards of {index} failed to refresh.")


def shards_of(client: SearchClient, index: str) -> set[int]:
    answer = client.request("GET", f"/{index}/_settings/index.number_of_shards")
    return set(range(int(answer[index]["settings"]["index"]["number_of_shards"])))


def routing_per_shard(client: SearchClient, index: str) -> list[str]:
    """One routing value for each shard. They are found by asking, since only the server knows how it chooses."""
    unreached, routings, candidates = shards_of(client, index), [], map(str, count())
    while unreached:
        answer = client.request("GET", f"/{index}/_search_shards", routing=(routing := next(candidates)))
        if reached := unreached & {copy["shard"] for copies in answer["shards"] for copy in copies}:
            routings.append(routing)
            unreached -= reached
    return routings


def drop_tombstones(client: SearchClient, index: ViewIndex) -> None:
    """Makes the index forget the versions of all its deletes, since no request can lower one."""
    try:
        client.request("PUT", f"/{index.name}/_settings", {GC_DELETES: _DROP_AT_ONCE})
        refresh(client, index.name)  # which is when they are dropped
    finally:
        restore_gc_deletes(client, index)


def restore_gc_deletes(client: SearchClient, index: ViewIndex) -> None:
    settings = _DEFAULT_SETTINGS | index.meta.definition.get("settings", {})
    client.request("PUT", f"/{index.name}/_settings", {GC_DELETES: settings[GC_DELETES]})


def serverless_error(client: SearchClient) -> FatalError:
    return FatalError(
        f"{client.server} is an Elastic Cloud Serverless project, where index.gc_deletes cannot be set. "
        "Without it, a late write could bring a deleted row back.",
        "Use an Elastic Cloud Hosted deployment, or a cluster of your own.",
    )


def data_stream_error(client: SearchClient, index: str, template: str) -> FatalError:
    return FatalError(
        f"{client.server} will not make the index {index}: its template '{template}' keeps that name for data streams.",
        "Give the view an `index:` that the template does not match, such as one with a prefix of your own.",
    )


def indexes_by_alias(client: SearchClient, aliases: Collection[str]) -> dict[str, dict[str, Any]]:
    """For many views' aliases at once, all that `ViewIndexes.all` would be told. It shows which have changed."""
    found: dict[str, dict[str, Any]] = {alias: {} for alias in aliases}
    patterns = (f"{alias},{alias}-cdc-*" for alias in aliases)
    for some in constrained_batches(patterns, _PATH_BYTES, get_len=_escaped_length, strict=False):
        query = {"ignore_unavailable": "true", "expand_wildcards": "all", "filter_path": _LISTED}
        for name, description in client.request("GET", f"/{','.join(some)}", None, (), **query).items():
            for alias in found.keys() & {name, name.rpartition("-cdc-")[0], *description.get("aliases", ())}:
                found[alias][name] = description
    return found


def _escaped_length(pattern: str) -> int:
    return (len(pattern) if pattern.isascii() else 3 * len(pattern.encode())) + 1
