"""Applies a view's `where`, `columns`, `rename` and `transform`, for workers and verify alike."""

import threading
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from cdc.errors import FatalError, Finding, KeyPath
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.rows import NULL, decode_row, text_of
from cdc.schema import Column, Schema, Type, ViewSchema
from cdc.settings import did_you_mean
from cdc.sink import Batch, Change, Generation, Inspector, Origin, Rejection, View
from cdc.view_settings import ShapeSettings
from cdc.worker.transform import Transform
from cdc.worker.where import WhereFilter, check_condition

# JOINED: A view's `columns` and `rename`: which fields it stores, and what it calls them.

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


# JOINED: Which columns and enum labels a view with a transform needs, as far as its code and its settings name them.


def needed_labels(settings: ShapeSettings, schema: Schema) -> dict[str, set[str]]:
    """For each enum that the transform is given."""
    strings = settings.code.strings if settings.code else set[str]()
    given = (each for each in schema.columns if not settings.columns or each.name in settings.columns)
    return {each.name: set(each.labels) & strings for each in given if each.labels is not None}


def lost_need(settings: ShapeSettings, old: Schema, new: Schema) -> str | None:
    """Words for what it needed of the old rows, and the new ones lack. Code that names a replacement is ready."""
    if lost := _unreplaced(_needed_columns(settings, old), _needed_columns(settings, new)):
        return f"the column '{lost}'"
    before, after = needed_labels(settings, old), needed_labels(settings, new)
    for column in sorted(before.keys() & after.keys()):
        if lost := _unreplaced(before[column], after[column]):
            return f"the label '{lost}' of {column}"
    return None


def _needed_columns(settings: ShapeSettings, schema: Schema) -> set[str]:
    """By their names after `rename`."""
    shaped, used = Projection(settings, schema).schema(transformed=True), set(settings.used_fields)
    of_stored = settings.code.read | (used - settings.code.written) if settings.code else used
    return {each.name for each in shaped.columns} & of_stored | {each.name for each in shaped.unstored} & used


def _unreplaced(before: set[str], after: set[str]) -> str | None:
    return min(before - after) if len(before) > len(after) else None


# JOINED: Turns a topic's changes into those that a view is given.

_encode = msgspec.json.Encoder().encode


class _UnknownLabel(Exception):
    """The row has a label that its enum does not, so the labels have changed, and the row will be sent again."""


class RowShaper:
    """One thread at a time uses one. Pass the pipeline file's `folder`: a transform's module may lie there."""

    def __init__(self, settings: ShapeSettings, folder: Path | None = None) -> None:
        self._settings = settings
        self._is_set = bool(settings.shaping)
        self._transform = Transform(settings.transform, folder) if settings.transform else None
        self._shapers: dict[Schema, _SchemaShaper] = {}

    def check(self, schema: Schema) -> list[Finding]:
        """What is wrong with the settings for such rows."""
        settings = self._settings
        names = [each.name for each in schema.usable_columns]
        mentions: list[tuple[KeyPath, str]] = [
            *((("where", name), name) for name in dict.fromkeys(each.column for each in settings.where)),
            *((("columns", index), name) for index, name in enumerate(settings.columns)),
            *((("rename", name), name) for name in settings.rename),
        ]
        if schema.open:
            names += [name for _, name in mentions]
        findings = [
            Finding(f"There is no column '{name}' in {schema.topic}.", did_you_mean(name, names), at)
            for at, name in mentions
            if name not in names
        ]
        findings += filter(None, (check_condition(each, schema) for each in settings.where if each.column in names))
        findings += Projection(settings, schema).clashes(names)
        if self._transform:
            try:
                _ = self._transform.function
            except FatalError as error:
                findings.append(Finding.of(error, ("transform",)))
        if settings.code and not findings and not schema.open:
            known = {each.name for each in self.schema(schema).usable_columns} | settings.code.written
            for name in dict.fromkeys(settings.used_fields):
                if name not in known | settings.code.read:  # only a warning, since code can compute a name
                    problem = f"'{name}' is no column, and the transform's code does not name it."
                    findings.append(Finding(problem, did_you_mean(name, known), ("transform",), "warning"))
        return findings

    def schema(self, schema: Schema) -> Schema:
        """Of the shaped rows. The same object comes back for the same object."""
        return self._shaper(schema).schema if self._is_set else schema

    def apply(self, changes: Sequence[Change]) -> tuple[Sequence[Change], list[Rejection]]:
        """The shaped changes, in order, and the rows that cannot be shaped. A row that is left out becomes a delete.

        A row with a label that its enum lacks is passed over. It may be the new name of one that the view wants.

        Raises FatalError if the transform cannot be imported.
        """
        if not self._is_set or not changes:
            return changes, []
        shaped, rejections = [], []
        schema = changes[0].schema
        shaper = self._shaper(schema)
        for change in changes:
            if change.schema is not schema:  # hashing a schema costs more than shaping a row
                schema = change.schema
                shaper = self._shaper(schema)
            try:
                row, unstored = shaper.shape(change)
            except _UnknownLabel:
                continue
            except (ValueError, ArithmeticError, msgspec.DecodeError, RecursionError) as error:
                rejections.append(Rejection(change, f"{error}."))
                continue
            shaped.append(
                Change(change.key, change.version, row, shaper.schema, change.partition, change.offset, unstored)
            )
        return shaped, rejections

    def _shaper(self, schema: Schema) -> "_SchemaShaper":
        if schema not in self._shapers:
            self._shapers[schema] = _SchemaShaper(self._settings, self._transform, schema)
        return self._shapers[schema]


