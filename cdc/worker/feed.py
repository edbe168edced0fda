"""Decodes a topic's records into the changes that a sink applies. For topics that others write, see foreign.py."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import ClassVar, NamedTuple

import msgspec
from msgspec.structs import replace

from cdc.compiled import compiled_module
from cdc.errors import FatalError, TransientError
from cdc.kafka.checkpoint import Checkpoint, SchemaTopic
from cdc.kafka.records import Record
from cdc.kafka.topics import Topic
from cdc.padding import PaddedSchema, padded, stand_in
from cdc.rows import VERSION_LIMIT, decode_event, has_columns, is_former_key
from cdc.schema import Column, Schema
from cdc.sink import Change, Generation, Origin, Rejection
from cdc.worker.generations import TransformGuard, origin_of
from cdc.worker.shaping import ShapedView

_compiled = compiled_module("cdc.worker._events")

SchemaCheck = Callable[[Schema], None]  # raises FatalError if the view's settings do not fit such rows


class FeedDescription(NamedTuple):
    """The topic and the newest schema that a generation would be filled from, if it were made now."""

    origin: Origin
    schema: Schema


class DecodedRecords(NamedTuple):
    """What a batch of records holds."""

    changes: Sequence[Change]  # each key's newest
    rejections: Sequence[Rejection]  # changes that no store may be given
    unreadable: Mapping[bytes, str]  # why a record is not a change, by its key


Decode = Callable[[Sequence[Record]], DecodedRecords]


class Feed(ABC):
    """A view's topic, whoever writes it."""

    offsets_of_a_delete: ClassVar[int]

    @abstractmethod
    def describe(self, topic: Topic, generations: Sequence[Generation]) -> FeedDescription | None:
        """Returns None until the topic's writer has shown what its rows look like."""

    @abstractmethod
    def decoder(self, view: ShapedView, generation: Generation) -> Decode:
        """The function that decodes records for one generation, and has the view `follow` each schema first.

        It stops the view if the topic's newest schema does not fit: such rows can come before the worker's next review,
        and a renamed column would read as NULL in them. An older schema need not fit, as it may lack a later column.
        """

    def is_complete(self, origin: Origin) -> bool:
        """Whether the topic has every row. Until then, a switch to a generation of it could lose some."""
        return True

    def close(self) -> None:
        return


@dataclass(frozen=True)
class EventFeed(Feed):
    """A topic that one of our readers writes."""

    offsets_of_a_delete = 2  # the event and its tombstone, so a transaction's marker is never mistaken for one

    schemas: SchemaTopic
    checkpoint: Checkpoint
    check_schema: SchemaCheck
    transform_guard: TransformGuard

    def describe(self, topic: Topic, generations: Sequence[Generation]) -> FeedDescription | None:
        schema = self.schemas.catch_up(stable=True).newest(topic.name)
        return FeedDescription(origin_of(topic, schema), schema) if schema else None

    def decoder(self, view: ShapedView, generation: Generation) -> Decode:
        return _EventDecoder(self, view, generation).decode

    def is_complete(self, origin: Origin) -> bool:
        record = self.checkpoint.catch_up(stable=True).source(origin.topic)
        if record is None or record.schema is None or record.is_refreshing or record.problem:
            return False
        if complete := origin_of(record.topic, record.schema) == origin:
            self.checkpoint.close()  # it is a busy topic, and will not be asked again
        return complete

    def require_usable(self, generation: Generation, newest: Schema) -> None:
        """Stops the view if its settings or its transform do not fit the topic's newest rows."""
        self.check_schema(newest)
        if refusal := self.transform_guard.refusal(generation, newest):
            raise refusal

    def is_outdated(self, schema: Schema, newest: Schema) -> bool:
        """Whether a column that such rows lack had another name then. It would read as NULL, and take rows away.

        The reader sends every row again after a rename. A column that was merely added later is NULL.
        """
        if not (lacking := _names(newest) - _names(schema)):
            return False
        earlier = filter(None, (self.schemas.get(schema.topic, number) for number in range(1, schema.id)))
        if any(lacking & _names(each) for each in earlier):  # the column went and came back
            if self._skips_in_doubt:
                return True
        elif _names(schema) <= _names(newest):
            return False
        if self.transform_guard.outdates(schema, newest):
            return True
        try:
            self.check_schema(schema)
        except FatalError:
            return True
        return False

    def close(self) -> None:
        self.checkpoint.close()

    @property
    def _skips_in_doubt(self) -> bool:
        """Whether to skip rows that lack a column which no setting names. Here a later event makes up for each."""
        return True


