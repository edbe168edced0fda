"""Runs a document's own SQL: read-only, under the role's search path, and so that a row that fails does so alone."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import psycopg
from psycopg import errors

from cdc_postgres.catalog.documents.analysis import fingerprints_of, set_search_path, unlisted_table
from cdc_postgres.catalog.tables import SourceTable
from cdc_postgres.catalog.types import FIRST_USER_OID
from cdc_postgres.connection import PgConnection, reason
from cdc_postgres.identifiers import display
from cdc_postgres.rows import Values, size_of, split_line
from cdc_postgres.selects import TableAltered, copy_as, locked

T = TypeVar("T")

MAX_AT_ONCE = 2000  # keys in one statement
SEARCH_SECONDS = 0.2  # for the rows that fail among them, while other tables' changes wait

# A partition or child that is new since the last scan counts as its parent does. Extensions' tables are left out.
_UNLISTED = f"""
    SELECT nspname, relname FROM pg_locks JOIN pg_class c ON c.oid = relation
      JOIN pg_namespace n ON n.oid = relnamespace
     WHERE pid = pg_backend_pid() AND locktype = 'relation' AND relkind IN ('r', 'p', 'm', 'f', 'S')
       AND c.oid >= {FIRST_USER_OID} AND NOT ARRAY[c.oid, pg_partition_root(c.oid)::oid] && %(known)s::oid[]
       AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid AND inhparent = ANY(%(known)s::oid[]))
       AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_class'::regclass, c.oid, 'e'))
     ORDER BY 1, 2 LIMIT 1
"""
# The classes of errors that a row's values can cause: too many rows in a subquery, bad data, a domain's check, a write,
# what a function raises, and a value past a limit.
_OF_A_ROW = ("21", "22", "23", "25", "2F", "38", "39", "54", "P0")
# These are the server's trouble, even within a function.
_OF_THE_SERVER = ("08", "40", "53", "55", "57", "58")

WRITES = "A function of its SQL tried to write. Documents are read again at any time, so their SQL must only read."

Outcome = list[Values] | str  # a key's rows, or why it has none that can be sent
QueryOfKeys = Callable[[Sequence[Values], bool], str]  # in its usual form, or else in the one for after a failure
_Query = Callable[[Sequence[Values]], str]


class RowsFailed(Exception):
    """The SQL gave none of the rows that were asked for. The message is for a dead letter."""


class _SomeRowFailed(RowsFailed):
    """Postgres raised an error that a row's values can cause."""


class _UnlistedTable(RowsFailed):
    """It read a table that nothing follows, so none of its rows can be trusted."""


