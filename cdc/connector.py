"""The interface between a source of changes and Kafka. Register a connector under the entry point `cdc.connectors`.

A plugin subclasses `Connector` and `Session`, which come last, and may offer `Rows`. It writes to Kafka through a
`Log`, with its `Emitter`s and `KeyScan`s. The structs are what passes between them.

A refresh is an incremental snapshot: the source is read again while its changes keep streaming.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from typing import ClassVar, Protocol, runtime_checkable

from msgspec import Struct
from pydantic import BaseModel, SecretStr

from cdc.errors import FatalError, Finding
from cdc.lookup import RowLookup
from cdc.rows import EventParts, Op
from cdc.schema import Schema
from cdc.settings import ConnectorSettings, digest, non_defaults
from cdc.suggestion import Suggestion
from cdc.tls import TlsSettings


class Progress(Struct, frozen=True, omit_defaults=True):
    """How far a refresh is. `total` is an estimate, and 0 if there is none."""

    rows: int
    total: int
    queued_ms: int = 0  # if it is only a queue of ordinary changes, when the oldest of them joined that


class Survey(Struct, frozen=True):
    """What `check` found: findings, and the rows that each topic would carry."""

    findings: list[Finding]
    schemas: dict[str, Schema] = {}
    unique: dict[str, list[list[str]]] = {}  # by topic, its other unique keys
    old_rows_sql: dict[str, str] = {}  # by topic, what would give `before` to the events that lack it


class RowSample(Struct, frozen=True):
    """A few of a topic's rows, by key, in the bytes that events would carry."""

    schema: Schema
    rows: Mapping[bytes, bytes]


class StreamStatus(Struct, frozen=True):
    """What `cdc status` shows of a stream. Times are milliseconds since 1970."""

    inputs: list[str]  # the topics that it reads
    lag: int | None = None  # offsets of those that it has yet to read
    watermark_ms: int | None = None
    newest_ms: int | None = None  # the time of its newest event
    held_by: str | None = None  # the partition that holds the watermark back, if one does
    counted: int = 0  # events that were accepted
    corrected: int = 0  # accepted events that came behind the watermark, within the allowed lateness
    late: int = 0
    unreadable: int = 0
    ignored: int = 0  # later changes to a row that was already read as an event
    checkpoint_ms: int | None = None  # the time of Flink's last checkpoint
    delay_seconds: float | None = None  # how long its oldest unread change, or an overdue checkpoint, has waited


class FailingWrites(Struct, frozen=True):
    """The source refuses the application's own writes to a table, because it is captured."""

    table: str
    problem: str
    statement: str  # the SQL that ends the failures


class SourceStatus(Struct, frozen=True):
    """What `cdc status` shows of a source."""

    reading: bool  # whether some reader, anywhere, holds the source
    behind_bytes: int | None  # the unconfirmed WAL, or its equivalent in another source
    held_bytes: int | None  # the WAL that the source keeps on its disk for us
    notes: list[str] = []
    stream: StreamStatus | None = None
    problem: str | None = None  # what needs a person
    failing_writes: list[FailingWrites] = []
    obstacle: str | None = None  # what keeps the reader from reading, and may end by itself
    confirmed_bytes: int | None = None  # the place in the WAL from which `behind_bytes` counts


class SourceIdentity(Struct, frozen=True):
    """Where a connector's settings lead now. It is stored and shown, so it holds no secret."""

    database: str  # in words. A physical clone has the same.
    server: str  # differs between any two servers that run at once
    has_reader: bool  # whether a reader holds the source on this server


class PlannedSnapshot(Struct, frozen=True):
    """A snapshot that a reader would begin. Its size is an estimate."""

    name: str
    topic: str
    rows: int
    size_bytes: int
    reason: str


class SourcePlan(Struct, frozen=True):
    """What starting a reader would do."""

    published: list[str] = []  # tables whose changes the source would begin to send
    dropped: list[str] = []  # and those whose changes it no longer would
    snapshots: list[PlannedSnapshot] = []
    schemas: dict[str, Schema] = {}  # the schemas that it would declare, by topic


