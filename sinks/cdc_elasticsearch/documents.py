"""Turns a change into a document: its id, its routing, and a source with each value as its field takes it.

Conversions follow the mapping that the index really has. A value that is not what a conversion expects, such as one
that a transform has made, is left as it is.
"""

import hashlib
import io
import math
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import msgspec
from more_itertools import sliced
from msgspec import Raw

from cdc import Change, Column, Kind, Schema, Type
from cdc.rows import NULL, decode_row, joined_key, key_parts, text_of
from cdc_elasticsearch.client import BulkAction, DocumentAddress, SearchClient, action_lines
from cdc_elasticsearch.index_mapping import IndexMapping
from cdc_elasticsearch.mappings import DEGREE_SRIDS, FLAT_TYPES, MAX_KEYWORD, Field, Fields, is_object, renamed_fields
from cdc_elasticsearch.vectors import with_fields

_MAX_ID_BYTES = 512
_HASHED = "sha256:"
_NUMBERS = ("double", "float", "half_float", "scaled_float", "long", "integer", "short", "byte")
_ON_EARTH, _ON_A_PLANE = ("geo_point", "geo_shape"), ("point", "shape", "xy_point", "xy_shape")
_LAST_AND_FIRST = {b'"infinity"': b'"9999-12-31T23:59:59.999Z"', b'"-infinity"': b'"-9999-01-01T00:00:00Z"'}
_NO_BOUND = (NULL, b'"infinity"', b'"-infinity"', b'"Infinity"', b'"-Infinity"', b'"NaN"')
_RANGE_FIELDS = {"lower", "upper", "lower_inc", "upper_inc", "empty"}
_DURATION = re.compile(r'"P(?:#Y)?(?:#M)?(?:#D)?(?:T(?:#H)?(?:#M)?(?:#S)?)?"'.replace("#", r"(-?[\d.]+)"))
_SECONDS = (360 * 86400, 30 * 86400, 86400, 3600, 60, 1)  # as Postgres compares intervals
_WKB = re.compile(rb'"(0[01][0-9A-Fa-f]{16,})"')
_PLAIN_POINT = re.compile(rb'"\((-?\d[\d.e+-]*,-?\d[\d.e+-]*)\)"')
_UNREADABLE = (ValueError, ArithmeticError, RecursionError, msgspec.DecodeError, struct.error)
_SHAPES = ("Point", "LineString", "Polygon", "MultiPoint", "MultiLineString", "MultiPolygon", "GeometryCollection")
_HAS_Z, _HAS_M, _HAS_SRID = 1 << 31, 1 << 30, 1 << 29
# In a flattened field a path and its value make one term, which has at most 32766 bytes with the field's own name.
_MAX_TERM_BYTES = 24_000
_MAX_PATH_BYTES = 4000
_PIECE_CHARACTERS = 4000
_NUL = b"\\u0000"  # Elasticsearch refuses it in a key

# A key of one column whose text is its id as it stands, and needs no escape in JSON.
_plain_id = re.compile(
    rb'\{"\w+":(?:(-?[1-9]\d{0,99})|"(?!%b)([ !#-\[\]-~]{1,%d})")\}' % (_HASHED.encode(), _MAX_ID_BYTES)
).fullmatch
_encode = msgspec.json.Encoder().encode
_decode_array = msgspec.json.Decoder(list[Raw]).decode
_renamed_in_row = lru_cache(256)(renamed_fields)


class WouldBeTruncated(Exception):
    """The server would index the value without its fraction, and say nothing."""


@dataclass
class _PreparedSchema:
    """What is worked out once for a schema, and not for each row."""

    schema: Schema
    key_kinds: list[Kind]
    kinds: dict[str, Kind]
    renamed: dict[str, str]
    conversion: "_Conversion | None"  # of a whole row, whose columns have yet to be renamed
    has_plain_ids: bool  # no routing is needed, and a string in the key is its own text

    @cached_property
    def may_change(self) -> Callable[[bytes], object]:
        """Whether a row's source may differ from it."""
        triggers = {b""} if self.renamed or self.schema.open else self.conversion.triggers if self.conversion else ()
        return re.compile(b"|".join(map(re.escape, triggers)) if triggers else rb"\A(?!)").search