class _SchemaShaper:
    """For the rows of one schema."""

    def __init__(self, settings: ShapeSettings, transform: Transform | None, source: Schema) -> None:
        self._filter = WhereFilter(settings.where, source)
        self._transform = transform
        self._projection = Projection(settings, source)
        self._only_filters = not (settings.columns or settings.rename or transform)
        self._may_clash = source.open and bool(settings.rename)  # no check can know these rows' fields
        self.schema = source if self._only_filters else self._projection.schema(transformed=bool(transform))
        self._row_type = Type("record", "row", fields=() if source.open else self.schema.columns)
        unstored = {each.name for each in self.schema.unstored}
        self._unstored_key = [(index, name) for index, name in enumerate(self.schema.key) if name in unstored]
        named = {each.column for each in settings.where if set(each.values) != {None}}
        named |= {name for name, labels in needed_labels(settings, source).items() if labels}
        self._labels = {
            each.name: {*each.labels, None} for each in source.columns if each.labels and each.name in named
        }
        # Where rows have no fixed columns, leaving a field out is how their writer says NULL.
        used = settings.used_fields if transform and not source.open else ()
        self._required = [name for name in used if name not in unstored]
        self._reference = settings.transform

    def shape(self, change: Change) -> tuple[bytes | None, bytes | None]:
        """Its row and its unstored columns."""
        if change.row is None:
            return None, None
        fields = decode_row(change.row)
        unstored = decode_row(change.unstored) if change.unstored else {}
        everything = fields | unstored if unstored else fields
        for name, labels in self._labels.items():
            if name in fields and text_of(fields[name], "label") not in labels:
                raise _UnknownLabel
        if not self._filter.passes(everything):
            return None, None
        if self._only_filters:
            return change.row, change.unstored
        if self._may_clash and (clashes := self._projection.clashes(everything)):
            raise ValueError(f"`rename` cannot be applied: {clashes[0].problem.removesuffix('.')}")
        fields, unstored = self._projection.split(fields, unstored)
        if self._unstored_key:
            key = list(decode_row(change.key).values())
            unstored |= {name: key[index] for index, name in self._unstored_key}
        row = self._transform(_encode(fields), self._row_type) if self._transform else _encode(fields)
        if row and self._required:
            self._require_fields(fields, decode_row(row))
        return row, _encode(unstored) if row and unstored else None

    def _require_fields(self, given: Mapping[str, Raw], returned: Mapping[str, Raw]) -> None:
        """A misspelt name would otherwise read as NULL in every row. A column that was NULL may be left out."""
        for name in self._required:
            if name not in returned and bytes(given.get(name, b"")) != NULL:
                raise ValueError(
                    f"The view uses the field '{name}', and {self._reference} returned none. "
                    "Correct the name, or return that field, as None if it has no value"
                )


# JOINED: A view's `where`, `columns`, `rename` and `transform`. Workers and `verify` shape rows with the same code.

__all__ = ["RowShaper"]


# JOINED: A view as workers and monitors use it: given a topic's own schemas and changes, it hands the store shaped one


class ShapedView(View):
    def __init__(self, pipeline: LoadedPipeline, plan: ViewPlan, store: View | None = None) -> None:
        self._view = store or pipeline.sinks[plan.sink].view(plan.name)
        self._shape = RowShaper(plan.shape, pipeline.folder)
        self._turn = threading.Lock()  # the next batch's new schema may be met while this one is applied

    def check(self, schema: Schema) -> list[Finding]:
        with self._turn:
            findings = self._shape.check(schema)
            if any(finding.level == "error" for finding in findings):
                return findings  # there is no shaped schema to ask the store about
            return findings + self._view.check(self._shape.schema(schema))

    def create(self, origin: Origin, schema: Schema, known: Collection[Generation]) -> None:
        self._view.create(origin, self._shape.schema(schema), known)

    def follow(self, generation: Generation, schema: Schema) -> None:
        with self._turn:
            self._view.follow(generation, self._shape.schema(schema))

    def needs_rebuild(self, generation: Generation, schema: Schema) -> str | None:
        return self._view.needs_rebuild(generation, self._shape.schema(schema))

    def apply(self, generation: Generation, batch: Batch) -> list[Rejection]:
        with self._turn:
            changes, unshaped = self._shape.apply(batch.changes)
            return unshaped + self._view.apply(generation, replace(batch, changes=changes))

    def apply_deletes(self, generation: Generation, batch: Batch) -> None:
        """Only what removes a row from the view. However old, a delete can undo nothing that is newer."""
        changes, _ = self._shape.apply(batch.changes)
        if deletes := [change for change in changes if change.row is None]:
            self._view.apply(generation, replace(batch, changes=deletes))

    def inspect(self, generation: Generation, schema: Schema) -> Inspector:
        """The one exception: `schema` is shaped already, since the caller shapes the rows that it compares."""
        return self._view.inspect(generation, schema)

    def generations(self) -> list[Generation]:
        return self._view.generations()

    def offsets(self, generation: Generation) -> Mapping[int, int] | None:
        return self._view.offsets(generation)

    def make_readable(self, generation: Generation) -> None:
        self._view.make_readable(generation)

    def activate(self, generation: Generation) -> None:
        self._view.activate(generation)

    def served(self, keys: Sequence[bytes] | None = None) -> int | None:
        return self._view.served(keys)

    def as_built(self, generation: Generation) -> tuple[View, Mapping[str, Any]] | None:
        return self._view.as_built(generation)

    def previous(self) -> Generation | None:
        return self._view.previous()

    def reopen(self, generation: Generation) -> None:
        self._view.reopen(generation)

    def discard(self, generation: Generation) -> None:
        self._view.discard(generation)

    def destroy(self) -> None:
        self._view.destroy()