class SqlRunner:
    """Opens the transactions in which one topic's documents are read, and runs their SQL within those."""

    def __init__(self, connection: PgConnection, table: SourceTable) -> None:
        assert table.document
        analysed = [each for part in table.document.parts() for each in part.sql]
        self._connection = connection
        self._members = table.members
        self._oids = table.oids
        self._views = list(dict.fromkeys(view for each in analysed for view in each.views))
        self._fingerprints = tuple(sorted({name for each in analysed for name in each.fingerprints}))
        self.search_path = analysed[0].search_path if analysed else ()
        search_path = set_search_path(self.search_path)
        # The planner prices a subquery as if it ran once, on a cold disk, and would scan a small table for each key.
        self._settings = f"{search_path}; SET LOCAL transaction_read_only = on; SET LOCAL random_page_cost = 1.1"
        self._calls_own_functions = any(each.calls_own_functions for each in analysed)
        self._has_run = False
        self._most = MAX_AT_ONCE
        self._searched = 0  # keys to try together, if the last search ran out of time
        self.has_timed_out = False  # for a single key
        self.unlisted: str | None = None  # a table that it has read, and that is not among its members

    @property
    def is_searching(self) -> bool:
        """Whether the last search for rows that fail ran out of time."""
        return bool(self._searched)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A view that was replaced since the last scan could bring other columns, or hidden ones."""
        with locked(self._connection, self._members, views=self._views):
            if self._fingerprints and fingerprints_of(self._connection, self._fingerprints) != self._fingerprints:
                raise TableAltered("a view, function or table of its SQL has changed")
            yield

    def rows(self, query: str, max_bytes: int, by_index: bool = False) -> tuple[list[Values], bool]:
        """Within `locked`: like `copy_rows`. Raises `RowsFailed`."""
        return self.rows_as(split_line, query, max_bytes, by_index)

    def rows_as(
        self, parse: Callable[[Any], T], query: str, max_bytes: int, by_index: bool = False
    ) -> tuple[list[T], bool]:
        connection = self._connection
        self._enter(by_index)
        try:
            rows, whole = copy_as(parse, connection, query, max_bytes)
        except psycopg.Error as error:
            if not _is_of_a_row(error):
                raise
            connection.execute("ROLLBACK TO locked")
            if isinstance(error, errors.ReadOnlySqlTransaction):
                raise _SomeRowFailed(WRITES) from None
            raise _SomeRowFailed(f"Its SQL failed: {reason(error)}. Correct the row, or the SQL.") from None
        if not whole and self._calls_own_functions:  # the locks went with the query that was cut short
            return self.rows_as(parse, f"SELECT * FROM ({query}) t LIMIT {len(rows)}", sys.maxsize, by_index)[0], False
        unlisted = self._unlisted_table() if whole else None
        connection.execute("ROLLBACK TO locked")  # which also undoes whatever a function has set
        if unlisted:
            raise _UnlistedTable(" ".join(unlisted_table(unlisted, "Its SQL")))
        return rows, whole

    def rows_of_each(self, query_of: QueryOfKeys, keys: Sequence[Values], max_bytes: int) -> list[Outcome]:
        """Within `locked`: the outcome for each of the first keys, and for one at least.

        The query's rows start with their key's number, and are in that order.
        """
        keys = keys[: self._most]
        try:
            if not self._searched:
                with suppress(_SomeRowFailed):
                    return self._outcomes(lambda some: query_of(some, False), keys, max_bytes)
            return self._search(lambda some: query_of(some, True), keys, max_bytes)
        except _UnlistedTable as failure:
            return [str(failure)] * len(keys)

    def _search(self, query_of: _Query, keys: Sequence[Values], max_bytes: int) -> list[Outcome]:
        """Tries half as many keys after each failure, and twice as many after each success."""
        found: list[Outcome] = []
        size, self._searched = self._searched or max(1, len(keys) // 2), 0
        deadline = time.monotonic() + SEARCH_SECONDS
        while len(found) < len(keys) and max_bytes > 0:
            if found and time.monotonic() > deadline:
                self._searched = size
                break
            some = keys[len(found) : len(found) + size]
            try:
                outcomes = self._outcomes(query_of, some, max_bytes)
                size = min(2 * size, MAX_AT_ONCE)
            except _SomeRowFailed:
                size = max(1, len(some) // 2)
                outcomes = [] if len(some) > 1 else self._outcome_by_index(query_of, some, max_bytes)
            found += outcomes
            max_bytes -= sum(size_of(row) for each in outcomes if isinstance(each, list) for row in each)
        return found

    def _outcome_by_index(self, query_of: _Query, key: Sequence[Values], max_bytes: int) -> list[Outcome]:
        """A scan of a small table may have met another key's bad row."""
        try:
            return self._outcomes(query_of, key, max_bytes, by_index=True)
        except _SomeRowFailed as failure:
            return [str(failure)]

    def _outcomes(
        self, query_of: _Query, keys: Sequence[Values], max_bytes: int, by_index: bool = False
    ) -> list[Outcome]:
        try:
            rows, whole = self.rows(query_of(keys), max_bytes, by_index)
        except errors.QueryCanceled as error:
            self._most = max(1, len(keys) // 8)
            if len(keys) > 1:
                raise
            self._connection.execute("ROLLBACK TO locked")
            self.has_timed_out = True
            return [f"Its SQL did not finish: {reason(error)}. `cdc check` lists the indexes that it needs."]
        self._most = min(MAX_AT_ONCE, self._most + self._most // 4 + 1)
        by_number: dict[int, list[Values]] = defaultdict(list)
        for number, *row in rows:
            by_number[int(number or 0)].append(row)
        if whole:
            return [by_number[number] for number in range(len(keys))]
        if len(keys) == 1:
            return [by_number[0] * 2]  # it has more rows than were read, and so more than one
        last = max(by_number)  # whose rows may not all have been read
        self._most = max(1, last)
        return [by_number[number] for number in range(last)] or self._outcomes(query_of, keys[:1], max_bytes)

    def plan(self, query: str, by_index: bool = False) -> dict[str, Any]:
        """Within `locked`: the top node of a query's plan."""
        self._enter(by_index)
        [plan] = self._connection.one_row(f"EXPLAIN (FORMAT JSON) {query}")[0]
        self._connection.execute("ROLLBACK TO locked")
        return dict(plan["Plan"])

    def _enter(self, by_index: bool) -> None:
        """With `by_index`, Postgres plans as if every table were large."""
        avoided = (f"SET LOCAL enable_{name} = off" for name in ("seqscan", "hashjoin", "mergejoin") if by_index)
        self._connection.execute("; ".join([self._settings, *avoided]).encode())

    def _unlisted_table(self) -> str | None:
        """The locks that a statement holds name each table that it read, also within functions."""
        if self._has_run and not (self._calls_own_functions or self.unlisted):  # asking holds up the server's locking
            return None
        self._has_run = True
        self._connection.execute(set_search_path(()).encode())
        if found := self._connection.execute(_UNLISTED, {"known": self._oids}).fetchone():
            self.unlisted = display(*found)
        return self.unlisted if found else None


def _is_of_a_row(error: psycopg.Error) -> bool:
    state = error.sqlstate or ""
    return state.startswith(_OF_A_ROW) or bool(state and error.diag.context and not state.startswith(_OF_THE_SERVER))
