"""Reads the documents of a query: first their keys, from the tables that have those, and then each key's row.

A condition on the key reaches a grouped subquery only as a single value, so the query is usually run once for each key,
by LATERAL. Where no index serves that, it is run once and joined to the keys. Postgres's own estimates decide.
"""

import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial

import psycopg

from cdc_postgres.catalog.documents.routes import Route, routes_of
from cdc_postgres.catalog.tables import SourceTable
from cdc_postgres.documents.isolated_sql import IsolatedSql
from cdc_postgres.documents.joins import DocumentSql, JoinValues, key_column, keys_alias, literal_or_null
from cdc_postgres.documents.sql_runner import RowsFailed, SqlRunner
from cdc_postgres.rows import NULL_KEY, FailedRow, RowEncoders, Values
from cdc_postgres.selects import MAX_BYTES, MAX_KEYS, Cursor, TableAltered, TableSelects, copy_rows

PLAN_SECONDS = 10  # for which the choice between the two forms holds
JOIN_MARGIN = 4  # the estimate for each key takes no account of what earlier keys have brought into the cache

REPEATED_KEY = "The query returns several rows with this key. Add a column to `key`, or change the query."
NO_KEY = "The query returns a row whose key is NULL. Leave such rows out, or choose another `key`."


class KeysUnknown(TableAltered):
    """Only the whole query can list the keys, and it fails for some row."""


