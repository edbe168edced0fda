"""Saves rounds in Kafka, so that any instance can resume them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

import msgspec
from confluent_kafka import TopicPartition
from more_itertools import constrained_batches
from msgspec import Struct

from cdc.errors import CdcError
from cdc.kafka import topics
from cdc.kafka.checkpoint import now_ms
from cdc.kafka.clients import REQUEST_SECONDS
from cdc.kafka.records import read_spans
from cdc.kafka.topic_config import TopicKind
from cdc.kafka.verification import RecordKind, RepairHistory, RoundState, VerificationTopic, Walk, record_key
from cdc.pipeline import LoadedPipeline
from cdc.reader.transaction import KafkaTransaction
from cdc.topic_names import verify_journal_topic

RECORD_BYTES = 256 << 10


class JournalEntry(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """What a walk must remember of one item: what a row puts into it, or with no `key` what the view holds.

    A walk in slices remembers only its suspects, which have no `content`.
    """

    id: bytes
    key: bytes | None = None
    content: bytes = b""
    version: int | None = None
    expired: bool = False


class SaveFailed(Exception):
    """Kafka may or may not have a transaction, or has fenced its writer. All must be read again."""


_decode_entries = msgspec.msgpack.Decoder(list[JournalEntry]).decode


class RoundStore:
    """Making one fences the instance that verified before. A walk and its journal commit together."""

    def __init__(self, pipeline: LoadedPipeline) -> None:
        self.records = VerificationTopic(pipeline.kafka, pipeline.name)
        self._kafka = kafka = pipeline.kafka
        self._journal = verify_journal_topic(pipeline.name)
        topics.ensure(kafka, [self.records.name], TopicKind.INTERNAL)
        with kafka.errors():
            self._transaction = KafkaTransaction(kafka, self.records.name, self.records.name)

    def prune(self, labels: Collection[str]) -> None:
        """Removes the records of other views, and repairs that are older than the history, since they hold keys."""
        records, oldest_ms = self.records.catch_up(), now_ms() - self._kafka.settings.history.total_seconds() * 1000
        changes: dict[bytes, Struct | None] = {
            key: None for key in records.latest if key.partition(b":")[2].decode(errors="replace") not in labels
        }
        for label in labels:
            if records.of(label).round is None:
                changes[record_key("round", label)] = RoundState(now_ms())
            if (items := records.repairs(label)) and items[0].ts_ms < oldest_ms:
                changes[record_key("repairs", label)] = RepairHistory([x for x in items if x.ts_ms >= oldest_ms])
        if changes:
            self._commit(changes)

    def save(self, label: str, **records: Struct) -> None:
        kinds: tuple[RecordKind, ...] = ("result", "round", "repairs")
        self._commit({record_key(kind, label): records[kind] for kind in kinds if kind in records})

    def save_walk(self, label: str, walk: Walk, entries: Sequence[JournalEntry]) -> None:
        if entries and walk.journal_offset is None:
            topic = topics.ensure(self._kafka, [self._journal], TopicKind.EXPIRING)[self._journal]
            walk.journal_offset = min(topics.end_offsets(self._kafka, topic).values())
        walk.journaled += len(entries)
        batches = constrained_batches(entries, RECORD_BYTES, get_len=_size, strict=False)
        pages = [(_journal_key(label, walk), msgspec.msgpack.encode(each)) for each in batches]
        self._commit({record_key("round", label): self.round_with(label, walk)}, pages)

    def round_with(self, label: str, walk: Walk | None, obstacle: str | None = None) -> RoundState:
        state = self.records.of(label).round
        return RoundState(state.since_ms if state else now_ms(), walk, obstacle)

    def entries(self, label: str, walk: Walk) -> Iterator[list[JournalEntry]]:
        """Those that Kafka still has. The walk says how many there should be."""
        if walk.journal_offset is None or (topic := topics.find(self._kafka, self._journal)) is None:
            return
        spans = {
            number: range(walk.journal_offset, end) for number, end in topics.end_offsets(self._kafka, topic).items()
        }
        key = _journal_key(label, walk)
        for records, _ in read_spans(self._kafka, self._journal, spans):
            yield from (_decode_entries(each.value) for each in records if each.key == key and each.value)

    def trim(self, labels: Collection[str]) -> None:
        """Deletes the part of the journal that no walk needs. Failing that, it expires."""
        walks = (self.records.of(label).walk for label in labels)
        needed = [walk.journal_offset for walk in walks if walk and walk.journal_offset is not None]
        with suppress(CdcError), self._kafka.admin() as admin:
            before = [TopicPartition(self._journal, 0, min(needed, default=-1))]  # -1 stands for the end
            for answer in admin.delete_records(before, request_timeout=REQUEST_SECONDS).values():
                answer.result()

    def close(self) -> None:
        self._transaction.close()
        self.records.close()

    def _commit(self, records: Mapping[bytes, Struct | None], pages: Sequence[tuple[bytes, bytes]] = ()) -> None:
        try:
            with self._kafka.errors():
                for key, page in pages:
                    self._transaction.write(self._journal, key, page)
                for key, record in records.items():
                    self._transaction.write(self.records.name, key, msgspec.json.encode(record) if record else None)
                self._transaction.commit()
            self.records.catch_up()
        except CdcError as error:
            raise SaveFailed(error) from None


def _journal_key(label: str, walk: Walk) -> bytes:
    return f"{label}:{walk.began_ms}".encode()


def _size(entry: JournalEntry) -> int:
    return len(entry.id) + len(entry.key or b"") + len(entry.content) + 20
