"""A view's `columns` and `rename`: which fields it stores, and what it calls them."""

from collections.abc import Collection, Mapping
from typing import TypeVar

from cdc.config.views import ShapeSettings
from cdc.finding import Finding
from cdc.schema import Column, Schema, ViewSchema

Value = TypeVar("Value")


class Projection:
    """For the rows of one schema."""

    def __init__(self, settings: ShapeSettings, schema: Schema) -> None:
        self._columns = settings.columns
        self._rename = settings.rename
        self._source = schema

    def split(
        self, fields: Mapping[str, Value], unstored: Mapping[str, Value]
    ) -> tuple[dict[str, Value], dict[str, Value]]:
        """The stored fields and the others, under their new names. Of two with one name, the renamed one is kept."""
        if self._columns:
            rest = {**fields, **unstored}
            fields = {name: rest.pop(name) for name in self._columns if name in rest}
            unstored = rest
        if not self._rename:
            return dict(fields), dict(unstored)
        taken = {new for old, new in self._rename.items() if old in fields or old in unstored}
        return self._renamed(fields, taken), self._renamed(unstored, taken)

    def clashes(self, names: Collection[str]) -> list[Finding]:
        """A column that is neither stored nor in the key just gives way, so that adding one breaks no view."""
        findings = []
        holders = {name: name for name in names if name not in self._rename and self._is_needed(name)}
        for old, new in self._rename.items():
            if old in names and (holder := holders.setdefault(new, old)) != old:
                problem = f"{old} and {holder} would both be called {new}."
                findings.append(Finding(problem, f"Choose another name, or rename {holder} too.", ("rename", old)))
        return findings

    def schema(self, transformed: bool) -> ViewSchema:
        source = self._source
        stored, left_out = self.split(
            {each.name: each.type for each in source.columns}, {each.name: each.type for each in source.unstored}
        )
        key = tuple(self._rename.get(name, name) for name in source.key)
        for old, new in zip(source.key, key, strict=True):
            # The key's types make the ids, even in an older schema where another column has taken the name.
            if transformed or (stored | left_out).get(new) != source.type_of(old):
                left_out[new] = source.type_of(old)
        return ViewSchema(
            source.topic,
            tuple(Column(*each) for each in stored.items()),
            key,
            source.id,
            source.key_since,
            left_out=tuple(Column(*each) for each in left_out.items()),
            loose=transformed or source.open,
        )

    def _is_needed(self, name: str) -> bool:
        return not self._columns or name in self._columns or name in self._source.key

    def _renamed(self, fields: Mapping[str, Value], taken: set[str]) -> dict[str, Value]:
        rename = self._rename
        return {rename.get(name, name): value for name, value in fields.items() if name in rename or name not in taken}
