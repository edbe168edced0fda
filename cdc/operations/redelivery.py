"""Retries the dead letters that no refresh can resolve: an outbox's messages, and a foreign topic's records.

A message commits in one Kafka transaction with the tombstones of its dead letter and its kept row, so it is sent once.
"""

import hashlib
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from more_itertools import chunked, map_reduce
from msgspec.structs import replace

from cdc.connector import Outbox, Rows
from cdc.kafka import topics
from cdc.kafka.checkpoint import SchemaTopic
from cdc.kafka.clients import Kafka
from cdc.kafka.dead_letters import DeadLetter, DeadLetterTopic, UnsentRowReader, outbox_topic, row_key
from cdc.kafka.records import read_spans
from cdc.reader.transaction import KafkaTransaction
from cdc.rows import has_columns
from cdc.schema import Schema
from cdc.sink import Batch, Generation
from cdc.topic_names import InternalTopics
from cdc.worker.batch_size import TRIAL_RECORDS
from cdc.worker.consumer import DeadLetterQueue
from cdc.worker.context import ViewContext
from cdc.worker.deletes import BATCH_LIFETIME_SECONDS

_AWAITS_READER = "The table now has a different row with this key. Retry after the reader has caught up to send it."


def resend_messages(
    kafka: Kafka,
    names: InternalTopics,
    outbox: Outbox,
    letters: Collection[DeadLetter],
    topic: str | None,
    reader_catches_up: Callable[[], bool],
) -> tuple[int, list[DeadLetter]]:
    """Sends the oldest first. Returns how many were sent, and the unresolved letters. `topic` replaces their own."""
    unresolved = []
    with _outbox_retry(kafka, names, letters) as retry, SchemaTopic(kafka, names) as schemas, ExitStack() as stack:
        schemas.catch_up()
        corrections = _CorrectedRows(retry, outbox, reader_catches_up, stack)

        def send(key: bytes, row: bytes, schema: Schema) -> str | None:
            message = outbox.message_of(key, row, schema, topic)
            return message if isinstance(message, str) else retry.transaction.send(message)

        for letter in sorted(retry.letters, key=lambda each: retry.unsent.version(each.key.encode())):
            # The row as it was inserted, or else as the table has it now, where it may have been corrected.
            key, refused = letter.key.encode(), None
            reason: str | None = letter.reason
            if (unsent := retry.unsent.get(key)) and (schema := schemas.get(letter.topic, unsent.schema_id)):
                reason, refused = send(row_key(key), unsent.row, schema), unsent.row
            if reason is not None and (corrected := corrections.get(key, refused)):
                reason = send(key, *corrected)
            if reason is None:
                retry.resolve(letter)
            elif key in corrections.undecided:
                unresolved.append(replace(letter, reason=f"{reason} {_AWAITS_READER}"))
            else:
                unresolved.append(replace(letter, reason=reason))
                if topic is None and reason != letter.reason:  # a mistyped topic must not hide the row's own
                    retry.write(letter, unresolved[-1].record_value)
    return len(retry.letters) - len(unresolved), unresolved


def discard_messages(kafka: Kafka, names: InternalTopics, letters: Collection[DeadLetter]) -> None:
    with _outbox_retry(kafka, names, letters) as retry:
        for letter in retry.letters:
            retry.resolve(letter)


@dataclass
class _OutboxRetry:
    """Some unresolved dead letters of an outbox, their rows, and the transaction that resolves them."""

    kafka: Kafka
    names: InternalTopics
    transaction: KafkaTransaction
    letters: list[DeadLetter]
    unsent: UnsentRowReader

    def resolve(self, letter: DeadLetter) -> None:
        for key in self.unsent.record_keys(letter.key.encode()):
            self.transaction.write(outbox_topic(self.names), key, None)
        self.write(letter, None)

    def write(self, letter: DeadLetter, value: bytes | None) -> None:
        self.transaction.write(self.names.dead_letters, letter.record_key, value)
        if not self.transaction.room:
            self.transaction.commit()


