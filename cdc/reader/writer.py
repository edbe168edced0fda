"""Turns a session's changes into versioned events, and commits them with the checkpoint."""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import structlog
from msgspec import Raw
from msgspec.structs import replace

from cdc.connector import Emitter, KeyScan, Message, Progress, UnsentRows
from cdc.errors import TransientError
from cdc.kafka import topics
from cdc.kafka.checkpoint import (
    HEAD_KEY,
    NUMBERING_SECONDS,
    Checkpoint,
    CheckpointHead,
    ReaderIdentity,
    RetiredTopic,
    SchemaTopic,
    TopicCheckpoint,
    retired_key,
    schema_key,
    topic_key,
)
from cdc.kafka.clients import Kafka
from cdc.kafka.dead_letters import DeadLetter, DeadLetterTopic, as_events, repeat_key, reuse_key
from cdc.kafka.records import LiveKeys, newest_version
from cdc.reader.transaction import RECORD_OVERHEAD_BYTES, KafkaTransaction, MessageWriter
from cdc.rows import NULL, VERSION_HEADER, Op, envelope_template
from cdc.schema import Schema
from cdc.topic_names import InternalTopics

# JOINED: Turns a connector's changes into versioned events in the open batch.

log = structlog.get_logger()


@dataclass
class Versions:
    """Follows the commit clock, so that versions keep growing even if the checkpoint is lost."""

    last: int


@dataclass(frozen=True)
class OpenTopic:
    """One topic as the reader writes it."""

    topic: str
    max_message_bytes: int
    dead_letter_topic: str
    rejected: set[bytes]


