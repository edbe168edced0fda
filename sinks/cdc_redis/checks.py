"""Whether a view's settings fit its rows, and the views beside it."""

from collections.abc import Iterator, Mapping

from cdc import Finding, Kind, Schema
from cdc.config.settings import suggest
from cdc.finding import Place
from cdc_redis.layout import Layout
from cdc_redis.settings import RedisViewSettings
from cdc_redis.template import Template

_AMOUNTS: tuple[Kind, ...] = ("integer", "decimal", "float")
_SCORES: tuple[Kind, ...] = (*_AMOUNTS, "date", "timestamp", "timestamptz")


def check_view(settings: RedisViewSettings, schema: Schema, siblings: Mapping[str, Layout]) -> list[Finding]:
    return list(_columns(settings, schema)) or [*_row_key(settings, schema), *_overlaps(settings, schema, siblings)]


def _columns(settings: RedisViewSettings, schema: Schema) -> Iterator[Finding]:
    uses: list[tuple[Place, str, tuple[Kind, ...]]] = []
    for setting, template in (("key", settings.key), ("member", settings.member)):
        uses += [((setting,), name, ()) for name in Template(template or "").columns]
    if settings.score is not None:
        uses.append((("score",), settings.score, _SCORES))
    uses += [(("sum", field), name, _AMOUNTS) for field, name in settings.sum.items()]

    names = [column.name for column in schema.usable_columns]
    for at, name, kinds in uses:
        if name not in names and "." in name and name.partition(".")[0] in names:
            remedy = "Use a top-level column, or have a `transform` copy the value into one."
            yield Finding(f"'{name}' is inside a column, where a Redis view cannot reach.", remedy, at)
        elif schema.open:
            continue  # each row is judged as it comes
        elif name not in names:
            yield Finding(f"The rows have no column '{name}'.", suggest(name, names), at)
        elif kinds and (found := schema.type_of(name)).kind not in kinds:
            wanted = "a number, a date or a timestamp" if kinds == _SCORES else "a number"
            yield Finding(f"The column '{name}' is of type {found.name}.", f"Name one that holds {wanted}.", at)


def _row_key(settings: RedisViewSettings, schema: Schema) -> Iterator[Finding]:
    templated = Template(settings.key).columns + Template(settings.member or "").columns
    absent = [name for name in schema.key if name not in templated]
    if absent and settings.form != "aggregate":
        holder, setting = ("The key", "key") if settings.member is None else ("The key and member", "member")
        problem = f"{holder} must hold the rows' whole key ({', '.join(schema.key)}), or two rows would share it."
        yield Finding(problem, f"Add {{{absent[0]}}} to it.", (setting,))


def _overlaps(settings: RedisViewSettings, schema: Schema, siblings: Mapping[str, Layout]) -> Iterator[Finding]:
    """Only this view's types are known here, so of two views it is the one with the wider template that warns."""
    layout = Layout.of(settings, schema)
    if not layout.is_distinctive:
        problem = "This could make nearly any key, so `cdc verify` cannot tell the view's strays from other keys."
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