class Message(Struct, frozen=True):
    """A record for some consumer other than a view."""

    topic: str
    key: bytes | None
    value: bytes | None
    headers: Mapping[str, bytes | None]


class Aggregation(Struct, frozen=True):
    """A GROUP BY of a topic's rows, by some columns and by the windows that `cdc_flink.event_time` defines.

    A `timestamp` is taken as UTC. A row whose time is NULL or infinite is in no window.
    """

    time: str  # a column
    step: int  # from one window's start to the next, in milliseconds or months
    hops: int = 1  # a window's length in steps
    in_months: bool = False
    origin_ms: int = 0
    zone: str | None = None
    correction: tuple[str, str] | None = None  # two columns. The second less the first is added to `time`.
    by: tuple[str, ...] = ()
    aggregates: tuple[str, ...] = ()  # expressions in Postgres's SQL, with no subquery
    columns: tuple[str, ...] = ()  # the columns that the aggregates use
    since: datetime | None = None  # only the windows that start then or later
    until: datetime | None = None  # and before then


class Uncomputable(Exception):
    """Why a source cannot compute an aggregation, as a clause that quotes no row."""


class Emitter(Protocol):
    """Writes the events of one topic and schema into the open batch. See `cdc.reader.writer.EventWriter`."""

    def emit(self, op: Op, key: bytes, before: bytes, after: bytes, lsn: int, xid: int, commit_us: int) -> None:
        """`key`, `before` and `after` are JSON. `after` is the whole row, or `null` on a delete."""

    def emit_many(self, events: Iterable[EventParts], xid: int, commit_us: int) -> None:
        """Emit each `(op, key, before, after, lsn)` of one transaction. This is faster than `emit` for each."""

    def reject(self, key: bytes, reason: str) -> None:
        """Dead-letter a row that cannot become an event. The key's next event clears it."""

    def is_rejected(self, key: bytes) -> bool:
        """Whether a key has a dead letter."""

    def clear(self, key: bytes) -> None:
        """Clear a key's dead letter, if it has one."""


class UnsentRows(Protocol):
    """Keeps, in the open batch, the rows of an outbox whose messages could not be sent."""

    def keep(self, key: bytes, row: bytes, reason: str, lsn: int, xid: int, commit_us: int) -> None:
        """Keep a row of any size, and dead-letter it. Only `dlq retry` or `dlq dismiss` resolves that."""

    def note_reuse(self, key: bytes, lsn: int, xid: int, commit_us: int) -> None:
        """A later row has taken a dead letter's key, so a retry must not send the table's row in its place."""


class KeyScan(Protocol):
    """The keys that a topic holds a row for, collected on disk."""

    def advance(self) -> bool:
        """Read a little more of the topic. True once all of it is read."""

    def keys(self) -> Iterator[bytes]: ...

    def close(self) -> None: ...


