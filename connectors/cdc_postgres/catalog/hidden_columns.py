"""Keeps excluded and masked columns out of Kafka, whatever DDL does to them or to their table.

Columns are followed by number, so no rename uncovers one. A table that is renamed, detached, copied or restored
keeps its columns hidden. A column that is computed from a hidden one, or added later, is withheld too.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from cdc import Column, Finding, Schema, Type
from cdc_postgres.catalog.tables import Ineligible, PgRelation, Pins, SourceTable, describe_relations, unknown_column
from cdc_postgres.connection import PgConnection
from cdc_postgres.identifiers import TablePattern, quote
from cdc_postgres.scope import ColumnMask, Scope, TableRules, is_member, merged_topic
from cdc_postgres.settings import PartSettings

_MASKED = Type("label", "text")
_LIST_IT = (
    "To capture it, list it in `columns`, with the others to capture. To hide it, list it in `exclude` or `mask`."
)
_KEEP_APART = "To capture it in clear, list it in `columns`, and omit its source instead of hiding it."


def pin_columns(relation: PgRelation, rules: TableRules, previous: SourceTable | None) -> Pins:
    numbers = {each.name: each.number for each in relation.attributes}
    pins = {}
    for name in (*rules.exclude, *rules.mask, *rules.columns, *rules.key):
        earlier = previous.pins.get(name, []) if previous else []
        current = [numbers[name]] if name in numbers else []
        if pinned := [number for number in earlier if number not in current] + current:
            pins[name] = pinned
        elif name in (*rules.columns, *rules.key):
            raise unknown_column(name, relation)
    return pins


def selected_columns(relation: PgRelation, rules: TableRules, pins: Pins, key: tuple[str, ...]) -> tuple[str, ...]:
    hidden = {number for name in rules.exclude for number in pins.get(name, [])}
    listed = {pins[name][-1] for name in rules.columns}
    selected = tuple(
        each.name for each in relation.attributes if each.number not in hidden and (not listed or each.number in listed)
    )
    if left_out := [name for name in key if name not in selected]:
        raise Ineligible(f"needs its key column {quote(left_out[0])} in every event.", "Do not leave that column out.")
    return selected


def masked_columns(relation: PgRelation, rules: TableRules, pins: Pins, key: tuple[str, ...]) -> dict[str, ColumnMask]:
    by_number = {number: mask for name, mask in rules.mask.items() for number in pins.get(name, [])}
    masks = {each.name: by_number[each.number] for each in relation.attributes if each.number in by_number}
    if in_key := [name for name in key if name in masks]:
        raise Ineligible(
            f"cannot have its key column {quote(in_key[0])} masked, since rows are looked up again by their keys.",
            "Choose another key with `key:`.",
        )
    return masks


class LastShownColumns:
    """What tables showed in clear by their topics' last schemas, which outlast a checkpoint that is lost."""

    def __init__(self, scope: Scope, schemas: Mapping[str, Schema]) -> None:
        self._scope = scope
        self._schemas = schemas
        self._in_documents: dict[tuple[str, str], list[Column]] = defaultdict(list)
        for name, topic in scope.documents.items():
            if topic in schemas:
                self._add_part(scope.settings.documents[name], schemas[topic].columns)

    def of(self, table: SourceTable, by_wildcard: bool) -> set[str] | None:
        """None if nothing is known, or if nothing can have been withheld. A wildcard may match a renamed table."""
        if not (self._schemas and (table.rules.hidden or (by_wildcard and self._hides_any))):
            return None
        rules = self._scope.rules(table.schema, table.name)
        own = self._schemas.get(merged_topic(rules.topic)) if rules else None
        columns = [*(own.columns if own else ()), *self._in_documents.get((table.schema, table.name), ())]
        return {each.name for each in columns if each.type != _MASKED} if columns else None

    @property
    def _hides_any(self) -> bool:
        return any(entry.hidden or entry.columns for entry in self._scope.settings.tables)

    def _add_part(self, part: PartSettings, columns: Sequence[Column]) -> None:
        if part.table and not part.columns:
            self._in_documents[part.table] += columns
        for column in columns:
            if embed := part.embed.get(column.name):
                self._add_part(embed, (column.type.element or column.type).fields)