class _EventDecoder:
    """Decodes a reader's events, each with the schema that it names."""

    def __init__(self, feed: EventFeed, view: ShapedView, generation: Generation) -> None:
        self._feed = feed
        self._view = view
        self._generation = generation
        self._schema = cache(self._follow)
        self._id_epoch: str | None = None
        self._newest: Schema | None = None

    def decode(self, records: Sequence[Record]) -> DecodedRecords:
        if records and (id_epoch := self._feed.schemas.id_epoch()) != self._id_epoch:
            self._schema.cache_clear()
            self._id_epoch = id_epoch
        if records and self._newest is None:
            self._feed.schemas.catch_up(stable=True)  # a generation must know of each column that came before it
        if records and (newest := self._feed.schemas.newest(self._generation.origin.topic)) is not self._newest:
            self._schema.cache_clear()  # older rows may need other padding
            self._newest = newest
        return newest_changes(records, self._generation.origin.key_since, self._schema)

    def _follow(self, schema_id: int | None) -> Schema | None:
        """Finds a schema and readies the view for it. Returns None if such rows are to be skipped."""
        schemas, topic, schema = self._feed.schemas, self._generation.origin.topic, None
        if schema_id is not None:
            schema = schemas.get(topic, schema_id) or schemas.catch_up().get(topic, schema_id)
        if (newest := schemas.newest(topic)) is None:
            raise TransientError(f"The schemas of {topic} were lost.", "The reader publishes them again.")
        if newest.key_since != self._generation.origin.key_since:
            raise TransientError(f"The key of {topic} has changed.", "A new generation takes over.")
        self._feed.require_usable(self._generation, newest)
        if schema_id is None:
            schema = newest  # a tombstone has no row to pad, and sinks are quickest while the schema stays the same
        elif schema is None or schema.key_since != newest.key_since:
            schema = stand_in(newest)  # old ones are gone if their topic was lost
        if schema is not newest:
            schema = padded(with_comparisons_of(newest, schema), newest)
            if self._feed.is_outdated(schema, newest):
                return None
            # The newest first: where a store can take only one type for a column, it should be the one that stays.
            self._view.follow(self._generation, newest)
        self._view.follow(self._generation, schema)
        return schema


class InvalidEvent(Exception):
    """Why a record cannot have come from a reader."""

    def about(self, record: Record) -> str:
        return f"The record at partition {record.partition}, offset {record.offset} is not an event: {self}."


def newest_changes(
    records: Iterable[Record], key_since: int, schema_for: Callable[[int | None], Schema | None]
) -> DecodedRecords:
    """Keeps each key's newest change, in the order read.

    It skips the events from before the table's key changed, at the version `key_since`, and the later deletes of such
    keys. It also skips a row for which `schema_for` has no schema. That always has one for None, a tombstone's id.
    """
    newest: dict[bytes, Change] = {}
    unreadable: dict[bytes, str] = {}
    if _compiled:
        records = _compiled.take_ordinary(records, key_since, schema_for, newest, unreadable)
    for record in records:
        key = record.key
        try:
            version, row, schema_id = parse_record(record)
            if version < key_since:
                continue
            schema = schema_for(schema_id)
            if schema is None and row is None:
                schema = schema_for(None)
            if schema is None or (row is None and is_former_key(key, schema)):
                continue
            if key not in newest and not has_columns(key, schema.key):
                raise InvalidEvent(f"its key is not a JSON object of {', '.join(schema.key)}")
            if row and type(schema) is PaddedSchema:
                row = _padded_row(row, schema)
        except InvalidEvent as why:
            unreadable[key] = why.about(record)
            continue
        if held := newest.get(key):
            if held.version >= version:
                continue
            del newest[key]
        newest[key] = Change(key, version, row, schema, record.partition, record.offset)
        if unreadable:
            unreadable.pop(key, None)
    return DecodedRecords(list(newest.values()), (), unreadable)


def _padded_row(row: bytes, schema: PaddedSchema) -> bytes:
    try:
        return schema.pad(row)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise InvalidEvent("its `after` is not a row of its schema") from None


def parse_record(record: Record) -> tuple[int, bytes | None, int | None]:
    """A record's version, row and schema id. What passes here must not be able to fail a whole batch."""
    if record.value is None:
        version, row, schema_id = record.tombstone_version, None, None
    else:
        try:
            event = decode_event(record.value)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise InvalidEvent(error) from None
        version, schema_id = event.version, event.source.schema_id
        row = None if event.op == "d" else bytes(event.after)
        if row is not None and (not row.startswith(b"{") or b"\n" in row):
            raise InvalidEvent("its `after` is not a JSON object on one line")
    if version is None or not 0 <= version < VERSION_LIMIT:
        raise InvalidEvent("it has no version between 0 and 2^53")
    return version, row, schema_id


def with_comparisons_of(newest: Schema, schema: Schema) -> Schema:
    """Old rows are filtered by today's enum labels and collations, as Postgres would filter them."""
    today = {(each.name, each.type.kind, each.type.name): each for each in newest.columns}

    def updated(old: Column) -> Column:
        new = today.get((old.name, old.type.kind, old.type.name), old)
        return replace(new, type=replace(old.type, underlying=new.type.underlying))

    return replace(schema, columns=tuple(map(updated, schema.columns)))


def _names(schema: Schema) -> set[str]:
    return {column.name for column in schema.columns}
