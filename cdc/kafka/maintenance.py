"""Keeps topics' settings right and rolls their idle segments, so that old values are compacted away in time."""

import threading
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from contextvars import copy_context
from datetime import timedelta

import structlog
from more_itertools import chunked

from cdc.errors import CdcError, FatalError
from cdc.kafka import topic_config, topics
from cdc.kafka.checkpoint import now_ms
from cdc.kafka.clients import REQUEST_SECONDS, Kafka
from cdc.kafka.records import read_spans
from cdc.kafka.topic_config import TopicKind
from cdc.kafka.topics import Topic
from cdc.topic_names import definitions_topic

log = structlog.get_logger()

_FIRST_SECONDS = 10  # until the first round, so that a reader has opened its topics
_JOIN_SECONDS = 0.2  # for the producer to add the partitions to its transaction, of which it gives no sign
_HELD_MS = 30_000
_PARTITIONS_AT_ONCE = 1000

_PartitionEnd = tuple[Topic, int, int]  # a partition's topic, number and end offset


def maintenance_seconds(history: timedelta) -> float:
    """The time between two rounds, well within the quarter of a history that the bound has to spare."""
    return min(max(history.total_seconds() / 16, 0.5), 3600)


class TopicMaintenance:
    """Looks after one process's topics, from a thread of its own. `name` starts its transactional id."""

    def __init__(self, kafka: Kafka, name: str, kinds: Mapping[str, TopicKind] | None = None) -> None:
        self.kinds = kinds or {}  # the topics by name. Any thread may replace it.
        self._kafka = kafka
        self._roller = _SegmentRoller(kafka, f"{name}._upkeep")
        self._warned: set[str] = set()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=copy_context().run, args=[self._run], daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        seconds = maintenance_seconds(self._kafka.settings.history)
        wait = min(seconds, _FIRST_SECONDS)
        while not self._stop.wait(wait):
            wait = seconds
            try:
                self._maintain(self.kinds)
            except CdcError as error:
                log.warning(error.problem, remedy=error.remedy or None, action="old values stay until the next try")
            except Exception:  # or they would stay for ever, while the pipeline runs on
                log.exception("Could not look after the topics")

    def _maintain(self, kinds: Mapping[str, TopicKind]) -> None:
        found = topics.describe(self._kafka, [*kinds, definitions_topic(self._kafka.pipeline)] if kinds else [])
        replicas, compacted = topics.replication_factors(self._kafka, found), {}
        for name, config, own in topics.each_config(self._kafka, found):
            self._set_replication(name, topic_config.unsafe_settings(replicas.get(name, 1), config), own)
            if name not in kinds:  # the definitions hold no row's values
                continue
            config |= self._set_retention(name, kinds[name], config, own)
            if "compact" in config["cleanup.policy"]:
                compacted[found[name]] = {key: value for key, value in config.items() if key.endswith(".ms")}
        self._roller.roll(compacted)

    def _set_replication(self, name: str, safe: Mapping[str, str], own: Mapping[str, str]) -> None:
        """Leaves alone what a user has set on the topic."""
        if changes := {key: value for key, value in safe.items() if key not in own}:
            with suppress(FatalError):  # the check at each start warns of it
                topics.configure(self._kafka, name, changes)
                log.info("Changed a topic to survive a broker's failure", topic=name, settings=_listed(changes))

    def _set_retention(self, name: str, kind: TopicKind, config: dict[str, str], own: dict[str, str]) -> dict[str, str]:
        """Returns the settings that it has changed."""
        history = self._kafka.settings.history
        changes = {key: str(ms) for key, ms in topic_config.retention_changes(kind, history, config, own).items()}
        try:
            if changes:
                topics.configure(self._kafka, name, changes)
                log.info("Changed a topic's settings to follow kafka.history", topic=name, settings=_listed(changes))
        except FatalError as error:
            remedy = f"Grant AlterConfigs on the topic, or set {_listed(changes)} on it yourself."
            self._warn(name, error.problem, remedy)
            return {}
        if longer := topic_config.overlong_retention(kind, history, config | changes):
            remedy = f"Unless you want that, set {_listed(longer)} on it while no view lags."
            self._warn(name, "Its settings were made by hand, or for a longer history.", remedy)
        return changes

    def _warn(self, name: str, cause: str, remedy: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            log.warning(f"The topic {name} may keep old values past three times kafka.history. {cause}", remedy=remedy)


def _listed(settings: Mapping[str, object]) -> str:
    return ",".join(f"{key}={value}" for key, value in settings.items())


class _SegmentRoller:
    """Rolls the segments of idle partitions, so that Kafka compacts them.

    Kafka rolls a segment only when something is appended, never compacts the active one, and removes a tombstone only
    while it compacts a later one. So an idle partition gets the marker of an empty transaction, which no consumer sees.
    """

    def __init__(self, kafka: Kafka, transactional_id: str) -> None:
        self._kafka = kafka
        self._transactional_id = transactional_id
        self._finished: set[_PartitionEnd] = set()
        self._tried: set[_PartitionEnd] = set()

    def roll(self, configs: Mapping[Topic, Mapping[str, str]]) -> None:
        """A restart loses nothing, since a partition's offsets tell how many markers it has had."""
        kafka, history, now = self._kafka, self._kafka.settings.history, now_ms()
        since = {topic: now - topic_config.roll_period_ms(history, config) for topic, config in configs.items()}
        idle = topics.idle_ends(kafka, since)
        due: set[_PartitionEnd] = set()
        for topic, ends in idle.items():  # a partition is due while there is a record among its last offsets
            rolls = topic_config.rolls_needed(history, configs[topic])
            spans = {
                n: range(max(0, end - rolls), end) for n, end in ends.items() if (topic, n, end) not in self._finished
            }
            for records, _ in read_spans(kafka, topic.name, spans):
                due.update((topic, record.partition, ends[record.partition]) for record in records)
        self._finished = {(topic, *each) for topic, ends in idle.items() for each in ends.items()} - due
        for some in chunked(due - self._tried, _PARTITIONS_AT_ONCE):
            self._append_markers(some, with_records=False)
        for some in chunked(due & self._tried, _PARTITIONS_AT_ONCE):  # the last try did not move them
            self._append_markers(some, with_records=True)
        self._tried = due

    def _append_markers(self, partitions: Collection[_PartitionEnd], with_records: bool) -> None:
        """A partition joins a transaction when a record is queued for it, and the abort drops what is still queued."""
        with self._kafka.errors():
            producer = self._kafka.producer(self._transactional_id, {"linger.ms": _HELD_MS})
            for name in {topic.name for topic, _, _ in partitions}:
                producer.list_topics(name, REQUEST_SECONDS)
            producer.init_transactions(REQUEST_SECONDS)
            producer.begin_transaction()
            for topic, number, _ in partitions:
                producer.produce(topic.name, None, b"{}", number)
            if with_records:
                producer.flush(REQUEST_SECONDS)
            else:
                time.sleep(_JOIN_SECONDS)
            producer.abort_transaction(REQUEST_SECONDS)