class InheritedExclusions:
    """What the tables captured before had hidden, for those that succeed them. `existing` holds today's oids."""

    def __init__(self, known: Iterable[SourceTable], existing: Collection[int]) -> None:
        self._existing = existing
        self._by_oid: dict[int, list[SourceTable]] = defaultdict(list)  # a renamed table is known under each name
        self._by_name: dict[tuple[str, str], list[SourceTable]] = defaultdict(list)
        self._roots: dict[int, list[SourceTable]] = defaultdict(list)
        self._hiding: list[SourceTable] = []
        self._shown_by_merge: dict[str, set[str]] = defaultdict(set)
        for table in (member for each in known if not each.outbox for member in each.members):
            self._by_oid[table.oid].append(table)
            self._by_name[table.schema, table.name].append(table)
            if is_member(table.topic):
                self._shown_by_merge[merged_topic(table.topic)] |= table.shown
            if table.hidden:
                self._hiding.append(table)
                for leaf in (*(table.leaves or ()), *table.detached):
                    self._roots[leaf].append(table)

    def previous(self, now: PgRelation) -> SourceTable | None:
        """How this same table was captured before, under its present name if it was."""

        def preference(table: SourceTable) -> tuple[bool, int]:
            return (table.schema, table.name) == (now.schema, now.name), sum(map(len, table.pins.values()))

        return max(self._by_oid.get(now.oid, ()), key=preference, default=None)

    def predecessors(self, now: PgRelation | SourceTable) -> list[SourceTable]:
        """Each way in which this table was captured before, and any table whose name it has just taken."""
        oid, namesakes = now.oid, self._by_name.get((now.schema, now.name), [])
        return [*self._by_oid.get(oid, ()), *(() if any(each.oid == oid for each in namesakes) else namesakes)]

    def pinned(self, pattern: TablePattern) -> set[str]:
        """The names in the settings that have meant a column of some table that the pattern matches."""
        tables = (table for name, known in self._by_name.items() if pattern.matches(*name) for table in known)
        return {name for table in tables for name in table.pins}

    def apply(self, table: SourceTable, by_wildcard: bool, last_shown: Collection[str] | None = None) -> SourceTable:
        """Hides in a table what its predecessors hid. Only listing a column in `columns` or `key` uncovers it again."""
        predecessors = self.predecessors(table)
        numbers: set[int] = set()
        leaves: set[int] = set()
        for earlier in self._by_oid.get(table.oid, ()):
            numbers.update(earlier.inherited)
            leaves.update(earlier.leaves or (), earlier.detached)
            if earlier.label != table.label:
                numbers.update(each.number for each in earlier.hidden)
        if last_shown is None and by_wildcard and table.rules.hidden:  # a new tenant may be the first with a column
            last_shown = self._shown_by_merge.get(merged_topic(table.topic))
        if last_shown is not None and not predecessors:
            numbers.update(each.number for each in table.attributes if each.name in table.shown.difference(last_shown))
        originals = self._originals(table) if by_wildcard and not predecessors else []
        for source in (*self._roots.get(table.oid, ()), *originals):
            shown = source.shown
            numbers.update(each.number for each in table.attributes if each.name not in shown)
        for earlier in predecessors:
            if earlier.oid != table.oid:  # a copy, or in another database: only names mean anything
                renamed = _hidden_under_other_names(earlier)
                numbers.update(each.number for each in table.attributes if each.name in renamed)
        lost: Pins = {name: [] for each in predecessors for name in each.pins if name in table.rules.hidden}

        wanted = {*table.rules.columns, *table.key, *table.masks}
        hidden = {each.name for each in table.attributes if each.number in numbers} - wanted
        table = replace(_without(table, hidden), pins=lost | table.pins, inherited=tuple(sorted(numbers)))
        detached = [oid for oid in leaves - (table.leaves or {}).keys() if oid in self._existing and table.hidden]
        return replace(table, detached=tuple(sorted(detached)))

    def _originals(self, table: SourceTable) -> list[SourceTable]:
        """The tables that it looks like a copy of, as a migration makes before a swap, and that hide what it shows."""
        names, shown = {each.name for each in table.attributes}, table.shown
        alike = (each for each in self._hiding if all(column.name in names for column in each.attributes))
        return [each for each in alike if any(column.name in shown for column in each.hidden)]


