"""What faults act on, and what they must tell the checker."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field
from random import Random
from typing import Any

import psycopg

from chaos.checker.stores import Stores
from chaos.checker.watcher import Watcher
from chaos.cluster import Cluster
from chaos.instances import Instance

_READER = "SELECT usename, pid FROM pg_replication_slots JOIN pg_stat_activity ON pid = active_pid WHERE failover"


@dataclass
class Scene:
    cluster: Cluster
    stores: Stores
    watcher: Watcher
    had_gap: bool = True  # the first snapshot is one
    lost_commits: bool = False
    problems: list[str] = field(default_factory=list)
    # Faults overlap, but two of them take turns at one server, link or process.
    turns: dict[object, threading.Lock] = field(default_factory=lambda: defaultdict(threading.Lock))

    def try_query(self, statement: str) -> list[tuple[Any, ...]] | None:
        """None if another fault got in its way, or the reader dropped a slot first."""
        try:
            return self.cluster.databases.query(statement)
        except (psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction, psycopg.errors.UndefinedObject):
            return None

    def reading(self) -> tuple[Instance, int] | None:
        """The instance that holds the slot, and its WAL sender."""
        holders = dict(self.try_query(_READER) or ())
        return next(((each, holders[each.name]) for each in self.cluster.instances if each.name in holders), None)

    def instance_that_uses(self, service: str, chance: Random) -> Instance:
        """A reader that stands by has little to lose."""
        any_instance, prefer_reader = chance.choice(self.cluster.instances), chance.random() < 0.7
        reading = self.reading() if service == "postgres" or (service == "kafka" and prefer_reader) else None
        return reading[0] if reading else any_instance
