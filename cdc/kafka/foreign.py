"""Parses the records of topics that someone else writes: Debezium's envelopes, or plain keyed JSON."""

import base64
import hashlib
import re
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from statistics import mode
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Raw

from cdc.errors import FatalError
from cdc.kafka import topics
from cdc.kafka.clients import Kafka
from cdc.kafka.connect_types import ConnectSchema, ConnectType, connect_type, converter_of
from cdc.kafka.records import Record, read_spans
from cdc.kafka.topics import Topic
from cdc.rows import NULL, decode_row, text_of
from cdc.schema import Column, Type
from cdc.sink import DetectedFormat
from cdc.view_settings import ForeignTopic, TopicFormat

UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError)

_encode = msgspec.json.encode
_WRAPPER = {"schema", "payload"}
_DELETED = "__deleted"  # of a flattened event, where Debezium is set to rewrite deletes
_ROW_OPS = (b'"c"', b'"u"', b'"r"')
_NO_ROW = {
    b'"t"': "it says that the table was truncated, and names no row. The view still holds the rows from before. "
    "Have the topic's writer send a tombstone for each, or recreate the topic and snapshot the table",
    b'"m"': "it is a logical decoding message",
}

# The envelopes of other tools are recognized, so that none is mistaken for a row.
_DEBEZIUM = "Debezium's envelope"
_MONGODB = "Debezium's envelope for MongoDB"
_MAXWELL = "Maxwell's envelope"
_CANAL = "Canal's envelope"
_ROWS_BY_KEY = "Have one table's rows written to a topic as plain JSON by their keys, or capture it with Debezium."
_UNSUPPORTED = {  # each with its remedy
    _MONGODB: "Have Debezium flatten it, by its transformation ExtractNewDocumentState.",
    _MAXWELL: f"Maxwell mixes tables in one topic, and sends no delete for a changed key.\n{_ROWS_BY_KEY}",
    _CANAL: f"Canal's records have no key, and each holds several rows.\n{_ROWS_BY_KEY}",
}
_MAXWELL_ROWS = {b'"insert"', b'"update"', b'"delete"'}
_MAXWELL_OTHERS = (b'"bootstrap-', b'"table-', b'"database-')

# What Debezium sends for an unchanged TOAST value. Its form depends on the column's type.
_TEXT = "__debezium_unavailable_value"
_BINARY = base64.b64encode(_TEXT.encode()).decode()
_NUMBERS = list(_TEXT.encode())
_UUID = str(uuid.UUID(bytes=hashlib.md5(_TEXT.encode(), usedforsecurity=False).digest(), version=3))
_HSTORE = {_TEXT: _TEXT}
_FORMS = {
    _encode(form)
    for form in (_TEXT, [_TEXT], _BINARY, [_BINARY], _NUMBERS, [_UUID], _HSTORE, _encode(_HSTORE).decode())
}
_TRACES = (_TEXT.encode(), _BINARY.encode(), _encode(_NUMBERS), _UUID.encode())
# Any other array, and so any vector, gets null. So do these structs.
_ELEMENTS_WITH_A_FORM = {"string", "bytes", "int32", "int64", "Json", "Uuid", "Date"}
_STRUCTS_WITH_NULL = {"Geometry", "Geography", "SparseDoubleVector"}
# The same where there is no schema, as far as a value shows it.
_VALUE_WITH_NULL = re.compile(rb'\[(?:null,)*(?:-?\d+[.E]|true|false)|\{"(?:wkb|dimensions)":')
_MOST_COLUMNS = 1600  # of a table in Postgres
_TOAST_REMEDY = "Set REPLICA IDENTITY FULL on the table, then update the row or have Debezium snapshot it again."

_SAMPLE_RECORDS = 200
_SAMPLE_BYTES = 16 << 20
_SCALAR = ""  # stands for the name of a key that has none

T = TypeVar("T")


class ForeignPayload(NamedTuple):
    """A record's key or row, taken out of Kafka Connect's wrapper and Debezium's envelope."""

    json: bytes  # compact
    typed: ConnectType | None  # if it came with a schema
    is_partial: bool = False  # an update for which Postgres may have left unchanged TOAST values out

    def converted(self) -> bytes:
        return self.typed.convert(self.json) if self.typed and self.typed.convert else self.json


