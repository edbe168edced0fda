"""Feeds a view from a topic that someone else writes. A record's offset is its version."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

import msgspec
from msgspec import Raw

from cdc.connector import RowSample
from cdc.errors import FatalError
from cdc.kafka.clients import Kafka
from cdc.kafka.connect_types import ConnectType, converter_of
from cdc.kafka.foreign import (
    UNREADABLE,
    ForeignPayload,
    UnchangedToastDetector,
    detect_format,
    holds_only_rows,
    newest_rows,
    parse_key,
    parse_row,
    sample_records,
)
from cdc.kafka.records import Record
from cdc.kafka.topics import Topic
from cdc.retry import Interval
from cdc.rows import decode_row, text_of
from cdc.schema import Schema, ViewSchema
from cdc.sink import Change, DetectedFormat, Generation, Origin, Rejection
from cdc.view_settings import ForeignTopic
from cdc.worker.feed import Decode, DecodedRecords, Feed, FeedDescription, SchemaCheck
from cdc.worker.shaping import ShapedView

MAX_SCHEMAS = 256
RESAMPLE_SECONDS = 60
UNDETECTED_RESAMPLE_SECONDS = 1

_encode = msgspec.json.Encoder().encode


class ForeignFeed(Feed):
    """The feed of a topic that someone else writes. It learns the format and the schema from the newest records."""

    offsets_of_a_delete = 1

    def __init__(self, kafka: Kafka, settings: ForeignTopic, check_schema: SchemaCheck) -> None:
        self._kafka = kafka
        self._settings = settings
        self._check_schema = check_schema
        self._sampled: Topic | None = None
        self._sample: list[Record] = []
        self._resample = Interval(RESAMPLE_SECONDS)

    def describe(self, topic: Topic, generations: Sequence[Generation]) -> FeedDescription | None:
        detected = self._recorded_format(topic, generations)
        self._resample.seconds = RESAMPLE_SECONDS if detected else UNDETECTED_RESAMPLE_SECONDS
        if self._resample.due() or topic != self._sampled:
            self._sampled = None  # in case that fails
            self._sample, self._sampled = sample_records(self._kafka, topic), topic
        if detected is None:
            if not self._sample:
                return None
            detected = detect_format(self._settings, topic, self._sample)
        return FeedDescription(Origin(topic.name, topic.id, 0, detected), self._schema(detected))

    def decoder(self, view: ShapedView, generation: Generation) -> Decode:
        detected = generation.origin.reading
        assert detected
        follow = partial(self._follow, view, generation, detected)
        return ForeignDecoder(detected, self._schema(detected), follow, newest_rows(self._sample, detected)).decode

    def sample(self, described: FeedDescription) -> RowSample:
        """The newest rows that `describe` has read, as far as they have the newest schema."""
        schema, detected = described.schema, described.origin.reading
        assert detected
        changes = ForeignDecoder(detected, schema, lambda _: None).decode(self._sample).changes
        alike = (each for each in reversed(changes) if each.schema.columns == schema.columns)
        return RowSample(schema, {each.key: each.row for each in alike if each.row is not None})

    def _follow(self, view: ShapedView, generation: Generation, detected: DetectedFormat, schema: Schema) -> None:
        try:
            self._check_schema(schema)
        except FatalError:
            # Their schemas have no numbers, so only the topic's end can tell whether this one is old or new.
            if self._sampled:
                self._sample = sample_records(self._kafka, self._sampled)
            self._check_schema(self._schema(detected))
        view.follow(generation, schema)

    def _schema(self, detected: DetectedFormat) -> Schema:
        newest = next(newest_rows(self._sample, detected), None)
        return schema_of(self._settings.topic, detected, newest.typed if newest else None)

    def _recorded_format(self, topic: Topic, generations: Sequence[Generation]) -> DetectedFormat | None:
        """The format that an existing generation was filled with, so that no later record can change it."""
        recorded = [each.origin.reading for each in generations if each.origin.topic_id == topic.id]
        for detected in filter(None, recorded):
            if detected.partitions != topic.partitions:
                raise FatalError(
                    f"The topic {topic.name} went from {detected.partitions} partitions to {topic.partitions}, so a "
                    "key's records are split between two, and their offsets cannot tell which is newer.",
                    "Have its writer recreate it and fill it again, or name such a topic in `from` and rebuild.",
                )
        return next((each for each in recorded if each and each.asked == self._settings.asked), None)


class ForeignDecoder:
    """Turns a foreign topic's records into changes.

    `newest` is the schema of deletes, which bring none. `follow` is given each schema before its first row.
    """

    def __init__(
        self,
        detected: DetectedFormat,
        newest: Schema,
        follow: Callable[[Schema], None],
        sample: Iterable[ForeignPayload] = (),
    ) -> None:
        self._detected = detected
        self._only_rows = holds_only_rows(detected)
        self._key_converters = {each.name: convert for each in detected.key if (convert := converter_of(each.type))}
        self._toast = UnchangedToastDetector(sample)
        self._newest = newest
        self._follow = follow
        self._schemas: dict[int, tuple[ConnectType | None, Schema]] = {}  # by the identity of the first, which it keeps
        self._count = 0

    def decode(self, records: Sequence[Record]) -> DecodedRecords:
        changes: dict[bytes, Change] = {}
        rejections: dict[bytes, Rejection] = {}
        unreadable: dict[bytes, str] = {}
        for record in records:
            try:
                change, problem = self._change(record)
            except UNREADABLE as why:
                unreadable[self.key_of(record)] = f"The record at {_place(record)} cannot be applied: {why}."
                continue
            for earlier in (rejections, unreadable):
                earlier.pop(change.key, None)
            if problem:
                rejections[change.key] = Rejection(change, f"At {_place(record)}, {problem}")
            else:
                changes.pop(change.key, None)  # so that they stay in each partition's order
                changes[change.key] = change
        return DecodedRecords(list(changes.values()), list(rejections.values()), unreadable)

    def _change(self, record: Record) -> tuple[Change, str | None]:
        """The record's change, and why it must not be applied, if it must not."""
        payload = parse_row(record.value, self._detected.format, self._only_rows)  # first: a truncate has no key
        key = self._key(key_payload := parse_key(record.key))
        row, schema, problem = None, self._newest, None
        if payload and not (problem := self._toast.problem(payload)):
            row, schema = _with_key(payload, key_payload, key), self._schema(payload.typed)
        return Change(_encode(key), record.offset, row, schema, record.partition, record.offset), problem

    def _key(self, payload: ForeignPayload) -> dict[str, Raw]:
        key = _key_fields(payload.converted(), self._newest.key)
        if not payload.typed:
            for name, convert in self._key_converters.items():
                with suppress(*UNREADABLE):  # it may be in our form already
                    key[name] = Raw(convert(bytes(key[name])))
        return key

    def _schema(self, row: ConnectType | None) -> Schema:
        if id(row) not in self._schemas:
            if len(self._schemas) >= MAX_SCHEMAS:
                self._schemas.clear()
            if not self._count:  # where a store can take only one type for a column, it should be the one that stays
                self._follow(self._newest)
            self._count += 1
            schema = schema_of(self._newest.topic, self._detected, row, 1 + self._count % MAX_SCHEMAS)
            self._follow(schema)
            self._schemas[id(row)] = row, schema
        return self._schemas[id(row)][1]

    def key_of(self, record: Record) -> bytes:
        """The row's key if it has one, so that the row's next change resolves the dead letter."""
        try:
            return _encode(self._key(parse_key(record.key)))
        except UNREADABLE:
            return record.key or f"({_place(record)})".encode()