@contextmanager
def _outbox_retry(kafka: Kafka, names: InternalTopics, letters: Collection[DeadLetter]) -> Iterator[_OutboxRetry]:
    transactional_id = f"{names.pipeline}.{names.component}._dlq"
    with kafka.errors(), closing(KafkaTransaction(kafka, transactional_id, names.dead_letters)) as transaction:
        # Read again now that any other such command is fenced, since it may have sent some.
        with DeadLetterTopic(kafka, names) as topic:
            chosen = {(letter.record_key, letter.ts_ms) for letter in letters}
            unresolved = [each for each in topic.catch_up().unresolved() if (each.record_key, each.ts_ms) in chosen]
        with UnsentRowReader(kafka, outbox_topic(names), [letter.key.encode() for letter in unresolved]) as unsent:
            yield _OutboxRetry(kafka, names, transaction, unresolved, unsent)
        if transaction.records:
            transaction.commit()


@dataclass
class _CorrectedRows:
    """The table's rows under the dead letters' keys. Only the reader can tell a corrected row from a later insert."""

    retry: _OutboxRetry
    outbox: Outbox
    reader_catches_up: Callable[[], bool]
    stack: ExitStack
    undecided: set[bytes] = field(default_factory=set)

    def get(self, key: bytes, refused: bytes | None) -> tuple[bytes, Schema] | None:
        """The table's row, unless it is the one that was just `refused`."""
        if self.retry.unsent.is_reused(key) or not (rows := self._rows):
            return None
        for _, row in _fetch(rows, [key]):
            if row == refused:
                break
            if self._digests is None:
                self.undecided.add(key)
            elif self._digests.get(key) == hashlib.sha256(row).digest():
                return row, rows.schema
        return None

    @cached_property
    def _digests(self) -> dict[bytes, bytes] | None:
        """The digest of each row, unless it is a later insert. Rows are read first, so the reader passes them all."""
        assert self._rows
        transaction, keys = self.retry.transaction, [each.key.encode() for each in self.retry.letters]
        if transaction.records:  # left open, it would hide what the reader writes, and could time out
            transaction.commit()
        digests = {key: hashlib.sha256(row).digest() for key, row in _fetch(self._rows, keys)}
        if not self.reader_catches_up():
            return None
        with UnsentRowReader(self.retry.kafka, outbox_topic(self.retry.names), digests) as unsent:
            return {key: digest for key, digest in digests.items() if not unsent.is_reused(key)}

    @cached_property
    def _rows(self) -> Rows | None:
        rows = self.outbox.rows()
        return rows and self.stack.enter_context(closing(rows))


def _fetch(rows: Rows, keys: list[bytes]) -> Iterator[tuple[bytes, bytes]]:
    if keys := [key for key in keys if has_columns(key, rows.schema.key)]:
        for page in rows.fetch(keys):
            yield from ((key, row) for key, row in page.items() if row)


def reapply_foreign_records(
    context: ViewContext, generation: Generation, letters: Sequence[DeadLetter]
) -> list[DeadLetter]:
    """Applies the records again, since there is no database to ask. Returns the letters whose record is gone."""
    name = generation.origin.topic
    topic = topics.find(context.kafka, name)
    if topic is None or topic.id != generation.origin.topic_id:
        return list(letters)
    context.feed.describe(topic, [generation])
    decode, queue = context.feed.decoder(context.view, generation), DeadLetterQueue(context, generation)
    deadline = 0.0
    missing = {(letter.partition, letter.version): letter for letter in letters}
    offsets = map_reduce(letters, lambda letter: letter.partition or 0, lambda letter: letter.version or 0)
    spans = {partition: range(min(each), max(each) + 1) for partition, each in offsets.items()}
    for records, _ in read_spans(context.kafka, name, spans):
        wanted = [record for record in records if missing.pop((record.partition, record.offset), None)]
        for some in chunked(wanted, TRIAL_RECORDS):  # few enough for a slow transform
            if time.monotonic() > deadline - BATCH_LIFETIME_SECONDS / 2:
                deadline = time.monotonic() + BATCH_LIFETIME_SECONDS
                queue.load()
            decoded = decode(some)
            # A row that has been deleted since has lost its letter, and must not come back.
            changes = [change for change in decoded.changes if queue.is_unresolved(change)]
            rejections = context.view.apply(generation, Batch.out_of_turn(changes, deadline))
            queue.update(changes, [*rejections, *decoded.rejections], decoded.unreadable)
    return list(missing.values())
