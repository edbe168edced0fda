"""Encodes rows and keys as JSON."""

import base64
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from cdc import Column, Kind, Schema, Type
from cdc.rows import NULL, decode_row, text_of
from cdc.schema import ValueComparison
from cdc_postgres import compiled
from cdc_postgres.catalog.tables import DocumentPart, SourceTable
from cdc_postgres.catalog.types import PgType, TypeCatalog
from cdc_postgres.connection import Connection, one_row
from cdc_postgres.replication.pgoutput import RelationColumn
from cdc_postgres.scope import ColumnMask, MaskKeys, masked
from cdc_postgres.values import (
    COMPILED_FORMS,
    PINNED_SCALE,
    SCALARS,
    Decoder,
    from_jsonb_key,
    is_wrapped_key,
    money_decoder,
    pinned_text,
    string,
)

# JOINED: Builds the decoder of any type from those of its parts. The stream and every SELECT share them.

VECTORS = ("vector_out", "halfvec_out")

_ARRAY_STRING = rb'"((?:[^"\\]++|\\.)*+)"'
_FIELD_STRING = rb'"((?:[^"\\]++|""|\\.)*+)"'
_FIELD = re.compile(rb"(?:%b|([^,]*+))," % _FIELD_STRING, re.DOTALL)
_RANGE = re.compile(rb'[\[(](?:%b|[^\])"])*+[\])]' % _FIELD_STRING, re.DOTALL)
_PAIR = re.compile(rb"%b=>(?:%b|NULL)" % (_ARRAY_STRING, _ARRAY_STRING), re.DOTALL)
_ESCAPE = re.compile(rb'["\\](.)', re.DOTALL)
_BOOLEAN = Type("boolean", "boolean")


def codec(pg_type: PgType, in_key: bool = False) -> tuple[Type, Decoder]:
    """In a key, a value whose JSON could also be another's goes as Postgres's text."""
    of, decoder = _codec(pg_type, in_key)
    return replace(of, underlying=pg_type.underlying), decoder


def _codec(pg_type: PgType, in_key: bool) -> tuple[Type, Decoder]:
    name, output = pg_type.name, pg_type.output
    if in_key and output == "jsonb_out":
        return Type("json", name), from_jsonb_key
    if output == "cash_out" and pg_type.money_scale != PINNED_SCALE:  # to a consumer, `money` means two decimals
        return Type("decimal", f"numeric(19,{pg_type.money_scale})"), money_decoder(pg_type.money_scale)
    if output in SCALARS:
        kind, decoder = SCALARS[output]
        return Type(kind, name), decoder
    if output in VECTORS:
        return Type("array", name, Type("float", "real")), bytes
    if output == "hstore_out":
        return Type("json", name), _hstore
    parts = [codec(part, in_key) for part in pg_type.parts]
    # A key's array with bounds of its own is a string, which no store would take where it expects objects.
    ambiguous = {"json", "array", "record"} if output == "array_out" else {"json"}
    if in_key and any(part.kind in ambiguous for part, _ in parts):
        return Type("label", name), string
    if output == "record_out":
        names = [field for field, _ in pg_type.fields]
        fields = tuple(Column(field, part) for field, (part, _) in zip(names, parts, strict=True))
        return Type("record", name, fields=fields), _record(names, [decoder for _, decoder in parts])
    if pg_type.element is None:
        return Type("label", name), string
    [(element, decoder)] = parts
    if output == "array_out":
        return Type("array", name, element), _array(decoder, pg_type.element.delimiter, in_key)
    if output == "multirange_out":
        return Type("array", name, element), _multirange(decoder)
    bounds = [("lower", element), ("upper", element), ("lower_inc", _BOOLEAN), ("upper_inc", _BOOLEAN)]
    fields = tuple(Column(*field) for field in [*bounds, ("empty", _BOOLEAN)])
    return Type("record", name, fields=fields), _range(decoder)


