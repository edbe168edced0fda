"""Whether a contestant delivered every row, judged by Postgres and with none of the product's code."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from benchmarks.bench.outcomes import ContestantFailed
from tests.support.rig import Rig

Row = Mapping[str, Any]

# The contestants spell times, decimals and booleans differently, so those are not compared.
_COMPARED = """
    SELECT attname, atttypid = 'jsonb'::regtype FROM pg_attribute
     WHERE attrelid = %s::regclass AND attnum > 0 AND atttypid = ANY ('{int4,int8,text,jsonb}'::regtype[])
"""


class Expected:
    """A digest of each row of a table or view."""

    def __init__(self, rig: Rig, relation: str, key: str) -> None:
        self._relation, self._key = relation, key
        columns = dict(rig.sql(_COMPARED, [relation]))
        self._plain = [name for name, is_json in columns.items() if not is_json]
        self._json = [name for name, is_json in columns.items() if is_json]
        query = f"COPY (SELECT {', '.join(columns)} FROM {relation}) TO STDOUT"
        with rig.connect() as connection, connection.cursor().copy(query) as copy:
            self._digests = self.digests(dict(zip(columns, row, strict=True)) for row in copy.rows())

    def digests(self, rows: Iterable[Row]) -> dict[int, int]:
        """Of each key's last row."""
        return {int(row[self._key]): self._digest(row) for row in rows}

    def require(self, delivered: Mapping[int, int]) -> None:
        if delivered != self._digests:
            missing = len(self._digests.keys() - delivered.keys())
            wrong = sum(self._digests.get(key) != digest for key, digest in delivered.items())
            raise ContestantFailed(
                f"Of {len(self._digests)} rows of {self._relation}, {missing} are missing and {wrong} are wrong."
            )

    def require_rows(self, rows: Iterable[Row]) -> None:
        self.require(self.digests(rows))

    def _digest(self, row: Row) -> int:
        return hash((*[str(row.get(name)) for name in self._plain], *[_canonical(row.get(n)) for n in self._json]))


def _canonical(value: object) -> bytes:
    """Debezium sends JSON as a string."""
    return msgspec.json.encode(msgspec.json.decode(value) if isinstance(value, str) else value, order="sorted")
