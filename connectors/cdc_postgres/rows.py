"""Encodes a row's values as the JSON of its key and of the whole row, with masks applied."""

import hmac
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from cdc import Column, FatalError, Kind, Schema, Type
from cdc.rows import NULL, decode_row, text_of
from cdc.schema import ValueComparison
from cdc.settings import digest
from cdc_postgres import compiled
from cdc_postgres.catalog.tables import DocumentPart, SourceTable
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.replication.pgoutput import RelationColumn
from cdc_postgres.scope import ColumnMask
from cdc_postgres.values import (
    COMPILED_FORMS,
    PINNED_SCALE,
    Decoder,
    PgType,
    codec,
    noting_labels,
    object_template,
    to_text,
)

Values = Sequence[bytes | None]
Chunk = dict[bytes, bytes | Values | None]  # a snapshot's rows by key: as JSON, as values, or None if it is gone
_Writer = Callable[[Values], bytes | None]  # of the compiled decoder. None leaves the row to the plain code.

# Names the dead letter of a row whose very key is not UTF-8. No column's name can hold a NUL.
UNREADABLE_KEY = b'{"\\u0000":'
NULL_KEY = UNREADABLE_KEY + b'"NULL"}'  # stands for all the rows of a query that have no key
_NOT_UTF8 = "The row holds text that is not UTF-8, in a SQL_ASCII database. Correct the row."
_SHARED_KEY = "Several rows have this key, among the table and those that inherit from it. Give each its own."

_DECLARED = "SELECT ARRAY(SELECT format_type(type, modifier) FROM unnest(%s::oid[], %s::int4[]) c (type, modifier))"
_COPY_ESCAPE = re.compile(rb"\\(.)", re.DOTALL)
_ESCAPED = {b"b": b"\b", b"f": b"\f", b"n": b"\n", b"r": b"\r", b"t": b"\t", b"v": b"\v"}


class UnsendableRow(Exception):
    """A row can become no event, and is dead-lettered. The message says why."""

    def as_value(self) -> bytes:
        """Stands in for a field's value or an embed's JSON, and fails the rows that hold it."""
        return b"\0" + str(self).encode()


class AmbiguousRow(list[bytes | None]):
    """The values of a row whose key another row has too, as no index prevents between a table and its children."""

    reason = _SHARED_KEY


class FailedRow(AmbiguousRow):
    """The key of a row that a query cannot give, with None for each other value."""

    def __init__(self, values: Values, reason: str) -> None:
        super().__init__(values)
        self.reason = reason


