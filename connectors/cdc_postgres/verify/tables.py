"""Reads a topic's rows from its table or its merged tables: all for `cdc verify`, and a few for `cdc check`."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from operator import methodcaller
from typing import TypeVar, cast

import msgspec
from psycopg import pq

from cdc import RowSample, Schema, TransientError
from cdc.read_ahead import read_ahead
from cdc.retry import Backoff
from cdc_postgres.catalog.inventory import take_inventory
from cdc_postgres.catalog.tables import SourceTable, list_relations
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.connection import connect, connected, postgres_errors
from cdc_postgres.documents.nested import selects_of
from cdc_postgres.merged_rows import RowMerger, key_prefix, merged_schemas, split_key
from cdc_postgres.replication.watermarks import verifying
from cdc_postgres.rows import RowEncoders, Values
from cdc_postgres.scope import Scope, is_member, merged_topic
from cdc_postgres.selects import MAX_KEYS, Cursor, TableAltered, TableLocked, estimate_rows

T = TypeVar("T")
_Pages = Iterator[Mapping[bytes, bytes | None]]

LOCKED_SECONDS = 60


class RowConnections:
    """Opens connections with their type catalogs. Within `reused` it keeps them: one costs more than a small table."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._idle: list[TypeCatalog] = []
        self._users = 0

    @contextmanager
    def reused(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            with suppress(IndexError):
                while True:
                    self._idle.pop().connection.close()

    def take(self) -> TypeCatalog:
        try:
            return self._idle.pop()
        except IndexError:
            return TypeCatalog(connect(self.scope))

    def give_back(self, types: TypeCatalog) -> None:
        if self._users and types.connection.info.transaction_status == pq.TransactionStatus.IDLE:
            types.forget_user_types()
            self._idle.append(types)
        else:
            types.connection.close()


class TableRows:
    """Implements `cdc.Rows`, with the reader's own SELECTs."""

    def __init__(self, connections: RowConnections, table: SourceTable) -> None:
        self._label = table.label
        self._reads_ahead = not table.document  # whose query may be slow, and Ctrl-C cancels only this thread's
        self._reading = threading.Lock()
        self._is_closed = False
        types = connections.take()
        self._release = ExitStack()
        self._release.callback(connections.give_back, types)
        try:
            with postgres_errors():
                if table.document:
                    self._release.enter_context(verifying(types.connection, table.topic))
                self._selects = selects_of(table, RowEncoders(types, connections.scope.mask_keys))
        except BaseException:
            self.close()
            raise
        self.schema = self._selects.encoder.schema

    def estimate(self) -> int:
        return retry_while_locked(self._label, partial(self._selects.estimate, None))

    def scan(self) -> Iterator[Mapping[bytes, bytes | None]]:
        """A table of several pages is read ahead, so that Postgres works while the caller does."""
        page, cursor = self._page_after(None)
        if page:
            yield page
        if cursor is not None:
            rest = self._pages_after(cursor)
            with closing(read_ahead(rest) if self._reads_ahead else rest) as pages:
                yield from filter(None, pages)

    def scan_after(self, cursor: bytes, most: int) -> Iterator[tuple[Mapping[bytes, bytes | None], bytes]]:
        after = msgspec.msgpack.decode(cursor) if cursor else None
        while True:
            rows, after = retry_while_locked(self._label, partial(self._selects.after, after, None, most=most))
            yield self._page(rows), b"" if after is None else msgspec.msgpack.encode(after)
            if after is None:
                return

    def fetch(self, keys: Sequence[bytes]) -> Iterator[Mapping[bytes, bytes | None]]:
        waiting, done = list(dict.fromkeys(keys)), 0
        while done < len(waiting):
            found = retry_while_locked(self._label, partial(self._selects.by_keys, waiting[done : done + MAX_KEYS]))
            done += len(found)
            yield self._page(row for row in found.values() if row is not None)

    def close(self) -> None:
        """A page of an abandoned scan may be under way. It keeps the connection until it ends."""
        self._is_closed = True
        if self._reading.locked():
            threading.Thread(target=self._release_after_page, daemon=True).start()
        else:
            self._release.close()

    def _release_after_page(self) -> None:
        with self._reading:
            self._release.close()

    def _pages_after(self, cursor: Cursor) -> Generator[dict[bytes, bytes | None], None, None]:
        while cursor is not None:
            with self._reading:
                if self._is_closed:
                    raise TransientError(f"The scan of {self._label} was abandoned.")
                page, cursor = self._page_after(cursor)
            yield page

    def _page_after(self, cursor: Cursor) -> tuple[dict[bytes, bytes | None], Cursor]:
        chunk, cursor = retry_while_locked(self._label, partial(self._selects.chunk_after, cursor, None))
        if set(map(type, chunk.values())) == {bytes}:
            return cast(dict[bytes, bytes | None], chunk), cursor
        encode = self._selects.encoder.row_or_none
        page = {key: row if isinstance(row, bytes) or row is None else encode(row) for key, row in chunk.items()}
        return page, cursor

    def _page(self, rows: Iterable[Values]) -> dict[bytes, bytes | None]:
        encoder = self._selects.encoder
        return {encoder.key(values): encoder.row_or_none(values) for values in rows}


class MergedRows:
    """Implements `cdc.Rows` for a merged topic, with one table open at a time."""

    def __init__(self, connections: RowConnections, schema: Schema, members: Sequence[SourceTable]) -> None:
        self.schema = schema
        self._connections = connections
        self._members = {(each.schema, each.name): each for each in members}
        with ExitStack() as release:
            release.enter_context(connections.reused())
            self._types = connections.take()
            release.callback(connections.give_back, self._types)
            self._require_same_tables()
            self._release = release.pop_all()

    def estimate(self) -> int:
        with postgres_errors():
            return estimate_rows(self._types.connection, [oid for each in self._members.values() for oid in each.oids])

    def scan(self) -> _Pages:
        for table in self._members.values():
            yield from self._read(table, TableRows.scan)
        self._require_same_tables()

    def scan_after(self, cursor: bytes, most: int) -> Iterator[tuple[Mapping[bytes, bytes | None], bytes]]:
        """The cursor names a table and a place in it. An empty place is past its last row."""
        last, place = msgspec.msgpack.decode(cursor, type=tuple[tuple[str, str], bytes]) if cursor else (("", ""), b"")
        for name in sorted(each for each in self._members if each > last or (each == last and place)):
            with closing(TableRows(self._connections, self._members[name])) as rows:
                merger = RowMerger(key_prefix(*name), rows.schema, self.schema)
                for page, after in rows.scan_after(place if name == last else b"", most):
                    merged = {merger.key(key): row and merger.row(row) for key, row in page.items()}
                    yield merged, msgspec.msgpack.encode((name, after))
        self._require_same_tables()
        yield {}, b""

    def fetch(self, keys: Sequence[bytes]) -> _Pages:
        by_table: dict[tuple[str, str], list[bytes]] = defaultdict(list)
        for name, key in filter(None, map(split_key, keys)):
            by_table[name].append(key)
        if by_table.keys() - self._members.keys():
            self._require_same_tables()
        for name in by_table.keys() & self._members.keys():
            yield from self._read(self._members[name], methodcaller("fetch", by_table[name]))

    def close(self) -> None:
        self._release.close()

    def _read(self, table: SourceTable, pages_of: Callable[[TableRows], _Pages]) -> _Pages:
        with closing(TableRows(self._connections, table)) as rows:
            merger = RowMerger(key_prefix(table.schema, table.name), rows.schema, self.schema)
            for page in pages_of(rows):
                yield {merger.key(key): row and merger.row(row) for key, row in page.items()}

    def _require_same_tables(self) -> None:
        """The rows of a table that has joined since would be taken for extra."""
        scope = self._connections.scope
        with postgres_errors():
            listed = list_relations(self._types.connection)
        names = [(schema, name) for _, schema, name, plain in listed if plain or (schema, name) in scope.named]
        found = {
            name for name in names if (rules := scope.rules(*name)) and merged_topic(rules.topic) == self.schema.topic
        }
        if found != self._members.keys():
            raise TransientError(f"A table has joined or left {self.schema.topic}.")


def samples(scope: Scope, known: Iterable[SourceTable], topics: Collection[str], count: int) -> Iterator[RowSample]:
    """Reads by the file's settings and not the reader's, which may not hide a column yet. Skips a locked table."""
    with connected(scope) as connection:
        encoders = RowEncoders(TypeCatalog(connection), scope.mask_keys)
        tables = take_inventory(scope, encoders.types, known).tables
        merged, sampled = (
            merged_schemas({t: encoders.of(each).schema for t, each in tables.items() if is_member(t)}),
            set(),
        )
        for table in tables.values():
            if (topic := merged_topic(table.topic)) not in topics or topic in sampled or table.outbox:
                continue
            selects = selects_of(table, encoders)
            try:
                found = selects.first(count)
            except TableLocked:
                continue
            except TableAltered as obstacle:
                raise TransientError(f"Cannot read {table.label}: {obstacle}.") from None
            encoder = selects.encoder
            rows = {encoder.key(each): row for each in found if (row := encoder.row_or_none(each))}
            if topic not in merged:
                yield RowSample(encoder.schema, rows)
            elif rows:  # the first member that has any stands for all
                sampled.add(topic)
                merger = RowMerger(key_prefix(table.schema, table.name), encoder.schema, merged[topic])
                yield RowSample(merged[topic], {merger.key(key): merger.row(row) for key, row in rows.items()})


def retry_while_locked(label: str, read: Callable[[], T]) -> T:
    """Waits for a migration of this table to end."""
    backoff, deadline = Backoff(1), time.monotonic() + LOCKED_SECONDS
    while True:
        try:
            with postgres_errors():
                return read()
        except (TableLocked, TableAltered) as obstacle:
            if isinstance(obstacle, TableAltered) or time.monotonic() > deadline:
                raise TransientError(f"Cannot read {label}: {obstacle}.") from None
            time.sleep(backoff.after_failure())