class EventWriter:
    def __init__(self, transaction: KafkaTransaction, versions: Versions, target: OpenTopic, template: bytes) -> None:
        self._transaction = transaction
        self._versions = versions
        self._target = target
        self._template = template
        self._limit = target.max_message_bytes - RECORD_OVERHEAD_BYTES

    def emit(self, op: Op, key: bytes, before: bytes, after: bytes, lsn: int, xid: int, commit_us: int) -> None:
        versions, target = self._versions, self._target
        version = versions.last = max(versions.last + 1, commit_us)
        now_ms = time.time_ns() // 1_000_000
        value = self._template % (before, after, op, now_ms, version, lsn, xid, commit_us // 1000)
        if len(key) + len(value) > self._limit:
            self._emit_too_large(op, key, before, after, lsn, xid, commit_us)
            return
        self._transaction.write(target.topic, key, value)
        if op == b"d":
            versions.last += 1
            self._transaction.write(target.topic, key, None, [(VERSION_HEADER, b"%d" % versions.last)])
        if key in target.rejected:
            self.clear(key)

    def is_rejected(self, key: bytes) -> bool:
        return key in self._target.rejected

    def clear(self, key: bytes) -> None:
        if key in self._target.rejected:
            self._target.rejected.remove(key)
            self._transaction.write(self._target.dead_letter_topic, self._letter(key, "").record_key, None)

    def reject(self, key: bytes, reason: str) -> None:
        letter = self._letter(key, reason)
        log.warning("A row was dead-lettered", topic=letter.topic, remedy="`cdc dlq list` shows which, and why.")
        self._target.rejected.add(key)
        self._transaction.write(self._target.dead_letter_topic, letter.record_key, letter.record_value)

    def _emit_too_large(self, op: Op, key: bytes, before: bytes, after: bytes, *stamp: int) -> None:
        least_before = key if op == b"d" else NULL
        if before != least_before:
            # Views need only the new row, so it goes as if the source had not sent the old one.
            log.warning("An event is too large with its old row, and goes without it", topic=self._target.topic)
            self.emit(op, key, least_before, after, *stamp)
        else:
            self.reject(
                key,
                f"The row is {len(after)} bytes as JSON, and the topic takes {self._target.max_message_bytes}. "
                "Raise message.max.bytes under kafka.properties and max.message.bytes on the topic, or exclude the "
                "column. Then refresh the table.",
            )

    def _letter(self, key: bytes, reason: str) -> DeadLetter:
        return DeadLetter(self._target.topic, key.decode(), reason)


# JOINED: Keeps the row of a message that could not be sent, in the open batch.

ENVELOPE_BYTES = 2048  # around a row, with the longest names


class UnsentRowWriter:
    """Implements `cdc.Keeper`."""

    def __init__(self, emitter: Emitter, versions: Versions, max_message_bytes: int) -> None:
        self._emitter = emitter
        self._versions = versions
        self._room = max_message_bytes - RECORD_OVERHEAD_BYTES - ENVELOPE_BYTES

    def keep(self, key: bytes, row: bytes, reason: str, lsn: int, xid: int, commit_us: int) -> None:
        if self._emitter.is_rejected(key):
            key = repeat_key(key, self._versions.last + 1)
        for event_key, after in as_events(key, row, max(64, self._room - len(key))):
            self._emitter.emit(b"c", event_key, NULL, after, lsn, xid, commit_us)
        self._emitter.reject(key, reason)

    def note_reuse(self, key: bytes, lsn: int, xid: int, commit_us: int) -> None:
        self._emitter.emit(b"c", reuse_key(key), NULL, b"{}", lsn, xid, commit_us)


# JOINED: The log as a session sees it: topics, schemas, saved state, and the commit that holds them together.


class BatchWriter:
    """Implements `cdc.Log`. After any error it is thrown away, and the next one starts from the checkpoint."""

    def __init__(self, kafka: Kafka, names: InternalTopics, reader: ReaderIdentity | None = None) -> None:
        self._kafka = kafka
        self._reader = reader
        self._names = names
        self._in_use = topics.ensure_internal_topics(kafka, names.all)
        numbering_is_known = time.monotonic() + NUMBERING_SECONDS
        self._transaction = KafkaTransaction(kafka, f"{names.pipeline}.{names.component}", names.checkpoint)
        self._messages = MessageWriter(kafka, self._transaction)
        # Only now that former readers are fenced is the checkpoint sure to stay as we read it.
        with Checkpoint(kafka, names) as checkpoint:
            head = checkpoint.catch_up().head()
            self._sources = checkpoint.sources()
            if not checkpoint.exists:  # a broker that lags must not make this look like a first start
                raise TransientError(f"Kafka has stopped listing the topic {checkpoint.name}.")
        with SchemaTopic(kafka, names) as self._published:
            if self._published.catch_up().is_empty():
                time.sleep(max(0, numbering_is_known - time.monotonic()))
        self._rejected: dict[str, set[bytes]] = defaultdict(set)
        with DeadLetterTopic(kafka, names) as letters:
            for letter in letters.catch_up().standing():
                self._rejected[letter.topic].add(letter.key.encode())
        self.head = head
        self.position = bytes(head.position) if head else None
        self._versions = Versions(head.version if head else 0)
        self._open: dict[str, OpenTopic] = {}
        self._changed: set[str] = set()
        self._barriers: list[str] = []

    @property
    def version(self) -> int:
        return self._versions.last

    @property
    def room(self) -> int:
        return self._transaction.room

    @property
    def has_news(self) -> bool:
        return bool(self._transaction.records or self._changed or self._barriers)

    def saved(self) -> Mapping[str, bytes]:
        return {topic: bytes(record.state) for topic, record in self._sources.items()}

    def open_topics(self, names: Mapping[str, str]) -> set[str]:
        found = topics.ensure_event_topics(self._kafka, names)
        unfilled = set()
        for name, config in topics.configs(self._kafka, names).items():
            topics.require_compacted(name, config)
            limit = self._transaction.open(name, config)
            self._open[name] = OpenTopic(name, limit, self._names.dead_letters, self._rejected[name])
            record = self._sources.get(name)
            if record is None:
                # If the checkpoint was lost, only the topic itself knows how far versions had come.
                self._versions.last = max(self.version, newest_version(self._kafka, found[name]))
                self._update(TopicCheckpoint(names[name], found[name], schema=self._published.newest(name)))
                unfilled.add(name)
            elif record.topic.id != found[name].id:
                log.error("A topic was lost. It is made anew and will be refreshed", topic=name)
                self._update(replace(record, topic=found[name]))
                unfilled.add(name)
            if record and record.schema and not self._published.get(name, record.schema.id):
                self._publish(record.schema)
        self._in_use |= found
        return unfilled

    def replace_topic(self, schema: Schema, name: str) -> None:
        topics.delete_and_wait(self._kafka, schema.topic)
        self._sources.pop(schema.topic, None)
        self.open_topics({schema.topic: name})
        self._versions.last = max(self.version, time.time_ns() // 1000)
        # With keys that count as new, so that no view switches to a generation that it made for the former shape.
        self._add_schema(schema, key_since=self.version + 1)
        letters = self.emitter(schema.topic, {})
        for key in list(self._rejected[schema.topic]):
            letters.clear(key)

    def require_same_topics(self) -> None:
        found = topics.describe(self._kafka, self._in_use)
        for name, topic in self._in_use.items():
            if name not in found or found[name].id != topic.id:
                raise TransientError(f"The topic {name} was deleted.", "The reader starts again, and replaces it.")

    def is_empty(self, topic: str) -> bool:
        written = any(topics.end_offsets(self._kafka, self._in_use[topic]).values())
        return not (written or self._rejected[topic])

    def schema(self, topic: str) -> Schema | None:
        return self._sources[topic].schema

    def declare(self, schema: Schema, source: Mapping[str, str]) -> Emitter:
        last = self.schema(schema.topic)
        if last is None:
            self._add_schema(schema, key_since=0)
        elif (last.columns, last.key) != (schema.columns, schema.key):
            same_keys = last.key_kinds == schema.key_kinds
            self._add_schema(schema, key_since=last.key_since if same_keys else self.version + 1)
        return self.emitter(schema.topic, source)

    def emitter(self, topic: str, source: Mapping[str, str]) -> Emitter:
        schema = self.schema(topic)
        assert schema, "a schema must be declared first"
        template = envelope_template({"name": self._names.component, **source}, schema.id)
        return EventWriter(self._transaction, self._versions, self._open[topic], template)

    def send(self, message: Message) -> str | None:
        return self._messages.send(message)

    def keeper(self, schema: Schema, source: Mapping[str, str]) -> UnsentRows:
        return UnsentRowWriter(self.declare(schema, source), self._versions, self._open[schema.topic].max_message_bytes)

    def save(self, topic: str, state: bytes, refresh: Progress | None = None, problem: str | None = None) -> None:
        self._update(replace(self._sources[topic], state=Raw(state), refresh=refresh, problem=problem))

    def forget(self, topic: str) -> None:
        self._in_use.pop(topic, None)
        retired = RetiredTopic(self._sources.pop(topic).topic)
        self._transaction.write(self._names.checkpoint, retired_key(topic), msgspec.json.encode(retired))
        self._changed.add(topic)

    def live_keys(self, topic: str, up_to_version: int) -> KeyScan:
        return LiveKeys(self._kafka, self._in_use[topic], up_to_version, also=self._rejected[topic])

    def pass_barrier(self, token: str) -> None:
        self._barriers.append(token)

    def commit(self, position: bytes) -> None:
        for topic in self._changed:
            value = msgspec.json.encode(self._sources[topic]) if topic in self._sources else None
            self._transaction.write(self._names.checkpoint, topic_key(topic), value)
        # Last, so that whoever has read a barrier has read the records that go with it.
        self._commit_head(CheckpointHead(self.version, Raw(position), time.time_ns() // 1_000_000, self._barriers))
        self.position = position
        self._changed, self._barriers = set(), []

    def heartbeat(self, stopped: bool = False) -> None:
        """Between batches. The head keeps its time, by which a reader that makes no progress is noticed."""
        if self.head and self._reader and self._reader.addresses and not self.has_news:
            self._commit_head(replace(self.head, barriers=[]), stopped)

    def close(self) -> None:
        self._transaction.close()

    def _commit_head(self, head: CheckpointHead, stopped: bool = False) -> None:
        if self._reader:
            head = replace(
                head, reader=replace(self._reader, heartbeat_ms=time.time_ns() // 1_000_000, stopped=stopped)
            )
        self._transaction.write(self._names.checkpoint, HEAD_KEY, msgspec.json.encode(head))
        self._transaction.commit()
        self.head = head

    def _add_schema(self, schema: Schema, key_since: int) -> None:
        record = self._sources[schema.topic]
        number = record.schema.id + 1 if record.schema else 1
        schema = replace(schema, id=number, key_since=key_since, declared_ms=time.time_ns() // 1_000_000)
        self._publish(schema)
        self._update(replace(record, schema=schema))

    def _update(self, record: TopicCheckpoint) -> None:
        self._sources[record.topic.name] = record
        self._changed.add(record.topic.name)

    def _publish(self, schema: Schema) -> None:
        self._transaction.write(self._names.schemas, schema_key(schema), msgspec.json.encode(schema))
