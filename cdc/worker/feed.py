"""Decodes a topic's records into the changes that a sink applies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple

import msgspec
from msgspec.structs import replace

from cdc.errors import FatalError, TransientError
from cdc.kafka.checkpoint import Checkpoint, SchemaTopic
from cdc.kafka.records import Record
from cdc.kafka.topics import Topic
from cdc.rows import VERSION_LIMIT, decode_event, has_columns, is_former_key
from cdc.schema import Column, Schema
from cdc.sink import Change, Generation, Origin, Rejection, View
from cdc.worker.generations import TransformGuard, origin_of

# JOINED: What a worker must know of a topic, whoever writes it.

SchemaCheck = Callable[[Schema], None]  # stops the view if its settings do not fit such rows


class FeedDescription(NamedTuple):
    """What a generation made now would be filled from."""

    origin: Origin
    schema: Schema


class DecodedRecords(NamedTuple):
    changes: Sequence[Change]  # each key's newest
    rejections: Sequence[Rejection]  # changes that no store may be given
    unreadable: Mapping[bytes, str]  # why a record is no change, by its key


class RecordDecoder(ABC):
    """Turns records into changes for one generation, which it has `follow` each schema first.

    A new schema's rows can come between two reviews, and a renamed column would read as NULL in them. So it stops the
    view if the topic's newest schema does not fit. An older one need not: it may be from before a column was added.
    """

    @abstractmethod
    def decode(self, records: Sequence[Record]) -> DecodedRecords: ...


class Feed(ABC):
    offsets_of_a_delete: ClassVar[int]

    @abstractmethod
    def describe(self, topic: Topic, generations: Sequence[Generation]) -> FeedDescription | None:
        """None until the topic's writer has shown what its rows look like."""

    @abstractmethod
    def decoder(self, view: View, generation: Generation) -> RecordDecoder: ...

    def is_complete(self, origin: Origin) -> bool:
        """Whether the topic has every row. Until then, a switch to it could lose some."""
        return True

    def close(self) -> None:
        return


# JOINED: From a topic's records to the changes that a sink applies.

_UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError)


class _InvalidEvent(Exception):
    """Why a record cannot be the reader's."""


def newest_changes(
    records: Iterable[Record], key_since: int, schema_for: Callable[[int | None], Schema | None]
) -> tuple[list[Change], dict[bytes, str]]:
    """Each key's newest change in the order read, and why any other record is no event of ours.

    Left out are the events of a former key: those from before `key_since`, and the deletes that follow them. So is a
    row for which `schema_for` has no schema. For the id None, that of a tombstone, it always has one.
    """
    newest: dict[bytes, Change] = {}
    unreadable: dict[bytes, str] = {}
    for record in records:
        key = record.key
        try:
            version, row, schema_id = _open(record)
            if version < key_since:
                continue
            schema = schema_for(schema_id)
            if schema is None and row is None:
                schema = schema_for(None)
            if schema is None or (row is None and is_former_key(key, schema)):
                continue
            if key not in newest and not has_columns(key, schema.key):
                raise _InvalidEvent(f"its key is not a JSON object of {', '.join(schema.key)}")
        except _InvalidEvent as why:
            unreadable[key] = f"The record at partition {record.partition}, offset {record.offset} is no event: {why}."
            continue
        if held := newest.get(key):
            if held.version >= version:
                continue
            del newest[key]
        newest[key] = Change(key, version, row, schema, record.partition, record.offset)
        if unreadable:
            unreadable.pop(key, None)
    return list(newest.values()), unreadable


def _open(record: Record) -> tuple[int, bytes | None, int | None]:
    """A record's version, row and schema id. What passes here must not be able to fail a whole batch."""
    if record.value is None:
        version, row, schema_id = record.tombstone_version, None, None
    else:
        try:
            event = decode_event(record.value)
        except _UNREADABLE as error:
            raise _InvalidEvent(error) from None
        version, schema_id = event.version, event.source.schema_id
        row = None if event.op == "d" else bytes(event.after)
        if row is not None and (not row.startswith(b"{") or b"\n" in row):
            raise _InvalidEvent("its `after` is not a JSON object on one line")
    if version is None or not 0 <= version < VERSION_LIMIT:
        raise _InvalidEvent("it has no version between 0 and 2^53")
    return version, row, schema_id


# JOINED: A topic that one of our readers writes, with its schemas and its checkpoint.