def parse_key(key: bytes) -> ForeignPayload:
    """Parses a JSON object or scalar. Any other text becomes a string."""
    text = key.decode()
    try:
        payload, schema = _unwrap(key)
    except msgspec.DecodeError:
        if text.lstrip().startswith("{"):
            raise ValueError("its key is broken JSON") from None
        payload, schema = msgspec.json.encode(text), None
    if not key or payload == NULL:
        raise ValueError("it has no key")
    return ForeignPayload(payload, _parse_schema(schema) if schema else None)


def holds_only_rows(detected: DetectedFormat) -> bool:
    """Whether the file says `format: json`, so that even a row that looks like an envelope is a row."""
    return '"format":"json"' in detected.asked


def parse_row(value: bytes | None, topic_format: TopicFormat, only_rows: bool = False) -> ForeignPayload | None:
    """Returns the record's row, or None for a delete."""
    payload, schema = _unwrap_value(value)
    if payload == NULL:
        return None
    if not payload.startswith(b"{"):
        raise ValueError("its value is not a JSON object")
    if topic_format == "json":
        may_be_envelope = b'"op":' in payload or b'"database":' in payload  # spares most rows a closer look
        if not only_rows and may_be_envelope and (found := _envelope_of(decode_row(payload))):
            raise ValueError(f"it is {found}, in a topic of plain rows")
        if _DELETED.encode() in payload and bytes(decode_row(payload).get(_DELETED, Raw())) in (b'"true"', b"true"):
            return None
        return ForeignPayload(payload, _parse_schema(schema) if schema else None)
    envelope = decode_row(payload)
    op, after = bytes(envelope.get("op", Raw())), bytes(envelope.get("after", Raw()))
    if op == b'"d"':
        return None
    if op in _ROW_OPS and after.startswith(b'"'):
        raise ValueError(f"it is {_MONGODB}, which is not read")
    if op not in _ROW_OPS or not after.startswith(b"{"):
        raise ValueError(_NO_ROW.get(op, "it is not a Debezium envelope with an `op` of c, u, r or d and its row"))
    # Only under REPLICA IDENTITY FULL has an update a `before`, from which Debezium takes what is missing.
    has_no_before = op == b'"u"' and bytes(envelope.get("before", Raw(NULL))) == NULL
    is_partial = has_no_before and b'"connector":"postgresql"' in bytes(envelope.get("source", Raw()))
    return ForeignPayload(after, _parse_schema(schema, "after") if schema else None, is_partial)


def _envelope_of(fields: Mapping[str, Raw]) -> str | None:
    names = fields.keys()
    if {"op", "source"} <= names and names & {"before", "after", "message"}:
        is_text = bytes(fields.get("after", Raw())).startswith(b'"')
        return _MONGODB if is_text or b'"connector":"mongodb"' in bytes(fields["source"]) else _DEBEZIUM
    if {"type", "database", "isDdl"} <= names:
        return _CANAL
    if {"type", "database", "ts"} <= names or {"type", "database", "table", "data"} <= names:
        kind = bytes(fields["type"])
        if (kind in _MAXWELL_ROWS and "data" in names) or kind.startswith(_MAXWELL_OTHERS):
            return _MAXWELL
    return None


def _unwrap_value(value: bytes | None) -> tuple[bytes, bytes | None]:
    try:
        if value is not None:
            value.decode()  # nothing later looks inside the strings
        return _unwrap(NULL if value is None else value)
    except (UnicodeError, msgspec.DecodeError) as error:
        raise ValueError(f"its value is not JSON in UTF-8 ({error})") from None


def _unwrap(data: bytes) -> tuple[bytes, bytes | None]:
    """Returns compact JSON, and its schema if Kafka Connect has wrapped it with one."""
    compact = msgspec.json.format(data, indent=-1)
    if compact.startswith((b'{"schema":', b'{"payload":')) and (parts := decode_row(compact)).keys() == _WRAPPER:
        schema = bytes(parts["schema"])
        if schema == NULL or schema.startswith(b"{"):
            return bytes(parts["payload"]), None if schema == NULL else schema
    return compact, None


