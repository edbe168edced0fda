"""Reads the views all through the faults, for a row that goes missing or returns to an earlier state."""

import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from chaos.checker.stores import NoIndex, Stores, Unreadable

LOOK_SECONDS = 0.25
# Each view's store, and the table whose ids and revisions it shows.
WATCHED = {
    "chaos-accounts": ("search", "accounts"),
    "chaos-invoices": ("search", "orders"),
    "chaos-products": ("search", "products"),
    "chaos-statements": ("search", "accounts"),
    "order:": ("cache", "orders"),
    "product:": ("cache", "products"),
    "spend:": ("cache", None),
}


class Retreat(NamedTuple):
    view: str
    table: str
    id: int
    from_rev: int
    to_rev: int


class Miss(NamedTuple):
    """One look found the row, and the next did not."""

    view: str
    id: int
    at: str


@dataclass
class Sightings:
    retreats: list[Retreat] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)
    lost_stores: set[str] = field(default_factory=set)


@dataclass
class _Seen:
    """In one store, since it last lost data."""

    revs: dict[tuple[str, int], int] = field(default_factory=dict)
    ids: dict[str, set[int]] = field(default_factory=dict)  # at each view's last look


class Watcher:
    def __init__(self, stores: Stores, views: Collection[str]) -> None:
        self.looks = 0
        self._stores = stores
        self._turns = {view: threading.Lock() for view in views}  # so that a view's looks count in their order
        self._stop = threading.Event()
        self._lock = threading.Lock()
        self._seen = {"search": _Seen(), "cache": _Seen()}
        self._losing: Counter[str] = Counter()
        self._sightings = Sightings()
        # One for each store, since a search can take longer than Redis needs to be emptied and filled.
        self._threads = [threading.Thread(target=self._watch, args=[store], daemon=True) for store in self._seen]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    @contextmanager
    def losing_data(self, store: str) -> Iterator[None]:
        """Around a fault that takes the store itself back in time."""
        with self._lock:
            self._losing[store] += 1
            self._sightings.lost_stores.add(store)
        try:
            yield
        finally:
            with self._lock:
                self._losing[store] -= 1
                self._seen[store] = _Seen()

    def look(self, view: str) -> None:
        store, table = WATCHED[view]
        with self._turns[view]:
            seen, revs = self._seen[store], self._read(view)
            ids, now = {id for _, id in revs}, time.strftime("%H:%M:%S", time.gmtime())
            with self._lock:
                if self._losing[store] or seen is not self._seen[store]:
                    return
                self._sightings.misses += [Miss(view, id, now) for id in sorted(seen.ids.get(view, ids) - ids)]
                self._sightings.retreats += [
                    Retreat(view, table, at[1], seen.revs[at], rev)
                    for at, rev in revs.items()
                    if table and rev < seen.revs.get(at, 0)
                ]
                seen.revs |= revs
                seen.ids[view] = ids
                self.looks += 1

    def take_sightings(self) -> Sightings:
        if any(thread.ident and not thread.is_alive() for thread in self._threads):
            raise RuntimeError("The watcher has died, so a row that went back or missing may have gone unseen.")
        with self._lock:
            sightings, self._sightings = self._sightings, Sightings()
        return sightings

    def close(self) -> None:
        self._stop.set()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()

    def _read(self, view: str) -> dict[tuple[str, int], int]:
        """Each row's revision. In search by index: a frozen worker may overrun a switch, as the manual allows."""
        if WATCHED[view][0] == "cache":
            return {(view, int(id)): int(row.get("rev", 0)) for id, row in self._stores.hashes(view).items()}
        try:
            hits = self._stores.hits(view, "id,rev")
        except NoIndex:
            return {}
        return {(hit["_index"], hit["_source"]["id"]): hit["_source"]["rev"] for hit in hits}

    def _watch(self, store: str) -> None:
        while not self._stop.wait(LOOK_SECONDS):
            for view in self._turns:
                with suppress(Unreadable):
                    if WATCHED[view][0] == store:
                        self.look(view)
