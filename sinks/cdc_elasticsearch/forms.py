"""Gives each value the form that its field takes, by the mapping that the index really has.

A value that is not as its form expects, such as one that a transform has made, is left as it is.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec import Raw

from cdc import Column, Schema, Type
from cdc.rows import NULL, decode_row
from cdc_elasticsearch import flat_json
from cdc_elasticsearch.field_types import FLAT_TYPES, MAX_KEYWORD, Field
from cdc_elasticsearch.geometry import DEGREE_SRIDS, WkbReader
from cdc_elasticsearch.mappings import field_at, is_object, renamed_fields

_NUMBERS = ("double", "float", "half_float", "scaled_float", "long", "integer", "short", "byte")
_ON_EARTH, _ON_A_PLANE = ("geo_point", "geo_shape"), ("point", "shape", "xy_point", "xy_shape")
_LAST_AND_FIRST = {b'"infinity"': b'"9999-12-31T23:59:59.999Z"', b'"-infinity"': b'"-9999-01-01T00:00:00Z"'}
_NO_BOUND = (NULL, b'"infinity"', b'"-infinity"', b'"Infinity"', b'"-Infinity"', b'"NaN"')
_RANGE_FIELDS = {"lower", "upper", "lower_inc", "upper_inc", "empty"}
_DURATION = re.compile(r'"P(?:#Y)?(?:#M)?(?:#D)?(?:T(?:#H)?(?:#M)?(?:#S)?)?"'.replace("#", r"(-?[\d.]+)"))
_SECONDS = (360 * 86400, 30 * 86400, 86400, 3600, 60, 1)  # as Postgres compares intervals
_WKB = re.compile(rb'"(0[01][0-9A-Fa-f]{16,})"')
_PLAIN_POINT = re.compile(rb'"\((-?\d[\d.e+-]*,-?\d[\d.e+-]*)\)"')
_UNREADABLE = (ValueError, ArithmeticError, RecursionError, msgspec.DecodeError)

_encode = msgspec.json.Encoder().encode
_decode_array = msgspec.json.Decoder(list[Raw]).decode

Convert = Callable[[bytes], bytes]


class WouldBeTruncated(Exception):
    """The server would index the value without its fraction, and say nothing."""


class _Form(NamedTuple):
    convert: Convert  # of one value: never an array, nor null
    signs: frozenset[bytes] = frozenset({b""})  # JSON that holds none of these needs no converting


def row_form(schema: Schema, fields: Mapping[str, Field]) -> Convert:
    """For rows whose own columns have yet to be renamed. It raises `WouldBeTruncated`."""
    renamed = renamed_fields(column.name for column in schema.columns)
    form = _of_object(_inner_forms(schema.columns, fields, renamed, "", schema.open), {})
    return partial(_apply, form) if form else bytes


def _inner_forms(
    columns: Sequence[Column], fields: Mapping[str, Field], renamed: Mapping[str, str], path: str, is_open: bool
) -> dict[str, _Form]:
    types: dict[str, Type | None] = dict.fromkeys(fields) | {column.name: column.type for column in columns}
    return {
        name: form
        for name, of in types.items()
        if (field := field_at(fields, renamed.get(name, name).split(".")))
        and (form := _form_of(of, field, path + name, is_open))
    }


def _form_of(of: Type | None, field: Field, path: str, is_open: bool) -> _Form | None:
    while of and of.element:
        of = of.element
    kind, field_type = of and of.kind, field.get("type", "object")
    if is_object(field) and field.get("enabled") is not False:
        columns = of.fields if of else ()
        renamed = renamed_fields((column.name for column in columns), inner=True)
        return _of_object(_inner_forms(columns, field.get("properties", {}), renamed, f"{path}.", is_open), renamed)
    if field_type in FLAT_TYPES:
        skips = field.get("ignore_above", MAX_KEYWORD + 1) <= MAX_KEYWORD
        return _Form(partial(flat_json.fitted, skips_long_strings=skips))
    if field_type in _ON_EARTH + _ON_A_PLANE:
        return _Form(partial(_geojson, on_earth=field_type in _ON_EARTH))
    if field_type.endswith("_range"):
        return _Form(_range)
    if field_type == "date" and "format" not in field:
        return _Form(lambda value: _LAST_AND_FIRST.get(value, value), frozenset({b'infinity"'}))
    if kind == "interval" and field_type in _NUMBERS:
        return _Form(_seconds)
    if is_open and field_type == "long" and field.get("ignore_malformed"):  # our own choice, from a mere hint
        return _Form(partial(_whole, path=path))
    return None


def _of_object(forms: Mapping[str, _Form], renamed: Mapping[str, str]) -> _Form | None:
    def convert(value: bytes) -> bytes:
        members = decode_row(value)
        made = {name: Raw(_apply(form, bytes(members[name]))) for name, form in forms.items() if name in members}
        if not renamed and all(each == members[name] for name, each in made.items()):
            return value
        return _encode({renamed.get(name, name): each for name, each in (members | made).items()})

    if renamed:
        return _Form(convert)
    return _Form(convert, frozenset(sign for form in forms.values() for sign in form.signs)) if forms else None


def _apply(form: _Form, value: bytes) -> bytes:
    if value == NULL or not any(sign in value for sign in form.signs):
        return value
    try:
        if not value.startswith(b"["):
            return form.convert(value)
        elements = _decode_array(value)
        made = [Raw(_apply(form, bytes(each))) for each in elements]
        return value if made == elements else _encode(made)
    except _UNREADABLE:
        return value


def _seconds(value: bytes) -> bytes:
    if not (duration := _DURATION.fullmatch(value.decode())):
        return value
    return (
        f"{sum(Decimal(part or 0) * unit for part, unit in zip(duration.groups(), _SECONDS, strict=True)):f}".encode()
    )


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
    reader = WkbReader(bytes.fromhex(text[1].decode()))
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