class DocumentBuilder:
    """Builds the documents of one index."""

    def __init__(self, client: SearchClient, index: str, routing: str | None) -> None:
        self.routing = routing
        self._read_mapping = partial(IndexMapping, client, index)
        self._schemas: dict[tuple[int, type], _PreparedSchema] = {}  # a stand-in has the id of the newest schema

    @cached_property
    def _mapping(self) -> IndexMapping:
        return self._read_mapping()

    def prepare_mapping(self, changes: Sequence[Change]) -> None:
        """Adds the fields that the server would map wrongly if it met them in these rows."""
        if self._mapping.map_large_integers(changes):
            self._schemas.clear()  # so that the mapping is read again

    def address(self, change: Change) -> DocumentAddress:
        """A row with NULL or "" to route by is routed by its id, as if the view had no `routing`."""
        prepared, column, routing = self._prepared(change.schema), self.routing, None
        key = key_parts(change.key, prepared.key_kinds)
        if column in change.schema.key:
            routing = key[change.schema.key.index(column)]
        elif column:
            values = decode_row(change.row or b"{}") | decode_row(change.unstored or b"{}")
            routing = text_of(values[column], prepared.kinds.get(column, "text")) if column in values else None
        return DocumentAddress(document_id(joined_key(key)), document_id(routing) if routing else None)

    def source(self, schema: Schema, row: bytes, convert: bool = True) -> bytes:
        """Raises `WouldBeTruncated`, unless told not to `convert` the values."""
        prepared = self._prepared(schema)
        if convert and prepared.conversion:
            row = _apply(prepared.conversion, row)
        renamed = _renamed_in_row(tuple(decode_row(row))) if schema.open else prepared.renamed
        return _encode({renamed.get(name, name): value for name, value in decode_row(row).items()}) if renamed else row

    def keeps_unchanged(self, schema: Schema, rows: Sequence[bytes]) -> bool:
        """Whether one look at all these rows shows that each is its own `source`."""
        prepared = self._prepared(schema)
        triggers = prepared.conversion.triggers if prepared.conversion else ()
        return not (schema.open or prepared.renamed or any(map(b"".join(rows).__contains__, triggers)))

    def action(self, change: Change, fields: Mapping[str, bytes] | None = None) -> BulkAction:
        """Raises `WouldBeTruncated`. The `fields` are added to the source."""
        source = change.row and self.source(change.schema, change.row)
        if source and fields:
            source = with_fields(source, fields)
        return BulkAction(self.address(change), change.version, source)

    def lines(self, change: Change) -> bytes:
        """Those of its `action`, in fewer steps where nothing needs decoding."""
        prepared, row = self._prepared(change.schema), change.row
        if not (prepared.has_plain_ids and (plain := _plain_id(change.key))):
            return self.action(change).lines()
        if row and prepared.may_change(row):
            row = self.source(change.schema, row)
        return action_lines(b'"%b"' % (plain[1] or plain[2]), change.version, row)

    def can_move(self, schema: Schema) -> bool:
        """Whether a row's shard depends on more than its key."""
        return self.routing is not None and self.routing not in schema.key

    def _prepared(self, schema: Schema) -> _PreparedSchema:
        prepared = self._schemas.get((schema.id, type(schema)))
        if prepared is None or (prepared.schema is not schema and prepared.schema != schema):
            self._mapping = self._read_mapping()
            prepared = self._schemas[schema.id, type(schema)] = _PreparedSchema(
                schema,
                key_kinds=[kind for _, kind in schema.key_kinds],
                kinds={column.name: column.type.kind for column in schema.usable_columns},
                renamed=renamed_fields(column.name for column in schema.columns),
                conversion=_object_conversion(schema.columns, self._mapping.fields_for(schema), "", schema.open),
                has_plain_ids=self.routing is None and [kind for _, kind in schema.key_kinds] != ["json"],
            )
        prepared.schema = schema  # so that the next row needs no comparison
        return prepared


def document_id(key_text: str) -> str:
    """Returns a key's text, hashed if Elasticsearch would refuse it or it could be mistaken for a hash."""
    encoded = key_text.encode()
    if 0 < len(encoded) <= _MAX_ID_BYTES and not key_text.startswith(_HASHED):
        return key_text
    return _HASHED + hashlib.sha256(encoded).hexdigest()