class QuerySelects(TableSelects):
    """The SELECTs of a document by `sql`, or by a view. Its `table` describes the query's result."""

    def __init__(self, table: SourceTable, encoders: RowEncoders) -> None:
        super().__init__(encoders.types.connection, table, encoders.of(table))
        document = table.document
        assert document and document.query
        self.key_encoder = encoders.of_key(table)
        self.routes = routes_of(table)
        self.runner = SqlRunner(self._connection, table)
        self._sql = DocumentSql(encoders.types)
        self._filter = self._sql.filter(document.where, {"t": table})
        self._rows = f"(\n{document.query.text}\n) t"
        by_name = {each.name: each for each in table.attributes}
        key, filtered = [by_name[name] for name in table.key], [by_name[each.column] for each in document.where]
        self._isolated = IsolatedSql(self.runner, encoders.types, table.members, document.query.text, key, filtered)
        self._limit = self._max_rows = min(self._max_rows, MAX_KEYS)
        sources = {(use.oid, use.key) for use in map(document.query.uses.__getitem__, document.query.key_sources)}
        self._roots = [each for each in self.routes.values() if not each.steps and (each.root.oid, each.key) in sources]
        has_paths = self._roots and all(each.key for each in self.routes.values())
        self._may_lack_keys = not has_paths or any(map(_is_nullable, self._roots))
        self._joins: dict[tuple[int, bool], tuple[bool, float]] = {}  # by the keys' magnitude and the form, until then

    def estimate(self, leaves: Sequence[int] | None) -> int:
        try:
            with self.runner.locked():
                return int(self.runner.plan(f"SELECT FROM {self._rows} WHERE {self._filter}")["Plan Rows"])
        except TableAltered:
            return 0

    def after(
        self, cursor: Cursor, leaf: int | None, among: str = "true", most: int = sys.maxsize
    ) -> tuple[list[Values], Cursor]:
        """A page may have no row, and yet not be the last."""
        limit = min(self._limit, most)
        with self.runner.locked():
            if self._roots:
                keys, is_last = self._keys_of([(each, "true") for each in self._roots], cursor, limit)
            else:
                keys, is_last = self._keys_of_query(cursor, limit)
            found = self._rows_of(keys) if keys else []
            rows = {self.encoder.key(row): row for row in found if row}
            if not is_last or len(found) < len(keys):
                return list(rows.values()), self.key_encoder.key_values(keys[len(found) - 1])
            nameless = self._row_without_key() if self._may_lack_keys else None
        return [*rows.values(), *([nameless] if nameless else [])], None

    def by_keys(self, keys: Sequence[bytes]) -> dict[bytes, Values | None]:
        keys = keys[:MAX_KEYS]
        parsed = {key: texts for key in keys if (texts := self.encoder.parse_key(key))}
        with self.runner.locked():
            rows = self._rows_of(list(parsed.values())) if parsed else []
            # By the row's own bytes: to Postgres 1.0 equals 1.00, but in a topic those are two keys.
            found: dict[bytes, Values | None] = {self.encoder.key(row): row for row in rows if row}
            if NULL_KEY in keys:
                found[NULL_KEY] = self._row_without_key()
        covered = keys.index(list(parsed)[len(rows)]) if len(rows) < len(parsed) else len(keys)
        return {key: found.get(key) for key in keys[:covered]}

    def keys(self, values: Mapping[int, Collection[JoinValues]], limit: int) -> dict[int, list[bytes] | None]:
        """By route, the keys that its values lead to, or None where they are more than `limit`."""
        with self.runner.locked():
            pages = {
                number: self._traced(self.routes[number], each, None, limit + 1) for number, each in values.items()
            }
        return {number: keys if cursor is None else None for number, (keys, cursor) in pages.items()}

    def keys_after(
        self, route: int, values: Collection[JoinValues], cursor: Cursor, limit: int
    ) -> tuple[list[bytes], Cursor]:
        """The next keys that a route's values lead to, and the cursor past them."""
        with self.runner.locked():
            return self._traced(self.routes[route], values, cursor, limit)

    def try_queries(self) -> None:
        """Raises `TableAltered`, with Postgres's reason, for a key or a route that it cannot compare by."""
        self.keys({number: [] for number, route in self.routes.items() if route.key}, 1)
        with self.runner.locked():
            self.runner.plan(f"SELECT FROM {self._rows} WHERE {self._filter} ORDER BY {self._order}")

    def lookups(self) -> Iterator[str]:
        """The statement that runs the query for some keys, with none to be found."""
        yield self._lookup(self._rows, [[None] * len(self._key)] * 2, joined=False)

    def _traced(
        self, route: Route, values: Collection[JoinValues], cursor: Cursor, limit: int
    ) -> tuple[list[bytes], Cursor]:
        if not route.steps:
            return self._own_keys(route, values, cursor, limit)
        among = self._sql.reaching(route, values)
        rows, is_last = self._keys_of([(route, among)], cursor, limit)
        keys = list(map(self.key_encoder.key, rows))
        if cursor is None and _is_nullable(route):
            nameless = f"SELECT 1 FROM {self._root_keys(route, among)} WHERE NOT {self._has_key} LIMIT 1"
            keys += [NULL_KEY] if copy_rows(self._connection, nameless, MAX_BYTES)[0] else []
        return keys, None if is_last else self.key_encoder.key_values(rows[-1])

    def _own_keys(
        self, route: Route, values: Collection[JoinValues], cursor: Cursor, limit: int
    ) -> tuple[list[bytes], Cursor]:
        """The keys of a root's changed rows, which may be gone. No values at all stand for a row with a NULL."""
        waiting = sorted(list(each) for each in values if each and (cursor is None or list(each) > cursor))
        changed = self._sql.changed_roots(route, waiting[:limit])
        query = f"SELECT {self._sql.key_of(route, self._table)} FROM {changed} t"
        rows, whole = copy_rows(self._connection, query, MAX_BYTES)
        if not whole:
            return self._own_keys(route, values, cursor, max(1, len(rows) // 2))
        keys = [*map(self.key_encoder.key, rows), *([NULL_KEY] if cursor is None and not all(values) else [])]
        return keys, waiting[limit - 1] if len(waiting) > limit else None

    @property
    def _has_key(self) -> str:
        return "(" + " AND ".join(f"{column} IS NOT NULL" for column in self._key) + ")"

    def _root_keys(self, route: Route, among: str) -> str:
        return f"(SELECT {self._sql.key_of(route, self._table)} FROM {route.root.sql_rows} t WHERE {among}) t"

    def _page(self, source: str, condition: str, cursor: Cursor, limit: int, as_row: bool = True) -> str:
        where = f"{condition} AND {self._has_key} AND {self._beyond(cursor, as_row) if cursor else 'true'}"
        return f"SELECT DISTINCT {self._order} FROM {source} WHERE {where} ORDER BY {self._order} LIMIT {limit}"

    def _keys_of(self, roots: Sequence[tuple[Route, str]], cursor: Cursor, limit: int) -> tuple[list[Values], bool]:
        """The next keys of the rows of some roots that meet a condition, and whether those are the last."""
        # No index serves a comparison of rows that starts with a constant.
        pages = [
            self._page(self._root_keys(route, among), "true", cursor, limit, all(term.columns for term in route.key))
            for route, among in roots
        ]
        union = " UNION ALL ".join(f"({page})" for page in pages)
        query = pages[0] if len(pages) == 1 else self._page(f"({union}) t", "true", None, limit)
        rows, whole = copy_rows(self._connection, query, MAX_BYTES)
        return rows, whole and len(rows) < limit

    def _keys_of_query(self, cursor: Cursor, limit: int) -> tuple[list[Values], bool]:
        try:
            rows, whole = self._keys_only(lambda source: self._page(source, self._filter, cursor, limit))
        except RowsFailed as failure:
            raise KeysUnknown(f"Postgres cannot list its keys, nor say which row is at fault. {failure}") from None
        return rows, whole and len(rows) < limit

    def _keys_only(self, query_of: Callable[[str], str]) -> tuple[list[Values], bool]:
        """Runs a query that needs no values but keys. Postgres leaves most others out by itself."""
        try:
            return self.runner.rows(query_of(self._rows), MAX_BYTES)
        except RowsFailed:
            return self.runner.rows(query_of(f"{self._isolated.rows([])} t"), MAX_BYTES)

    def _rows_of(self, keys: Sequence[Values]) -> list[Values | None]:
        """The row of each of the first keys, or None where it has none."""
        found: list[Values | None] = []
        for key, outcome in zip(keys, self.runner.rows_of_each(self._cheaper_lookup, keys, MAX_BYTES), strict=False):
            if isinstance(outcome, str):
                found.append(self._failed(key, outcome) if self._is_readable(key) else None)
            else:
                found.append(self._failed(key, REPEATED_KEY) if outcome[1:] else next(iter(outcome), None))
        return found

    def _row_without_key(self) -> Values | None:
        condition = f"NOT {self._has_key} AND {self._filter}"
        try:
            rows, _ = self._keys_only(lambda source: f"SELECT 1 FROM {source} WHERE {condition} LIMIT 1")
        except RowsFailed:  # for some row that has a key, and its own dead letter
            return None
        return self._failed([None] * len(self._key), NO_KEY) if rows else None

    def _failed(self, key: Values, reason: str) -> Values:
        values = dict(zip(self.encoder.key_names, key, strict=True))
        return FailedRow([values.get(name) for name in self.encoder.names], reason)

    def _is_readable(self, key: Values) -> bool:
        """No row has a key that Postgres cannot read, such as an enum's former label."""
        try:
            self._connection.execute(f"SELECT {self._key_literals(key)}".encode(), prepare=False)
        except psycopg.DataError:
            self._connection.execute("ROLLBACK TO locked")
            return False
        return True

    def _cheaper_lookup(self, keys: Sequence[Values], isolated: bool) -> str:
        lookup = partial(self._lookup, f"{self._isolated.rows(keys)} t" if isolated else self._rows, keys)
        if len(keys) == 1:  # so that the failure of another key's row is not this one's
            return lookup(False)
        joined, until = self._joins.get(kind := (len(keys).bit_length(), isolated), (False, 0))
        if time.monotonic() > until:
            try:
                each, once = (self.runner.plan(lookup(form))["Total Cost"] for form in (False, True))
            except psycopg.DataError:  # running it finds the key
                self._connection.execute("ROLLBACK TO locked")
            else:
                self._joins[kind] = (joined := JOIN_MARGIN * once < each), time.monotonic() + PLAN_SECONDS
        return lookup(joined)

    def _lookup(self, source: str, keys: Sequence[Values], joined: bool) -> str:
        listed = ", ".join(f"({number}, {self._key_literals(key)})" for number, key in enumerate(keys))
        equal = (f"{column} {self._operators[n].equal} {key_column(n + 1)}" for n, column in enumerate(self._key))
        rows = f"SELECT {self._columns} FROM {source} WHERE {' AND '.join(equal)} AND {self._filter}"
        barrier = "" if joined else " OFFSET 0"  # which keeps the planner from making it a join
        wanted = f"(VALUES {listed}) {keys_alias(1 + len(self._key))}"
        return f"SELECT {key_column(0)}, t.* FROM {wanted}, LATERAL ({rows}{barrier}) t ORDER BY 1"

    def _key_literals(self, key: Values) -> str:
        return ", ".join(self._typed(index, literal_or_null(text)) for index, text in enumerate(key))

    def _typed(self, index: int, value: str) -> str:
        return f"{value}::{self.encoder.key_types[index].name}"


def _is_nullable(route: Route) -> bool:
    names = {column for term in route.key for column in term.columns}
    return not all(each.not_null for each in route.root.attributes if each.name in names)
