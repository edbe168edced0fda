"""Checks a view's settings against its rows, and its key template against what else is in Redis."""

from collections.abc import Iterator, Mapping

import msgspec

from cdc import Finding, Kind, Schema
from cdc.errors import KeyPath
from cdc.settings import did_you_mean
from cdc_redis.contributions import KeyTemplate
from cdc_redis.keyspace import Keyspace, key_text
from cdc_redis.meta import KeyLayout, ViewMeta
from cdc_redis.settings import RedisViewSettings

_AMOUNTS: tuple[Kind, ...] = ("integer", "decimal", "float")
_TIMES: tuple[Kind, ...] = ("date", "timestamp", "timestamptz")
_SCORES = (*_AMOUNTS, *_TIMES)
_IN_WORDS = {_AMOUNTS: "a number", _TIMES: "a date or a timestamp", _SCORES: "a number, a date or a timestamp"}


def check_settings(settings: RedisViewSettings, schema: Schema, siblings: Mapping[str, KeyLayout]) -> list[Finding]:
    return list(column_findings(settings, schema)) or [
        *_row_key(settings, schema),
        *_overlaps(settings, schema, siblings),
    ]


def column_findings(settings: RedisViewSettings, schema: Schema) -> Iterator[Finding]:
    uses: list[tuple[KeyPath, str, tuple[Kind, ...]]] = []
    for setting, template in (("key", settings.key), ("member", settings.member)):
        uses += [((setting,), name, ()) for name in KeyTemplate(template or "").columns]
    if settings.score is not None:
        uses.append((("score",), settings.score, _SCORES))
    if settings.expires_at is not None:
        uses.append((("expires_at",), settings.expires_at, _TIMES))
    uses += [(("sum", field), name, _AMOUNTS) for field, name in settings.sum.items()]

    names = [column.name for column in schema.usable_columns]
    for at, name, kinds in uses:
        if name not in names and "." in name and name.partition(".")[0] in names:
            remedy = "Use a top-level column, or have a `transform` copy the value into one."
            yield Finding(f"'{name}' is inside a column, where a Redis view cannot reach.", remedy, at)
        elif schema.open:
            continue  # each row is checked as it comes
        elif name not in names:
            yield Finding(f"The rows have no column '{name}'.", did_you_mean(name, names), at)
        elif kinds and (found := schema.type_of(name)).kind not in kinds:
            remedy = f"Name one that holds {_IN_WORDS[kinds]}."
            yield Finding(f"The column '{name}' is of type {found.name}.", remedy, at)


def _row_key(settings: RedisViewSettings, schema: Schema) -> Iterator[Finding]:
    templated = KeyTemplate(settings.key).columns + KeyTemplate(settings.member or "").columns
    absent = [name for name in schema.key if name not in templated]
    if absent and settings.member is not None:
        problem = f"The key and member must hold the rows' whole key ({', '.join(schema.key)}), or rows would share it."
        yield Finding(problem, f"Add {{{absent[0]}}} to it.", ("member",))
    elif absent and not templated and settings.form != "aggregate":
        problem = "The key holds no column, so all rows would share it."
        yield Finding(problem, f"Add {{{absent[0]}}} to it, or a unique column.", ("key",))


def _overlaps(settings: RedisViewSettings, schema: Schema, siblings: Mapping[str, KeyLayout]) -> Iterator[Finding]:
    """Only this view's types are known here, so of two views it is the one with the wider template that warns."""
    layout = KeyLayout.of(settings, schema)
    if not layout.is_distinctive:
        problem = "This could make nearly any key, so `cdc verify` cannot tell the view's extra keys from others."
        yield Finding(problem, "Start it with a word of its own, as in product:{id}.", ("key",), "warning")
        return
    for name, theirs in siblings.items():
        example = theirs.template.fill(dict.fromkeys(theirs.template.columns, "1")) or ""
        if layout.values_in(example) is not None:
            problem = (
                f"A key of the view {name}, such as {example}, could be one of this view's too. "
                "Rows that make the same key would overwrite each other."
            )
            remedy = "Give each view a prefix that the other's keys cannot start with."
            yield Finding(problem, remedy, ("key",), "warning")


def template_conflict(keyspace: Keyspace) -> Finding | None:
    """Why the view may not start to write under its template: another view has it, or someone else's keys are there."""
    meta = keyspace.bookkeeping.meta()
    if meta.has_template_of(keyspace.layout):
        return None
    found = _other_view(keyspace, meta) or _other_keys(keyspace, meta)
    # Another worker of this view may have started it meanwhile, and the keys be its own.
    return None if found and keyspace.bookkeeping.meta().has_template_of(keyspace.layout) else found


def claim_template(keyspace: Keyspace, meta: ViewMeta) -> Finding | None:
    """Claims first and looks afterwards, so that of two views that start together, the later sees the earlier."""
    if meta.has_template_of(keyspace.layout):
        return None
    keyspace.bookkeeping.run("claim", [meta.generation_id, msgspec.json.encode(keyspace.layout)])
    if conflict := template_conflict(keyspace):
        keyspace.bookkeeping.run("claim", [meta.generation_id, ""])
    return conflict


def _other_view(keyspace: Keyspace, meta: ViewMeta) -> Finding | None:
    layout = keyspace.layout
    for owner, theirs in keyspace.bookkeeping.other_views().items():
        if theirs.has_template_of(layout) or theirs.claimed_at(layout) < meta.claimed_at(layout):
            scope, _, view = owner.rpartition(":")
            pipeline, _, sink = scope.partition(":")
            problem = f"The view {sink}.{view} of the pipeline {pipeline} has the keys {layout.key} in this Redis."
            if scope != keyspace.bookkeeping.owner.rpartition(":")[0]:
                remedy = "Give this view another prefix or another Redis database, or destroy that one first."
            elif view in keyspace.siblings:
                remedy = "This view starts once that one has been rebuilt under its new template."
                return Finding(problem, remedy, ("key",), "warning")
            else:
                remedy = f"Name this view {view} to keep them, or remove them with `cdc destroy --orphans`."
            return Finding(problem, remedy, ("key",))
    return None


def _other_keys(keyspace: Keyspace, meta: ViewMeta) -> Finding | None:
    """Keys that may be the view's own are no conflict: `apply` tells them apart, one by one."""
    own = meta.layouts
    if keyspace.settings.adopt or not keyspace.layout.is_distinctive or (not own and keyspace.bookkeeping.has_rows()):
        return None
    keys = map(key_text, keyspace.keys_of_no_other_view())
    if all(any(layout.values_in(key) is not None for layout in own) for key in keys):
        return None
    return Finding(
        f"Redis already holds keys under the template {keyspace.layout.key}, which this view did not write.",
        "Give the view another prefix, or delete those keys.\n"
        "To let the view overwrite them, and remove those that no row makes, set `adopt: true`.",
        ("key",),
    )