def document_ids(key_texts: list[str]) -> list[str]:
    """The `document_id` of each, after one look at them all if none needs a hash."""
    joined = "".join(key_texts)
    fit = joined.isascii() and all(key_texts) and max(map(len, key_texts), default=0) <= _MAX_ID_BYTES
    return key_texts if fit and _HASHED not in joined else list(map(document_id, key_texts))


class _Conversion(NamedTuple):
    """How to rewrite the JSON of one field's values."""

    convert: Callable[[bytes], bytes]  # of one value: never an array, nor null
    triggers: frozenset[bytes] = frozenset({b""})  # JSON that holds none of these needs no converting


def _object_conversion(columns: Sequence[Column], fields: Fields, path: str, is_open: bool) -> _Conversion | None:
    """Builds the conversion of a record, which also renames its members, or with no `path` of a whole row."""
    names = renamed_fields((column.name for column in columns), inner=bool(path))
    renamed = names if path else {}
    types: dict[str, Type | None] = dict.fromkeys(fields) | {column.name: column.type for column in columns}
    inner = {
        name: conversion
        for name, of in types.items()
        if (field := _field_at(fields, names.get(name, name).split(".")))
        and (conversion := _conversion_of(of, field, path + name, is_open))
    }

    def convert(value: bytes) -> bytes:
        members = decode_row(value)
        made = {name: Raw(_apply(each, bytes(members[name]))) for name, each in inner.items() if name in members}
        if not renamed and all(each == members[name] for name, each in made.items()):
            return value
        return _encode({renamed.get(name, name): each for name, each in (members | made).items()})

    if renamed:
        return _Conversion(convert)
    triggers = frozenset(trigger for each in inner.values() for trigger in each.triggers)
    return _Conversion(convert, triggers) if inner else None


def _field_at(fields: Fields, path: Sequence[str]) -> Field | None:
    field = fields.get(path[0])
    return _field_at(field.get("properties", {}), path[1:]) if field and path[1:] else field


def _conversion_of(of: Type | None, field: Field, path: str, is_open: bool) -> _Conversion | None:
    while of and of.element:
        of = of.element
    kind, field_type = of and of.kind, field.get("type", "object")
    if is_object(field) and field.get("enabled") is not False:
        return _object_conversion(of.fields if of else (), field.get("properties", {}), f"{path}.", is_open)
    if field_type in FLAT_TYPES:
        skips = field.get("ignore_above", MAX_KEYWORD + 1) <= MAX_KEYWORD
        return _Conversion(partial(_flattened, skips_long_strings=skips))
    if field_type in _ON_EARTH + _ON_A_PLANE:
        return _Conversion(partial(_geojson, on_earth=field_type in _ON_EARTH))
    if field_type.endswith("_range"):
        return _Conversion(_range)
    if field_type == "date" and "format" not in field:
        return _Conversion(lambda value: _LAST_AND_FIRST.get(value, value), frozenset({b'infinity"'}))
    if kind == "interval" and field_type in _NUMBERS:
        return _Conversion(_seconds)
    if is_open and field_type == "long" and field.get("ignore_malformed"):  # a default field, of a guessed type
        return _Conversion(partial(_whole, path=path))
    return None


def _apply(conversion: _Conversion, value: bytes) -> bytes:
    if value == NULL or not any(trigger in value for trigger in conversion.triggers):
        return value
    try:
        if not value.startswith(b"["):
            return conversion.convert(value)
        elements = _decode_array(value)
        made = [Raw(_apply(conversion, bytes(each))) for each in elements]
        return value if made == elements else _encode(made)
    except _UNREADABLE:
        return value


def _seconds(value: bytes) -> bytes:
    if not (duration := _DURATION.fullmatch(value.decode())):
        return value
    seconds = sum(Decimal(part or 0) * unit for part, unit in zip(duration.groups(), _SECONDS, strict=True))
    return f"{seconds:f}".encode()


def _range(value: bytes) -> bytes:
    parts = {name: bytes(part) for name, part in decode_row(value).items()}
    if parts.keys() != _RANGE_FIELDS:
        return value
    if parts["empty"] == b"true":
        return NULL
    return _encode(
        {
            operator + ("e" if parts[f"{edge}_inc"] == b"true" else ""): Raw(parts[edge])
            for edge, operator in (("lower", "gt"), ("upper", "lt"))
            if parts[edge] not in _NO_BOUND
        }
    )


