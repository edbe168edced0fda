"""Compares the mapping that an index has with the one that a schema calls for, and adds to it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from cdc import Change, Schema
from cdc_elasticsearch import mappings
from cdc_elasticsearch.client import HttpRefusal, IndexGone, SearchClient
from cdc_elasticsearch.mappings import Field, Fields
from cdc_elasticsearch.settings import EXCLUDE_VECTORS

_may_hold_large_integer = re.compile(rb"[:,\[\s-](?:\d{17}|9\d{15})").search

FieldPath = tuple[str, ...]


class IndexMapping:
    """The mapping of one index, as the server has it when this is made."""

    def __init__(self, client: SearchClient, index: str) -> None:
        self._client = client
        self._index = index
        try:
            root = client.request("GET", f"/{index}/_mapping", expect=(404,))[index]["mappings"]
        except HttpRefusal:
            raise IndexGone(f"The index {index} is gone.") from None
        self._fields = mappings.expand(root.get("properties", {}))
        self._is_dynamic = root.get("dynamic") == "true"
        self._templates = root.get("dynamic_templates", []) if self._is_dynamic else []
        # The view's `mappings` when the index was made. The file may have others.
        definition = root.get("_meta", {}).get(mappings.META_KEY, {}).get("definition", {})
        self._given = definition.get("mappings", {})
        self._vectors = definition.get("vectors", {})  # whose fields no schema has a say in

    def missing(self, schema: Schema) -> Fields:
        return _missing(self._wanted(schema), self._fields)

    def fields_for(self, schema: Schema) -> Fields:
        """The fields that the index has, once it has been given those that are `missing`."""
        return _completed(self._fields, self._wanted(schema))

    def rebuild_reason(self, schema: Schema) -> str | None:
        for field, was, wanted in _conflicts(self._wanted(schema), self._fields):
            return f"it maps {field} as {was}, and that is now {wanted}"
        if any(each["cdc_long"]["mapping"]["type"] == "long" for each in self._templates if "cdc_long" in each):
            return "it maps a new field as long by its first value, and would drop the fractions of later ones"
        if mappings.has_vectors(self._fields) and self._excludes_vectors():
            return "it keeps no vectors in _source, so they cannot be verified"
        return None

    def may_show_null(self, path: FieldPath, schema: Schema) -> bool:
        """Whether a document with null in this field can differ from one that lacks it, or calls it otherwise."""
        names = [column.name for column in schema.columns]
        if path[0] in mappings.renamed_fields([*names, path[0]]) or mappings.renamed_fields(path[1:], inner=True):
            return True
        field: Field = {"properties": self.fields_for(schema)}
        for step in ".".join(path).split("."):
            if "properties" in field:  # else it is one field as a whole, such as a flattened one
                field = field["properties"].get(step, {})
        return b'"null_value":' in msgspec.json.encode([field, self._templates])

    def map_large_integers(self, changes: Sequence[Change]) -> bool:
        """Maps as long each new field that begins with an integer that a double would round. True if there was one.

        Our dynamic templates map any other new number as a double, since 10 may be followed by 10.75.
        """
        if not self._is_dynamic or "dynamic_templates" in self._given:
            return False
        rows = [change.row for change in changes if change.row]
        numbers = _numbers(filter(_may_hold_large_integer, rows))
        large = {path for path, number in numbers if 2**53 <= abs(number) < 2**63}
        if unmapped := {path for path in large if _is_left_to_the_server(path, self._fields)}:
            unmapped -= {path for path, number in _numbers(rows) if isinstance(number, float)}
        if unmapped:
            fields = _within(mappings.expand({".".join(path): mappings.LONG for path in unmapped}), self._fields)
            with suppress(HttpRefusal):  # another worker was first, or the row itself will be refused
                self._client.request("PUT", f"/{self._index}/_mapping", {"properties": fields}, expect=(400,))
        return bool(unmapped)

    def _wanted(self, schema: Schema) -> Fields:
        defaults = mappings.default_fields(schema.columns, self._client.product)
        merged = mappings.merge_fields(defaults, self._given.get("properties", {}))
        return {name: field for name, field in merged.items() if name not in self._vectors}

    def _excludes_vectors(self) -> bool:
        path = f"/{self._index}/_settings"  # all of them: asked for by its name, this one has the wrong default
        held = self._client.request("GET", path, include_defaults="true", flat_settings="true")[self._index]
        return any(settings.get(EXCLUDE_VECTORS) == "true" for settings in held.values())


def _conflicts(wanted: Fields, existing: Fields) -> Iterator[tuple[str, str, str]]:
    """Each field that an index has already mapped otherwise, with what it is and what it should be."""
    for name, field in wanted.items():
        if (held := existing.get(name)) is None:
            continue
        if _type_name(held) != _type_name(field):
            yield name, _type_name(held), _type_name(field)
        else:
            for _, was, should_be in _conflicts(field.get("properties", {}), held.get("properties", {})):
                yield name, f"an object with {was}", f"one with {should_be}"


def _missing(wanted: Fields, existing: Fields) -> Fields:
    """The fields that can be added to an index, and have not been."""
    clashing = {name for name, _, _ in _conflicts(wanted, existing)}
    return {
        name: field
        for name, field in wanted.items()
        if name not in clashing
        and ((held := existing.get(name)) is None or _missing(field.get("properties", {}), held.get("properties", {})))
    }


def _completed(existing: Fields, wanted: Fields) -> Fields:
    fields = dict(existing)
    for name, field in _missing(wanted, existing).items():
        if held := existing.get(name):
            field = held | {"properties": _completed(held.get("properties", {}), field["properties"])}
        fields[name] = field
    return fields


def _type_name(field: Field) -> str:
    if field.get("enabled") is False:
        return "unindexed JSON"
    normalizer = field.get("fields", {}).get("keyword", {}).get("normalizer")
    return f"{field.get('type', 'object')}{f' with the normalizer {normalizer}' if normalizer else ''}"


def _numbers(rows: Iterable[bytes]) -> Iterator[tuple[FieldPath, float]]:
    for row in rows:
        with suppress(msgspec.DecodeError, RecursionError):
            fields = msgspec.json.decode(row)
            renamed = mappings.renamed_fields(fields)
            yield from _numbers_in({renamed.get(name, name): value for name, value in fields.items()}, ())


def _numbers_in(value: Any, path: FieldPath) -> Iterator[tuple[FieldPath, float]]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _numbers_in(each, (*path, *name.split(".")))
    elif isinstance(value, list):
        for each in value:
            yield from _numbers_in(each, path)
    elif isinstance(value, int | float):
        yield path, value


def _is_left_to_the_server(path: FieldPath, mapped: Fields) -> bool:
    if (field := mapped.get(path[0])) is None:
        return True
    is_open = mappings.is_object(field) and field.get("enabled") is not False and field.get("dynamic", "true") == "true"
    return is_open and len(path) > 1 and _is_left_to_the_server(path[1:], field.get("properties", {}))


def _within(added: Fields, mapped: Fields) -> Fields:
    """An update must repeat that an object is nested."""
    return {
        name: held | {"properties": _within(field["properties"], held.get("properties", {}))}
        if (held := mapped.get(name))
        else field
        for name, field in added.items()
    }
