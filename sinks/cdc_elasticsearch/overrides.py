"""Merges a view's `mappings` over the default ones."""

from collections.abc import Mapping
from typing import Any

from cdc.settings import invalid
from cdc_elasticsearch.field_types import FLAT_TYPES, Field, Fields
from cdc_elasticsearch.indexes import META_KEY
from cdc_elasticsearch.mappings import expand, is_object

_ROOT_KEYS = {  # any other key there is a field's name
    *("properties", "runtime", "derived", "composite", "subobjects"),
    *("dynamic", "dynamic_templates", "dynamic_date_formats", "date_detection", "numeric_detection"),
}
_HARMLESS_SOURCE = {"enabled": "true", "mode": "stored", "includes": "[]", "excludes": "[]"}


def normalized(given: Mapping[str, Any]) -> dict[str, Any]:
    """With every field under `properties`. Refuses what the sink could not work with."""
    bare = {name: value for name, value in given.items() if name not in _ROOT_KEYS and not name.startswith("_")}
    root = {name: value for name, value in given.items() if name not in bare}
    for name in ("properties", "_source", "_meta", "_routing"):
        if not isinstance(root.get(name, {}), Mapping):
            raise invalid("expected keys and values.", name)
    if any(str(value).lower() != _HARMLESS_SOURCE.get(key) for key, value in root.get("_source", {}).items()):
        raise invalid("`cdc verify` needs the whole _source. Leave columns out with `columns`.", "_source")
    if META_KEY in root.get("_meta", {}):
        raise invalid("Headrace keeps its own records under this key. Choose another.", "_meta", META_KEY)
    if str(root.get("_routing", {}).get("required")).lower() == "true":
        raise invalid("a row with nothing to route by is routed by its id. Use the view's `routing` alone.", "_routing")
    if "_doc" in root:
        raise invalid("mappings have no types. Move what is under this key up a level.", "_doc")
    if not isinstance(root.get("dynamic_templates", []), list):
        raise invalid("expected a list.", "dynamic_templates")
    if fields := {**root.pop("properties", {}), **bare}:
        _require_fields(fields)
        root["properties"] = expand(fields)
    return root


def merge_root(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    root = _merge(ours, theirs)
    if "dynamic_templates" in theirs:  # the first that matches counts
        root["dynamic_templates"] = [*theirs["dynamic_templates"], *ours["dynamic_templates"]]
    return root


def merge_fields(ours: Fields, theirs: Fields) -> Fields:
    return ours | {name: _merge_field(ours.get(name), field) for name, field in theirs.items()}


def _merge_field(ours: Field | None, theirs: Field) -> Field:
    if ours is None:
        return theirs
    if "type" not in theirs and not theirs.keys() & {"properties", "enabled", "dynamic"}:
        return _merge(ours, theirs)
    if not is_object(theirs):
        return _merge(ours, theirs) if theirs["type"] == ours.get("type") else theirs
    if theirs.get("enabled") is False:
        return theirs
    if ours.get("type") in FLAT_TYPES or ours.get("enabled") is False:
        return {"dynamic": False} | theirs  # JSON of any shape: only what they name is mapped, unless they say so
    return _merge(ours, theirs) if is_object(ours) else theirs


def _merge(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**ours, **theirs}
    for key in ours.keys() & theirs.keys():
        if key in ("properties", "fields"):
            merged[key] = merge_fields(ours[key], theirs[key])
        elif key == "_meta":
            merged[key] = ours[key] | theirs[key]
    return merged


def _require_fields(fields: object) -> None:
    if not isinstance(fields, Mapping):
        raise invalid("expected fields by their names under `properties` and `fields`.")
    for name, field in fields.items():
        if not isinstance(field, Mapping):
            raise invalid(f"expected the mapping of the field {name}, such as {{type: keyword}}.")
        _require_fields(field.get("properties", {}))
        _require_fields(field.get("fields", {}))
