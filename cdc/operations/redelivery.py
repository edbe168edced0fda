"""Retries the dead letters that no refresh can: an outbox's messages, and a foreign topic's records."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property

from msgspec.structs import replace

from cdc.connector import Outbox, Rows
from cdc.kafka import topics
from cdc.kafka.checkpoint import SchemaTopic
from cdc.kafka.clients import Kafka
from cdc.kafka.dead_letters import DeadLetter, DeadLetterTopic, UnsentRowReader, outbox_topic, row_key
from cdc.kafka.records import read_spans
from cdc.reader.transaction import KafkaTransaction, MessageWriter
from cdc.rows import has_columns
from cdc.schema import Schema
from cdc.sink import Batch, Generation
from cdc.topic_names import InternalTopics
from cdc.worker.consumer import BATCH_LIFETIME_SECONDS
from cdc.worker.context import ViewContext

# JOINED: Sends or discards an outbox's dead-lettered messages. It needs no reader.
# JOINED:
# JOINED: A message, the end of its letter and the end of its kept row commit in one Kafka transaction, so it is sent o

_AWAITS_READER = "The table has another row under its key, which a retry tries once the reader has caught up."


def resend_messages(
    kafka: Kafka,
    names: InternalTopics,
    outbox: Outbox,
    letters: Collection[DeadLetter],
    topic: str | None,
    reader_catches_up: Callable[[], bool],
) -> tuple[int, list[DeadLetter]]:
    """How many were sent, oldest first, and the letters that still stand. `topic` replaces each one's own."""
    sent, left = 0, []
    with _settling(kafka, names, letters) as settlement, ExitStack() as stack:
        schemas = stack.enter_context(SchemaTopic(kafka, names)).catch_up()
        corrections = _Corrections(kafka, names, outbox, settlement, reader_catches_up, stack)
        writer = MessageWriter(kafka, settlement.transaction)
        sender = _Sender(outbox, writer, settlement.kept, schemas, topic, corrections)
        for letter in sorted(settlement.letters, key=lambda each: settlement.kept.version(each.key.encode())):
            if (reason := sender.send(letter)) is None:
                settlement.end(letter)
                sent += 1
            elif letter.key.encode() in corrections.undecided:
                left.append(replace(letter, reason=f"{reason} {_AWAITS_READER}"))
            else:
                left.append(replace(letter, reason=reason))
                if topic is None and reason != letter.reason:  # a mistyped topic must not hide the row's own
                    settlement.restate(left[-1])
    return sent, left


def discard_messages(kafka: Kafka, names: InternalTopics, letters: Collection[DeadLetter]) -> None:
    with _settling(kafka, names, letters) as settlement:
        for letter in settlement.letters:
            settlement.end(letter)


class _Settlement:
    def __init__(
        self, names: InternalTopics, transaction: KafkaTransaction, letters: list[DeadLetter], kept: UnsentRowReader
    ) -> None:
        self._names = names
        self.transaction = transaction
        self.letters = letters
        self.kept = kept

    def end(self, letter: DeadLetter) -> None:
        for key in self.kept.record_keys(letter.key.encode()):
            self.transaction.write(outbox_topic(self._names), key, None)
        self._write(letter, None)

    def restate(self, letter: DeadLetter) -> None:
        self._write(letter, letter.record_value)

    def _write(self, letter: DeadLetter, value: bytes | None) -> None:
        self.transaction.write(self._names.dead_letters, letter.record_key, value)
        if not self.transaction.room:
            self.transaction.commit()


@contextmanager
def _settling(kafka: Kafka, names: InternalTopics, letters: Collection[DeadLetter]) -> Iterator[_Settlement]:
    transactional_id = f"{names.pipeline}.{names.component}._dlq"
    with kafka.errors(), closing(KafkaTransaction(kafka, transactional_id, names.dead_letters)) as transaction:
        # Read again now that any other such command is fenced, since it may have sent some.
        with DeadLetterTopic(kafka, names) as topic:
            chosen = {(letter.record_key, letter.ts_ms) for letter in letters}
            standing = [each for each in topic.catch_up().standing() if (each.record_key, each.ts_ms) in chosen]
        with UnsentRowReader(kafka, outbox_topic(names), [letter.key.encode() for letter in standing]) as kept:
            yield _Settlement(names, transaction, standing, kept)
        if transaction.records:
            transaction.commit()


