"""Reads a topic's rows for `cdc verify`, with the reader's own SELECTs and outside any reader."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

from cdc import TransientError
from cdc.backoff import Backoff
from cdc_postgres.catalog.table import Table
from cdc_postgres.connection import connect, postgres_errors
from cdc_postgres.documents.selects import selects_of
from cdc_postgres.reading.formats import Formats
from cdc_postgres.reading.queries import Altered, Locked
from cdc_postgres.reading.selects import MAX_KEYS
from cdc_postgres.scope import Scope
from cdc_postgres.values.rows import Unsendable, Values
from cdc_postgres.values.types import Types

T = TypeVar("T")

LOCKED_SECONDS = 60


class TableRows:
    """Implements `cdc.Rows`."""

    def __init__(self, scope: Scope, table: Table) -> None:
        self._label = table.label
        self._connection = connect(scope)
        try:
            with postgres_errors():
                formats = Formats(Types(self._connection), scope.mask_keys)
                self._format = formats.of(table)
                self._selects = selects_of(self._connection, table, formats)
        except BaseException:
            self.close()
            raise
        self.schema = self._format.schema

    def estimate(self) -> int:
        return patiently(self._label, partial(self._selects.estimate, None))

    def scan(self) -> Iterator[Mapping[bytes, bytes | None]]:
        cursor = None
        while True:
            rows, cursor = patiently(self._label, partial(self._selects.after, cursor, None))
            if rows:
                yield self._page(rows)
            if cursor is None:
                return

    def fetch(self, keys: Sequence[bytes]) -> Iterator[Mapping[bytes, bytes | None]]:
        waiting, done = list(dict.fromkeys(keys)), 0
        while done < len(waiting):
            found = patiently(self._label, partial(self._selects.by_keys, waiting[done : done + MAX_KEYS]))
            done += len(found)
            yield self._page(row for row in found.values() if row is not None)

    def close(self) -> None:
        self._connection.close()

    def _page(self, rows: Iterable[Values]) -> dict[bytes, bytes | None]:
        page: dict[bytes, bytes | None] = {}
        for values in rows:
            try:
                row = self._format.row(values)
            except Unsendable:
                row = None
            page[self._format.key(values)] = row
        return page


def patiently(label: str, read: Callable[[], T]) -> T:
    """Waits for a migration of this table to end."""
    backoff, deadline = Backoff(1), time.monotonic() + LOCKED_SECONDS
    while True:
        try:
            with postgres_errors():
                return read()
        except (Locked, Altered) as obstacle:
            if isinstance(obstacle, Altered) or time.monotonic() > deadline:
                raise TransientError(f"Cannot read {label}: {obstacle}.") from None
            time.sleep(backoff.after_failure())
