"""Lists unresolved dead letters, has their rows sent again, and dismisses them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import msgspec
from more_itertools import map_reduce

from cdc.errors import CdcError, ConfigError
from cdc.health.observer import Observer, read_dead_letters
from cdc.kafka import topics
from cdc.kafka.dead_letters import DeadLetter, DeadLetterTopic, UnsentRowReader, outbox_topic
from cdc.kafka.records import read_spans
from cdc.operations.redelivery import discard_messages, reapply_foreign_records, resend_messages
from cdc.operations.wait import Deadline, wait_for_reader
from cdc.pipeline import LoadedPipeline
from cdc.rows import decode_row, has_columns, text_of
from cdc.stored import open_stored
from cdc.worker.generations import is_as_configured

OUTBOX = "outbox"  # as a place, it means that of any connector
READER_SECONDS = 60  # how long a retry waits for a reader that is behind


@dataclass(frozen=True)
class DeadLetterEntry:
    """A dead letter, and the part of the pipeline that it belongs to."""

    letter: DeadLetter
    connector: str | None  # whose row it is, unless someone else writes its topic
    sink: str | None  # None if the row never reached its topic
    late_for: str | None = None  # the stream that it came too late for
    of_outbox: bool = False

    @property
    def view(self) -> str | None:
        return self.sink and f"{self.sink}.{self.letter.view}"

    @property
    def place(self) -> str:
        return self.view or self.late_for or self.letter.topic

    @property
    def holds_no_row(self) -> bool:
        """Whether its record was not a row's change, so that no later event may ever resolve it."""
        return self.sink is not None and self.letter.version is None

    @property
    def key_forms(self) -> set[str]:
        """The ways to name its key on the command line: as JSON, and as the id within that."""
        key_forms = {self.letter.key}
        with suppress(ValueError, msgspec.DecodeError, RecursionError):
            key_forms.add(":".join(text_of(each, "text") or "null" for each in decode_row(self.letter.key).values()))
        return key_forms

    def __str__(self) -> str:
        return f"{self.place} {self.letter.key}: {self.letter.reason}"


_Entries = list[DeadLetterEntry]


@dataclass(frozen=True)
class DeadLetterFilter:
    """Which dead letters a command means. Each part that is given narrows it."""

    keys: Sequence[str] = ()
    place: str | None = None
    reason: str | None = None  # text that the reason must contain

    def among(self, entries: Iterable[DeadLetterEntry]) -> _Entries:
        """Raises `ConfigError` for a key that no dead letter has."""
        placed = (each for each in entries if self.place in (None, each.place, each.of_outbox and OUTBOX))
        chosen = [each for each in placed if (self.reason or "") in each.letter.reason]
        if not self.keys:
            return chosen
        wanted = set(self.keys)
        chosen = [each for each in chosen if each.key_forms & wanted]
        if unknown := wanted.difference(*(each.key_forms for each in chosen)):
            raise ConfigError(f"No such dead letter has the key {min(unknown)}.", "`cdc dlq list` shows the keys.")
        return chosen


EVERY = DeadLetterFilter()


@dataclass(frozen=True)
class RetryOutcome:
    """What `cdc dlq retry` did."""

    asked: int = 0  # rows that a reader will read again
    applied: int = 0  # records of foreign topics that were given to their views again
    sent: int = 0  # messages of outboxes
    unsent: _Entries = field(default_factory=list)  # the outboxes' dead letters that remain
    without_row: _Entries = field(default_factory=list)  # those that only `dismiss` can resolve


def unresolved(pipeline: LoadedPipeline) -> _Entries:
    """Lists them oldest first. Those of tables, views and generations that are gone count only for an outbox."""
    with Observer(pipeline) as observer:
        return _unresolved(observer)


def late(pipeline: LoadedPipeline) -> Iterator[DeadLetterEntry]:
    """Yields the events that streams have listed as late. They hold nothing up, and no retry can help them."""
    for name, stream in pipeline.streams.items():
        if (listed := stream.late_topic()) and (topic := topics.find(pipeline.kafka, listed)):
            end = topics.end_offsets(pipeline.kafka, topic, stable=True)[0]
            for records, _ in read_spans(pipeline.kafka, listed, {0: range(end)}):
                letters = (open_stored(each.value or b"", DeadLetter, f"A record in {listed}") for each in records)
                yield from (DeadLetterEntry(letter, name, None, name) for letter in letters)


def unsent_rows(pipeline: LoadedPipeline, choice: DeadLetterFilter) -> Iterator[tuple[DeadLetterEntry, bytes | None]]:
    """Yields each chosen dead letter of an outbox, with its row as it was inserted."""
    for name, entries in _by_outbox(choice.among(each for each in unresolved(pipeline) if each.of_outbox)).items():
        keys = [entry.letter.key.encode() for entry in entries]
        with UnsentRowReader(pipeline.kafka, outbox_topic(pipeline.internal_topics(name)), keys) as rows:
            for entry, key in zip(entries, keys, strict=True):
                yield entry, kept.row if (kept := rows.get(key)) else None