class Log(Protocol):
    """How a session writes to Kafka, in one transaction per commit. See `cdc.reader.writer.BatchWriter`."""

    @property
    def version(self) -> int:
        """The version of the newest event."""

    @property
    def room(self) -> int:
        """How many more events the batch should take: 0 once it is large or old enough."""

    @property
    def has_news(self) -> bool:
        """Whether the batch holds anything that should be committed without delay."""

    def saved(self) -> Mapping[str, bytes]:
        """The state last saved for each topic."""

    def open_topics(self, names: Mapping[str, str]) -> set[str]:
        """Create what is missing of these topics, given with their sources' names.

        Returns those that need a refresh because they are new, or were lost.
        """

    def replace_topic(self, schema: Schema, name: str) -> None:
        """Delete and recreate a topic, for rows of this shape. Its views keep serving until they are refilled."""

    def is_empty(self, topic: str) -> bool:
        """Whether nothing was written to a topic before this batch."""

    def rejected_keys(self, topic: str) -> Collection[bytes]:
        """The keys of a topic that have a dead letter."""

    def schema(self, topic: str) -> Schema | None:
        """The schema last declared on a topic."""

    def unsaved_schemas(self) -> Mapping[str, Schema]:
        """The last schema of each topic that has no saved state, as after the checkpoint was lost."""

    def declare(self, schema: Schema, source: Mapping[str, str]) -> Emitter:
        """Record a schema, if it is new. `source` is added to each event's `source`."""

    def emitter(self, topic: str, source: Mapping[str, str]) -> Emitter:
        """Return an emitter for the schema last declared on this topic."""

    def send(self, message: Message) -> str | None:
        """Add a message to the batch, creating its topic if need be. Returns the reason if Kafka would refuse it."""

    def unsent_rows(self, schema: Schema, source: Mapping[str, str]) -> UnsentRows:
        """Return the writer that keeps unsent rows of this shape, on the topic `<pipeline>.<connector>._outbox`."""

    def save(self, topic: str, state: bytes, refresh: Progress | None = None, problem: str | None = None) -> None:
        """Keep JSON `state` with the checkpoint. `refresh` and `problem` are what `status` and `wait` report."""

    def note_gap(self, topic: str) -> None:
        """Say that some of a topic's changes will never be emitted, and that a refresh takes their place."""

    def save_part(self, topic: str, name: str, part: bytes | None) -> None:
        """Keep a JSON part of a large state as a record of its own. None removes it.

        Whoever reads the topic's state finds the parts in it, as the list `parts`.
        """

    def save_job(self, topic: str, number: int, job: bytes | None) -> None:
        """Keep a piece of queued work as a record of its own, beside the topic's state. None removes it."""

    def saved_jobs(self, topic: str) -> Mapping[int, bytes]:
        """The jobs that a topic has, by their numbers."""

    def forget(self, topic: str) -> None:
        """Drop a topic's state, with its parts and jobs. Its events stay."""

    def live_keys(self, topic: str, up_to_version: int, ranges: Sequence[tuple[bytes, bytes]] = ()) -> KeyScan:
        """Scan for keys whose last event is a row no newer than this version. Call before the batch's first event.

        With `ranges`, only the keys from each start up to its end. Such scans of one topic share their work.
        """

    def refresh_room(self, topic: str) -> int:
        """How many rows a refresh may add now, so that live changes do not wait long behind them in any view."""

    def count_refreshed(self, topic: str, rows: int) -> None:
        """Count rows that a refresh has added to the batch against `refresh_room`."""

    def pass_barrier(self, token: str) -> None:
        """Tell the `wait` that sent this token that the topics hold all that it asked for."""


class Rows(Protocol):
    """A topic's rows as the source has them now: keys and rows in the very bytes that events would carry.

    Raises `TransientError` once they are no longer of `schema`. A row is None if it can become no event.
    """

    @property
    def schema(self) -> Schema: ...

    def estimate(self) -> int:
        """Estimate the number of rows. Return 0 if that is not known."""

    def scan(self) -> Iterator[Mapping[bytes, bytes | None]]:
        """Yield all rows by key, in pages of bounded size. Each page is read at its own moment."""

    def fetch(self, keys: Sequence[bytes]) -> Iterator[Mapping[bytes, bytes | None]]:
        """Yield the rows that exist for these keys, in pages of bounded size."""

    def close(self) -> None: ...


@runtime_checkable
class ResumableRows(Protocol):
    """`Rows` whose scan another process can resume, as the comparison that `cdc run` keeps up does after a restart."""

    def scan_after(self, cursor: bytes, most: int) -> Iterator[tuple[Mapping[bytes, bytes | None], bytes]]:
        """Like `scan`, from a cursor, which is empty at the start. Yield up to `most` rows a page, with the next one.

        The last page comes with an empty cursor.
        """


class Outbox(Protocol):
    """What commands ask of a connector that sends messages."""

    def check_first_start(self) -> list[Finding]:
        """Report what must be settled before the outbox runs for the first time."""

    def message_of(self, key: bytes, row: bytes, schema: Schema, topic: str | None) -> Message | str:
        """The row's message, or the reason why it makes none. `topic` replaces the row's own."""

    def rows(self) -> Rows | None:
        """The rows that the outbox's table holds now, if it can be read."""

    def holds_unsent(self, position: bytes | None) -> bool:
        """Whether `destroy` would lose a message that a reader at this position has yet to send."""