def object_template(names: Iterable[str]) -> bytes:
    """A JSON object with a `%b` for each value."""
    return b"{%b}" % b",".join(msgspec.json.encode(name).replace(b"%", b"%%") + b":%b" for name in names)


def _array(element: Decoder, delimiter: bytes, keep_bounds: bool) -> Decoder:
    token = re.compile(rb'%b|([^{}"%b]++)|(.)' % (_ARRAY_STRING, re.escape(delimiter)), re.DOTALL)
    punctuation = {b"{": b"[", b"}": b"]", delimiter: b","}

    def translate(match: re.Match[bytes]) -> bytes:
        quoted, bare, mark = match.groups()
        if mark:
            return punctuation[mark]
        return NULL if bare == b"NULL" else element(bare or _unescape(quoted))

    def decode(text: bytes) -> bytes:
        if text.startswith(b"["):  # it does not count from 1: [0:1]={a,b}
            if keep_bounds:
                return string(text)
            text = text.partition(b"=")[2]
        return token.sub(translate, text)

    return decode


def _record(names: Sequence[str], decoders: Sequence[Decoder]) -> Decoder:
    template = object_template(names)

    def decode(text: bytes) -> bytes:
        fields = _fields(text) if names or text != b"()" else []
        try:
            pairs = zip(decoders, fields, strict=True)
            decoded = template % tuple(NULL if field is None else each(field) for each, field in pairs)
            msgspec.json.decode(decoded, type=msgspec.Raw)
        except UnicodeDecodeError:
            raise
        except (ValueError, KeyError, msgspec.DecodeError):
            return string(text)  # the type had other fields when this was written; a refresh follows
        return decoded

    return decode


def _range(bound: Decoder) -> Decoder:
    def decode(text: bytes) -> bytes:
        if text == b"empty":
            return b'{"lower":null,"upper":null,"lower_inc":false,"upper_inc":false,"empty":true}'
        lower, upper = (NULL if field is None else bound(field) for field in _fields(text))
        lower_inc, upper_inc = (b"true" if edge in b"[]" else b"false" for edge in (text[:1], text[-1:]))
        template = b'{"lower":%b,"upper":%b,"lower_inc":%b,"upper_inc":%b,"empty":false}'
        return template % (lower, upper, lower_inc, upper_inc)

    return decode


def _multirange(one_range: Decoder) -> Decoder:
    return lambda text: b"[%b]" % b",".join(one_range(match[0]) for match in _RANGE.finditer(text))


def _hstore(text: bytes) -> bytes:
    pairs = (match.groups() for match in _PAIR.finditer(text))
    return b"{%b}" % b",".join(
        b"%b:%b" % (string(_unescape(key)), NULL if value is None else string(_unescape(value))) for key, value in pairs
    )


def _fields(text: bytes) -> list[bytes | None]:
    """Of a record or a range, between its brackets. Nothing at all is NULL."""
    matches = _FIELD.finditer(text[1:-1] + b",")
    return [match[2] or None if match[1] is None else _unescape(match[1]) for match in matches]


def _unescape(quoted: bytes) -> bytes:
    return _ESCAPE.sub(rb"\1", quoted)


# JOINED: From our JSON back to text that Postgres reads: how a key in the topic is looked up again.

_decode_list = msgspec.json.Decoder(list[Raw]).decode
_decode_pairs = msgspec.json.Decoder(dict[str, str | None]).decode


