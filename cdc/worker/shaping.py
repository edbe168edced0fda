"""Applies a view's `where`, `columns`, `rename` and `transform`, for workers and verify alike."""

import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from cdc.errors import FatalError, Finding, KeyPath, TransientError, has_errors
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.rows import NULL, decode_row, text_of
from cdc.schema import Column, Schema, Type, ViewSchema
from cdc.settings import did_you_mean
from cdc.sink import Batch, Change, Generation, Inspector, Origin, Rejection, View
from cdc.view_settings import ShapeSettings
from cdc.worker.null_fields import allowing_absent_nulls, transform_problem
from cdc.worker.stateless_store import StatelessStore, open_store
from cdc.worker.transform import Transform
from cdc.worker.where import WhereFilter, check_condition

Value = TypeVar("Value")
_encode = msgspec.json.Encoder().encode


class ShapedView:
    """Wraps a sink's `View`: it takes a topic's own schemas and changes, and gives the store shaped ones."""

    def __init__(self, pipeline: LoadedPipeline, plan: ViewPlan, store: View | None = None) -> None:
        self._store = store = store or open_store(pipeline, plan)
        self.stateless = store if isinstance(store, StatelessStore) else None
        self._filters = bool(plan.shape.where or plan.shape.transform)
        self._shaper = RowShaper(plan.shape, pipeline.folder)
        self._lock = threading.Lock()  # the thread that reads ahead may meet a new schema while a batch is applied
        # These take no rows, and so go straight to the store.
        self.generations = store.generations
        self.has_costly_writes = store.has_costly_writes
        self.offsets = store.offsets
        self.problem = store.problem
        self.confirm = store.confirm
        self.make_readable = store.make_readable
        self.activate = store.activate
        self.count_visible = store.count_visible
        self.with_stored_settings = store.with_stored_settings
        self.previous = store.previous
        self.reopen = store.reopen
        self.discard = store.discard
        self._stores_transformed = bool(plan.shape.transform) and not self.stateless

    def check(self, schema: Schema) -> list[Finding]:
        with self._lock:
            if has_errors(findings := self._shaper.check(schema)):
                return findings  # there is no shaped schema to ask the store about
            return findings + self._store.check(self._shaper.schema(schema))

    def needs_before(self, schema: Schema) -> bool:
        return bool(self.stateless and self.stateless.destination.needs_before(self._shaper.schema(schema)))

    def uses_before(self, schema: Schema) -> bool:
        """A stateless view with a filter needs the old row too, to tell whether a row has left."""
        return bool(self.stateless and self._filters) or self.needs_before(schema)

    def close(self) -> None:
        self._store.close()

    def create(self, origin: Origin, schema: Schema, known: Collection[Generation]) -> None:
        self._store.create(origin, self._shaper.schema(schema), known)

    def follow(self, generation: Generation, schema: Schema) -> None:
        with self._lock:
            self._store.follow(generation, self._shaper.schema(schema))

    def needs_rebuild(self, generation: Generation, schema: Schema) -> str | None:
        shaped = self._shaper.schema(schema)
        reason = self._store.needs_rebuild(generation, shaped)
        return reason or (transform_problem(generation, shaped) if self._stores_transformed else None)

    def inspect(self, generation: Generation, schema: Schema) -> Inspector:
        """The schema is shaped already, since the caller shapes the rows that it compares."""
        return allowing_absent_nulls(self._store.inspect(generation, schema), generation, schema)

    def apply(self, generation: Generation, batch: Batch) -> list[Rejection]:
        with self._lock:
            changes, unshaped = self._shaper.apply(batch.changes, batch.require_fresh)
            return unshaped + self._store.apply(generation, replace(batch, changes=changes))

    def apply_deletes(self, generation: Generation, changes: Sequence[Change], lifetime_seconds: float) -> None:
        """Applies only what removes a row from the view. However old, a delete can undo nothing that is newer."""
        shaped, _ = self._shaper.apply(changes)
        if deletes := [change for change in shaped if change.row is None]:
            self._store.apply(generation, Batch.out_of_turn(deletes, time.monotonic() + lifetime_seconds))


