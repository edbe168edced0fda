"""One index's mapping on the server: what it lacks for a schema, what it has otherwise, and the forms that follow."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from cdc import Change, Schema
from cdc_elasticsearch import forms, large_integers, mappings, overrides
from cdc_elasticsearch.bulk import IndexGone
from cdc_elasticsearch.client import HttpRefusal, SearchClient
from cdc_elasticsearch.field_types import Fields
from cdc_elasticsearch.index_settings import EXCLUDE_VECTORS
from cdc_elasticsearch.indexes import META_KEY


class IndexMapping:
    def __init__(self, client: SearchClient, index: str) -> None:
        self._client = client
        self._index = index
        self._defaults = mappings.Defaults(client.dialect)
        self._root: dict[str, Any] = {}  # as last read
        self._forms: dict[int, tuple[Schema, forms.Convert]] = {}

    def missing(self, schema: Schema) -> Fields:
        self._read()
        return mappings.missing(self._wanted(schema), self._mapped)

    def misfit(self, schema: Schema) -> str | None:
        """What only a new index can mend."""
        self._read()
        for field, was, wanted in mappings.conflicts(self._wanted(schema), self._mapped):
            return f"it maps {field} as {was}, and that is now {wanted}"
        if self._is_dynamic and mappings.maps_new_integers_as_long(self._root):
            return "it maps a new field as long by its first value, and would drop the fractions of later ones"
        if mappings.has_vectors(self._mapped) and self._excludes_vectors():
            return "it keeps no vectors in _source, so they cannot be verified"
        return None

    def form(self, schema: Schema) -> forms.Convert:
        """Also for a schema that the index has yet to follow."""
        known = self._forms.get(schema.id)
        if known is None or (known[0] is not schema and known[0] != schema):
            self._read()
            fields = mappings.completed(self._mapped, self._wanted(schema))
            known = self._forms[schema.id] = schema, forms.row_form(schema, fields)
        return known[1]

    def add_large_integers(self, changes: Sequence[Change]) -> None:
        if not self._root:
            self._read()
        if not self._is_dynamic or "dynamic_templates" in self._theirs:
            return
        if fields := large_integers.new_fields([change.row for change in changes if change.row], self._mapped):
            with suppress(HttpRefusal):  # another worker was first, or the row itself will be refused
                self._client.request("PUT", f"/{self._index}/_mapping", {"properties": fields}, expect=(400,))
            self._read()
            self._forms.clear()

    @property
    def _mapped(self) -> Fields:
        return mappings.expand(self._root.get("properties", {}))

    @property
    def _is_dynamic(self) -> bool:
        return self._root.get("dynamic") == "true"

    @property
    def _theirs(self) -> Mapping[str, Any]:
        """By the definition that the index was made from, which may no longer be the file's."""
        return dict(self._root.get("_meta", {}).get(META_KEY, {}).get("definition", {}).get("mappings", {}))

    def _wanted(self, schema: Schema) -> Fields:
        return overrides.merge_fields(self._defaults.properties(schema.columns), self._theirs.get("properties", {}))

    def _excludes_vectors(self) -> bool:
        path = f"/{self._index}/_settings"  # all of them: asked for by its name, this one has the wrong default
        held = self._client.request("GET", path, include_defaults="true", flat_settings="true")[self._index]
        return any(settings.get(EXCLUDE_VECTORS) == "true" for settings in held.values())

    def _read(self) -> None:
        try:
            self._root = self._client.request("GET", f"/{self._index}/_mapping", expect=(404,))[self._index]["mappings"]
        except HttpRefusal:
            raise IndexGone(f"The index {self._index} is gone.") from None