def schema_of(topic: str, detected: DetectedFormat, row: ConnectType | None, number: int = 0) -> Schema:
    """Without Connect's schema, only the key is known."""
    declared = row.type.fields if row else ()
    names = {column.name for column in declared}
    columns = (*(column for column in detected.key if column.name not in names), *declared)
    return ViewSchema(topic, columns, tuple(column.name for column in detected.key), number, open=not declared)


def _key_fields(data: bytes, names: Sequence[str]) -> dict[str, Raw]:
    """Returns the key's fields in the order of `names`, so that one key has one spelling."""
    if data.startswith(b"{"):
        fields = decode_row(data)
        if fields.keys() != set(names):
            raise ValueError(f"its key has the fields ({', '.join(fields)}), and not ({', '.join(names)})")
    elif len(names) == 1:
        fields = {names[0]: Raw(data)}
    else:
        raise ValueError(f"its key is not a JSON object of {', '.join(names)}")
    if any(text_of(value, "text") is None for value in fields.values()):
        raise ValueError("its key holds a null")
    return {name: fields[name] for name in names}


def _place(record: Record) -> str:
    return f"partition {record.partition}, offset {record.offset}"


def _with_key(payload: ForeignPayload, key_payload: ForeignPayload, key: dict[str, Raw]) -> bytes:
    """Key templates read the row, so two keys would race for one place if the row could say otherwise."""
    fields = decode_row(row := payload.converted())
    differing = [name for name in key if name in fields and text_of(fields[name], "text") != text_of(key[name], "text")]
    for name in differing:
        # They may have come alike, and only one of them with a schema.
        if decode_row(payload.json)[name] != _key_fields(key_payload.json, list(key))[name]:
            raise ValueError(f"its row's {name} differs from its key. If the key is something else, name it by `key:`")
        if not payload.typed:
            fields[name] = key[name]
    return row if key.keys() <= fields.keys() and not differing else _encode(key | fields)
