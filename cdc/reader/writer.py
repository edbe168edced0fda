"""Turns a session's changes into versioned events and tombstones, and commits them together with the checkpoint."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

import msgspec
import structlog
from msgspec import Raw
from msgspec.structs import replace

from cdc.compiled import compiled_module
from cdc.connector import KeyScan, Message, Progress
from cdc.errors import TransientError
from cdc.kafka import topics
from cdc.kafka.checkpoint import (
    HEAD_KEY,
    ID_EPOCH_SECONDS,
    Checkpoint,
    CheckpointHead,
    ReaderIdentity,
    RetiredTopic,
    SchemaTopic,
    TopicCheckpoint,
    job_key,
    now_ms,
    part_key,
    problem_token,
    retired_key,
    schema_key,
    topic_key,
    with_parts,
)
from cdc.kafka.clients import Kafka
from cdc.kafka.dead_letters import DeadLetter, DeadLetterTopic, as_events, repeat_key, reuse_key
from cdc.kafka.records import LiveKeys, newest_version
from cdc.kafka.topic_config import TopicKind, require_compacted
from cdc.reader.pacing import RefreshPacer
from cdc.reader.shared_keys import KeyRanges, KeysInRanges, SharedKeys
from cdc.reader.transaction import RECORD_OVERHEAD_BYTES, KafkaTransaction
from cdc.rows import NULL, VERSION_HEADER, VERSION_LIMIT, EventParts, Op, envelope_template
from cdc.schema import Schema
from cdc.topic_names import InternalTopics

log = structlog.get_logger()

_ENVELOPE_BYTES = 2048  # around a row, with the longest names
_GAP = b"\0"  # which no JSON holds
_envelopes = compiled_module("cdc.reader._envelopes")


class BatchWriter:
    """Implements `cdc.Log`. After any error it is thrown away, and the next one starts from the checkpoint."""

    def __init__(
        self,
        kafka: Kafka,
        names: InternalTopics,
        reader: ReaderIdentity | None = None,
        view_labels: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        self._kafka = kafka
        self._reader = reader
        self.names = names
        self._in_use = topics.ensure(kafka, names.all, TopicKind.INTERNAL)
        caches_expire = time.monotonic() + ID_EPOCH_SECONDS
        self.transaction = KafkaTransaction(kafka, f"{names.pipeline}.{names.component}", names.checkpoint)
        # Only now that former readers are fenced is the checkpoint sure to stay as we read it.
        with Checkpoint(kafka, names) as checkpoint:
            self.head = checkpoint.catch_up().head()
            self._sources = checkpoint.sources(whole=False)
            self._parts = checkpoint.parts
            self._jobs = checkpoint.jobs()
            if not checkpoint.exists:  # a broker that lags must not make this look like a first start
                raise TransientError(f"Kafka has stopped listing the topic {checkpoint.name}.")
        with SchemaTopic(kafka, names) as self._published:
            if not self._published.catch_up().topics():
                time.sleep(max(0, caches_expire - time.monotonic()))
        self.rejected: dict[str, set[bytes]] = defaultdict(set)  # by topic, the keys that have a dead letter
        with DeadLetterTopic(kafka, names) as letters:
            for letter in letters.catch_up().unresolved():
                self.rejected[letter.topic].add(letter.key.encode())
        self.position = bytes(self.head.position) if self.head else None
        self.version = self.head.version if self.head else 0
        self._changed: set[str] = set()
        self._barriers: list[str] = []
        self._pacer = RefreshPacer(kafka, view_labels or {})
        self._shared_keys: dict[topics.Topic, SharedKeys] = {}
        self._refreshed: Counter[topics.Topic] = Counter()  # rows in the open batch

    def commit(self, position: bytes) -> None:
        """Commits the batch's events and its checkpoint in one Kafka transaction."""
        for topic in self._changed:
            value = msgspec.json.encode(self._sources[topic]) if topic in self._sources else None
            self.transaction.write(self.names.checkpoint, topic_key(topic), value)
        # The head comes last, so that whoever has read a barrier has read the records that go with it.
        self._commit_head(CheckpointHead(self.version, Raw(position), now_ms(), self._barriers))
        self.position = position
        self._changed, self._barriers = set(), []
        while self._refreshed:
            self._pacer.add(*self._refreshed.popitem())

    def heartbeat(self, stopped: bool = False) -> None:
        """Rewrites the checkpoint's head between batches. `ts_ms` stays, so a lack of progress still shows."""
        if self.head and self._reader and self._reader.addresses and not self.has_news:
            self._commit_head(replace(self.head, barriers=[]), stopped)

    def _commit_head(self, head: CheckpointHead, stopped: bool = False) -> None:
        if self._reader:
            head = replace(head, reader=replace(self._reader, heartbeat_ms=now_ms(), stopped=stopped))
        self.transaction.write(self.names.checkpoint, HEAD_KEY, msgspec.json.encode(head))
        self.transaction.commit()
        self.head = head

    def require_same_topics(self) -> None:
        found = topics.describe(self._kafka, self._in_use)
        for name, topic in self._in_use.items():
            if name not in found or found[name].id != topic.id:
                raise TransientError(f"The topic {name} was deleted.", "The reader starts again, and replaces it.")

    def close(self) -> None:
        self.transaction.close()
        self._pacer.close()
        for each in self._shared_keys.values():
            each.live.close()

    def drop_expired_scans(self) -> None:
        for topic in [topic for topic, each in self._shared_keys.items() if each.has_expired]:
            self._shared_keys.pop(topic).live.close()

    @property
    def room(self) -> int:
        return self.transaction.room

    @property
    def has_news(self) -> bool:
        return bool(self.transaction.records or self._changed or self._barriers)

    def saved(self) -> Mapping[str, bytes]:
        return {topic: with_parts(bytes(each.state), self._parts.get(topic)) for topic, each in self._sources.items()}

    def open_topics(self, names: Mapping[str, str]) -> set[str]:
        found = topics.ensure(self._kafka, names, TopicKind.EVENTS)
        unfilled = set()
        for name, config in topics.configs(self._kafka, names).items():
            require_compacted(name, config)
            self.transaction.open(name, config)
            record = self._sources.get(name)
            if record is None:
                # If the checkpoint was lost, only the topic itself knows how far versions had come.
                self.version = max(self.version, held := newest_version(self._kafka, found[name]))
                record = TopicCheckpoint(names[name], found[name], schema=self._published.newest(name))
                self._update(replace(record, filled_version=0 if held else VERSION_LIMIT))
                unfilled.add(name)
            elif record.topic.id != found[name].id:
                log.error("A topic was lost. It is recreated and will be refreshed", topic=name)
                self._update(replace(record, topic=found[name], filled_version=VERSION_LIMIT, unfilled_gap_ms=0))
                unfilled.add(name)
            if record.schema and not self._published.get(name, record.schema.id):
                self._publish(record.schema)
        self._in_use |= found
        return unfilled

    def replace_topic(self, schema: Schema, name: str) -> None:
        topics.delete_and_wait(self._kafka, schema.topic)
        self._sources.pop(schema.topic, None)
        self.open_topics({schema.topic: name})
        self.version = max(self.version, time.time_ns() // 1000)
        # With keys that count as new, so that no view switches to a generation that it made for the former schema.
        self._add_schema(schema, key_since=self.version + 1)
        emitter = self.emitter(schema.topic, {})
        for key in list(self.rejected[schema.topic]):
            emitter.clear(key)

    def is_empty(self, topic: str) -> bool:
        return not (any(topics.end_offsets(self._kafka, self._in_use[topic]).values()) or self.rejected[topic])

    def rejected_keys(self, topic: str) -> Collection[bytes]:
        return self.rejected[topic]

    def schema(self, topic: str) -> Schema | None:
        return self._sources[topic].schema

    def unsaved_schemas(self) -> Mapping[str, Schema]:
        unsaved = self._published.topics() - self._sources.keys()
        return {topic: schema for topic in unsaved if (schema := self._published.newest(topic))}

    def declare(self, schema: Schema, source: Mapping[str, str]) -> "EventWriter":
        last = self.schema(schema.topic)
        if last is None:
            self._add_schema(schema, key_since=0)
        elif (last.columns, last.key, last.null_fields) != (schema.columns, schema.key, schema.null_fields):
            same_keys = last.key_kinds == schema.key_kinds
            self._add_schema(schema, key_since=last.key_since if same_keys else self.version + 1)
        return self.emitter(schema.topic, source)

    unsent_rows = declare

    def emitter(self, topic: str, source: Mapping[str, str]) -> "EventWriter":
        schema = self.schema(topic)
        assert schema, "a schema must be declared first"
        return EventWriter(self, topic, envelope_template({"name": self.names.component, **source}, schema.id))

    def send(self, message: Message) -> str | None:
        return self.transaction.send(message)

    def save(self, topic: str, state: bytes, refresh: Progress | None = None, problem: str | None = None) -> None:
        record = self._sources[topic]
        if (record.refresh or record.problem or record.filled_version == VERSION_LIMIT) and not (refresh or problem):
            if record.filled_version == VERSION_LIMIT:
                record = replace(record, filled_ms=now_ms())
            filled = min(record.filled_version, self.version)
            record = replace(record, filled_version=filled, refreshed_version=self.version)
        elif refresh and not record.refresh:
            record = replace(record, refresh_began_ms=now_ms())
        self._update(replace(record, state=Raw(state), refresh=refresh, problem=problem))

    def note_gap(self, topic: str) -> None:
        record = replace(self._sources[topic], gap_version=self.version)
        self._update(replace(record, unfilled_gap_ms=now_ms()) if record.filled_version == VERSION_LIMIT else record)

    def save_part(self, topic: str, name: str, part: bytes | None) -> None:
        self.transaction.write(self.names.checkpoint, part_key(topic, name), part)
        if part is None:
            self._parts.get(topic, {}).pop(name, None)
        else:
            self._parts.setdefault(topic, {})[name] = part

    def save_job(self, topic: str, number: int, job: bytes | None) -> None:
        self.transaction.write(self.names.checkpoint, job_key(topic, number), job)
        if job is None:
            del self._jobs[topic][number]
        else:
            self._jobs.setdefault(topic, {})[number] = job

    def saved_jobs(self, topic: str) -> Mapping[int, bytes]:
        return self._jobs.get(topic, {})

    def forget(self, topic: str) -> None:
        for number in list(self.saved_jobs(topic)):
            self.save_job(topic, number, None)
        for name in list(self._parts.get(topic, ())):
            self.save_part(topic, name, None)
        self._in_use.pop(topic, None)
        retired = RetiredTopic(self._sources.pop(topic).topic)
        self.transaction.write(self.names.checkpoint, retired_key(topic), msgspec.json.encode(retired))
        self._changed.add(topic)

    def live_keys(self, topic: str, up_to_version: int, ranges: KeyRanges = ()) -> KeyScan:
        found = self._in_use[topic]
        if not ranges:
            return LiveKeys(self._kafka, found, up_to_version, also=self.rejected[topic])
        if found not in self._shared_keys:
            self._shared_keys[found] = SharedKeys(self._kafka, found)
        return KeysInRanges(self._shared_keys[found], ranges, up_to_version, self.rejected[topic])

    def refresh_room(self, topic: str) -> int:
        return self._pacer.room(self._in_use[topic])

    def count_refreshed(self, topic: str, rows: int) -> None:
        self._refreshed[self._in_use[topic]] += rows

    def pass_barrier(self, token: str) -> None:
        self._barriers.append(token)
        if "/" not in token and any(each.problem for each in self._sources.values()):  # not a `topic_token`
            self._barriers.append(problem_token(token))

    def _add_schema(self, schema: Schema, key_since: int) -> None:
        record = self._sources[schema.topic]
        if record.schema and record.schema.key_since != key_since:
            record = replace(record, filled_version=VERSION_LIMIT, unfilled_gap_ms=0)
        number = record.schema.id + 1 if record.schema else 1
        schema = replace(schema, id=number, key_since=key_since, declared_ms=now_ms())
        self._publish(schema)
        self._update(replace(record, schema=schema))

    def _update(self, record: TopicCheckpoint) -> None:
        self._sources[record.topic.name] = record
        self._changed.add(record.topic.name)

    def _publish(self, schema: Schema) -> None:
        self.transaction.write(self.names.schemas, schema_key(schema), msgspec.json.encode(schema))


class EventWriter:
    """Writes one topic's events and dead letters into the open batch. It implements `Emitter` and `UnsentRows`."""

    def __init__(self, batch: BatchWriter, topic: str, template: bytes) -> None:
        self._batch = batch
        self._transaction = batch.transaction
        self._topic = topic
        self._template = template
        self._rejected = batch.rejected[topic]
        self._limit = batch.transaction.limits[topic] - RECORD_OVERHEAD_BYTES

    def emit(self, op: Op, key: bytes, before: bytes, after: bytes, lsn: int, xid: int, commit_us: int) -> None:
        batch = self._batch
        # Versions follow the commit clock, so that they keep growing even if the checkpoint is lost.
        version = batch.version = max(batch.version + 1, commit_us)
        value = self._template % (before, after, op, time.time_ns() // 1_000_000, version, lsn, xid, commit_us // 1000)
        if len(key) + len(value) > self._limit:
            self._emit_too_large(op, key, before, after, lsn, xid, commit_us)
            return
        self._transaction.write(self._topic, key, value)
        if op == b"d":  # write the tombstone, so that compaction removes the key
            batch.version += 1
            self._transaction.write(self._topic, key, None, [(VERSION_HEADER, b"%d" % batch.version)])
        if key in self._rejected:
            self.clear(key)

    def emit_many(self, events: Iterable[EventParts], xid: int, commit_us: int) -> None:
        if _envelopes is None:
            for event in events:
                self.emit(*event, xid, commit_us)
            return
        batch, events = self._batch, iter(events)
        shared = b"%d" % (time.time_ns() // 1_000_000), b"%d" % xid, b"%d" % (commit_us // 1000)
        pieces = tuple((self._text_template % (_GAP, _GAP, _GAP, shared[0], _GAP, _GAP, *shared[1:])).split(_GAP))
        while True:
            version = max(batch.version + 1, commit_us)
            records, size, unusual = _envelopes.wrap(events, pieces, version, self._limit, self._rejected)
            if records:
                batch.version = version + len(records) - 1
                self._transaction.write_many(self._topic, records, size)
            if unusual is None:
                return
            op, key, before, after, lsn = unusual
            self.emit(op, key, before, after, lsn, xid, commit_us)

    @cached_property
    def _text_template(self) -> bytes:
        """The template, taking bytes in place of each number."""
        return re.sub(rb"%.", lambda found: found[0].replace(b"d", b"b"), self._template)

    def _emit_too_large(self, op: Op, key: bytes, before: bytes, after: bytes, *commit: int) -> None:
        least_before = key if op == b"d" else NULL
        if before != least_before:
            # Views need only the new row, so it goes as if the source had not sent the old one.
            log.warning("An event is too large with its old row, and goes without it", topic=self._topic)
            self.emit(op, key, least_before, after, *commit)
        else:
            self.reject(
                key,
                f"The row is {len(after)} bytes as JSON, and the topic takes {self._limit + RECORD_OVERHEAD_BYTES}. "
                "Raise message.max.bytes under kafka.properties and max.message.bytes on the topic, or exclude the "
                "column. Then refresh the table.",
            )

    def reject(self, key: bytes, reason: str) -> None:
        letter = DeadLetter(self._topic, key.decode(), reason)
        log.warning("A row was dead-lettered", topic=self._topic, remedy="`cdc dlq list` shows which, and why.")
        self._rejected.add(key)
        self._transaction.write(self._batch.names.dead_letters, letter.record_key, letter.record_value)

    def is_rejected(self, key: bytes) -> bool:
        return key in self._rejected

    def clear(self, key: bytes) -> None:
        if key in self._rejected:
            self._rejected.remove(key)
            letter = DeadLetter(self._topic, key.decode(), "")
            self._transaction.write(self._batch.names.dead_letters, letter.record_key, None)

    def keep(self, key: bytes, row: bytes, reason: str, lsn: int, xid: int, commit_us: int) -> None:
        if key in self._rejected:
            key = repeat_key(key, self._batch.version + 1)
        for event_key, after in as_events(key, row, max(64, self._limit - _ENVELOPE_BYTES - len(key))):
            self.emit(b"c", event_key, NULL, after, lsn, xid, commit_us)
        self.reject(key, reason)

    def note_reuse(self, key: bytes, lsn: int, xid: int, commit_us: int) -> None:
        self.emit(b"c", reuse_key(key), NULL, b"{}", lsn, xid, commit_us)
