"""Bounded caches that let the reader skip work whose result it knows. Losing an entry only costs that work.

They last for one session. So whatever an aborted Kafka transaction taught them is thrown away with it.
"""

import secrets
from collections.abc import Collection, Sequence
from hashlib import blake2b

import msgspec

from cdc_postgres.catalog.tables import SourceTable
from cdc_postgres.replication.pgoutput import UNCHANGED_TOAST, RelationColumn, RowChange
from cdc_postgres.rows import AmbiguousRow, Values

DOCUMENT_CACHE_BYTES = 32 << 20
ROW_CACHE_BYTES = 8 << 20
_ENTRY_BYTES = 140  # what Python keeps beside a key's own bytes
_DIGEST_BYTES = 16

_pack = msgspec.msgpack.Encoder().encode


class BoundedCache:
    """Keeps the entries that were written last. When it is full, it drops the older half."""

    def __init__(self, max_bytes: int) -> None:
        self._half = max_bytes // 2
        self._bytes = 0
        self._newer: dict[bytes, bytes] = {}
        self._older: dict[bytes, bytes] = {}

    def get(self, key: bytes) -> bytes | None:
        return self._newer.get(key) or self._older.get(key)

    def put(self, key: bytes, value: bytes) -> None:
        if key not in self._newer:
            if self._bytes >= self._half:
                self._older, self._newer, self._bytes = self._newer, {}, 0
            self._bytes += len(key) + _ENTRY_BYTES
        self._newer[key] = value


class DocumentDigests:
    """What one topic last got for each key, and at which of the reader's numbered snapshots that was read."""

    def __init__(self, cache: BoundedCache) -> None:
        self._cache = cache
        self._prefix = _new_prefix()

    def record(self, key: bytes, document: bytes | Values | None, snapshot: int = 0) -> bool:
        """Call it for all that the topic gets, also for a delete. True if the topic has just that already."""
        text = document if isinstance(document, bytes) else _pack([isinstance(document, AmbiguousRow), document])
        digest, key = blake2b(text, digest_size=_DIGEST_BYTES).digest(), self._prefix + key
        entry = self._cache.get(key)
        self._cache.put(key, digest + snapshot.to_bytes(8))
        return entry is not None and entry.startswith(digest)

    def was_read_at(self, key: bytes, snapshot: int) -> bool:
        """Whether what the topic has for this key was read at this snapshot, or at a later one."""
        entry = self._cache.get(self._prefix + key)
        return entry is not None and int.from_bytes(entry[_DIGEST_BYTES:]) >= snapshot


class RowDigests:
    """Finds updates that left the watched columns alone, where Postgres does not log the old row to compare with.

    A row's digest comes from its last change. One from a SELECT could be ahead of the slot, and hide a change.
    """

    def __init__(self, cache: BoundedCache, watched: Collection[str], sent: Sequence[RelationColumn]) -> None:
        self._cache = cache
        self._prefix = _new_prefix()
        self._identity = [at for at, column in enumerate(sent) if column.in_identity]
        self._watched = [at for at, column in enumerate(sent) if column.name in watched]

    @staticmethod
    def can_serve(table: SourceTable, watched: Collection[str], sent: Sequence[RelationColumn]) -> bool:
        """The identity must name one row. A partition logs by its own identity, so its root's may not."""
        has_key = 0 < sum(column.in_identity for column in sent) < len(sent)
        # A column that is not known yet may turn out to be watched.
        is_known = set(watched) <= {column.name for column in sent} <= {each.name for each in table.attributes}
        return has_key and is_known and not table.partitioned

    def is_unchanged(self, change: RowChange) -> bool:
        """Call it for each of the table's changes, in order."""
        if (new := change.new) is None:
            return False  # the next row to have this identity comes by an insert, or with its old identity
        identity = [new[at] for at in self._identity]
        key, digest = self._prefix + _pack(identity), _digest([new[at] for at in self._watched])
        last = self._cache.get(key)
        self._cache.put(key, digest)
        is_same_row = not change.is_insert and change.old is None and UNCHANGED_TOAST not in identity
        return is_same_row and last == digest


def _new_prefix() -> bytes:
    """Several owners share a cache, and a new one finds nothing of the one that it replaces."""
    return secrets.token_bytes(8)


def _digest(values: object) -> bytes:
    return blake2b(_pack(values), digest_size=_DIGEST_BYTES).digest()
