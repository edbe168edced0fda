"""Sees to it that old values leave a process's topics and new ones are safe there, from a thread of its own."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from contextvars import copy_context
from datetime import timedelta

import structlog

from cdc.errors import CdcError, FatalError
from cdc.log import replication, retention, topics
from cdc.log.clients import Kafka
from cdc.log.names import definitions_topic
from cdc.log.retention import TopicKind
from cdc.log.segments import SegmentRoller

log = structlog.get_logger()

FIRST_SECONDS = 10  # by when a reader has opened its topics


def upkeep_seconds(history: timedelta) -> float:
    """Well within the quarter of a history that the bound has to spare."""
    return min(max(history.total_seconds() / 16, 0.5), 3600)


class TopicUpkeep:
    """`name` starts its transactional id."""

    def __init__(self, kafka: Kafka, name: str, kinds: Mapping[str, TopicKind] | None = None) -> None:
        self.kinds = kinds or {}  # the topics by name. Any thread may replace it.
        self._kafka = kafka
        self._roller = SegmentRoller(kafka, f"{name}._upkeep")
        self._told: set[str] = set()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=copy_context().run, args=[self._run], daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        seconds = upkeep_seconds(self._kafka.settings.history)
        wait = min(seconds, FIRST_SECONDS)
        while not self._stop.wait(wait):
            wait = seconds
            try:
                self._step()
            except CdcError as error:
                log.warning(error.problem, remedy=error.remedy or None, action="old values stay until the next try")
            except Exception:  # or they would stay for good, while the pipeline runs on
                log.exception("Could not look after the topics")

    def _step(self) -> None:
        kinds = self.kinds
        found = topics.describe(self._kafka, [*kinds, definitions_topic(self._kafka.pipeline)] if kinds else [])
        copies, compacted = topics.copies(self._kafka, found), {}
        for name, config, own in topics.each_config(self._kafka, found):
            self._make_safe(name, replication.unsafe(copies.get(name, 1), config), own)
            if name not in kinds:  # the definitions hold no row's values
                continue
            config |= self._configure(name, kinds[name], config, own)
            if "compact" in config["cleanup.policy"]:
                compacted[found[name]] = {key: value for key, value in config.items() if key.endswith(".ms")}
        self._roller.roll(compacted)

    def _make_safe(self, name: str, safe: Mapping[str, str], own: Mapping[str, str]) -> None:
        """Leaves alone what a user has set on the topic."""
        if changes := {key: value for key, value in safe.items() if key not in own}:
            with suppress(FatalError):  # the check at each start warns of it
                topics.configure(self._kafka, name, changes)
                log.info("Changed a topic's settings to outlast a broker", topic=name, settings=_listed(changes))

    def _configure(self, name: str, kind: TopicKind, config: dict[str, str], own: dict[str, str]) -> dict[str, str]:
        """Returns what it has changed."""
        history = self._kafka.settings.history
        changes = {key: str(value) for key, value in retention.changes(kind, history, config, own).items()}
        try:
            if changes:
                topics.configure(self._kafka, name, changes)
                log.info("Changed a topic's settings to follow kafka.history", topic=name, settings=_listed(changes))
        except FatalError as refusal:
            remedy = f"Grant AlterConfigs on the topic, or set {_listed(changes)} on it yourself."
            self._warn(name, refusal.problem, remedy)
            return {}
        if longer := retention.too_long(kind, history, config | changes):
            remedy = f"Unless you want that, set {_listed(longer)} on it while no view lags."
            self._warn(name, "It has settings of its own.", remedy)
        return changes

    def _warn(self, name: str, cause: str, remedy: str) -> None:
        if name not in self._told:
            self._told.add(name)
            log.warning(f"The topic {name} may keep old values past three times kafka.history. {cause}", remedy=remedy)


def _listed(settings: Mapping[str, object]) -> str:
    return ",".join(f"{key}={value}" for key, value in settings.items())