class RowEncoder:
    """Encodes rows of one shape, with the compiled decoder where it can.

    `columns` holds each name, its type, and that type as the column declares it. A row's values are Postgres's text
    for each of those, and then the JSON of each `embedded` column.
    """

    def __init__(
        self,
        topic: str,
        columns: Sequence[tuple[str, PgType, str]],
        key: Sequence[str],
        masks: Mapping[str, ColumnMask] | None = None,
        mask_keys: Mapping[str, bytes] | None = None,
        embedded: Sequence[Column] = (),
    ) -> None:
        self.names = [name for name, _, _ in columns]
        self.enums = {name: pg_type.entries[0].enum for name, pg_type, _ in columns if pg_type.labels}
        self.key_names = list(key)
        self.key_indexes = [self.names.index(name) for name in key]
        self.key_types = [columns[index][1] for index in self.key_indexes]
        typed, self._decoders = [], []
        for name, pg_type, declared in columns:
            column_type, decoder = codec(pg_type, in_key=name in key)
            if pg_type.money_scale == PINNED_SCALE:
                column_type = replace(column_type, name=declared)
            if masks and name in masks:
                column_type, decoder = _masked(masks[name], mask_keys or {}, column_type.kind, decoder)
            typed.append(Column(name, column_type))
            self._decoders.append(decoder)
        self._decoders += [_embedded_json] * len(embedded)
        self.schema = Schema(topic, (*typed, *embedded), tuple(key))
        self._key_decoders = [(self._decoders[index], index) for index in self.key_indexes]
        self._row_template = object_template(column.name for column in self.schema.columns)
        self._key_template = object_template(key)
        writers = self.writers(range(len(self._decoders)), len(self._decoders)) if compiled.IN_USE else None
        self._write_row: _Writer | None = writers[0].write if writers else None
        self._write_key: _Writer | None = writers[1].write if writers else None
        self._line_decoder = compiled.decoder.ChangeDecoder(*writers) if writers else None

    def writers(self, picks: Sequence[int], width: int) -> tuple[Any, Any]:
        """The compiled writers of the row and the key. Each column's value is at its pick among `width` values."""
        decoder = compiled.decoder
        fields = [
            (msgspec.json.encode(column.name), at, decoder.Form[COMPILED_FORMS.get(decode, "OTHER")], decode)
            for column, at, decode in zip(self.schema.columns, picks, self._decoders, strict=True)
        ]
        key_fields = [fields[index] for index in self.key_indexes]
        return decoder.ObjectWriter(fields, width, True), decoder.ObjectWriter(key_fields, width, False)

    def row(self, values: Values) -> bytes:
        """Raises `UnsendableRow`."""
        if isinstance(values, AmbiguousRow):
            raise UnsendableRow(values.reason)
        if self._write_row and (row := self._write_row(values)):
            return row
        pairs = zip(self._decoders, values, strict=True)
        try:
            return self._row_template % tuple([NULL if value is None else decode(value) for decode, value in pairs])
        except UnicodeDecodeError:
            raise UnsendableRow(_NOT_UTF8) from None

    def row_or_none(self, values: Values) -> bytes | None:
        try:
            return self.row(values)
        except UnsendableRow:
            return None

    def key(self, values: Values) -> bytes:
        if self._write_key and (key := self._write_key(values)):
            return key
        try:
            return self._key_template % tuple([decode(values[i] or b"") for decode, i in self._key_decoders])
        except UnicodeDecodeError:
            return UNREADABLE_KEY + msgspec.json.encode(self.key_values(values)) + b"}"

    def add_lines(self, lines: list[bytes], chunk: Chunk) -> None:
        """Adds the row of each line of COPY to a chunk: as JSON where the compiled decoder can, or else as values."""
        if self._line_decoder:
            self._line_decoder.add_lines(lines, chunk, self._split)
        else:
            chunk.update(map(self._split, lines))

    def _split(self, line: bytes) -> tuple[bytes, Values]:
        values = split_line(line)
        return self.key(values), values

    def key_values(self, values: Values) -> list[bytes]:
        return [values[index] or b"" for index in self.key_indexes]

    def is_canonical(self, key: bytes) -> bool:
        """Whether we would spell this key so. Another spelling would be the same id in a view, and no row's key."""
        if self.parse_key(key) is None:
            return False
        if key.startswith(UNREADABLE_KEY):
            return True
        values = zip(decode_row(key).values(), self.schema.key_kinds, strict=True)
        return key == self._key_template % tuple(_canonical(value, kind) for value, (_, kind) in values)

    def parse_key(self, key: bytes) -> list[bytes] | None:
        """Postgres's text for each column of a key, or None if no row of this shape can have that key."""
        try:
            if key.startswith(UNREADABLE_KEY):
                texts = msgspec.json.decode(key.removeprefix(UNREADABLE_KEY)[:-1], type=list[bytes])
                return texts if len(texts) == len(self.key_names) else None
            fields = decode_row(key)
            if list(fields) != self.key_names:
                return None
            pairs = zip(self.key_types, fields.values(), strict=True)
            parsed = [to_text(pg_type, bytes(value)) for pg_type, value in pairs]
        except (ValueError, msgspec.DecodeError, RecursionError):
            return None
        return [b"null" if text is None else text.encode() for text in parsed]  # a key's only null is JSON's


