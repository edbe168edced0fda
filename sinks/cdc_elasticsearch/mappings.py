"""The default mapping for each column's type, and the view's `mappings` merged over it.

A default field is the one whose term, range and sort queries come closest to the source's. It refuses no value: one
that cannot be indexed is still kept in `_source`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from msgspec.structs import replace

from cdc import Column, Kind, Type

Product = Literal["Elasticsearch", "OpenSearch"]
Field = dict[str, Any]
Fields = dict[str, Field]

META_KEY = "headrace"  # our entry in a mapping's `_meta`
MAX_FIELDS = 10_000  # an index's `mapping.total_fields.limit`
MAX_DEPTH = 50  # its `mapping.depth.limit`
MAX_KEYWORD = 8191  # characters. Lucene takes terms of up to 32766 bytes, and a character is at most four.
LONG: Field = {"type": "long", "ignore_malformed": True}
FLAT_TYPES = ("flattened", "flat_object")
DEGREE_SRIDS = (0, 4326, 4258, 4269)  # none, WGS 84, and ETRS89 and NAD83, which are within metres of it

_MAX_NAME_STEPS = 10  # of a column with dots in its name
_MAX_INNER_FIELDS = MAX_FIELDS // 2  # of records. The rest is for the columns themselves, and for dropped ones.
_DOUBLE_DIGITS = 15
_LONG_DIGITS = 18  # and most numbers of one more
_UNINDEXED: Field = {"type": "object", "enabled": False}
_KEYWORD: Field = {"type": "keyword", "ignore_above": MAX_KEYWORD}
_AND_KEYWORD: Field = {"fields": {"keyword": _KEYWORD}}
_DOUBLE: Field = {"type": "double", "ignore_malformed": True}
_DATE: Field = {"type": "date", "ignore_malformed": True}
_BY_KIND: dict[Kind, Field] = {
    "integer": LONG,
    "float": _DOUBLE,
    "text": {"type": "text"} | _AND_KEYWORD,
    "label": _KEYWORD,
    "binary": {"type": "binary"},
    "date": _DATE,
    "timestamp": _DATE,
    "timestamptz": _DATE,
    "time": _KEYWORD,
    "interval": _DOUBLE | {"meta": {"unit": "s"}},
}
_SIZED_DECIMAL = re.compile(r"(?:numeric|decimal)\((\d+), ?(-?\d+)\)", re.IGNORECASE)
_POINT = re.compile(r"geo(?:metry|graphy)\(PointZ?(?:,(\d+))?\)")
# By the server's names for JSON's types. 10 may be followed by 10.75, which a long would index as 10.
_UNDECLARED: dict[str, Kind] = {"string": "text", "long": "float", "double": "float", "boolean": "boolean"}
_RESERVED = re.compile(
    r"_(id|index|source|type|routing|version|seq_no|primary_term|field_names|ignored|ignored_source|tier|doc_count"
    r"|nested_path|feature|data_stream_timestamp|tsid|ts_routing_hash|index_mode|size|inference_fields"
    r"|recovery_source|recovery_source_size|tombstone|_soft_deletes)_*"
)


def default_root(columns: Sequence[Column], product: Product, dynamic: bool) -> dict[str, Any]:
    """Builds an index's mapping. With `dynamic`, a field that is not a column is mapped as a column would be."""
    return {
        "dynamic": dynamic,
        "date_detection": False,  # or the first text that looks like a date would have later ones refused
        "dynamic_templates": [
            {f"cdc_{name}": {"match_mapping_type": name, "mapping": _scalar_field(Type(kind, kind), product)}}
            for name, kind in _UNDECLARED.items()
        ],
        "properties": default_fields(columns, product),
    }


def default_fields(columns: Sequence[Column], product: Product) -> Fields:
    renamed = renamed_fields(column.name for column in columns)
    fields, room = {}, _MAX_INNER_FIELDS
    for column in columns:
        field = _field(column.type, product, depth=1)
        inner = sum(map(_size, field.get("properties", {}).values()))
        if inner > room:
            field, inner = _UNINDEXED, 0
        room -= inner
        fields[renamed.get(column.name, column.name)] = field
    return expand(fields)


def _field(of: Type, product: Product, depth: int) -> Field:
    if of.element:  # any field takes an array, nested too
        declared = (of.underlying or of.name).removesuffix("[]")  # only this shows a size, as in numeric(19,0)[]
        return _field(replace(of.element, name=declared) if declared.endswith(")") else of.element, product, depth)
    if of.kind != "record":
        return _scalar_field(of, product)
    renamed = renamed_fields((each.name for each in of.fields), inner=True)
    types = {renamed.get(each.name, each.name): each.type for each in of.fields}
    if not types or depth + max(name.count(".") for name in types) >= MAX_DEPTH - _MAX_NAME_STEPS:
        return _UNINDEXED
    fields = {name: _field(each, product, depth + 1 + name.count(".")) for name, each in types.items()}
    return {"properties": expand(fields)}


