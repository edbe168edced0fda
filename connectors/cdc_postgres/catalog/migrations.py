"""Decides whether DDL has altered the values on a topic, and so calls for a refresh.

A new enum label, a wider type, a new column that is NULL in every row, and any DDL on a column that the topic does not
use alter none. Whatever the catalog cannot prove harmless is taken to have altered them.
"""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from cdc_postgres.catalog.tables import ColumnVersion, DocumentPart, SourceTable, TableColumn, describe_relations
from cdc_postgres.connection import PgConnection
from cdc_postgres.replication.pgoutput import RelationColumn
from cdc_postgres.values import EnumLabel

_TEXT, _VARCHAR = 25, 1043


class DdlTraces(Struct, frozen=True, omit_defaults=True):
    """The new columns and labels that were met in rows, while their table was still known as it was before.

    The catalog shows only where DDL has ended. So these rows are right only if the next scan finds the same.
    """

    count: int = 0  # grows with each addition, so that a scan can tell that one came after it
    columns: tuple[tuple[tuple[str, int], ...], ...] = ()  # each list of new columns that was emitted, with types
    withheld: bool = False  # some rows were emitted without their new columns
    labels: tuple[EnumLabel, ...] = ()

    def with_columns(self, new: Sequence[RelationColumn], emitted: bool) -> "DdlTraces":
        if not emitted:
            return replace(self, count=self.count + 1, withheld=True)
        columns = tuple((each.name, _printed_as(each.type_oid)) for each in new)
        return replace(self, count=self.count + 1, columns=tuple(dict.fromkeys((*self.columns, columns))))

    def with_label(self, label: EnumLabel) -> "DdlTraces":
        return replace(self, count=self.count + 1, labels=(*self.labels, label))

    def are_explained_by(self, new: SourceTable, old: SourceTable) -> bool:
        labels = {label for member in new.members for each in member.versions.values() for label in each.labels}
        added = _added(new, old)
        captured = tuple((each.name, _printed_as(each.type_oid)) for each in added if each.name in new.shown)
        if not labels.issuperset(self.labels) or (self.withheld and any(each.name in new.selected for each in added)):
            return False
        # If a column was added and dropped meanwhile, a later one may have taken its name.
        none_went = len(captured) == new.width - old.width
        return all(none_went and columns == captured[: len(columns)] for columns in self.columns)


def reads_differently(new: SourceTable, old: SourceTable) -> bool:
    """Whether rows that were emitted under `old` may now be wrong, with no change in the WAL to say so."""
    if not (new.document and old.document):
        return new.document != old.document or _has_other_values(new, old, new.selected, old.selected)
    known = {each.oid: each for each in old.members}
    if _without_new_columns(new.document, new, known).outline != old.document.outline:
        return True
    if _labels_in_sql(new) != _labels_in_sql(old):
        return True
    used, used_before = new.used_columns, old.used_columns
    return any(
        _has_other_values(now, was, used[now.oid], used_before[was.oid])
        or _collations(now, used_before[was.oid]) != _collations(was, used_before[was.oid])  # joins and filters
        or now.parts != was.parts  # any row of a partition can be in any document
        for now, was in zip(new.members, old.members, strict=True)
    )


def keeps_columns(
    connection: PgConnection, table: SourceTable, sent: Sequence[RelationColumn], names: Collection[str]
) -> bool:
    """Whether these names still mean the same columns among those that pgoutput sends, and print as they did."""
    types = {each.name: _printed_as(each.type_oid) for each in sent}
    known = [each for each in table.attributes if each.name in types or not each.generated]
    needed = [each for each in known if each.name in names]
    if not table.versions or any(types.get(each.name) != _printed_as(each.type_oid) for each in needed):
        return False
    if [each.name for each in known] == list(types)[: len(known)]:
        return True
    # Another column was dropped or renamed. A column whose row in the catalog is untouched has had its name all along.
    return any(
        now.edits != table.edits and all(_xmin(now.versions, each) == _xmin(table.versions, each) for each in needed)
        for now in describe_relations(connection, [table.oid])
    )


