"""A pipeline's name belongs to one source: the one that its checkpoint was read from.

Staging that is given production's name and Kafka must not fence, read or delete what is production's. A physical copy
has its original's identity, so a reader also records its server, its addresses and a heartbeat.
"""

import re
import time
from collections.abc import Collection, Iterator, Mapping

from msgspec import Struct

from cdc.connector import Connector, SourceIdentity
from cdc.errors import CdcError, FatalError, TransientError
from cdc.kafka.checkpoint import Checkpoint, CheckpointHead
from cdc.kafka.clients import REQUEST_SECONDS
from cdc.pipeline import LoadedPipeline
from cdc.retry import attempts

SILENCE_SECONDS = 6  # a reader counts as gone after this long without a heartbeat
SILENCE_BEFORE_ACCEPTING_SECONDS = 15
CLOCK_SKEW_SECONDS = 60  # an older heartbeat is not watched at all
POLL_SECONDS = 0.2

_RENAME = "If this is another deployment, such as staging, give it a `name` of its own. If `url` is wrong, correct it."


class OtherSourceError(FatalError):
    """The checkpoint is of another database, or of a server that may be another."""

    def __init__(self, problem: str, remedy: str, in_use: bool = False, same_database: bool = False) -> None:
        super().__init__(problem, remedy)
        self.in_use = in_use  # its reader is alive
        self.same_database = same_database  # so it may be a failover that has yet to finish


class AcceptedDatabase(Struct, frozen=True):
    """What `--accept-new-database` allows: this database, in place of this reader's. The next reader uses it up."""

    database: str | None
    replaces: str | None

    def covers(self, found: SourceIdentity | None, head: CheckpointHead | None) -> bool:
        return self == _acceptance(found, head)


def accept_present_sources(pipeline: LoadedPipeline, only: Collection[str] = ()) -> dict[str, AcceptedDatabase]:
    """Accepts, for each connector, whichever database its settings lead to at this moment."""
    accepted = {}
    for name, connector in pipeline.connectors.items():
        if not only or name in only:
            with Checkpoint(pipeline.kafka, pipeline.internal_topics(name)) as checkpoint:
                accepted[name] = _acceptance(connector.identify(), checkpoint.catch_up(stable=True).head())
    return accepted


def require_own_source(pipeline: LoadedPipeline, accepted: Mapping[str, AcceptedDatabase] | None = None) -> None:
    """Raises `OtherSourceError`, or `TransientError` if it cannot check now. Changes nothing."""
    for _, error in ownership_errors(pipeline, accepted or {}):
        raise error


def ownership_errors(
    pipeline: LoadedPipeline, accepted: Mapping[str, AcceptedDatabase]
) -> Iterator[tuple[str, CdcError]]:
    """Each connector that may not use the pipeline's name, and why."""
    connectors = [each for each in pipeline.connectors.values() if each.addresses()]
    without_checkpoint = 0
    for connector in connectors:
        try:
            with Checkpoint(pipeline.kafka, pipeline.internal_topics(connector.name)) as checkpoint:
                require_own_checkpoint(connector, checkpoint, accepted.get(connector.name))
                without_checkpoint += checkpoint.head() is None
            if without_checkpoint == len(connectors):
                _require_own_under_other_names(pipeline, connectors, accepted)
        except CdcError as error:
            yield connector.name, error


def require_own_checkpoint(
    connector: Connector, checkpoint: Checkpoint, accepted: AcceptedDatabase | None = None
) -> None:
    """While the source is down, the recorded address stands in for it, so that workers and rebuilds continue."""
    if not connector.addresses() or (head := checkpoint.catch_up(stable=True).head()) is None:
        return
    try:
        found = connector.identify()
    except CdcError as error:
        if head.reader is None or _has_address_of(connector, head):  # release 0.1.0 recorded none
            return
        raise TransientError(
            f"Cannot tell whether the pipeline {connector.pipeline} is this database's: "
            f"it last read{_place(head)}, and `url` names another address. {error.problem}",
            error.remedy,
        ) from None
    require_own_head(connector, found, checkpoint, accepted)