def _scalar_field(of: Type, product: Product) -> Field:
    name = (of.underlying or of.name).rpartition(".")[2]  # an extension's type comes with its schema
    match of.kind:
        case "boolean":
            return {"type": "boolean"} | ({"ignore_malformed": True} if product == "Elasticsearch" else {})
        case "json" if product == "OpenSearch":
            return {"type": "flat_object"}
        case "json":
            return {"type": "flattened", "ignore_above": MAX_KEYWORD, "depth_limit": 1000}
        case "decimal":
            return _decimal(name)
        case "text" if name == "citext":
            return {"type": "text", "fields": {"keyword": _KEYWORD | {"normalizer": "lowercase"}}}
        case "label" if name == "inet":
            return {"type": "ip", "ignore_malformed": True} | _AND_KEYWORD
        case "label" if (point := _POINT.fullmatch(name)) and int(point[1] or 0) in DEGREE_SRIDS:
            return {"type": "geo_point", "ignore_malformed": True}
    return _BY_KIND[of.kind]


def _decimal(name: str) -> Field:
    """No numeric field has more than 64 bits. Where a value may need more, a subfield has its exact text."""
    if sized := _SIZED_DECIMAL.match(name):
        precision, scale = int(sized[1]), int(sized[2])
        if precision <= _DOUBLE_DIGITS:
            return _DOUBLE
        if scale <= 0 and precision - scale <= _LONG_DIGITS:
            return LONG
        if scale <= 0 and precision - scale == _LONG_DIGITS + 1:
            return LONG | _AND_KEYWORD
    return _DOUBLE | _AND_KEYWORD


def _size(field: Field) -> int:
    return 1 + sum(map(_size, (field.get("properties") or field.get("fields", {})).values()))


def renamed_fields(columns: Iterable[str], inner: bool = False) -> dict[str, str]:
    """New names for the columns whose names the server would refuse, or read as a path through another field.

    The `inner` columns of a record may have the names that the server reserves.
    """
    names = set(columns)
    renamed: dict[str, str] = {}
    for name in sorted(names):
        steps = name.split(".")
        through_another = any(".".join(steps[:end]) in names for end in range(1, len(steps)))
        unusable = len(steps) > _MAX_NAME_STEPS or not all(map(str.strip, steps))
        if (not inner and _RESERVED.fullmatch(steps[0])) or through_another or unusable:
            field = re.sub(r"[.\s]", "_", name) + "_"
            while field in renamed.values() or any(other.split(".")[0] == field for other in names):
                field += "_"
            renamed[name] = field
    return renamed


def merge_root(default: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    root = _merge(default, given)
    if "dynamic_templates" in given:  # the first that matches counts
        root["dynamic_templates"] = [*given["dynamic_templates"], *default["dynamic_templates"]]
    return root


def merge_fields(default: Fields, given: Fields) -> Fields:
    return default | {name: _merge_field(default.get(name), field) for name, field in given.items()}


def _merge_field(default: Field | None, given: Field) -> Field:
    if default is None:
        return given
    if "type" not in given and not given.keys() & {"properties", "enabled", "dynamic"}:
        return _merge(default, given)
    if not is_object(given):
        return _merge(default, given) if given["type"] == default.get("type") else given
    if given.get("enabled") is False:
        return given
    if default.get("type") in FLAT_TYPES or default.get("enabled") is False:
        return {"dynamic": False} | given  # JSON of any shape: by default only the named fields are mapped
    return _merge(default, given) if is_object(default) else given


def _merge(default: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**default, **given}
    for key in default.keys() & given.keys():
        if key in ("properties", "fields"):
            merged[key] = merge_fields(default[key], given[key])
        elif key == "_meta":
            merged[key] = default[key] | given[key]
    return merged


def is_object(field: Field) -> bool:
    return field.get("type", "object") in ("object", "nested")


def has_vectors(fields: Mapping[str, Field]) -> bool:
    return any(
        field.get("type") in ("dense_vector", "sparse_vector", "rank_vectors")
        or has_vectors(field.get("properties", {}))
        for field in fields.values()
    )


def expand(fields: Mapping[str, Field]) -> Fields:
    """Turns dotted names into objects within objects, which is how the server reads them."""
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