def to_text(pg_type: PgType, value: bytes) -> str | None:
    """None for NULL. Raises `ValueError` if the JSON is not of this type."""
    output = pg_type.output
    kind = SCALARS[output][0] if output in SCALARS else None
    if value == NULL:
        return None
    if (kind == "json" and not is_wrapped_key(value)) or output in VECTORS:
        return value.decode()
    if value.startswith(b'"'):
        text = msgspec.json.decode(value, type=str)
        if output == "cash_out":
            return pinned_text(text, pg_type.money_scale)
        if kind == "binary":
            return "\\x" + base64.b64decode(text, validate=True).hex()
        return _moment_text(text) if kind in ("date", "timestamp", "timestamptz") else text
    if output == "hstore_out":
        return ",".join(f"{_quote(key)}=>{_quote(item, 'NULL')}" for key, item in _decode_pairs(value).items())
    if output == "record_out":
        pairs = zip(pg_type.fields, decode_row(value).values(), strict=True)
        return "(" + ",".join(_quote(to_text(field, bytes(item))) for (_, field), item in pairs) + ")"
    if pg_type.element is None:
        return value.decode()
    if output == "array_out":
        return _array_text(pg_type.element, value)
    if output == "multirange_out":
        return "{" + ",".join(to_text(pg_type.element, bytes(item)) or "" for item in _decode_list(value)) + "}"
    return _range_text(pg_type.element, value)


def _array_text(element: PgType, value: bytes) -> str:
    is_list = element.output in ("array_out", "multirange_out", "json_out", "jsonb_out", *VECTORS)
    items = (
        _array_text(element, item) if item.startswith(b"[") and not is_list else _quote(to_text(element, item), "NULL")
        for item in map(bytes, _decode_list(value))
    )
    return "{" + element.delimiter.decode().join(items) + "}"


def _range_text(bound: PgType, value: bytes) -> str:
    lower, upper, lower_inc, upper_inc, empty = map(bytes, decode_row(value).values())
    if empty == b"true":
        return "empty"
    bounds = f"{_quote(to_text(bound, lower))},{_quote(to_text(bound, upper))}"
    return ("[" if lower_inc == b"true" else "(") + bounds + ("]" if upper_inc == b"true" else ")")


def _moment_text(text: str) -> str:
    if not (match := re.fullmatch(r"([+-]?\d+)(-.*)", text)):
        return text  # infinity
    year, rest = int(match[1]), match[2].replace("T", " ")
    return f"{year:04}{rest}" if year > 0 else f"{1 - year:04}{rest} BC"


def _quote(text: str | None, null: str = "") -> str:
    return null if text is None else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


# JOINED: COPY's text format.

_COPY_ESCAPE = re.compile(rb"\\(.)", re.DOTALL)
_ESCAPED = {b"b": b"\b", b"f": b"\f", b"n": b"\n", b"r": b"\r", b"t": b"\t", b"v": b"\v"}


def split_line(line: bytes | bytearray | memoryview) -> list[bytes | None]:
    """`line` ends with its line feed."""
    if compiled.IN_USE:
        return compiled.decoder.split_copy_line(line, _unescape_copy)
    fields = bytes(line[:-1]).split(b"\t")
    return [None if field == b"\\N" else _unescape_copy(field) if b"\\" in field else field for field in fields]


def _unescape_copy(field: bytes) -> bytes:
    return _COPY_ESCAPE.sub(lambda match: _ESCAPED.get(match[1], match[1]), field)


# JOINED: Turns a row's values into the JSON of its key and of the whole row.

if TYPE_CHECKING:
    from cdc_postgres._decoder import ChangeDecoder, ObjectWriter

Values = Sequence[bytes | None]
Chunk = dict[bytes, bytes | Values | None]  # by key: a row as JSON, or as values, or None if it is gone

# Names the dead letter of a row whose very key is not UTF-8. No column's name can hold a NUL.
UNREADABLE_KEY = b'{"\\u0000":'
_NOT_UTF8 = "The row holds text that is not UTF-8, in a SQL_ASCII database. Correct the row."
_SHARED_KEY = "Several rows have this key, among the table and those that inherit from it. Give each its own."


class UnsendableRow(Exception):
    """Why a row can become no event."""

    def as_value(self) -> bytes:
        """Stands in for an embed's JSON, and fails the rows that hold it."""
        return b"\0" + str(self).encode()


class AmbiguousRow(list[bytes | None]):
    """The values of a row whose key another row has too, as no index prevents between a table and its children."""