class RowShaper:
    """Shapes one view's changes, for one thread at a time. A transform's module may lie in `folder`."""

    def __init__(self, settings: ShapeSettings, folder: Path | None = None) -> None:
        self._settings = settings
        self._has_shaping = bool(settings.shaping)
        self._transform = Transform(settings.transform, folder) if settings.transform else None
        self._shaper = cache(partial(_SchemaShaper, settings, self._transform))  # one for each schema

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
        findings += _Projection(settings, schema).clashes(names)
        if self._transform:
            try:
                _ = self._transform.function
            except FatalError as error:
                findings.append(Finding.of(error, ("transform",)))
            except TransientError as error:
                findings.append(
                    Finding(error.problem, "`cdc run` tries again until it works.", ("transform",), "warning")
                )
        if settings.code and not findings and not schema.open:
            known = {each.name for each in self.schema(schema).usable_columns} | settings.code.written
            for name in dict.fromkeys(settings.used_fields):
                if name not in known | settings.code.read:  # only a warning, since code can compute a name
                    problem = f"'{name}' is not a column, and the transform's code does not name it."
                    findings.append(Finding(problem, did_you_mean(name, known), ("transform",), "warning"))
        return findings

    def schema(self, schema: Schema) -> Schema:
        """The schema of the shaped rows. The same object comes back for the same object."""
        return self._shaper(schema).schema if self._has_shaping else schema

    def apply(
        self, changes: Sequence[Change], require_time: Callable[[], None] = lambda: None
    ) -> tuple[Sequence[Change], list[Rejection]]:
        """The shaped changes, in order, and the rows that cannot be shaped. A row that is left out becomes a delete.

        A row with a label that its enum lacks is skipped. It may be the new name of one that the view wants.

        Raises FatalError if the transform cannot be imported, and TransientError if that asks to be tried again.
        `require_time` is called before each row's transform, since one that turns slow could take hours for them all.
        """
        if not self._has_shaping or not changes:
            return changes, []
        shaped, rejections = [], []
        schema = changes[0].schema
        shaper = self._shaper(schema)
        for change in changes:
            if change.schema is not schema:  # hashing a schema costs more than shaping a row
                schema = change.schema
                shaper = self._shaper(schema)
            if self._transform:
                require_time()
            try:
                if (result := shaper.shape(change)) is None:
                    continue
            except (ValueError, ArithmeticError, msgspec.DecodeError, RecursionError) as error:
                rejections.append(Rejection(change, f"{error}."))
                continue
            row, unstored = result
            shaped.append(
                Change(change.key, change.version, row, shaper.schema, change.partition, change.offset, unstored)
            )
        return shaped, rejections


class _SchemaShaper:
    """Shapes the rows of one schema."""

    def __init__(self, settings: ShapeSettings, transform: Transform | None, source: Schema) -> None:
        self._filter = WhereFilter(settings.where, source)
        self._transform = transform
        self._projection = _Projection(settings, source)
        self._only_filters = not (settings.columns or settings.rename or transform)
        self._may_clash = source.open and bool(settings.rename)  # no check can know these rows' fields
        self.schema = source if self._only_filters else self._projection.schema(transformed=bool(transform))
        self._row_type = Type("record", "row", fields=() if source.open else self.schema.columns)
        unstored = {each.name for each in self.schema.unstored}
        self._unstored_key = [(index, name) for index, name in enumerate(self.schema.key) if name in unstored]
        named = {each.column for each in settings.where if set(each.values) != {None}}
        named |= {name for name, labels in _needed_labels(settings, source).items() if labels}
        self._labels = {
            each.name: {*each.labels, None} for each in source.columns if each.labels and each.name in named
        }
        # Where rows have no fixed columns, leaving a field out is how their writer says NULL.
        used = settings.used_fields if transform and not source.open else ()
        self._required = [name for name in used if name not in unstored]
        self._reference = settings.transform

    def shape(self, change: Change) -> tuple[bytes | None, bytes | None] | None:
        """Returns the change's row and its unstored columns, or None if the change is to be skipped."""
        if change.row is None:
            return None, None
        fields = decode_row(change.row)
        unstored = decode_row(change.unstored) if change.unstored else {}
        everything = fields | unstored if unstored else fields
        for name, labels in self._labels.items():
            if name in fields and text_of(fields[name], "label") not in labels:
                return None  # a label was renamed, and the row will be sent again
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


class _Projection:
    """Applies `columns` and `rename` to one schema: which fields the view stores, and what it calls them."""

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
            null_fields=tuple(
                replace(each, path=(self._rename.get(each.path[0], each.path[0]), *each.path[1:]))
                for each in source.null_fields
                if not self._columns or each.path[0] in self._columns
            ),
            unstored=tuple(Column(*each) for each in left_out.items()),
            open=transformed or source.open,
        )

    def _is_needed(self, name: str) -> bool:
        return not self._columns or name in self._columns or name in self._source.key

    def _renamed(self, fields: Mapping[str, Value], taken: set[str]) -> dict[str, Value]:
        rename = self._rename
        return {rename.get(name, name): value for name, value in fields.items() if name in rename or name not in taken}


def _needed_labels(settings: ShapeSettings, schema: Schema) -> dict[str, set[str]]:
    """The labels that the transform's code names, for each enum column that it is given."""
    strings = settings.code.strings if settings.code else set[str]()
    given = (each for each in schema.columns if not settings.columns or each.name in settings.columns)
    return {each.name: set(each.labels) & strings for each in given if each.labels is not None}


def lost_dependency(settings: ShapeSettings, old: Schema, new: Schema) -> str | None:
    """Names a column or label that a transform uses, and that only `old` has. Code that names a new one is ready."""
    if lost := _unreplaced(_needed_columns(settings, old), _needed_columns(settings, new)):
        return f"the column '{lost}'"
    before, after = _needed_labels(settings, old), _needed_labels(settings, new)
    for column in sorted(before.keys() & after.keys()):
        if lost := _unreplaced(before[column], after[column]):
            return f"the label '{lost}' of {column}"
    return None


def _needed_columns(settings: ShapeSettings, schema: Schema) -> set[str]:
    """The columns that the transform's code or the sink's settings name, by their names after `rename`."""
    shaped, used = _Projection(settings, schema).schema(transformed=True), set(settings.used_fields)
    of_stored = settings.code.read | (used - settings.code.written) if settings.code else used
    return {each.name for each in shaped.columns} & of_stored | {each.name for each in shaped.unstored} & used


def _unreplaced(before: set[str], after: set[str]) -> str | None:
    return min(before - after) if len(before) > len(after) else None