def _geojson(value: bytes, on_earth: bool) -> bytes:
    if point := _PLAIN_POINT.fullmatch(value):
        return b'{"type":"Point","coordinates":[%b]}' % point[1]
    if not (text := _WKB.fullmatch(value)):
        return value
    reader = _WkbReader(bytes.fromhex(text[1].decode()))
    shape = reader.shape()
    if on_earth and not (reader.in_degrees and reader.srid in DEGREE_SRIDS):
        # PostGIS reads this too. The server refuses it, while it could take bare hex for a geohash.
        return b'"SRID=%d;%b"' % (reader.srid, text[1])
    return _encode(shape)


def _whole(value: bytes, path: str) -> bytes:
    if not value.isdigit() and (number := Decimal(value.strip(b'"').decode())).is_finite() and number % 1:
        raise WouldBeTruncated(
            f"{path} has a fraction, which its field of type long would drop. "
            f"Give it {{type: double}} in the view's `mappings`."
        )
    return value


def _flattened(value: bytes, skips_long_strings: bool) -> bytes:
    """Fits JSON into a flattened field, which takes only objects. The same bytes come back if they fit."""
    return _fitted(value if value.startswith(b"{") else b'{"_value":%b}' % value, 0, skips_long_strings)


def _fitted(value: bytes, path_bytes: int, skips_long_strings: bool) -> bytes:
    if path_bytes + len(value) <= _MAX_TERM_BYTES and _NUL not in value:
        return value
    if value.startswith(b"["):
        elements = _decode_array(value)
        made = [Raw(_fitted(bytes(each), path_bytes, skips_long_strings)) for each in elements]
        return value if made == elements else _encode(made)
    if not value.startswith(b"{"):
        return value if skips_long_strings or len(value) <= _MAX_TERM_BYTES else _in_pieces(value)
    members = decode_row(value)
    paths = {key: path_bytes + len(key.encode()) + 1 for key in members}
    if any("\0" in key or size > _MAX_PATH_BYTES for key, size in paths.items()):
        return _in_pieces(value)
    fields = {key: Raw(_fitted(bytes(each), paths[key], skips_long_strings)) for key, each in members.items()}
    return value if fields == members else _encode(fields)


def _in_pieces(value: bytes) -> bytes:
    return _encode({"_json": list(sliced(value.decode(), _PIECE_CHARACTERS))})


class _WkbReader:
    """Reads PostGIS's extended WKB as GeoJSON. Raises for damaged input, and for curves and surfaces."""

    def __init__(self, wkb: bytes) -> None:
        self.srid = 0
        self.in_degrees = True  # whether all coordinates so far could be a longitude and a latitude
        self._wkb = io.BytesIO(wkb)
        self._order = "<"

    def shape(self) -> dict[str, Any] | None:
        """Reads one shape. Returns None if it is empty."""
        self._order = "<" if self._take("B")[0] else ">"
        [flags] = self._take("I")
        if flags & _HAS_SRID:
            [self.srid] = self._take("I")
        if not 1 <= (number := flags & (_HAS_SRID - 1)) <= len(_SHAPES):
            raise ValueError("GeoJSON has no such shape")
        name = _SHAPES[number - 1]
        if name == "Point":
            parts = self._position(flags)
        elif name == "LineString":
            parts = self._line(flags)
        elif name == "Polygon":
            parts = [self._line(flags) for _ in self._count()]
        else:
            members = [member for _ in self._count() if (member := self.shape())]
            if name == "GeometryCollection":
                return {"type": name, "geometries": members} if members else None
            parts = [member.get("coordinates") for member in members]
        return {"type": name, "coordinates": parts} if parts else None

    def _line(self, flags: int) -> list[Any]:
        return [self._position(flags) for _ in self._count()]

    def _position(self, flags: int) -> list[Any]:
        kept = 3 if flags & _HAS_Z else 2
        position = self._take("d" * (kept + bool(flags & _HAS_M)))[:kept]
        if math.isnan(position[0]):
            return []
        self.in_degrees &= abs(position[0]) <= 180 and abs(position[1]) <= 90
        return list(position)

    def _count(self) -> range:
        return range(self._take("I")[0])

    def _take(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(self._order + layout, self._wkb.read(struct.calcsize(self._order + layout)))
