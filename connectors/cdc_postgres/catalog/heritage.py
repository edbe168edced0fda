"""Keeps columns hidden when their table comes under other settings: renamed, detached, or in a new database."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from cdc_postgres.catalog.table import Table


class Heritage:
    """Of the tables captured before. `existing` holds the oid of each table that the database has now."""

    def __init__(self, known: Iterable[Table], existing: Collection[int]) -> None:
        self._existing = existing
        self._by_oid: dict[int, list[Table]] = defaultdict(list)  # a renamed table is known under each name
        self._roots: dict[int, list[Table]] = defaultdict(list)
        for table in (member for each in known if not each.outbox for member in each.members):
            self._by_oid[table.oid].append(table)
            for leaf in (*(table.leaves or ()), *table.detached) if table.hidden else ():
                self._roots[leaf].append(table)

    def previous(self, oid: int, schema: str, name: str) -> Table | None:
        """How this same table was captured before, under its present name if it was."""

        def fitness(table: Table) -> tuple[bool, int]:
            return (table.schema, table.name) == (schema, name), sum(map(len, table.pins.values()))

        return max(self._by_oid.get(oid, ()), key=fitness, default=None)

    def pass_on(self, table: Table) -> Table:
        """Only listing a column in `columns` or `key` uncovers it again."""
        numbers: set[int] = set()
        leaves: set[int] = set()
        for earlier in self._by_oid.get(table.oid, ()):
            numbers.update(earlier.inherited)
            leaves.update(earlier.leaves or (), earlier.detached)
            if earlier.label != table.label:
                numbers.update(each.number for each in earlier.hidden)
        for root in self._roots.get(table.oid, ()):
            shown = root.shown
            numbers.update(each.number for each in table.attributes if each.name not in shown)
        for earlier in self._by_oid.get(0, ()):  # of another database, where only names mean anything
            renamed = {each.name for each in earlier.hidden if earlier.label == table.label}
            renamed -= {*table.rules.exclude, *table.rules.mask}
            numbers.update(each.number for each in table.attributes if each.name in renamed)

        wanted = {*table.rules.columns, *table.key, *table.masks}
        hidden = {each.name for each in table.attributes if each.number in numbers} - wanted
        table = replace(table, selected=tuple(name for name in table.selected if name not in hidden))
        detached = [oid for oid in leaves - (table.leaves or {}).keys() if oid in self._existing and table.hidden]
        return replace(table, inherited=tuple(sorted(numbers)), detached=tuple(sorted(detached)))
