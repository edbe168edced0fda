"""The check at a quiet point: nothing is being written, and `cdc wait` has returned."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from chaos.checker import expected, readings, stateless
from chaos.checker.history import Entry, History, Row, Topic
from chaos.checker.presence import Round
from chaos.checker.receiver import Receiver
from chaos.checker.stores import Stores
from chaos.checker.topics import TopicConsumer
from chaos.checker.watcher import WATCHED, Miss, Retreat, Watcher
from chaos.definition import Definition

Query = Callable[[str], list[tuple[Any, ...]]]

PARTITIONS = 2


class Checker:
    def __init__(
        self, query: Query, brokers: str, stores: Stores, definitions: Sequence[Definition], receiver: Receiver
    ) -> None:
        """`definitions` grows with each edit."""
        topics = expected.topics(definitions[0])
        self.watcher = Watcher(stores, expected.views(definitions[0]))
        self.rows_compared = 0
        self._query = query
        self._stores = stores
        self._definitions = definitions
        self._consumer = TopicConsumer(brokers, topics, PARTITIONS)
        self._topics = {name: Topic(name) for name in topics}
        tables = (name.rpartition(".")[2] for name in topics if ".public." in name)
        self._histories = {table: History(table) for table in tables}
        self._receiver = receiver
        posted = stateless.POSTED if definitions[0].has_stateless_views else ()
        self._deliveries = {view: stateless.Deliveries(view) for view in posted}
        self._journal_read = 0
        self._first_definition = 0  # of the round
        self._keys: dict[str, set[int]] = {}  # of each view, at the last check

    @property
    def streamed(self) -> int:
        return sum(history.streamed for history in self._histories.values())

    @property
    def posted(self) -> int:
        return sum(each.delivered for each in self._deliveries.values())

    def check(self, had_gap: bool, lost_commits: bool) -> list[str]:
        """The arguments say what faults have done to Postgres since the last check."""
        first_keys = dict(self._keys)
        problems = self.check_views() + self._check_mapping()
        deleted = self._read_journal()
        problems += self._check_topics(had_gap, lost_commits)
        problems += self._check_webhook() + self._check_pages() if self._deliveries else []
        for view in self._keys:
            self.watcher.look(view)  # so that this round's deletes are not seen in the next
        sightings = self.watcher.take_sightings()
        shelves = set.intersection(*(set(each.shelves) for each in self._definitions[self._first_definition :]))
        self._first_definition = len(self._definitions) - 1
        played = Round(first_keys, deleted, shelves, lost_commits, sightings.lost_stores)
        return _missed_rows(sightings.misses, played) + problems + self._check_retreats(sightings.retreats)

    def check_views(self) -> list[str]:
        problems = []
        for view, query in expected.views(self._definitions[-1]).items():
            read = self._stores.documents if WATCHED[view][0] == "search" else self._stores.hashes
            rows: dict[str, Row] = dict(self._query(query))
            self.rows_compared += len(rows)
            self._keys[view] = set(map(int, rows))
            problems += expected.differences(view, read(view), rows)
        if self._definitions[-1].has_bursts:
            compared, wrong = readings.check(self._query, self._stores)
            self.rows_compared += compared
            problems += wrong
        return problems

    def _check_mapping(self) -> list[str]:
        definition = self._definitions[-1]
        indexes = self._stores.search("GET", "/chaos-products/_mapping") if definition.has_products else {}
        return [
            f"wrong mapping: {index} has {name} for name, and the file {definition.name_type}"
            for index, found in indexes.items()
            if (name := found["mappings"]["properties"]["name"])["type"] != definition.name_type
        ]

    def _check_webhook(self) -> list[str]:
        events, problems = self._receiver.take(), []
        for view, deliveries in self._deliveries.items():
            problems += deliveries.take(events) + deliveries.close_round(dict(self._query(stateless.POSTED[view])))
        return problems

    def _check_pages(self) -> list[str]:
        """It then caches every page, as the application would by reading them."""
        current: dict[str, str] = dict(self._query(stateless.PAGES))
        problems = stateless.stale_pages(self._stores.strings(stateless.PAGE_PREFIX), current)
        self._stores.cache.mset({stateless.PAGE_PREFIX + page: revision for page, revision in current.items()})
        return problems

    def _read_journal(self) -> set[tuple[str, int]]:
        """Returns the rows that have left their tables, if only for a moment."""
        deleted = set()
        query = f"SELECT relation, seq, xid, op, id, rev FROM journal WHERE seq > {self._journal_read} ORDER BY seq"
        for table, *fields in self._query(query):
            entry = Entry(*fields)
            if entry.op in "dx":
                deleted.add((table, entry.id))
            if entry.op != "x" and table in self._histories:
                self._histories[table].learn([entry])
            self._journal_read = entry.seq
        return deleted

    def _check_topics(self, had_gap: bool, lost_commits: bool) -> list[str]:
        problems = []
        for name, record in self._consumer.new_records():
            problems += self._topics[name].take(record)
            if deliveries := self._deliveries.get(stateless.UNFILTERED.get(name, "")):
                deliveries.expect(record)
            if history := self._histories.get(name.rpartition(".")[2]):
                problems += history.take(record)
        for history in self._histories.values():
            problems += history.close_round(had_gap, lost_commits)
        for name, query in expected.topics(self._definitions[-1]).items():
            problems += expected.differences(name, self._topics[name].rows, dict(self._query(query)))
        return problems

    def _check_retreats(self, retreats: list[Retreat]) -> list[str]:
        """A view rightly retreats from a state that Postgres itself has lost."""
        problems = []
        for retreat in retreats:
            history = self._histories[retreat.table]
            before, after = history.seq_of(retreat.id, retreat.from_rev), history.seq_of(retreat.id, retreat.to_rev)
            if before and after and after < before:
                problems.append(f"version went back: {retreat}")
        return problems


def _missed_rows(misses: list[Miss], played: Round) -> list[str]:
    by_look: dict[tuple[str, str], list[int]] = defaultdict(list)
    for miss in filter(played.had_throughout, misses):
        by_look[miss.view, miss.at].append(miss.id)
    return [
        f"missed row: at {at}, {view} lacked {len(ids)} that Postgres had throughout, such as {ids[:10]}"
        for (view, at), ids in by_look.items()
    ]