def retry(pipeline: LoadedPipeline, choice: DeadLetterFilter = EVERY, topic: str | None = None) -> RetryOutcome:
    """Only delivery resolves a dead letter. With a `topic`, only outboxes' messages are tried, and they go there."""
    with Observer(pipeline) as observer:
        entries = choice.among(each for each in _unresolved(observer) if each.of_outbox or topic is None)
        rows = [entry for entry in entries if not entry.of_outbox]
        _request_refreshes(observer, rows)
        without_row = [entry for entry in rows if entry.holds_no_row] + _apply_again(observer, rows)
    rest = set(rows) - set(without_row)
    asked = {(entry.letter.topic, entry.letter.key) for entry in rest if entry.connector}
    sent, unsent = _resend(pipeline, entries, topic)
    return RetryOutcome(len(asked), sum(entry.connector is None for entry in rest), sent, unsent, without_row)


def dismiss(pipeline: LoadedPipeline, choice: DeadLetterFilter = EVERY) -> _Entries:
    """Resolves dead letters without delivering them. An outbox's message is then lost permanently."""
    with Observer(pipeline) as observer:
        entries = choice.among(_unresolved(observer))
        if choice.keys and len(places := sorted({entry.place for entry in entries})) > 1:
            raise ConfigError(f"Those keys have dead letters in {' and '.join(places)}.", "Choose one with --of.")
        _request_refreshes(observer, [entry for entry in entries if entry.holds_no_row])
    for name, messages in _by_outbox(entries).items():
        discard_messages(pipeline.kafka, pipeline.internal_topics(name), [entry.letter for entry in messages])
    for name in [*pipeline.connectors, *pipeline.sinks]:
        own = (each for each in entries if (each.sink or each.connector) == name and not each.of_outbox)
        DeadLetterTopic(pipeline.kafka, pipeline.internal_topics(name)).send({e.letter.record_key: None for e in own})
    return entries


def _by_outbox(entries: Iterable[DeadLetterEntry]) -> dict[str, _Entries]:
    return map_reduce((each for each in entries if each.of_outbox), lambda each: str(each.connector))


def _resend(pipeline: LoadedPipeline, entries: _Entries, topic: str | None) -> tuple[int, _Entries]:
    total, unsent = 0, []
    for name, messages in _by_outbox(entries).items():
        letters, names = [entry.letter for entry in messages], pipeline.internal_topics(name)
        if outbox := pipeline.connectors[name].outbox():
            catches_up = partial(_reader_catches_up, pipeline, name)
            sent, left = resend_messages(pipeline.kafka, names, outbox, letters, topic, catches_up)
        else:
            reason = f"The connector {name} no longer has an `outbox`. Put it back to send this."
            sent, left = 0, [msgspec.structs.replace(letter, reason=reason) for letter in letters]
        total += sent
        unsent += [replace(messages[0], letter=letter) for letter in left]
    return total, unsent


def _reader_catches_up(pipeline: LoadedPipeline, connector: str) -> bool:
    """If a reader runs, waits until it has passed all that is committed."""
    with suppress(CdcError), Observer(pipeline) as observer:
        if pipeline.connectors[connector].status().reading:
            wait_for_reader(observer, connector, Deadline(READER_SECONDS), lambda _: None)
            return True
    return False


def _request_refreshes(observer: Observer, entries: _Entries) -> None:
    # The keys of records that hold no row go apart, so that one of an absurd size cannot spoil the others' request.
    keys: dict[tuple[str, str, bool], set[bytes]] = defaultdict(set)
    for entry in entries:
        if entry.connector is None:
            continue
        key, topic = entry.letter.key.encode(), entry.letter.topic
        record = observer.checkpoints[entry.connector].source(topic)
        # Compaction would keep such a record in place of the row that has its key.
        if not entry.holds_no_row or (record and record.schema and has_columns(key, record.schema.key)):
            keys[entry.connector, topic, entry.holds_no_row].add(key)
    for (connector, topic, _), listed in keys.items():
        observer.pipeline.connectors[connector].request_refresh(topic, sorted(listed))


def _apply_again(observer: Observer, entries: _Entries) -> _Entries:
    """Retries the records of foreign topics, and returns the entries whose record is gone."""
    gone: set[DeadLetter] = set()
    for plan, context in observer.contexts.items():
        of_view = (each for each in entries if each.view == plan.label)
        letters = [each.letter for each in of_view if not (each.connector or each.holds_no_row)]
        for generation in context.view.generations() if letters else ():
            own = [letter for letter in letters if letter.generation == generation.id]
            if own and is_as_configured(generation, plan):
                gone.update(reapply_foreign_records(context, generation, own))
    return [entry for entry in entries if entry.letter in gone]


def _unresolved(observer: Observer) -> _Entries:
    pipeline, entries = observer.pipeline, []
    for name, checkpoint in observer.checkpoints.items():
        captured, outbox = checkpoint.catch_up(stable=True).sources(), outbox_topic(pipeline.internal_topics(name))
        for letter in read_dead_letters(pipeline, name, stable=True):
            if letter.topic in captured or letter.topic == outbox:
                entries.append(DeadLetterEntry(letter, name, None, of_outbox=letter.topic == outbox))
    by_sink = {sink: read_dead_letters(pipeline, sink) for sink in pipeline.sinks}
    for plan, view in observer.views.items():
        if letters := [letter for letter in by_sink[plan.sink] if letter.view == plan.name]:
            existing = {generation.id for generation in view.generations()}
            current = (letter for letter in letters if letter.generation in existing)
            entries += [DeadLetterEntry(letter, plan.source.connector, plan.sink) for letter in current]
    return sorted(entries, key=lambda entry: entry.letter.ts_ms)