class RowEncoder:
    """`columns` holds each name, its type, and that type as the column declares it.

    A row's values are Postgres's text for each of those, and then the JSON of each `embedded` column.
    """

    def __init__(
        self,
        topic: str,
        columns: Sequence[tuple[str, PgType, str]],
        key: Sequence[str],
        masks: Mapping[str, ColumnMask] | None = None,
        mask_keys: MaskKeys | None = None,
        embedded: Sequence[Column] = (),
    ) -> None:
        self.names = [name for name, _, _ in columns]
        self.key_names = list(key)
        self.key_indexes = [self.names.index(name) for name in key]
        self.key_types = [columns[index][1] for index in self.key_indexes]
        typed, self._decoders = [], []
        for name, pg_type, declared in columns:
            column_type, decoder = codec(pg_type, in_key=name in key)
            if pg_type.money_scale == PINNED_SCALE:
                column_type = replace(column_type, name=declared)
            if masks and name in masks:
                column_type, decoder = masked(masks[name], mask_keys or {}, column_type.kind, decoder)
            typed.append(Column(name, column_type))
            self._decoders.append(decoder)
        self._decoders += [_embedded_json] * len(embedded)
        self.schema = Schema(topic, (*typed, *embedded), tuple(key))
        self._key_decoders = [(self._decoders[index], index) for index in self.key_indexes]
        self._row_template = object_template(column.name for column in self.schema.columns)
        self._key_template = object_template(key)
        width = len(self._decoders)
        self._row_writer: ObjectWriter | None = None
        self._key_writer: ObjectWriter | None = None
        self._line_decoder: ChangeDecoder | None = None
        if compiled.IN_USE:
            self._row_writer, self._key_writer = self.writers(range(width), width)
            self._line_decoder = compiled.decoder.ChangeDecoder(self._row_writer, self._key_writer)

    def writers(self, picks: Sequence[int], width: int) -> "tuple[ObjectWriter, ObjectWriter]":
        """Compiled ones for the row and the key, where each column's value is at its pick among `width` values."""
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
            raise UnsendableRow(_SHARED_KEY)
        if self._row_writer and (row := self._row_writer.write(values)):
            return row
        pairs = zip(self._decoders, values, strict=True)
        try:
            return self._row_template % tuple([NULL if value is None else decode(value) for decode, value in pairs])
        except UnicodeDecodeError:
            raise UnsendableRow(_NOT_UTF8) from None

    def key(self, values: Values) -> bytes:
        if self._key_writer and (key := self._key_writer.write(values)):
            return key
        try:
            return self._key_template % tuple([decode(values[i] or b"") for decode, i in self._key_decoders])
        except UnicodeDecodeError:
            return UNREADABLE_KEY + msgspec.json.encode(self.key_values(values)) + b"}"

    def from_line(self, line: memoryview) -> tuple[bytes, bytes | Values, memoryview]:
        """The key and the row of a line of COPY, and that line."""
        if self._line_decoder and (decoded := self._line_decoder.decode_line(line)):
            return decoded
        values = split_line(line)
        return self.key(values), values, line

    def key_values(self, values: Values) -> list[bytes]:
        return [values[index] or b"" for index in self.key_indexes]

    def is_well_spelt(self, key: bytes) -> bool:
        """Whether we would spell this key so. Another spelling would be the same id in a view, and no row's key."""
        if self.parse_key(key) is None:
            return False
        if key.startswith(UNREADABLE_KEY):
            return True
        values = zip(decode_row(key).values(), self.schema.key_kinds, strict=True)
        return key == self._key_template % tuple(_respelt(value, kind) for value, (_, kind) in values)

    def parse_key(self, key: bytes) -> list[bytes] | None:
        """Postgres's text for each column of a key, or None if no row of this format can have that key."""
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


def size_of(values: Values | None) -> int:
    return sum(map(len, filter(None, values or ())))