def require_own_head(
    connector: Connector,
    found: SourceIdentity | None,
    checkpoint: Checkpoint,
    accepted: AcceptedDatabase | None,
    reader_id: str | None = None,
) -> None:
    """Checks a checkpoint that has just been read. A reader, which holds its source already, gives its own id."""
    head = checkpoint.head()
    if found is None or head is None or _is_same_server(connector, found, head, reader_id):
        return
    database = connector.database_of(bytes(head.position))
    same_database = found.database == database
    is_accepted = accepted is not None and accepted.covers(found, head)
    silence = SILENCE_BEFORE_ACCEPTING_SECONDS if is_accepted else SILENCE_SECONDS
    is_unchanged = (checkpoint.catch_up(stable=True).head() == head for _ in attempts(silence, POLL_SECONDS))
    if _may_be_alive(head, reader_id) and not all(is_unchanged):
        later, found = checkpoint.head(), connector.identify()  # our own server may have restarted meanwhile
        is_elsewhere = found and later and not _is_same_server(connector, found, later, reader_id)
        if later and is_elsewhere and _may_be_alive(later, reader_id):
            ours = "a copy of that one, on another server" if same_database else "a different one"
            raise OtherSourceError(
                f"The pipeline {connector.pipeline} belongs to another database: its reader is running{_place(later)}, "
                f"and `url` leads to {ours}.",
                f"{_RENAME}\nTo move the pipeline here, stop that reader first.",
                in_use=True,
                same_database=same_database,
            )
        require_own_head(connector, found, checkpoint, accepted, reader_id)
    elif not (is_accepted or (same_database and _has_moved_here(connector, head))):
        why = f"that was {database}, and `url` leads to {found.database}"
        if same_database:
            why = "`url` leads to a server that cannot resume from its checkpoint, and may be a copy"
        raise OtherSourceError(
            f"The pipeline {connector.pipeline} belongs to the database that it last read{_place(head)}: {why}.",
            f"{_RENAME}\nTo make every view equal to this database instead, run once with --accept-new-database.",
            same_database=same_database,
        )


def _acceptance(found: SourceIdentity | None, head: CheckpointHead | None) -> AcceptedDatabase:
    return AcceptedDatabase(found.database if found else None, head.reader_id if head else None)


def _is_same_server(connector: Connector, found: SourceIdentity, head: CheckpointHead, reader_id: str | None) -> bool:
    if found.database != connector.database_of(bytes(head.position)):
        return False
    return found.server == head.reader.server if head.reader else found.has_reader and reader_id is None


def _has_address_of(connector: Connector, head: CheckpointHead) -> bool:
    return head.reader is not None and not set(head.reader.addresses).isdisjoint(connector.addresses())


def _has_moved_here(connector: Connector, head: CheckpointHead) -> bool:
    """Whether the source was restarted, restored or failed over. A new address counts only if it needs no refresh."""
    last_read_ms = head.reader.heartbeat_ms if head.reader else None
    return _has_address_of(connector, head) or connector.can_resume(bytes(head.position), last_read_ms)


def _may_be_alive(head: CheckpointHead, reader_id: str | None) -> bool:
    if head.reader and (head.reader.stopped or head.reader.id == reader_id):
        return False
    return time.time() - (head.reader.heartbeat_ms if head.reader else head.ts_ms) / 1000 < CLOCK_SKEW_SECONDS


def _require_own_under_other_names(
    pipeline: LoadedPipeline, connectors: list[Connector], accepted: Mapping[str, AcceptedDatabase]
) -> None:
    """A file that calls its connectors otherwise would still share the sinks' topics and groups."""
    with pipeline.kafka.admin() as admin:
        listed = admin.list_topics(timeout=REQUEST_SECONDS).topics
    pattern = re.compile(rf"{re.escape(pipeline.name)}\.([^.]+)\._checkpoint")
    others = {match[1] for topic in listed if (match := pattern.fullmatch(topic))} - pipeline.sinks.keys()
    errors: list[CdcError] = []
    for name in sorted(others):
        with Checkpoint(pipeline.kafka, pipeline.internal_topics(name)) as checkpoint:
            head = checkpoint.catch_up(stable=True).head()
            for connector in connectors if head and head.reader and head.reader.addresses else ():
                try:
                    acceptance = _acceptance(connector.identify(), head) if connector.name in accepted else None
                    require_own_checkpoint(connector, checkpoint, acceptance)
                    return
                except CdcError as error:
                    errors.append(error)
    if errors:
        raise errors[0]


def _place(head: CheckpointHead) -> str:
    return f" at {', '.join(head.reader.addresses)}" if head.reader else ""