class FieldsEncoder(RowEncoder):
    """Encodes rows whose last columns are computed fields. If their SQL failed, each holds the reason instead."""

    def row(self, values: Values) -> bytes:
        _embedded_json(values[len(self.names) - 1] or b"")
        return super().row(values)


class QueryEncoder(RowEncoder):
    """Encodes the rows of a query, whose keys no constraint keeps from being NULL."""

    def key(self, values: Values) -> bytes:
        return NULL_KEY if any(values[index] is None for index in self.key_indexes) else super().key(values)

    def is_canonical(self, key: bytes) -> bool:
        return key == NULL_KEY or super().is_canonical(key)


@dataclass(frozen=True)
class RowEncoders:
    """Builds the encoder of a table, of a document and its embeds, or of columns as pgoutput sends them."""

    types: TypeCatalog
    mask_keys: Mapping[str, bytes]  # by their fingerprints
    # By topic, each enum and label that was decoded and that the table's description lacks. The reader takes them out.
    unknown_labels: dict[str, set[tuple[int, str]]] = field(default_factory=lambda: defaultdict(set))

    def of(self, table: SourceTable) -> RowEncoder:
        """Builds the encoder of the rows on a table's topic."""
        names = part.columns if (part := table.document) else table.selected
        encoder, table = self._build(table, names, table.key, part), _with_fields(table, part)
        oids = {each.name: each.type_oid for each in table.attributes if each.name in encoder.names}
        return self._with_comparisons(encoder, table, oids)

    def of_embed(self, embed: DocumentPart) -> RowEncoder:
        return self._build(embed.hops[-1].table, embed.columns, (), embed)

    def of_key(self, table: SourceTable) -> RowEncoder:
        return self._build(table, table.key, table.key)

    def as_sent(self, table: SourceTable, columns: Sequence[RelationColumn], key: Sequence[str]) -> RowEncoder:
        oids, modifiers = [column.type_oid for column in columns], [column.type_modifier for column in columns]
        (declared,) = self.types.connection.one_row(_DECLARED, oids, modifiers)
        typed = [(c.name, self._type(table, c.name, c.type_oid), d) for c, d in zip(columns, declared, strict=True)]
        encoder = RowEncoder(table.topic, typed, key, table.masks, self.mask_keys)
        return self._with_comparisons(encoder, table, {column.name: column.type_oid for column in columns})

    def relabelled(self, encoder: RowEncoder) -> Schema:
        """An encoder's schema, with the labels that its enums are known to have by now."""

        def current(column: Column) -> Column:
            labels = column.labels and self.types.get(encoder.enums[column.name]).labels
            return replace(column, comparison=ValueComparison(labels=labels)) if labels else column

        return replace(encoder.schema, columns=tuple(map(current, encoder.schema.columns)))

    def _type(self, table: SourceTable, column: str, oid: int) -> PgType:
        pg_type = self.types.get(oid)
        if table.outbox or not (pg_type.entries and table.versions):
            return pg_type
        known = table.versions[attribute.number].labels if (attribute := table.attribute(column)) else ()
        return noting_labels(pg_type, known, self.unknown_labels[table.topic])

    def _with_comparisons(self, encoder: RowEncoder, table: SourceTable, oids: Mapping[str, int]) -> RowEncoder:
        """Adds how the topic's own columns compare, since a view's `where` can name those."""
        columns = tuple(
            replace(each, comparison=self._comparison(table, each, oid)) if (oid := oids.get(each.name)) else each
            for each in encoder.schema.columns
        )
        encoder.schema = replace(encoder.schema, columns=columns)
        return encoder

    def _comparison(self, table: SourceTable, column: Column, type_oid: int) -> ValueComparison | None:
        pg_type, comparison = self.types.get(type_oid), ValueComparison()
        if column.name in table.masks:
            return ValueComparison(masked=True, mask=digest(table.masks[column.name]))
        if pg_type.output == "enum_out":
            return ValueComparison(labels=pg_type.labels)
        if column.type.kind == "text":
            collation = attribute.collation if (attribute := table.attribute(column.name)) else ""
            comparison = self.types.text_comparison(collation, pg_type.output == "citextout")
        return None if comparison == ValueComparison() else comparison

    def _build(
        self, table: SourceTable, names: Sequence[str], key: Sequence[str], part: DocumentPart | None = None
    ) -> RowEncoder:
        by_name = {each.name: each for each in table.attributes}
        typed = [(name, self._type(table, name, by_name[name].type_oid), by_name[name].declared) for name in names]
        computed = [each.columns[0] for each in part.fields] if part else []
        typed += [(each.name, self.types.get(each.type_oid), each.declared) for each in computed]
        embedded = [self._column(each) for each in part.embeds] if part else []
        encoder = FieldsEncoder if computed else QueryEncoder if table.document and table.document.query else RowEncoder
        return encoder(table.topic, typed, key, _with_fields(table, part).masks, self.mask_keys, embedded)

    def _column(self, embed: DocumentPart) -> Column:
        label = embed.hops[-1].table.label
        record = Type("record", label, fields=self.of_embed(embed).schema.columns)
        return Column(embed.name, Type("array", f"{label}[]", record) if embed.many else record)