class _Corrections:
    """The table's rows under the letters' keys. Only the reader can tell a corrected row from a later insert."""

    def __init__(
        self,
        kafka: Kafka,
        names: InternalTopics,
        outbox: Outbox,
        settlement: _Settlement,
        reader_catches_up: Callable[[], bool],
        stack: ExitStack,
    ) -> None:
        self._kafka = kafka
        self._names = names
        self._outbox = outbox
        self._settlement = settlement
        self._reader_catches_up = reader_catches_up
        self._stack = stack
        self.undecided: set[bytes] = set()

    def get(self, key: bytes, refused: bytes | None) -> tuple[bytes, Schema] | None:
        """Unless it is the row that was just `refused`."""
        if self._settlement.kept.is_reused(key) or not (rows := self._rows):
            return None
        for _, row in _fetch(rows, [key]):
            if row == refused:
                break
            if self._vouched is None:
                self.undecided.add(key)
            elif self._vouched.get(key) == hashlib.sha256(row).digest():
                return row, rows.schema
        return None

    @cached_property
    def _vouched(self) -> dict[bytes, bytes] | None:
        """The digest of each row that is no later insert. They are read first, so that the reader passes them all."""
        assert self._rows
        transaction, keys = self._settlement.transaction, [each.key.encode() for each in self._settlement.letters]
        if transaction.records:  # left open, it would hide what the reader writes, and could time out
            transaction.commit()
        digests = {key: hashlib.sha256(row).digest() for key, row in _fetch(self._rows, keys)}
        if not self._reader_catches_up():
            return None
        with UnsentRowReader(self._kafka, outbox_topic(self._names), digests) as kept:
            return {key: digest for key, digest in digests.items() if not kept.is_reused(key)}

    @cached_property
    def _rows(self) -> Rows | None:
        rows = self._outbox.rows()
        return rows and self._stack.enter_context(closing(rows))


def _fetch(rows: Rows, keys: list[bytes]) -> Iterator[tuple[bytes, bytes]]:
    if keys := [key for key in keys if has_columns(key, rows.schema.key)]:
        for page in rows.fetch(keys):
            yield from ((key, row) for key, row in page.items() if row)


class _Sender:
    def __init__(
        self,
        outbox: Outbox,
        writer: MessageWriter,
        kept: UnsentRowReader,
        schemas: SchemaTopic,
        topic: str | None,
        corrections: _Corrections,
    ) -> None:
        self._outbox = outbox
        self._writer = writer
        self._kept = kept
        self._schemas = schemas
        self._topic = topic
        self._corrections = corrections

    def send(self, letter: DeadLetter) -> str | None:
        """As it was inserted, or else as the table has it now, where it may have been corrected. Or say why not."""
        key, reason, refused = letter.key.encode(), letter.reason, None
        kept = self._kept.get(key)
        if kept and (schema := self._schemas.get(letter.topic, kept.schema_id)):
            if (refusal := self._send(row_key(key), kept.row, schema)) is None:
                return None
            reason, refused = refusal, kept.row
        corrected = self._corrections.get(key, refused)
        return self._send(key, *corrected) if corrected else reason

    def _send(self, key: bytes, row: bytes, schema: Schema) -> str | None:
        message = self._outbox.message_of(key, row, schema, self._topic)
        return message if isinstance(message, str) else self._writer.send(message)


# JOINED: Applies dead-lettered records again. With no database to ask, the topic's record is the newest that there is.


def reapply_foreign_records(
    context: ViewContext, generation: Generation, letters: Sequence[DeadLetter]
) -> list[DeadLetter]:
    """A letter clears if its row is taken. Returns those whose record the topic no longer has."""
    name = generation.origin.topic
    topic = topics.find(context.kafka, name)
    if topic is None or topic.id != generation.origin.topic_id:
        return list(letters)
    context.feed.supply(topic, [generation])
    decoder, postbox = context.feed.decoder(context.view, generation), context.postbox(generation)
    deadline = 0.0
    unmet = {(letter.partition, letter.version): letter for letter in letters}
    for records, _ in read_spans(context.kafka, name, _spans(letters)):
        wanted = [record for record in records if unmet.pop((record.partition, record.offset), None)]
        if time.monotonic() > deadline - BATCH_LIFETIME_SECONDS / 2:
            deadline = time.monotonic() + BATCH_LIFETIME_SECONDS
            postbox.load(context.view)
        decoded = decoder.decode(wanted)
        # A row that has been deleted since has lost its letter, and must not come back.
        changes = [change for change in decoded.changes if postbox.stands(change)]
        rejections = context.view.apply(generation, Batch.out_of_turn(changes, deadline))
        postbox.settle(changes, [*rejections, *decoded.rejections], decoded.unreadable)
    return list(unmet.values())


def _spans(letters: Sequence[DeadLetter]) -> dict[int, range]:
    offsets: dict[int, list[int]] = defaultdict(list)
    for letter in letters:
        offsets[letter.partition or 0].append(letter.version or 0)
    return {partition: range(min(each), max(each) + 1) for partition, each in offsets.items()}
