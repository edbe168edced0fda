"""Mappings from column types. They refuse no value: one that cannot be indexed is still kept in `_source`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cdc import Column, Kind, Type

Field = dict[str, Any]

MAX_FIELDS = 10_000  # an index's `mapping.total_fields.limit`
_MAX_INNER_FIELDS = MAX_FIELDS // 2  # of records. The rest is for the columns themselves, and for dropped ones.

# Lucene takes terms of up to 32766 bytes, and a character is at most four.
_KEYWORD: Field = {"type": "keyword", "ignore_above": 8191}
_DOUBLE: Field = {"type": "double", "ignore_malformed": True}
_DATE: Field = {"type": "date", "ignore_malformed": True}
_KEPT_ONLY: Field = {"type": "object", "enabled": False}
_FIELDS: dict[Kind, Field] = {
    "boolean": {"type": "boolean", "ignore_malformed": True},
    "integer": {"type": "long", "ignore_malformed": True},
    "float": _DOUBLE,
    "decimal": _DOUBLE,
    "text": {"type": "text", "fields": {"keyword": _KEYWORD}},
    "label": _KEYWORD,
    "binary": {"type": "binary"},
    "date": _DATE,
    "timestamp": _DATE,
    "timestamptz": _DATE,
    "time": _KEYWORD,
    "interval": _KEYWORD,
    "json": _KEPT_ONLY,  # any other mapping refuses some JSON, or grows with its keys
}
_RESERVED = re.compile(
    r"_(id|index|source|type|routing|version|seq_no|primary_term|field_names|ignored|ignored_source|tier|doc_count"
    r"|nested_path|feature|data_stream_timestamp|tsid|ts_routing_hash|index_mode|size|inference_fields"
    r"|recovery_source|recovery_source_size|tombstone|_soft_deletes)_*"
)


def renamed_fields(columns: Sequence[Column]) -> dict[str, str]:
    """New names for the columns whose own Elasticsearch would refuse, or would read as a path through another."""
    names = {column.name for column in columns}
    renamed: dict[str, str] = {}
    for name in sorted(names):
        steps = name.split(".")
        through_another = any(".".join(steps[:end]) in names for end in range(1, len(steps)))
        if _RESERVED.fullmatch(steps[0]) or through_another or len(steps) > 10 or not all(map(str.strip, steps)):
            field = re.sub(r"[.\s]", "_", name) + "_"
            while field in renamed.values() or any(other.split(".")[0] == field for other in names):
                field += "_"
            renamed[name] = field
    return renamed


def properties(columns: Sequence[Column]) -> dict[str, Field]:
    renamed = renamed_fields(columns)
    fields, room = {}, _MAX_INNER_FIELDS
    for column in columns:
        field = _field(column.type, 1)
        inner = sum(map(_size, field.get("properties", {}).values()))
        if inner > room:
            field, inner = _KEPT_ONLY, 0
        room -= inner
        fields[renamed.get(column.name, column.name)] = field
    return fields


def conflicts(wanted: Mapping[str, Field], existing: Mapping[str, Field]) -> Iterator[tuple[str, str, str]]:
    """Each field that an index has already mapped otherwise, with what it is and what it should be."""
    for name, field in wanted.items():
        if (held := _find(existing, name)) is None:
            continue
        if _form(held) != _form(field):
            yield name, _form(held), _form(field)
        else:
            for _, was, should_be in conflicts(field.get("properties", {}), held.get("properties", {})):
                yield name, f"an object with {was}", f"one with {should_be}"


def missing(wanted: Mapping[str, Field], existing: Mapping[str, Field]) -> dict[str, Field]:
    """The fields that can be added to an index, and have not been."""
    clashing = {name for name, _, _ in conflicts(wanted, existing)}
    return {
        name: field
        for name, field in wanted.items()
        if name not in clashing
        and (
            (held := _find(existing, name)) is None or missing(field.get("properties", {}), held.get("properties", {}))
        )
    }


def _field(of: Type, depth: int) -> Field:
    if of.element:
        return _field(of.element, depth)  # any field takes an array, nested too
    if of.kind != "record":
        return _FIELDS[of.kind]
    if depth > 8 or not of.fields or any("." in each.name or not each.name.strip() for each in of.fields):
        return _KEPT_ONLY
    return {"properties": {each.name: _field(each.type, depth + 1) for each in of.fields}}


def _size(field: Field) -> int:
    return 1 + sum(map(_size, (field.get("properties") or field.get("fields", {})).values()))


def _find(existing: Mapping[str, Field], name: str) -> Field | None:
    first, dot, rest = name.partition(".")
    held = existing.get(first)
    return _find(held["properties"], rest) if dot and held and "properties" in held else held


def _form(field: Field) -> str:
    return "unindexed JSON" if field.get("enabled") is False else str(field.get("type", "object"))