def _xmin(versions: Mapping[int, ColumnVersion], column: TableColumn) -> int | None:
    return version.xmin if (version := versions.get(column.number)) else None


def _has_other_values(new: SourceTable, old: SourceTable, used: Collection[str], used_before: Collection[str]) -> bool:
    # No sweep is enough for a child that has gone, since another table may have had one of its keys too.
    if (new.oid, new.membership, new.key) != (old.oid, old.membership, old.key) or not (
        old.children.items() <= new.children.items()
    ):
        return True
    # A rewrite alone is a VACUUM FULL or a TRUNCATE.
    rewritten = new.storage != old.storage or bool(new.changed_parts(old) & old.parts.keys())
    now = {each.number: each for each in new.attributes if each.name in used}
    for was in (each for each in old.attributes if each.name in used_before):
        column = now.pop(was.number, None)
        if column is None or not _is_same(column, new, was, old) or (rewritten and _may_be_converted(was, new, old)):
            return True
    # A child may have had a column of that name, with values of its own.
    if now and (rewritten or new.children):
        return True
    added = _added(new, old)
    return not all(each in added and not (each.generated or new.versions[n].defaulted) for n, each in now.items())


def _is_same(column: TableColumn, new: SourceTable, was: TableColumn, old: SourceTable) -> bool:
    """Sizes are left out, since Postgres rewrites the table unless every value stays as it is."""
    if column.name != was.name or new.masks.get(column.name) != old.masks.get(was.name):
        return False
    if not old.versions:
        return (column.type_oid, column.type_modifier, column.fingerprint) == (
            was.type_oid,
            was.type_modifier,
            was.fingerprint,
        )
    version, before = new.versions[column.number], old.versions[was.number]
    stayed_unique = any(now and now == then for now, then in zip(new.key_index, old.key_index, strict=True))
    return (
        _printed_as(column.type_oid) == _printed_as(was.type_oid)
        and version.structure == before.structure
        and set(before.labels) <= set(version.labels)
        and (stayed_unique or column.name not in new.key)
    )


def _may_be_converted(column: TableColumn, new: SourceTable, old: SourceTable) -> bool:
    """Whether ALTER TYPE may have touched it. With USING, that can change its values and leave its type."""
    if not old.versions:
        return new.edits != old.edits
    version, before = new.versions[column.number], old.versions[column.number]
    return version.xmin != before.xmin and not (version.default and version.default == before.default)


def _added(new: SourceTable, old: SourceTable) -> list[TableColumn]:
    known = {each.number for each in old.attributes}
    return [each for each in new.attributes if each.number not in known]


def _printed_as(type_oid: int) -> int:
    return _TEXT if type_oid == _VARCHAR else type_oid


def _without_new_columns(part: DocumentPart, table: SourceTable, known: Mapping[int, SourceTable]) -> DocumentPart:
    added = {each.name for each in _added(table, known.get(table.oid, table))}
    embeds = tuple(_without_new_columns(each, each.hops[-1].table, known) for each in part.embeds)
    return replace(part, columns=tuple(name for name in part.columns if name not in added), embeds=embeds)


def _labels_in_sql(table: SourceTable) -> set[EnumLabel]:
    """SQL can turn a label into any value, so the rows that were sent do not show which new ones it has met."""
    assert table.document
    uses = (use for part in table.document.parts() for sql in part.sql for use in sql.uses)
    read = {(use.oid, name) for use in uses for name in use.columns}
    columns = ((m, each) for m in table.members for each in m.attributes if (m.oid, each.name) in read)
    return {label for member, each in columns for label in member.versions[each.number].labels}


def _collations(table: SourceTable, names: Collection[str]) -> list[tuple[str, bool]]:
    return [(each.collation, each.inexact) for each in table.attributes if each.name in names]