def _embedded_json(value: bytes) -> bytes:
    if value.startswith(b"\0"):
        raise UnsendableRow(value[1:].decode())
    return value


def _respelt(value: Raw, kind: Kind) -> bytes:
    """The one JSON that we write for a key column with this text."""
    if kind == "json" or (text := text_of(value, kind)) is None:
        return bytes(value)
    if kind in ("boolean", "integer", "float", "array", "record"):
        with suppress(msgspec.DecodeError):  # else it is NaN or the like, which is quoted
            return bytes(msgspec.json.decode(text, type=Raw))
    return msgspec.json.encode(text)


# JOINED: Builds the row format of a table, of a document and its embeds, or of columns as the stream sends them.

_DECLARED = "SELECT ARRAY(SELECT format_type(type, modifier) FROM unnest(%s::oid[], %s::int4[]) c (type, modifier))"


@dataclass(frozen=True)
class RowEncoders:
    types: TypeCatalog
    mask_keys: MaskKeys

    def of(self, table: SourceTable) -> RowEncoder:
        """Of the rows on a table's topic."""
        names, embeds = (part.columns, part.embeds) if (part := table.document) else (table.selected, ())
        oids = {each.name: each.type_oid for each in table.attributes if each.name in names}
        return self._with_comparisons(self._format(table, names, table.key, embeds), table, oids)

    def of_embed(self, embed: DocumentPart) -> RowEncoder:
        return self._format(embed.hops[-1].table, embed.columns, (), embed.embeds)

    def of_key(self, table: SourceTable) -> RowEncoder:
        return self._format(table, table.key, table.key)

    def as_sent(
        self, connection: Connection, table: SourceTable, columns: Sequence[RelationColumn], key: Sequence[str]
    ) -> RowEncoder:
        oids, modifiers = [column.type_oid for column in columns], [column.type_modifier for column in columns]
        (declared,) = one_row(connection, _DECLARED, oids, modifiers)
        typed = [(c.name, self.types.get(c.type_oid), d) for c, d in zip(columns, declared, strict=True)]
        row_format = RowEncoder(table.topic, typed, key, table.masks, self.mask_keys)
        return self._with_comparisons(row_format, table, {column.name: column.type_oid for column in columns})

    def _with_comparisons(self, row_format: RowEncoder, table: SourceTable, type_oids: Mapping[str, int]) -> RowEncoder:
        """Only a topic's own columns can be named in a view's `where`."""
        columns = tuple(
            replace(each, comparison=self._comparison(table, each, oid)) if (oid := type_oids.get(each.name)) else each
            for each in row_format.schema.columns
        )
        row_format.schema = replace(row_format.schema, columns=columns)
        return row_format

    def _comparison(self, table: SourceTable, column: Column, type_oid: int) -> ValueComparison | None:
        pg_type, comparison = self.types.get(type_oid), ValueComparison()
        if column.name in table.masks:
            return ValueComparison(masked=True)
        if pg_type.output == "enum_out":
            return ValueComparison(labels=pg_type.labels)
        if column.type.kind == "text":
            collation = attribute.collation if (attribute := table.attribute(column.name)) else ""
            comparison = self.types.text_comparison(collation, pg_type.output == "citextout")
        return None if comparison == ValueComparison() else comparison

    def _format(
        self, table: SourceTable, names: Sequence[str], key: Sequence[str], embeds: Sequence[DocumentPart] = ()
    ) -> RowEncoder:
        by_name = {each.name: each for each in table.attributes}
        typed = [(name, self.types.get(by_name[name].type_oid), by_name[name].declared) for name in names]
        return RowEncoder(table.topic, typed, key, table.masks, self.mask_keys, [self._column(each) for each in embeds])

    def _column(self, embed: DocumentPart) -> Column:
        label = embed.hops[-1].table.label
        record = Type("record", label, fields=self.of_embed(embed).schema.columns)
        return Column(embed.name, Type("array", f"{label}[]", record) if embed.many else record)