class EventFeed(Feed):
    offsets_of_a_delete = 2  # the event and its tombstone. So a transaction's marker is never taken for one.

    def __init__(
        self, schemas: SchemaTopic, checkpoint: Checkpoint, require_fit: SchemaCheck, guard: TransformGuard
    ) -> None:
        self._guard = guard
        self._schemas = schemas
        self._checkpoint = checkpoint
        self._require_fit = require_fit

    def describe(self, topic: Topic, generations: Sequence[Generation]) -> FeedDescription | None:
        schema = self._schemas.catch_up(stable=True).newest(topic.name)
        return FeedDescription(origin_of(topic, schema), schema) if schema else None

    def decoder(self, view: View, generation: Generation) -> RecordDecoder:
        return _EventDecoder(self._schemas, view, generation, self._require_fit, self._guard)

    def is_complete(self, origin: Origin) -> bool:
        record = self._checkpoint.catch_up(stable=True).source(origin.topic)
        if record is None or record.schema is None or record.refresh or record.problem:
            return False
        if whole := origin_of(record.topic, record.schema) == origin:
            self._checkpoint.close()  # it is a busy topic, and will not be asked again
        return whole

    def close(self) -> None:
        self._checkpoint.close()


class _EventDecoder(RecordDecoder):
    def __init__(
        self, schemas: SchemaTopic, view: View, generation: Generation, require_fit: SchemaCheck, guard: TransformGuard
    ) -> None:
        self._guard = guard
        self._schemas = schemas
        self._view = view
        self._generation = generation
        self._require_fit = require_fit
        self._followed: dict[int | None, Schema | None] = {}
        self._numbering: str | None = None

    def decode(self, records: Sequence[Record]) -> DecodedRecords:
        if records and (numbering := self._schemas.numbering()) != self._numbering:
            self._followed, self._numbering = {}, numbering
        changes, unreadable = newest_changes(records, self._generation.origin.key_since, self._schema)
        return DecodedRecords(changes, (), unreadable)

    def _schema(self, schema_id: int | None) -> Schema | None:
        """The schema of an event, or any of this generation's for a tombstone. None if its row is to be passed over."""
        if schema_id in self._followed:
            return self._followed[schema_id]
        topic, schema = self._generation.origin.topic, None
        if schema_id is not None:
            schema = self._schemas.get(topic, schema_id) or self._schemas.catch_up().get(topic, schema_id)
        if (newest := self._schemas.newest(topic)) is None:
            raise TransientError(f"The schemas of {topic} were lost.", "The reader publishes them again.")
        if newest.key_since != self._generation.origin.key_since:
            raise TransientError(f"The key of {topic} has changed.", "A new generation takes over.")
        self._require_fit(newest)
        if refusal := self._guard.refusal(self._generation, newest):
            raise refusal
        if schema is None or schema.key_since != newest.key_since:
            schema = newest  # old ones are gone if their topic was lost
        if schema is not newest:
            schema = _compared_as(newest, schema)
        if self._is_outdated(schema, newest):
            self._followed[schema_id] = None
            return None
        # The newest first: where a store can take only one type for a column, it should be the one that stays.
        if schema is not newest:
            self._view.follow(self._generation, newest)
        self._view.follow(self._generation, schema)
        self._followed[schema_id] = schema
        return schema

    def _is_outdated(self, schema: Schema, newest: Schema) -> bool:
        """Whether a column that such rows lack had another name then. It would read as NULL, and take rows away.

        The reader sends every row again after a rename. A column that was merely added later is NULL.
        """
        if not (lacking := _names(newest) - _names(schema)):
            return False
        earlier = filter(None, (self._schemas.get(schema.topic, number) for number in range(1, schema.id)))
        if any(lacking & _names(each) for each in earlier):
            return True  # it went and came back. A transform may need it, which no check can tell.
        if _names(schema) <= _names(newest):
            return False
        if self._guard.outdates(schema, newest):
            return True
        try:
            self._require_fit(schema)
        except FatalError:
            return True
        return False


def _compared_as(newest: Schema, schema: Schema) -> Schema:
    """Old rows are judged by today's labels and collations, as Postgres would judge them."""
    today = {(each.name, each.type.kind, each.type.name): each for each in newest.columns}

    def updated(old: Column) -> Column:
        new = today.get((old.name, old.type.kind, old.type.name), old)
        return replace(new, type=replace(old.type, underlying=new.type.underlying))

    return replace(schema, columns=tuple(map(updated, schema.columns)))


def _names(schema: Schema) -> set[str]:
    return {column.name for column in schema.columns}
