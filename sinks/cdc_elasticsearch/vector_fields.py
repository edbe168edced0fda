"""A vector's field in a document: its mapping, its stored form, and how to tell that it is current and whole.

The field is `{"digest": ..., "checksum": ..., "passages": [{"vector": [...]}]}`. The digest is of the text and the
model. The checksum is of that digest and the numbers, so it shows a vector that was edited, removed or copied.
"""

import hashlib
from array import array
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import msgspec
from msgspec import Raw, Struct

from cdc import Change, Column, Finding, Schema
from cdc.rows import decode_row
from cdc.settings import did_you_mean
from cdc_elasticsearch.embeddings.loading import ModelIdentity
from cdc_elasticsearch.embeddings.model import Vector
from cdc_elasticsearch.embeddings.settings import VectorSettings
from cdc_elasticsearch.embeddings.text import TextRefused
from cdc_elasticsearch.mappings import Field, Product

_UNSEARCHED: Field = {"type": "keyword", "index": False, "doc_values": False}
_encode = msgspec.json.Encoder().encode


class _StoredPassage(Struct, forbid_unknown_fields=True):
    """The vector of one passage."""

    vector: list[float]


class _StoredField(Struct, forbid_unknown_fields=True):
    """A vector's field."""

    digest: str
    checksum: str
    passages: list[_StoredPassage]


_decode_field = msgspec.json.Decoder(_StoredField).decode


class VectorField:
    """One of an index's vectors. Nothing here needs the model itself."""

    def __init__(self, name: str, settings: VectorSettings, model: ModelIdentity) -> None:
        self.name = name
        self.settings = settings
        self.model = model
        self._template = settings.template

    def mapping(self, product: Product) -> Field:
        vector: Field = {"type": "dense_vector", "dims": self.model.dimensions, "index": True, "similarity": "cosine"}
        if product == "OpenSearch":  # Lucene's engine is in every build, and has had cosine for the longest
            method = {"name": "hnsw", "engine": "lucene", "space_type": "cosinesimil"}
            vector = {"type": "knn_vector", "dimension": self.model.dimensions, "method": method}
        passages = {"type": "nested", "properties": {"vector": vector}}
        return {"properties": {"digest": _UNSEARCHED, "checksum": _UNSEARCHED, "passages": passages}}

    def text(self, change: Change) -> str:
        """Returns "" for a row that has no vector. Raises `TextRefused`."""
        row = decode_row(change.row or b"{}")
        if self.name in row:
            raise TextRefused("the row has a field of that name. Give the vector another.")
        return self._template.fill(row | decode_row(change.unstored) if change.unstored else row)

    def digest(self, text: str) -> str:
        return hashlib.sha256(f"{self.model.fingerprint}\n{text}".encode()).hexdigest()[:32]


def stored_form(digest: str, vectors: Sequence[Vector]) -> bytes:
    passages = b",".join(_passage_form(len(each)) % tuple(each) for each in vectors)
    checksum = _checksum(digest, vectors)
    return b'{"digest":"%b","checksum":"%b","passages":[%b]}' % (digest.encode(), checksum.encode(), passages)


@lru_cache
def _passage_form(dimensions: int) -> bytes:
    return b'{"vector":[%b]}' % b",".join([b"%.9g"] * dimensions)  # which gives a 32-bit float back exactly


def _checksum(digest: str, vectors: Sequence[Sequence[float]]) -> str:
    """Of the values and not their text, which an ingest pipeline writes anew. That may also drop a zero's sign."""
    summed = hashlib.sha256(digest.encode())
    for vector in vectors:
        summed.update(array("f", [each + 0.0 for each in vector] if 0.0 in vector else vector))
    return summed.hexdigest()[:16]


def intact_digest(value: Raw) -> str | None:
    """A stored field's digest, unless the field is no longer as it was written."""
    try:
        field = _decode_field(value)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    return field.digest if field.checksum == _checksum(field.digest, [each.vector for each in field.passages]) else None


def with_fields(source: bytes, fields: Mapping[str, bytes]) -> bytes:
    if not fields:
        return source
    head = source.rstrip()[:-1].rstrip()
    added = b",".join(b"%b:%b" % (_encode(name), value) for name, value in fields.items())
    return b"%b%b%b}" % (head, b"" if head.endswith(b"{") else b",", added)


def expected_summary(source: bytes, change: Change, fields: Sequence[VectorField]) -> bytes:
    """The source as `found_summary` gives it, if the document is right."""
    members = decode_row(source)
    for field in fields:
        try:
            if text := field.text(change):
                members[field.name] = Raw(_encode({"digest": field.digest(text)}))
        except TextRefused as refusal:
            members[field.name] = Raw(_encode({"problem": str(refusal)}))
    return _encode(members)


def found_summary(source: bytes, fields: Sequence[VectorField]) -> bytes:
    """A stored source with each vector's digest in place of its numbers."""
    members = decode_row(source)
    for name in (field.name for field in fields if field.name in members):
        digest = intact_digest(members[name])
        members[name] = Raw(_encode({"digest": digest} if digest else {"problem": "the vector was edited or removed."}))
    return _encode(members)


def vector_findings(vectors: Mapping[str, VectorSettings], schema: Schema) -> Iterator[Finding]:
    for name, settings in vectors.items():
        if not schema.open and any(column.name.split(".")[0] == name for column in schema.columns):
            yield Finding(f"The vector {name} has the name of a column.", "Give it another.", ("vectors", name))
        for path in () if schema.open else settings.template.paths:
            if remedy := _unknown_step(path, schema.usable_columns):
                problem = f"`text` names {'.'.join(path)}, which is not in the view's rows."
                yield Finding(problem, remedy, ("vectors", name, "text"))


def _unknown_step(path: Sequence[str], columns: Sequence[Column]) -> str | None:
    """Returns the remedy if the path leads nowhere."""
    if (column := next((each for each in columns if each.name == path[0]), None)) is None:
        return did_you_mean(path[0], (each.name for each in columns)) or f"Leave out .{path[0]}."
    of = column.type
    while of.element:
        of = of.element
    return _unknown_step(path[1:], of.fields) if path[1:] and of.kind != "json" else None