def _hidden_under_other_names(table: SourceTable) -> set[str]:
    """The hidden columns that the settings do not name, since they or their table were renamed."""
    numbers = {*table.inherited, *(number for name in table.rules.hidden for number in table.pins.get(name, ()))}
    return {each.name for each in table.hidden if each.number in numbers} - table.rules.hidden


def withhold(table: SourceTable, relation: PgRelation, predecessors: Sequence[SourceTable]) -> SourceTable:
    """Leaves out each column that is computed from a hidden one, or that came after the table was first captured."""
    if not table.has_secrets:
        return table
    # With no predecessor the table is new to us, and none of its columns came later.
    held = _came_later(table, predecessors) - _pinned(table, (*table.rules.hidden, *table.rules.columns))
    # A key that is replaced under its own name, as by a wider type, holds what the old one did.
    held -= {name for name in table.key if table.rules.key or any(name in each.key for each in predecessors)}
    table = _without(table, held)
    derived = _once_derived(table, predecessors) | derived_columns(table, relation)
    for name in table.key:
        if name in derived:
            problem = f"has the key column {quote(name)}, which is computed from the hidden {quote(derived[name][0])}."
            raise Ineligible(problem, f"Choose another key with `key:`. {_KEEP_APART}")
        if name in held:
            problem = f"has the new key column {quote(name)}, which is held back since the table hides others."
            raise Ineligible(problem, "To capture it, list it in `columns` or `key`.")
    return replace(_without(table, derived), held_back=tuple(sorted(held)), derived=derived)


def derived_columns(table: SourceTable, relation: PgRelation) -> dict[str, tuple[str, ...]]:
    """The columns that a table shows and that are generated from hidden ones, each with its sources."""
    # Where `columns` lists a generated column and merely omits its source, that is a choice.
    hidden = _pinned(table, table.rules.hidden) if table.rules.columns else {each.name for each in table.hidden}
    names, shown = {each.number: each.name for each in table.attributes}, table.shown
    sources = defaultdict(set)
    for result, source in relation.computed_from:
        if result in names and names[result] in shown and source in names and names[source] in hidden:
            sources[names[result]].add(names[source])
    return {name: tuple(sorted(each)) for name, each in sorted(sources.items())}


def withheld_columns(table: SourceTable) -> Iterator[tuple[SourceTable, Finding]]:
    """A warning for each column of a topic that is withheld, with the table that has it."""
    for member in table.members:
        for name, sources in member.derived.items():
            problem = f"{member.label} hides {quote(sources[0])}, so {quote(name)}, computed from it, is left out too."
            yield member, Finding(problem, f"List it in `exclude` or `mask`. {_KEEP_APART}", level="warning")
        for name in member.held_back:
            problem = f"{member.label} hides some columns, so its new column {quote(name)} is held back."
            yield member, Finding(problem, _LIST_IT, level="warning")
        for name in _inherited(member):
            problem = (
                f"{member.label} leaves out {quote(name)}, which was not captured before, from it or its source table."
            )
            yield member, Finding(problem, _LIST_IT, level="warning")


def change_could_leak(connection: PgConnection, table: SourceTable, sent: Sequence[str]) -> bool:
    """Whether DDL since the last scan could have put hidden values in a captured column. The WAL gives only names."""
    if not (table.hidden or table.has_secrets):
        return False
    found = describe_relations(connection, [table.oid])
    if not found:
        return table.has_secrets
    shown, hidden = table.shown, {each.number for each in table.hidden}
    if any(each.name in shown and each.number in hidden for each in found[0].attributes):
        return True
    return table.has_secrets and (_replaced(table, found[0], sent) or _is_recomputed(table, found[0]))


