"""Gives older rows the fields of a topic's newest schema, where the source did not have to send them again.

A column that is added with no default is NULL in every row, so its topic only gets a new schema. That lists the column
in `null_fields`, and whoever reads an older row pads it with NULL.
"""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress

import msgspec
from msgspec import Raw
from msgspec.structs import asdict, replace

from cdc.rows import NULL, decode_row
from cdc.schema import Column, FieldPath, NullField, Schema, Type

_NULL = Raw(NULL)
_encode = msgspec.json.Encoder().encode
_decode_array = msgspec.json.Decoder(list[Raw]).decode
_decode_string = msgspec.json.Decoder(str).decode


class PaddedSchema(Schema, frozen=True):
    """An older schema, with the columns that its rows have once they are padded. It is never stored."""

    paths: tuple[FieldPath, ...] = ()  # the fields that its rows gain or lose

    def pad(self, row: bytes) -> bytes:
        return _pad(row, self.columns, self.paths)


def padded(schema: Schema, newest: Schema) -> Schema:
    """Returns a `PaddedSchema`, or `schema` itself if its rows need no padding."""
    if not newest.null_fields or schema.id >= newest.id:
        return schema
    differing = field_paths(schema.columns) ^ field_paths(newest.columns)
    if not (paths := tuple(each.path for each in newest.null_fields if each.path in differing)):
        return schema
    return PaddedSchema(**asdict(replace(schema, columns=_padded(schema.columns, newest.columns, paths))), paths=paths)


def stand_in(newest: Schema) -> Schema:
    """The schema for rows whose own was lost."""
    paths = tuple(each.path for each in newest.null_fields)
    return PaddedSchema(**asdict(newest), paths=paths) if paths else newest


def with_null_fields(
    schema: Schema, last: Schema, paths: Collection[FieldPath], may_be_refreshed: bool = False
) -> Schema:
    """Returns the schema that follows `last`, where the rows that stay are NULL in these fields, which came or went."""
    now_ms = time.time_ns() // 1_000_000
    kept = (each for each in last.null_fields if each.path not in paths)
    return replace(schema, null_fields=(*kept, *(NullField(path, now_ms, may_be_refreshed) for path in sorted(paths))))


def field_paths(columns: Sequence[Column]) -> set[FieldPath]:
    """The path of each column, and of each field of a record at any depth. Arrays add no step."""
    return {path for each in columns for path in _paths(each)}


def without_nulls(content: bytes, paths: Collection[FieldPath]) -> bytes:
    """Leaves out of a JSON object each of these fields that is null. A record may be a string, as in a Redis hash."""

    def strip(value: bytes) -> bytes:
        if value.startswith(b'"'):
            return _encode(without_nulls(_decode_string(value).encode(), paths).decode())
        fields = decode_row(value)
        for name in {path[0] for path in paths} & fields.keys():
            if fields[name] == _NULL and (name,) in paths:
                del fields[name]
            elif inner := _below(paths, name):
                fields[name] = Raw(without_nulls(bytes(fields[name]), inner))
        return _encode(fields)

    if NULL in content:
        with suppress(ValueError, msgspec.DecodeError, RecursionError):  # a store may hold anything
            return _each_record(content, strip)
    return content


def _paths(column: Column) -> Iterator[FieldPath]:
    yield (column.name,)
    yield from ((column.name, *path) for each in fields_of(column.type) for path in _paths(each))


def fields_of(of: Type) -> tuple[Column, ...]:
    """Those of a record, or of an array's records."""
    return fields_of(of.element) if of.element else of.fields


def _with_fields(of: Type, fields: tuple[Column, ...]) -> Type:
    return replace(of, element=_with_fields(of.element, fields)) if of.element else replace(of, fields=fields)


def _below(paths: Collection[FieldPath], name: str) -> list[FieldPath]:
    return [path[1:] for path in paths if len(path) > 1 and path[0] == name]


def _padded(old: Sequence[Column], new: Sequence[Column], paths: Collection[FieldPath]) -> tuple[Column, ...]:
    left, columns = {each.name: each for each in old}, []
    for column in new:
        if (own := left.pop(column.name, None)) is None:
            columns += [column] if (column.name,) in paths else []
        elif inner := _below(paths, column.name):
            fields = _padded(fields_of(own.type), fields_of(column.type), inner)
            columns.append(replace(own, type=_with_fields(own.type, fields)))
        else:
            columns.append(own)
    return (*columns, *(each for each in left.values() if (each.name,) not in paths))


def _pad(value: bytes, columns: Sequence[Column], paths: Collection[FieldPath]) -> bytes:
    def pad(record: bytes) -> bytes:
        given = decode_row(record)
        fields = {each.name: given.get(each.name, _NULL) for each in columns}
        for name in {path[0] for path in paths if len(path) > 1} & fields.keys():
            inner = next(fields_of(each.type) for each in columns if each.name == name)
            fields[name] = Raw(_pad(bytes(fields[name]), inner, _below(paths, name)))
        return _encode(fields)

    return value if value.startswith(b'"') else _each_record(value, pad)


def _each_record(value: bytes, change: Callable[[bytes], bytes]) -> bytes:
    if value.startswith(b"["):
        return _encode([Raw(_each_record(bytes(each), change)) for each in _decode_array(value)])
    return value if value == NULL else change(value)
