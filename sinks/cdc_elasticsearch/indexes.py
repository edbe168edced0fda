"""The indexes of one view, and the aliases that give each its role.

An index that is being written has a write alias of its own. So no write can reach another generation, and none
can take the view's name if the index is deleted.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct

from cdc import FatalError, Origin, TransientError
from cdc.stored import FORMAT, open_stored
from cdc_elasticsearch.client import HttpRefusal, SearchClient

META_KEY = "headrace"

_LISTED = "*.aliases,*.mappings._meta," + ",".join(
    f"*.settings.index.{name}" for name in ("uuid", "history", "gc_deletes")
)


class IndexMeta(Struct, frozen=True):
    owner: str
    origin: Origin
    definition: dict[str, Any]
    created_ms: int
    uuid: str | None = None  # of the index that we made, noted before its first write. A copy has another.
    format: int = FORMAT


@dataclass(frozen=True)
class ViewIndex:
    name: str
    number: int | None  # None for a copy that someone else has named
    uuid: str
    history: str | None  # only on an index that a snapshot was restored over
    gc_deletes: str | None
    aliases: Collection[str]
    meta: IndexMeta

    @property
    def identity(self) -> str:
        return self.history or self.uuid

    @property
    def restored(self) -> bool:
        return self.number is None or self.history is not None or self.meta.uuid not in (None, self.uuid)

    @property
    def written(self) -> bool:
        return write_alias(self.name) in self.aliases


def write_alias(index: str) -> str:
    return f"{index}-write"


def refresh(client: SearchClient, index: str) -> None:
    if client.request("POST", f"/{index}/_refresh")["_shards"]["failed"]:
        raise TransientError(f"Some shards of {index} failed to refresh.")


def views_of(client: SearchClient, owner_prefix: str) -> dict[tuple[str, str], list[str]]:
    """By owner and alias, the ids of the topics that filled the indexes of each owner whose name starts so."""
    wanted = ",".join(f"*.mappings._meta.{META_KEY}.{field}" for field in ("owner", "origin.topic_id"))
    listed = client.request("GET", "/*-cdc-*/_mapping", expand_wildcards="all", filter_path=wanted)
    found = defaultdict(list)
    for name, description in sorted(listed.items()):
        meta, numbered = description["mappings"]["_meta"][META_KEY], re.fullmatch(r"(.+)-cdc-\d+", name)
        if numbered and meta["owner"].startswith(owner_prefix):
            found[meta["owner"], numbered[1]].append(meta["origin"]["topic_id"])
    return found


class ViewIndexes:
    def __init__(self, client: SearchClient, alias: str, owner: str) -> None:
        self.alias = alias
        self.previous_alias = f"{alias}-cdc-previous"
        self._client = client
        self._owner = owner
        self._numbered = rf"{re.escape(alias)}-cdc-(\d+)"

    def all(self) -> list[ViewIndex]:
        """Oldest first. Anything that has one of our names and is not ours stops the view."""
        path = f"/{self.alias},{self.alias}-cdc-*"
        listed = self._client.request(
            "GET", path, ignore_unavailable="true", expand_wildcards="all", filter_path=_LISTED
        )
        indexes = []
        for name, description in listed.items():
            aliases = description.get("aliases", {})
            numbered = re.fullmatch(self._numbered, name)
            if not (numbered or name == self.alias or self.alias in aliases):
                continue
            stored = description.get("mappings", {}).get("_meta", {}).get(META_KEY)
            meta = open_stored(msgspec.json.encode(stored), IndexMeta, f"The _meta of {name}") if stored else None
            if name == self.alias or meta is None or meta.owner != self._owner:
                raise self._taken_by(name)
            settings = description["settings"]["index"]
            number, history = int(numbered[1]) if numbered else None, settings.get("history", {}).get("uuid")
            indexes.append(
                ViewIndex(name, number, settings["uuid"], history, settings.get("gc_deletes"), aliases, meta)
            )
        return sorted(indexes, key=lambda index: index.number or 0)

    def next_name(self, indexes: Iterable[ViewIndex]) -> str:
        return f"{self.alias}-cdc-{max((index.number or 0 for index in indexes), default=0) + 1}"

    def note_uuid(self, index: ViewIndex) -> None:
        if index.meta.uuid is None:
            meta = self._client.request("GET", f"/{index.name}/_mapping")[index.name]["mappings"]["_meta"]
            meta[META_KEY]["uuid"] = index.uuid
            self._client.request("PUT", f"/{index.name}/_mapping", {"_meta": meta})

    def switch_to(self, target: ViewIndex, indexes: Collection[ViewIndex]) -> None:
        """In one step. The index that was live becomes the previous one, and any other of ours goes."""
        others = [index for index in indexes if index is not target]
        # If the target is live already, the others were restored beside it, and the previous one stays what it is.
        role = self.previous_alias if self.alias in target.aliases else self.alias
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
        """Give it its write alias, and give up any other that is being filled."""
        actions: list[dict[str, Any]] = [{"add": {"index": target, "alias": write_alias(target)}}]
        for index in indexes:
            if index.name == target or not index.written or self.alias in index.aliases:
                continue
            if self.previous_alias in index.aliases:
                actions += self._assign(index, self.previous_alias)
            else:
                actions.append({"remove_index": {"index": index.name}})
        self._client.request("POST", "/_aliases", {"actions": actions})

    def discard(self, index: ViewIndex) -> None:
        """One that a rollback had reopened becomes the previous one again."""
        if index.written and self.previous_alias in index.aliases:
            self._client.request("POST", "/_aliases", {"actions": self._assign(index, self.previous_alias)})
        elif index.number is not None:
            self._client.request("DELETE", f"/{index.name}", ignore_unavailable="true")

    def destroy(self) -> None:
        self.delete_strays()
        for index in self.all():
            if index.number is None:
                self._client.request("POST", "/_aliases", {"actions": self._assign(index)})
            else:
                self._client.request("DELETE", f"/{index.name}", ignore_unavailable="true")

    def delete_strays(self) -> None:
        """The indexes that late deletes make under a write alias's name. They hold no document."""
        path = f"/{write_alias(f'{self.alias}-cdc-*')}"
        for name in self._client.request("GET", path, expand_wildcards="all", filter_path="*.settings.index.uuid"):
            if not re.fullmatch(write_alias(self._numbered), name):
                continue
            refresh(self._client, name)
            if self._client.request("GET", f"/{name}/_count")["count"]:
                raise self._taken_by(name)
            with suppress(HttpRefusal):  # another worker was first, and the name may be an alias by now
                self._client.request("DELETE", f"/{name}", expect=(400, 404))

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

    def _taken_by(self, index: str) -> FatalError:
        return FatalError(
            f"The name {self.alias} is taken by the index {index}, which {self._owner} did not make.",
            "Choose another with `index:`, or remove that index or its alias.",
        )
