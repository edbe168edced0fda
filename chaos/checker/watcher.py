"""Looks at the views all through the faults, for a row that returns to an earlier state."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from chaos.checker.stores import Stores, Unreadable

LOOK_SECONDS = 1
WATCHED = {
    "chaos-accounts": ("search", "accounts"),
    "chaos-invoices": ("search", "orders"),
    "order:": ("cache", "orders"),
}


class Retreat(NamedTuple):
    view: str
    table: str
    id: int
    from_rev: int
    to_rev: int


class Watcher:
    def __init__(self, stores: Stores) -> None:
        self.looks = 0
        self._stores = stores
        self._stop = threading.Event()
        self._lock = threading.Lock()
        self._revs: dict[str, dict[tuple[str, int], int]] = {"search": {}, "cache": {}}
        self._losing: Counter[str] = Counter()
        self._retreats: list[Retreat] = []
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def start(self) -> None:
        self._thread.start()

    @contextmanager
    def losing_data(self, store: str) -> Iterator[None]:
        """Around a fault that takes the store itself back in time."""
        with self._lock:
            self._losing[store] += 1
        try:
            yield
        finally:
            with self._lock:
                self._losing[store] -= 1
                self._revs[store] = {}

    def look(self, view: str) -> None:
        store, table = WATCHED[view]
        known = self._revs[store]
        if store == "cache":
            seen = {(view, int(id)): int(row["rev"]) for id, row in self._stores.hashes(view).items()}
        else:  # by index: a frozen worker may overrun a rebuild's switch, which docs/views.md allows
            seen = {(hit["_index"], int(hit["_id"])): hit["_source"]["rev"] for hit in self._stores.hits(view, "rev")}
        with self._lock:
            if self._losing[store] or known is not self._revs[store]:
                return
            self._retreats += [
                Retreat(view, table, at[1], known[at], rev) for at, rev in seen.items() if rev < known.get(at, 0)
            ]
            known |= seen
            self.looks += 1

    def take_retreats(self) -> list[Retreat]:
        if self._thread.ident and not self._thread.is_alive():
            raise RuntimeError("The watcher has died, so a row that went back may have gone unseen.")
        with self._lock:
            retreats, self._retreats = self._retreats, []
        return retreats

    def close(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()

    def _watch(self) -> None:
        while not self._stop.wait(LOOK_SECONDS):
            for view in WATCHED:
                with suppress(Unreadable):
                    self.look(view)
