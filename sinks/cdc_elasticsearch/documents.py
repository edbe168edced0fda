"""Turns changes into documents: where each one goes, and what it holds."""

import hashlib
from functools import lru_cache

import msgspec
from msgspec import Raw, Struct

from cdc import Change, Kind, Schema
from cdc.rows import KeyText, decode_row, joined_key, key_parts, text_of
from cdc_elasticsearch.mappings import renamed_fields

MAX_ID_BYTES = 512
_HASHED = "sha256:"
_decode_place = msgspec.json.Decoder(tuple[str, str | None]).decode
_renamed_in_row = lru_cache(256)(renamed_fields)


class DocumentAddress(Struct, frozen=True, gc=False):
    """Only both together name a document: each shard can hold one with the same id."""

    id: str
    routing: str | None = None

    @property
    def name(self) -> str:
        """The id alone, or else `["id","routing"]`."""
        if self.routing is None and not self.id.startswith('["'):
            return self.id
        return msgspec.json.encode((self.id, self.routing)).decode()

    @classmethod
    def named(cls, name: str) -> "DocumentAddress":
        return cls(*_decode_place(name)) if name.startswith('["') else cls(name)


def document_id(key_text: str) -> str:
    """Hashed where Elasticsearch would refuse it, and where it could be taken for a hashed one."""
    encoded = key_text.encode()
    if 0 < len(encoded) <= MAX_ID_BYTES and not key_text.startswith(_HASHED):
        return key_text
    return _HASHED + hashlib.sha256(encoded).hexdigest()


def possible_ids(key: bytes) -> set[str]:
    """For a key whose schema is not at hand. A JSON column's strings keep their quotes in an id."""
    kinds: tuple[Kind, ...] = ("text", "json")
    spellings = (key_parts(key, [kind] * len(decode_row(key))) for kind in kinds)
    return {document_id(joined_key(parts)) for parts in spellings}


class _SchemaFacts:
    """Worked out once, and not for each row."""

    def __init__(self, schema: Schema, routing: str | None) -> None:
        self.schema = schema
        self.key_text = KeyText(schema)
        self.key_kinds = [kind for _, kind in schema.key_kinds]
        self.renamed = renamed_fields(column.name for column in schema.columns)
        kinds = {column.name: column.type.kind for column in schema.usable_columns}
        self.routing_kind = kinds.get(routing or "", "text")


class DocumentBuilder:
    def __init__(self, routing: str | None) -> None:
        self._routing = routing
        self.are_routed = routing is not None
        self._facts: dict[int, _SchemaFacts] = {}

    def can_move(self, schema: Schema) -> bool:
        """Whether a row's shard depends on more than its key."""
        return self._routing is not None and self._routing not in schema.key

    def place(self, change: Change) -> DocumentAddress:
        """A row with NULL or "" to route by is routed by its id, as if the view had no `routing`."""
        facts = self._facts_of(change.schema)
        routing = self._routing and self._routing_text(change, facts, self._routing)
        return DocumentAddress(document_id(facts.key_text(change.key)), document_id(routing) if routing else None)

    def source(self, schema: Schema, row: bytes) -> bytes:
        renamed = _renamed_in_row(tuple(decode_row(row))) if schema.open else self._facts_of(schema).renamed
        if not renamed:
            return row
        return msgspec.json.encode({renamed.get(name, name): value for name, value in decode_row(row).items()})

    def _routing_text(self, change: Change, facts: _SchemaFacts, column: str) -> str | None:
        if column in change.schema.key:
            return key_parts(change.key, facts.key_kinds)[change.schema.key.index(column)]
        values: dict[str, Raw] = decode_row(change.row or b"{}") | decode_row(change.unstored or b"{}")
        return text_of(values[column], facts.routing_kind) if column in values else None

    def _facts_of(self, schema: Schema) -> _SchemaFacts:
        facts = self._facts.get(schema.id)
        if facts is None or facts.schema is not schema:
            facts = self._facts[schema.id] = _SchemaFacts(schema, self._routing)
        return facts
