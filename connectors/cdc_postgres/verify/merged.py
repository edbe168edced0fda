"""What `cdc verify` reads from Postgres for a merged topic: the rows of each of its tables."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from operator import methodcaller

import msgspec

from cdc import Schema, TransientError
from cdc_postgres.catalog.tables import SourceTable, list_relations
from cdc_postgres.connection import postgres_errors
from cdc_postgres.merged_rows import RowMerger, key_prefix, split_key
from cdc_postgres.scope import merged_topic
from cdc_postgres.selects import estimate_rows
from cdc_postgres.verify.tables import RowConnections, TableRows

_Pages = Iterator[Mapping[bytes, bytes | None]]


class MergedRows:
    """Implements `cdc.Rows`, with one table open at a time."""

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