def select_could_leak(connection: PgConnection, table: SourceTable) -> bool:
    """Like `change_could_leak`, for a locked table whose columns have the numbers and names that we know."""
    shown = table.shown
    if not (table.has_secrets and any(each.generated and each.name in shown for each in table.attributes)):
        return False
    return any(_is_recomputed(table, now) for now in describe_relations(connection, [table.oid]))


def _replaced(table: SourceTable, now: PgRelation, sent: Sequence[str]) -> bool:
    """Whether a captured column's name may have meant a newer column when this was sent."""
    shown, names = table.shown, {each.number: each.name for each in now.attributes}
    numbers = {name: number for number, name in names.items()}
    known = [each for each in table.attributes if each.name in sent or not each.generated]
    return any(
        # Columns are added at the end, so an old one never moves further back.
        each.number not in names or numbers.get(each.name, each.number) != each.number or sent.index(each.name) > place
        for place, each in enumerate(known)
        if each.name in shown and each.name in sent
    )


def _is_recomputed(table: SourceTable, now: PgRelation) -> bool:
    """Whether a captured column has a new expression, or one that uses a hidden column, as release 0.1.0 allowed."""
    current, shown = {each.number: each.fingerprint for each in now.attributes}, table.shown
    captured = (each for each in table.attributes if each.name in shown)
    redefined = (not each.fingerprint.startswith(current.get(each.number, "")) for each in captured)
    return any(redefined) or bool(derived_columns(table, now))


def _inherited(table: SourceTable) -> list[str]:
    if not table.inherited or table.rules.columns:
        return []
    explained = {*table.selected, *table.held_back, *table.derived, *_pinned(table, table.rules.hidden)}
    return [each.name for each in table.attributes if each.name not in explained]


def _came_later(table: SourceTable, predecessors: Sequence[SourceTable]) -> set[str]:
    """Finds the columns that it, or the table whose name it took, lacked before or held back."""
    later: set[str] = set()
    for same in (True, False):
        group = [(each, _names_now(each, table)) for each in predecessors if (each.oid == table.oid) == same]
        if group:
            later |= {each.name for each in table.attributes}.difference(*(now.values() for _, now in group))
        for earlier, now in group:
            unlisted = earlier.held_back if same else (*earlier.held_back, *_hidden_under_other_names(earlier))
            later |= {now[name] for name in unlisted if name in now}
    return later


def _once_derived(table: SourceTable, predecessors: Sequence[SourceTable]) -> dict[str, tuple[str, ...]]:
    """DROP EXPRESSION keeps a column's values, and so does a copy of the table in which it is not generated."""
    shown, found = table.shown, {}
    plain = {each.name for each in table.attributes if not each.generated} & shown
    for earlier in predecessors:
        now = _names_now(earlier, table)
        for name, sources in earlier.derived.items():
            if now.get(name) in plain and not all(now.get(each) in shown for each in sources):
                found[now[name]] = tuple(now.get(each, each) for each in sources)
    return found


def _names_now(earlier: SourceTable, table: SourceTable) -> dict[str, str]:
    """The present name of each column that is left: by its number in the same table, and by its name in another."""
    if earlier.oid != table.oid:
        names = {each.name for each in table.attributes}
        return {each.name: each.name for each in earlier.attributes if each.name in names}
    by_number = {each.number: each.name for each in table.attributes}
    return {each.name: by_number[each.number] for each in earlier.attributes if each.number in by_number}


def _pinned(table: SourceTable, listed: Iterable[str]) -> set[str]:
    """The present names of the columns that these names in the settings mean."""
    hidden, pins = table.rules.hidden, table.pins
    numbers = {number for name in listed for number in pins.get(name, [])[0 if name in hidden else -1 :]}
    return {each.name for each in table.attributes if each.number in numbers}


def _without(table: SourceTable, columns: Iterable[str]) -> SourceTable:
    left_out = set(columns)
    return replace(table, selected=tuple(name for name in table.selected if name not in left_out))