@lru_cache(maxsize=256)  # every record repeats its schema
def _parse_schema(data: bytes, field: str | None = None) -> ConnectType:
    schema = msgspec.json.decode(data, type=ConnectSchema)
    if field is None:
        return connect_type(schema)
    for each in schema.fields:
        if each.field == field:
            return connect_type(each)
    raise ValueError(f"its schema has no field `{field}`")


class UnchangedToastDetector:
    """Finds the rows in which Debezium has put a placeholder, or null, for an unchanged TOAST value.

    Where a topic's rows have no schema, the values in `sample` and in later rows tell which columns can get null.
    """

    def __init__(self, sample: Iterable[ForeignPayload]) -> None:
        self._seen_to_get_null: set[str] = set()
        for row in sample:
            self._learn(row)

    def problem(self, row: ForeignPayload) -> str | None:
        """Why the row may not be whole."""
        self._learn(row)
        fields = decode_row(row.json) if any(trace in row.json for trace in _TRACES) else {}
        if columns := [name for name, value in fields.items() if bytes(value) in _FORMS]:
            return (
                f"Debezium sent {_TEXT} in place of {', '.join(columns)}, a large value that the update left alone. "
                f"{_TOAST_REMEDY}"
            )
        if row.is_partial and (columns := self._with_doubtful_null(row)):
            return (
                f"Debezium sent null for {', '.join(columns)}. For that type it does so also in place of a large "
                f"value that the update left alone. {_TOAST_REMEDY}"
            )
        return None

    def _learn(self, row: ForeignPayload) -> None:
        if not row.typed and len(self._seen_to_get_null) < _MOST_COLUMNS and _VALUE_WITH_NULL.search(row.json):
            fields = decode_row(row.json)
            self._seen_to_get_null.update(name for name in fields if _VALUE_WITH_NULL.match(bytes(fields[name])))

    def _with_doubtful_null(self, row: ForeignPayload) -> list[str]:
        names = self._seen_to_get_null
        if row.typed:
            names = {column.name for column in row.typed.type.fields if _gets_null(column.type)}
        return [name for name, value in decode_row(row.json).items() if name in names and bytes(value) == NULL]


def _gets_null(column: Type) -> bool:
    if column.element:
        return column.element.name.rpartition(".")[2] not in _ELEMENTS_WITH_A_FORM
    return column.name.rpartition(".")[2] in _STRUCTS_WITH_NULL


class _SampledField(NamedTuple):
    """One field of a sampled key or row."""

    value: Raw
    declared: Type | None
    encoded: Raw  # as it came