class Session(ABC):
    """The reader's connection to a source. It calls `start`, and then `read`, `position` and `confirm` in a loop.

    What `position` returns is committed in one transaction with the events before it, and is what the next `start`
    is given, whatever crashes. The framework gives events their versions, and deletes their tombstones.

    A session must emit each change once, in commit order, with its whole row. It must emit nothing that the source
    could still roll back, and must refresh wherever it cannot resume. After a `TransientError` it is closed, and a
    new session starts from the last position. A `FatalError` stops the reader.
    """

    @abstractmethod
    def start(self, log: Log, position: bytes | None, accept_new_source: bool) -> None:
        """Resume from a position. A commit follows before the first `read`.

        Unless `accept_new_source`, refuse a position that another database gave.
        """

    @abstractmethod
    def read(self) -> None:
        """Emit until no more is ready or the batch has no room. With nothing to do, block for under a second."""

    @abstractmethod
    def position(self) -> bytes:
        """Finish the batch, and return the JSON from which to resume after it."""

    @abstractmethod
    def confirm(self) -> None:
        """The last position is committed, so the source may drop what lies before it."""

    def finish(self) -> None:
        """The reader was told to stop, and all is committed. `close` follows."""
        return

    @abstractmethod
    def close(self) -> None: ...


class Connector(ABC):
    """One entry under `connectors:`. Making one must not touch the network."""

    Settings: ClassVar[type[ConnectorSettings]]
    # A digest of the settings, less their secrets. Only a reader of the pipeline's current definition may read.
    definition: str | None = None
    needed: Collection[str] = ()  # the topics that the pipeline's views and streams read. It is set before `open`.
    view_labels: Mapping[str, Collection[str]] = {}  # by topic, the views that read it. It is set then too.

    def __init__(self, pipeline: str, name: str, settings: ConnectorSettings) -> None:
        self.pipeline = pipeline
        self.name = name
        self.definition = digest(_without_access(settings))

    @abstractmethod
    def topic_of(self, source: str) -> str | None:
        """The topic that a view's `from` means, by the settings alone. None if it is not this connector's."""

    @abstractmethod
    def check(self, needed: Collection[str], running: Collection[str]) -> Survey:
        """Test all that a reader needs, and change nothing.

        Views read the topics in `needed`, so none may be passed over. Those in `running` were written before:
        trouble with one of them is a warning, so that it does not keep the rest from starting.
        """

    def check_saved(self, needed: Collection[str], running: Collection[str], saved: Mapping[str, bytes]) -> Survey:
        """Override this in place of `check` if the findings depend on what its session last saved for each topic."""
        return self.check(needed, running)

    @abstractmethod
    def open(self) -> Session | None:
        """Become the source's only reader, or return None while another is. The former one is then fenced."""

    @abstractmethod
    def send_barrier(self, token: str) -> None:
        """Have the reader call `Log.pass_barrier` once all changes so far, and pending refreshes, are in Kafka.

        It may be lost while no reader runs: the caller repeats it.
        """

    def sending_barriers(self) -> AbstractContextManager[Callable[[str, Sequence[str]], None]]:
        """Gives a function that sends a barrier for some topics, and may be called many times a second.

        The reader may pass `topic_token` for each topic that holds all its earlier changes, in place of the token.
        """
        return nullcontext(lambda token, _: self.send_barrier(token))

    @abstractmethod
    def request_refresh(self, topic: str, keys: Sequence[bytes] | None = None) -> None:
        """Have the reader read a source, or some keys of it, again. Ordered before any later barrier."""

    @classmethod
    def suggest(cls, pipeline: str | None, name: str, settings: ConnectorSettings) -> Suggestion:
        """Suggest settings for `init` that pass `check`, within the scope of the given ones. Changes nothing."""
        raise FatalError(f"A connector of the type {settings.type} cannot suggest its settings.")

    def addresses(self) -> list[str]:
        """Where the source is, by the settings alone and with no secret.

        A connector that gives any also has the next three methods. Its pipeline's name then belongs to one source.
        """
        return []

    def identify(self) -> SourceIdentity | None:
        """Ask the source for its identity."""
        return None

    def database_of(self, position: bytes) -> str | None:
        """The `SourceIdentity.database` that gave this position."""
        return None

    def can_resume(self, position: bytes, last_read_ms: int | None) -> bool:
        """Whether this server can resume from a position with no refresh. The old one was read until `last_read_ms`."""
        return False

    def plan(self, saved: Mapping[str, bytes], lost: Collection[str]) -> SourcePlan:
        """Say what a start would do. `saved` is each topic's state, and `lost` lists the topics that are gone."""
        return SourcePlan()

    def writes(self, topic: str, state: bytes) -> bool:
        """Whether the settings still name a topic that a session saved this state for. If not, it is an orphan."""
        return True

    def hidden(self) -> frozenset[str]:
        """One string for each thing that the settings keep out of Kafka, such as a column. They are stored."""
        return frozenset()

    def reveals(self, hidden: Collection[str]) -> list[str]:
        """Which of another definition's `hidden` strings these settings might let into Kafka."""
        return sorted(set(hidden) - self.hidden())

    def notes(self) -> list[str]:
        """What `check` should say of this installation, though nothing is wrong."""
        return []

    def outbox(self) -> Outbox | None:
        """Return the connector's outbox, or None if it has none."""
        return None

    def notes_on(self, saved: Mapping[str, bytes]) -> list[str]:
        """What `status` should say of the state that the session last saved for each topic. Touches no network."""
        return []

    def is_document(self, topic: str) -> bool:
        """Whether its rows are read whenever they may have changed, so that some events change nothing."""
        return False

    def tables_of(self, topic: str, state: bytes) -> list[str]:
        """The tables that a document is made from, by the state last saved for its topic. Touches no network."""
        return []

    def rows(self, topic: str, state: bytes) -> Rows:
        """Open a topic's source rows for `verify`. `state` is what the session last saved for this topic."""
        raise FatalError(f"The connector {self.name} cannot read its source for a comparison.")

    def look_up(self, topic: str, state: bytes) -> RowLookup | None:
        """Open a topic's source for `cdc why`. With None, that command makes do with `rows`."""
        return None

    def reading_rows(self) -> AbstractContextManager[object]:
        """Within this block `rows` may keep connections for its next calls, which may come from several threads."""
        return nullcontext()

    def sample(self, topics: Collection[str], saved: Mapping[str, bytes], count: int) -> Iterator[RowSample]:
        """Yield up to `count` rows of each of these topics for `check`, as a reader with these settings would."""
        return iter(())

    def aggregate(
        self, topic: str, state: bytes, aggregation: Aggregation, check_cancelled: Callable[[], None]
    ) -> Generator[Sequence[bytes], None, None]:
        """Yield each group's `by`, window start and end, and aggregates, each as JSON, for `verify` of a stream.

        Each group is read at one moment. Call `check_cancelled` while the source works: it raises to end the reading.
        """
        raise Uncomputable(f"the connector {self.name} computes no aggregates")

    @abstractmethod
    def status(self) -> SourceStatus: ...

    @abstractmethod
    def destroy(self) -> list[str]:
        """Remove what the reader made in the source, and say what was done."""


def topic_token(token: str, topic: str) -> str:
    """What a session gives `Log.pass_barrier` to pass a barrier for one topic alone."""
    return f"{token}/{topic}"


def _without_access(settings: BaseModel) -> dict[str, object]:
    """The settings less their address, credentials and certificates, in which instances may differ."""
    given = non_defaults(settings).items()
    return {
        name: value for name, value in given if not isinstance(value, SecretStr | TlsSettings) and name != "aws_iam"
    }
