"""The check at a quiet point: nothing is being written, and `cdc wait` has returned."""

from collections.abc import Callable
from typing import Any

from chaos.checker import expected
from chaos.checker.history import Entry, History, Row, Topic
from chaos.checker.log import Log
from chaos.checker.stores import Stores
from chaos.checker.watcher import Watcher

Query = Callable[[str], list[tuple[Any, ...]]]

PARTITIONS = 2
_TOPICS = {
    "chaos.store.public.accounts": expected.ACCOUNTS,
    "chaos.store.public.orders": expected.ORDERS,
    "chaos.store.invoice": expected.INVOICES,
}


class Checker:
    def __init__(self, query: Query, brokers: str, stores: Stores) -> None:
        self.watcher = Watcher(stores)
        self.rows_compared = 0
        self._query = query
        self._stores = stores
        self._log = Log(brokers, _TOPICS, PARTITIONS)
        self._topics = {name: Topic(name) for name in _TOPICS}
        self._histories = {table: History(table) for table in ("accounts", "orders")}
        self._journal_read = 0

    @property
    def streamed(self) -> int:
        return sum(history.streamed for history in self._histories.values())

    def check(self, had_gap: bool, lost_commits: bool) -> list[str]:
        """The arguments say what faults have done to Postgres since the last check."""
        problems = self.check_views()
        self._read_journal()
        return problems + self._check_topics(had_gap, lost_commits) + self._check_retreats()

    def check_views(self) -> list[str]:
        problems = []
        for view, read, query in (
            ("chaos-accounts", self._stores.documents, expected.ACCOUNTS),
            ("chaos-invoices", self._stores.documents, expected.INVOICES),
            ("order:", self._stores.hashes, expected.ORDER_HASHES),
            ("spend:", self._stores.hashes, expected.SPEND),
        ):
            rows: dict[str, Row] = dict(self._query(query))
            self.rows_compared += len(rows)
            problems += expected.differences(view, read(view), rows)
        return problems

    def _read_journal(self) -> None:
        query = f"SELECT relation, seq, xid, op, id, rev FROM journal WHERE seq > {self._journal_read} ORDER BY seq"
        for table, *entry in self._query(query):
            self._histories[table].learn([Entry(*entry)])
            self._journal_read = entry[0]

    def _check_topics(self, had_gap: bool, lost_commits: bool) -> list[str]:
        problems = []
        for name, record in self._log.new_records():
            problems += self._topics[name].take(record)
            if history := self._histories.get(name.rpartition(".")[2]):
                problems += history.take(record)
        for history in self._histories.values():
            problems += history.close_round(had_gap, lost_commits)
        for name, query in _TOPICS.items():
            problems += expected.differences(name, self._topics[name].rows, dict(self._query(query)))
        return problems

    def _check_retreats(self) -> list[str]:
        """A view rightly retreats from a state that Postgres itself has lost."""
        problems = []
        for retreat in self.watcher.take_retreats():
            history = self._histories[retreat.table]
            before, after = history.seq_of(retreat.id, retreat.from_rev), history.seq_of(retreat.id, retreat.to_rev)
            if before and after and after < before:
                problems.append(f"version went back: {retreat}")
        return problems