def sample_records(kafka: Kafka, topic: Topic) -> list[Record]:
    """Some of the newest records that have a value, oldest first."""
    found: list[Record] = []
    ends, reach = topics.end_offsets(kafka, topic, stable=True), max(4, _SAMPLE_RECORDS // topic.partitions)
    if not any(ends.values()):  # the first transaction may have committed without showing yet
        ends = topics.end_offsets(kafka, topic)
    while not found and any(ends.values()):  # it may end in any number of tombstones
        spans = {partition: range(max(0, end - reach), end) for partition, end in ends.items()}
        for records, _ in read_spans(kafka, topic.name, spans):
            found = [*found, *(record for record in records if record.value is not None)][-_SAMPLE_RECORDS:]
            while len(found) > 1 and sum(len(record.value or b"") for record in found) > _SAMPLE_BYTES:
                del found[0]
        ends, reach = {partition: span.start for partition, span in spans.items()}, reach * 16
    return sorted(found, key=lambda record: record.ts_ms)


def detect_format(settings: ForeignTopic, topic: Topic, records: Sequence[Record]) -> DetectedFormat:
    """Finds a topic's format and key from a sample. The majority decides, since any record may be garbage."""
    try:
        topic_format: TopicFormat = "json" if settings.format == "json" else _commonest_format(settings, topic, records)
        keys = _readable(lambda record: _key_and_row(record, topic_format, settings.format == "json"), records)
    except UNREADABLE as why:
        raise FatalError(
            f"None of the newest records of {topic.name} can be read. For the last one, {why}.",
            "A view reads JSON with a key: Debezium's envelopes, or plain rows. See docs/guides/foreign-topics.md.",
        ) from None
    found = mode(tuple(sorted(key)) for key, _ in keys)
    alike = [(key, row) for key, row in keys if tuple(sorted(key)) == found]
    with_rows = [(key, row) for key, row in alike if row] or alike
    if found == (_SCALAR,) and len(settings.key) <= 1:
        is_id = mode(_same(key[_SCALAR], row.get("id")) for key, row in with_rows)
        names = {settings.key[0] if settings.key else "id" if is_id else "key": _SCALAR}
    elif not settings.key or tuple(sorted(settings.key)) == found:
        names = {name: name for name in settings.key or alike[-1][0]}
    else:
        has = "are single values" if found == (_SCALAR,) else f"have the fields ({', '.join(found)})"
        raise FatalError(
            f"The keys of {topic.name} {has}, and `key` says ({', '.join(settings.key)}).",
            "Correct it, or leave it out.",
        )
    columns = tuple(
        Column(name, mode(_key_type(key[field], row.get(name)) for key, row in with_rows))
        for name, field in names.items()
    )
    return DetectedFormat(settings.asked, topic_format, columns, topic.partitions)


def newest_rows(records: Sequence[Record], detected: DetectedFormat) -> Iterator[ForeignPayload]:
    """The rows that can be read, newest first."""
    for record in reversed(records):
        with suppress(*UNREADABLE):
            if row := parse_row(record.value, detected.format, holds_only_rows(detected)):
                yield row


def _commonest_format(settings: ForeignTopic, topic: Topic, records: Sequence[Record]) -> TopicFormat:
    votes = Counter(_readable(lambda record: _suggested_format(record.value), records))
    found = max(votes, key=lambda each: (votes[each], each != "json"))
    if found in _UNSUPPORTED:
        raise FatalError(f"The records of {topic.name} have {found}, which is not read.", _UNSUPPORTED[found])
    return settings.format or ("debezium" if found == "debezium" else "json")


def _suggested_format(value: bytes | None) -> str | None:
    """What one value suggests: a format, or an envelope that is not read. A tombstone suggests nothing."""
    payload, _ = _unwrap_value(value)
    if payload == NULL:
        return None
    found = _envelope_of(decode_row(payload))
    return "debezium" if found == _DEBEZIUM else found or "json"


def _key_and_row(
    record: Record, topic_format: TopicFormat, only_rows: bool
) -> tuple[dict[str, _SampledField], dict[str, _SampledField]]:
    row = parse_row(record.value, topic_format, only_rows)
    if not (key := _fields(parse_key(record.key))):
        raise ValueError("its key is empty")
    return key, _fields(row) if row else {}


def _fields(payload: ForeignPayload) -> dict[str, _SampledField]:
    data, declared = payload.converted(), payload.typed.type if payload.typed else None
    if not data.startswith(b"{"):
        return {_SCALAR: _SampledField(Raw(data), declared, Raw(payload.json))}
    types = {each.name: each.type for each in declared.fields} if declared else {}
    encoded = decode_row(payload.json) if payload.json.startswith(b"{") else {}
    values = decode_row(data)
    return {name: _SampledField(value, types.get(name), encoded.get(name, value)) for name, value in values.items()}


def _key_type(key: _SampledField, in_row: _SampledField | None) -> Type:
    """A key with no schema is encoded as its row is, such as a date by its number."""
    if key.declared:
        return key.declared
    if in_row and in_row.declared and converter_of(in_row.declared) and key.encoded == in_row.encoded:
        return in_row.declared
    return Type("integer", "number") if bytes(key.value).removeprefix(b"-").isdigit() else Type("label", "string")


def _same(key: _SampledField, in_row: _SampledField | None) -> bool:
    with suppress(*UNREADABLE):
        return in_row is not None and (
            key.encoded == in_row.encoded or text_of(key.value, "text") == text_of(in_row.value, "text")
        )
    return False


def _readable(read: Callable[[Record], T | None], records: Iterable[Record]) -> list[T]:
    """What `read` gives for the records that it can read. Raises the last one's error if there are none."""
    results, failure = [], "its value is null"
    for record in records:
        try:
            if (result := read(record)) is not None:
                results.append(result)
        except UNREADABLE as error:
            failure = str(error).partition(" (")[0]  # a parser's own words may quote the record
    if not results:
        raise ValueError(failure)
    return results
