"""Traces a change to the documents that it can touch: from its row to join values, and from those to keys."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from cdc_postgres.catalog.documents.routes import ROOT, Route, routes_of
from cdc_postgres.catalog.tables import SourceTable, columns_digest
from cdc_postgres.documents.joins import JoinValues
from cdc_postgres.documents.nested import DocumentSelects
from cdc_postgres.documents.queries import QuerySelects
from cdc_postgres.reader.tables import CapturedTable
from cdc_postgres.replication.pgoutput import UNCHANGED_TOAST, RelationColumn, RowChange
from cdc_postgres.selects import Cursor


class Untraced(Enum):
    """Why a change has no join values."""

    CANNOT_TELL = auto()  # its table is not as we know it, or did not log enough. The topic is refreshed.
    ALL_DOCUMENTS = auto()  # no path leads from its table to a key. Every document is read again.


@dataclass(frozen=True, eq=False)
class TableUse:
    """One use of a table in a document, with one route from there to the key."""

    captured: CapturedTable  # the document's
    path: int  # the route's number
    table: SourceTable
    leads: tuple[str, ...]  # the columns whose values lead to its documents
    watched: frozenset[str]  # the columns whose change can change a document
    route: Route

    @property
    def holds_key(self) -> bool:
        """Whether its join values are a document's key, which `own_key` then gives with no query."""
        return self.path == ROOT

    def own_key(self, values: JoinValues) -> bytes:
        return _selects(self.captured).key_encoder.key(values)

    def logs_enough(self, sent: Sequence[RelationColumn]) -> bool:
        return not self.route.needs_old or set(self.leads) <= {column.name for column in sent if column.in_identity}


class ChangeTracer:
    """Traces the changes of one use of a table, by the columns that pgoutput now sends for it."""

    def __init__(self, use: TableUse, oid: int, sent: Sequence[RelationColumn]) -> None:
        at = {column.name: index for index, column in enumerate(sent)}
        known = [(a.name, a.type_oid) for a in use.table.attributes if a.name in at or not a.generated]
        child = use.table.children.get(oid)
        same = child.columns == columns_digest(sent) if child else known == [(c.name, c.type_oid) for c in sent]
        kept = same or (not child and use.captured.keeps_columns(use.table, sent, {*use.watched, *use.leads}))
        self._as_known = kept and set(use.leads) <= at.keys()
        self._logs_enough = use.logs_enough(sent)
        self._has_path = bool(use.route.key)
        self._is_query_root = not (use.route.steps or use.holds_key)
        self._leads = [at.get(name, 0) for name in use.leads]
        # A column that we do not know yet may be in the document.
        comparable = same and use.watched <= at.keys() and (not use.table.partitioned or use.table.logs_old_rows)
        self._watched = [at[name] for name in use.watched] if comparable else None

    def values(self, change: RowChange) -> set[tuple[bytes, ...]] | Untraced:
        """The values that lead to the documents of the old row and of the new."""
        old, new = change.old, change.new
        if not self._as_known or not (self._logs_enough or change.is_insert):
            return Untraced.CANNOT_TELL
        if old and new and change.old_is_whole and self._watched and all(old[at] == new[at] for at in self._watched):
            return set()  # nothing changed that a document shows
        if not self._has_path:
            return Untraced.ALL_DOCUMENTS
        found = [[row[at] for at in self._leads] for row in (old, new) if row]
        if any(UNCHANGED_TOAST in each for each in found):
            return Untraced.CANNOT_TELL
        # NULL joins nothing. In a root it makes a row with no key, which no values stand for.
        nameless: set[tuple[bytes, ...]] = (
            {()} if self._is_query_root and any(None in each for each in found) else set()
        )
        return nameless | {tuple(value or b"" for value in each) for each in found if None not in each}


def table_uses(captured: CapturedTable) -> Iterator[TableUse]:
    if captured.table.document and captured.state.is_live:
        for number, route in routes_of(captured.table).items():
            yield TableUse(captured, number, route.table, route.leads, route.watched, route)


def find_keys(
    captured: CapturedTable, values: Mapping[int, Collection[JoinValues]], limit: int
) -> dict[int, list[bytes] | None]:
    """By path, the keys that its join values lead to, or None where they are more than `limit`."""
    return _selects(captured).keys(values, limit)


def page_of_keys(
    captured: CapturedTable, path: int, values: Collection[JoinValues], cursor: Cursor, limit: int
) -> tuple[list[bytes], Cursor]:
    """The next keys that join values lead to, in a fixed order, and the cursor past them. That is None at the end."""
    return _selects(captured).keys_after(path, values, cursor, limit)


def is_worth_retrying(captured: CapturedTable) -> bool:
    """Whether a key may have failed for another's row. One that timed out would hold up all tables again."""
    document = captured.table.document
    return bool(document and any(part.sql for part in document.parts()) and not _selects(captured).runner.has_timed_out)


def _selects(captured: CapturedTable) -> DocumentSelects | QuerySelects:
    assert isinstance(captured.selects, DocumentSelects | QuerySelects)
    return captured.selects
