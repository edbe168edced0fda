"""The reader's loop: take the source, commit batch after batch, and start over on any doubt."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

import structlog

from cdc.connector import Connector, Session
from cdc.errors import FatalError, TransientError
from cdc.kafka.checkpoint import Checkpoint, ReaderIdentity, last_head
from cdc.kafka.clients import Kafka
from cdc.kafka.definitions import DefinitionTopic
from cdc.kafka.maintenance import TopicMaintenance
from cdc.kafka.topic_config import TopicKind
from cdc.kafka.topics import describe_seconds
from cdc.reader.ownership import AcceptedDatabase, OtherSourceError, require_own_head
from cdc.reader.writer import BatchWriter
from cdc.retry import Backoff, Interval
from cdc.runtime.heartbeats import LoopHeartbeat
from cdc.topic_names import InternalTopics

log = structlog.get_logger()

CHECKPOINT_HEARTBEAT_SECONDS = 2  # shows other deployments that this reader is alive: see ownership.py
IDLE_COMMIT_SECONDS = 2  # advances an idle slot, which is what Debezium's heartbeat is for
TOPIC_CHECK_SECONDS = 3
DEFINITION_CHECK_SECONDS = 1
STANDBY_SECONDS = 0.5
HOLDER_CHECK_SECONDS = 10
# Kafka closes a transaction after it has answered. If the next one comes sooner, librdkafka waits 20 ms to try again.
CLOSING_SECONDS = 0.005


def run_reader(
    kafka: Kafka,
    connector: Connector,
    stop: threading.Event,
    accepted: AcceptedDatabase | None = None,
    heartbeat: LoopHeartbeat | None = None,
) -> None:
    """Returns when told to stop, and raises `FatalError` when only a person can help."""
    backoff, heartbeat = Backoff(), heartbeat or LoopHeartbeat()
    announcement = Interval(600)
    guard = DefinitionGuard(kafka, connector)
    reader_id = secrets.token_hex(8)
    while not stop.is_set():
        try:
            heartbeat.enter("opening")
            # Take the source before fencing in Kafka, so that a standby never fences a healthy reader.
            if not (is_current := guard.is_current()) or (session := connector.open()) is None:
                if is_current and announcement.due():
                    log.info("Another reader holds the source. Standing by")
                if is_current and (problem := guard.holder_problem()):
                    heartbeat.failed("waiting", problem)
                else:
                    heartbeat.succeeded("standby")
                stop.wait(STANDBY_SECONDS)
                continue
            try:
                with kafka.errors(), _fence(kafka, connector, reader_id, accepted) as (writer, accept_new_source):
                    if guard.is_current():  # a later definition's reader may have come and gone meanwhile
                        session.start(writer, writer.position, accept_new_source)
                        _stream(kafka, session, writer, guard, stop, heartbeat)
                        session.finish()
                        writer.heartbeat(stopped=True)
            finally:
                heartbeat.enter("closing")
                session.close()
        except TransientError as error:
            log.warning(error.problem, remedy=error.remedy or None, action="retrying from the checkpoint")
            heartbeat.failed("retrying", error)
            stop.wait(backoff.after_failure())


def commit(session: Session, writer: BatchWriter, position: bytes) -> None:
    """Publishes the batch and its checkpoint together, and only then lets the source drop what they cover."""
    writer.commit(position)
    session.confirm()


def _stream(
    kafka: Kafka,
    session: Session,
    writer: BatchWriter,
    guard: "DefinitionGuard",
    stop: threading.Event,
    heartbeat: LoopHeartbeat,
) -> None:
    """Commits batch after batch, until told to stop or another definition becomes current."""
    commit(session, writer, session.position())
    idle_commit, topic_check = Interval(IDLE_COMMIT_SECONDS), Interval(TOPIC_CHECK_SECONDS)
    definition_check, keepalive = Interval(DEFINITION_CHECK_SECONDS), Interval(CHECKPOINT_HEARTBEAT_SECONDS)
    definition_check.restart()
    keepalive.restart()
    internal = dict.fromkeys(writer.names.all, TopicKind.INTERNAL)
    with closing(TopicMaintenance(kafka, writer.names.checkpoint, internal)) as maintenance:
        while not stop.is_set():
            heartbeat.succeeded()
            session.read()
            position = session.position()
            # A position moves without events when only other tables are written. Committing it frees their WAL.
            if writer.has_news or (position != writer.position and idle_commit.due()):
                full = not writer.room
                commit(session, writer, position)
                keepalive.restart()
                stop.wait(0 if full else CLOSING_SECONDS)
            elif keepalive.due():
                writer.heartbeat()
            if topic_check.due():
                writer.require_same_topics()
                writer.drop_expired_scans()
                maintenance.kinds = internal | dict.fromkeys(saved := writer.saved(), TopicKind.EVENTS)
                topic_check.seconds = describe_seconds(len(saved), TOPIC_CHECK_SECONDS)
            if definition_check.due() and not guard.is_current():
                return


@contextmanager
def _fence(
    kafka: Kafka, connector: Connector, reader_id: str, accepted: AcceptedDatabase | None
) -> Iterator[tuple[BatchWriter, bool]]:
    """Does the fencing of former readers, unless they read another source. Also says whether to accept a new one."""
    names, found = InternalTopics(connector.pipeline, connector.name), connector.identify()
    with Checkpoint(kafka, names) as checkpoint:
        try:
            if found:
                require_own_head(connector, found, checkpoint.catch_up(stable=True), accepted, reader_id)
        except OtherSourceError as error:
            if error.same_database:  # in a failover, the old primary's reader may have yet to notice
                raise TransientError(error.problem, error.remedy) from None
            raise
        checked = checkpoint.head()
    server = found.server if found else None
    reader = ReaderIdentity(reader_id, server, connector.addresses(), definition=connector.definition)
    with closing(BatchWriter(kafka, names, reader, connector.view_labels)) as writer:
        if found and writer.head and writer.head.reader_id != (checked.reader_id if checked else None):
            raise TransientError("Another reader wrote the checkpoint while this one was starting.")
        yield writer, accepted is not None and accepted.covers(found, writer.head)


class DefinitionGuard:
    """Lets only a reader of the current definition read, and tells a standby whether the active reader is one."""

    def __init__(self, kafka: Kafka, connector: Connector) -> None:
        self._kafka = kafka
        self._connector = connector
        self._definitions = DefinitionTopic(kafka, connector.pipeline)
        self._was_current = True
        self._holder_check = Interval(HOLDER_CHECK_SECONDS)
        self._holder_problem: FatalError | None = None

    def is_current(self) -> bool:
        if (definition := self._connector.definition) is None:
            return True
        is_current = self._definitions.read().age_of(self._connector.name, definition) == "current"
        if self._was_current and not is_current:
            log.info("The current definition has other settings for this connector. Going on standby")
        self._was_current = is_current
        return is_current

    def holder_problem(self) -> FatalError | None:
        """What is wrong with the other reader that holds the source."""
        names = InternalTopics(self._connector.pipeline, self._connector.name)
        if self._connector.definition and self._holder_check.due() and (head := last_head(self._kafka, names)):
            known, self._holder_problem = self._holder_problem, other_reader_problem(self._connector, head.definition)
            self._holder_check.seconds = DEFINITION_CHECK_SECONDS if self._holder_problem else HOLDER_CHECK_SECONDS
            if self._holder_problem and not known:
                log.info(f"{self._holder_problem.problem} Waiting for that reader to end")
        return self._holder_problem


def other_reader_problem(connector: Connector, read_with: str | None) -> FatalError | None:
    """`read_with` is the definition that the connector's checkpoint was last written with."""
    if connector.definition in (None, read_with):
        return None
    if read_with is None:
        return FatalError(
            f"The topics of {connector.name} were last written by Headrace 0.1.0, which may have other settings.",
            "Stop every `cdc run` of that release, and start this one.",
        )
    return FatalError(
        f"The topics of {connector.name} were last written with other settings than the pipeline file now has.",
        "Start `cdc run` with this file. `cdc plan` says what that would do.",
    )