def _with_fields(table: SourceTable, part: DocumentPart | None) -> SourceTable:
    """Describes a part's fields as columns of its table. One may have the name of a column that is left out."""
    if not (fields := {each.columns[0].name: each.columns[0] for each in part.fields} if part else {}):
        return table
    attributes = (*(each for each in table.attributes if each.name not in fields), *fields.values())
    return replace(table, attributes=attributes, masks={n: mask for n, mask in table.masks.items() if n not in fields})


def size_of(values: Values | None) -> int:
    return sum(map(len, filter(None, values or ())))


def split_line(line: bytes | bytearray | memoryview) -> list[bytes | None]:
    """The values of a line in COPY's text format, which ends with its line feed."""
    if compiled.IN_USE:
        values: list[bytes | None] = compiled.decoder.split_copy_line(line, _unescape_copy)
        return values
    fields = bytes(line[:-1]).split(b"\t")
    return [None if field == b"\\N" else _unescape_copy(field) if b"\\" in field else field for field in fields]


def _unescape_copy(field: bytes) -> bytes:
    return _COPY_ESCAPE.sub(lambda match: _ESCAPED.get(match[1], match[1]), field)


def _masked(mask: ColumnMask, keys: Mapping[str, bytes], kind: Kind, decode: Decoder) -> tuple[Type, Decoder]:
    """The type and decoder that take the place of a masked column's own."""
    constant = msgspec.json.encode(mask.constant)

    def hashed(text: bytes) -> bytes:
        if (key := keys.get(mask.key or "")) is None:
            raise FatalError("A `mask` key differs from the reader's.", "Use the same key, or restart `cdc run`.")
        value = text_of(Raw(decode(text)), kind)
        return constant if value is None else b'"%b"' % hmac.digest(key, value.encode(), "sha256").hex().encode()

    return Type("label", "text"), hashed if mask.key else lambda _: constant


def _embedded_json(value: bytes) -> bytes:
    if value.startswith(b"\0"):
        raise UnsendableRow(value[1:].decode())
    return value


def _canonical(value: Raw, kind: Kind) -> bytes:
    """The one JSON that we write for a key column with this text."""
    if kind == "json" or (text := text_of(value, kind)) is None:
        return bytes(value)
    if kind in ("boolean", "integer", "float", "array", "record"):
        with suppress(msgspec.DecodeError):  # else it is NaN or the like, which is quoted
            return bytes(msgspec.json.decode(text, type=Raw))
    return msgspec.json.encode(text)
