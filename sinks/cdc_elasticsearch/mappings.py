"""Mappings from column types. They refuse no value: one that cannot be indexed is still kept in `_source`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from cdc import Column, Kind, Type

Field = dict[str, Any]
Fields = dict[str, Field]

MAX_FIELDS = 10_000  # an index's `mapping.total_fields.limit`
MAX_DEPTH = 50  # its `mapping.depth.limit`
_MAX_NAME_STEPS = 10  # of a column with dots in its name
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
_UNDECLARED: dict[str, Kind] = {"string": "text", "long": "integer", "double": "float", "boolean": "boolean"}
_RESERVED = re.compile(
    r"_(id|index|source|type|routing|version|seq_no|primary_term|field_names|ignored|ignored_source|tier|doc_count"
    r"|nested_path|feature|data_stream_timestamp|tsid|ts_routing_hash|index_mode|size|inference_fields"
    r"|recovery_source|recovery_source_size|tombstone|_soft_deletes)_*"
)


def renamed_fields(columns: Iterable[str]) -> dict[str, str]:
    """New names for the columns whose own Elasticsearch would refuse, or would read as a path through another."""
    names = set(columns)
    renamed: dict[str, str] = {}
    for name in sorted(names):
        steps = name.split(".")
        through_another = any(".".join(steps[:end]) in names for end in range(1, len(steps)))
        unusable = len(steps) > _MAX_NAME_STEPS or not all(map(str.strip, steps))
        if _RESERVED.fullmatch(steps[0]) or through_another or unusable:
            field = re.sub(r"[.\s]", "_", name) + "_"
            while field in renamed.values() or any(other.split(".")[0] == field for other in names):
                field += "_"
            renamed[name] = field
    return renamed


class Defaults:
    def __init__(self, lenient_booleans: bool) -> None:
        self._fields: dict[Kind, Field] = _FIELDS if lenient_booleans else _FIELDS | {"boolean": {"type": "boolean"}}

    def root(self, columns: Sequence[Column], dynamic: bool) -> dict[str, Any]:
        """`dynamic` if documents may have fields that are no columns. Those are then mapped as a column would be."""
        return {
            "dynamic": dynamic,
            "date_detection": False,  # or the first text that looks like a date would have later ones refused
            "dynamic_templates": [
                {f"cdc_{name}": {"match_mapping_type": name, "mapping": self._fields[kind]}}
                for name, kind in _UNDECLARED.items()
            ],
            "properties": self.properties(columns),
        }

    def properties(self, columns: Sequence[Column]) -> Fields:
        renamed = renamed_fields(column.name for column in columns)
        fields, room = {}, _MAX_INNER_FIELDS
        for column in columns:
            field = self._field(column.type, 1)
            inner = sum(map(_size, field.get("properties", {}).values()))
            if inner > room:
                field, inner = _KEPT_ONLY, 0
            room -= inner
            fields[renamed.get(column.name, column.name)] = field
        return expand(fields)

    def _field(self, of: Type, depth: int) -> Field:
        if of.element:
            return self._field(of.element, depth)  # any field takes an array, nested too
        if of.kind != "record":
            return self._fields[of.kind]
        odd_names = any("." in each.name or not each.name.strip() for each in of.fields)
        if depth >= MAX_DEPTH - _MAX_NAME_STEPS or not of.fields or odd_names:
            return _KEPT_ONLY
        return {"properties": {each.name: self._field(each.type, depth + 1) for each in of.fields}}


def is_object(field: Field) -> bool:
    return field.get("type", "object") in ("object", "nested")


def expand(fields: Mapping[str, Field]) -> Fields:
    """With dotted names as objects within objects, which is how the server reads them."""
    expanded = {name: field for name, field in fields.items() if "." not in name}
    for name, field in fields.items():
        first, dot, rest = name.partition(".")
        if dot and is_object(parent := expanded.get(first, {})):
            expanded[first] = parent | {"properties": parent.get("properties", {}) | {rest: field}}
        elif dot:
            expanded[name] = field
    return {
        name: field | {"properties": expand(field["properties"])} if "properties" in field else field
        for name, field in expanded.items()
    }


def conflicts(wanted: Mapping[str, Field], existing: Mapping[str, Field]) -> Iterator[tuple[str, str, str]]:
    """Each field that an index has already mapped otherwise, with what it is and what it should be."""
    for name, field in wanted.items():
        if (held := existing.get(name)) is None:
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
        and ((held := existing.get(name)) is None or missing(field.get("properties", {}), held.get("properties", {})))
    }


def _size(field: Field) -> int:
    return 1 + sum(map(_size, (field.get("properties") or field.get("fields", {})).values()))


def _form(field: Field) -> str:
    return "unindexed JSON" if field.get("enabled") is False else str(field.get("type", "object"))
