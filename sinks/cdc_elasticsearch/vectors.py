"""Gives each document its vectors. The model is called only for a text that no index of the view has a vector for.

A vector's field is `{"digest": ..., "checksum": ..., "passages": [{"vector": [...]}]}`. The digest is of the text and
the model. The checksum is of that digest and the numbers, so it shows a vector that was edited, removed or copied.
"""

import dataclasses
import hashlib
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import msgspec
from more_itertools import constrained_batches
from msgspec import Raw, Struct

from cdc import Batch, Change, Column, FatalError, Finding, Rejection, Schema, TransientError
from cdc.rows import decode_row
from cdc.settings import did_you_mean
from cdc_elasticsearch.client import DocumentAddress, SearchClient
from cdc_elasticsearch.embeddings.loading import LazyModel, ModelIdentity, SinkModels, StillLoading
from cdc_elasticsearch.embeddings.model import Embedding, EmbeddingModel, Vector
from cdc_elasticsearch.embeddings.settings import VectorSettings
from cdc_elasticsearch.embeddings.text import TextRefused
from cdc_elasticsearch.index_reader import IndexReader
from cdc_elasticsearch.indexes import ViewIndex, ViewIndexes, routing_per_shard
from cdc_elasticsearch.mappings import Field, Product

MODEL_SECONDS = 25  # of one batch. With one more request, that is still within the batch's deadline.
_PART_ROWS = 256
_PART_BYTES = 256 << 10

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


def _stored_form(digest: str, vectors: Sequence[Vector]) -> bytes:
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


def _intact_digest(value: Raw) -> str | None:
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
        digest = _intact_digest(members[name])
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


@dataclass
class EmbeddedPart:
    """Some of a batch's changes, ready to be written."""

    changes: list[Change]
    fields: dict[bytes, dict[str, bytes]] = dataclasses.field(default_factory=dict)  # to add to each key's document
    rejections: list[Rejection] = dataclasses.field(default_factory=list)


@dataclass
class _WantedVector:
    """One vector of one row."""

    change: Change
    id: str
    field: VectorField
    text: str
    digest: str
    stored: bytes | None = None


def fields_of(index: ViewIndex) -> list[VectorField]:
    """The vectors that an index was made with."""
    given = index.meta.definition.get("vectors", {})
    return [VectorField(name, VectorSettings(**given[name]), model) for name, model in index.meta.models.items()]


class ViewVectors:
    """The vectors of one view, in all its indexes."""

    def __init__(
        self, client: SearchClient, indexes: ViewIndexes, settings: Mapping[str, VectorSettings], models: SinkModels
    ) -> None:
        self._client = client
        self._indexes = indexes
        self._settings = settings
        self._models = models
        self._lazy = cache(models.model)  # which keeps them loaded
        self._reader = cache(partial(IndexReader, client))
        self._routings = cache(lambda name, _uuid: routing_per_shard(client, name))

    def fields_for_new_index(self, indexes: Collection[ViewIndex]) -> list[VectorField]:
        """A model that an index has already is kept, without a call, though its branch on the hub may have moved."""
        known = {each.settings.choice: each.model for index in indexes for each in fields_of(index)}
        fields = []
        for name, settings in self._settings.items():
            if (identity := known.get(settings.choice)) is None or self._models.has_changed(
                settings, identity.fingerprint
            ):
                identity = self._identify(settings)
            fields.append(VectorField(name, settings, identity))
        return fields

    def trial(self, changes: Sequence[Change]) -> tuple[list[VectorField], EmbeddedPart]:
        """For `cdc check`. Every row gets one and the same vector, so no row goes to the model."""
        for settings in self._settings.values():
            _await_loading(self._lazy(settings))
        fields = [VectorField(name, each, self._identify(each)) for name, each in self._settings.items()]
        wanted, refused = _wanted_vectors(changes, fields, lambda _: "")
        for each in wanted:
            each.stored = _stored_form(each.digest, [self._lazy(each.field.settings).get().sample()])
        return fields, _part_of(changes, wanted, refused)

    def rebuild_reason(self, index: ViewIndex) -> str | None:
        for each in fields_of(index):
            if self._models.has_changed(each.settings, each.model.fingerprint):
                return f"the model in {each.settings.model} has changed"
        return None

    def embedded(self, name: str, batch: Batch, id_of: Callable[[Change], str]) -> Iterator[EmbeddedPart]:
        """Yields the batch a part at a time, so that a crash or a slow model wastes little of the model's work."""
        indexes = self._indexes.all()
        if (own := next((index for index in indexes if index.name == name), None)) is None:
            raise TransientError(f"The index {name} is gone.")
        others = sorted((index for index in indexes if index is not own), key=lambda index: not index.searched)
        fields, give_up_at = fields_of(own), min(batch.deadline, time.monotonic() + MODEL_SECONDS)
        for changes in constrained_batches(batch.changes, _PART_BYTES, _PART_ROWS, _size, strict=False):
            wanted, refused = _wanted_vectors(changes, fields, id_of)
            versions = self._take_stored(own, wanted)
            # The index would refuse these. They come again after a crash, perhaps with a text that has since changed.
            outdated = {each.change.key for each in wanted if versions.get(each.id, 0) > each.change.version}
            wanted = [each for each in wanted if each.change.key not in outdated]
            for index in others:
                self._take_stored(index, wanted)
            for vector in fields:
                if missing := [each for each in wanted if each.field is vector and each.stored is None]:
                    found = self._embed(vector, [each.text for each in missing], give_up_at, own, others)
                    for each in missing:
                        if isinstance(embedding := found[each.text], TextRefused):
                            refused[each.change.key] = _rejection(each.change, vector, embedding)
                        else:
                            each.stored = _stored_form(each.digest, embedding)
            yield _part_of([each for each in changes if each.key not in outdated], wanted, refused)

    def _identify(self, settings: VectorSettings) -> ModelIdentity:
        model = self._lazy(settings).get()
        if self._models.has_changed(settings, model.fingerprint):
            self._lazy(settings).forget()
            model = self._lazy(settings).get()
        self._models.pin(settings, self._lazy(settings))
        return ModelIdentity(model.fingerprint, len(model.sample()), model.revision)

    def _take_stored(self, index: ViewIndex, wanted: Sequence[_WantedVector]) -> dict[str, int]:
        """Gives each vector what the index has for the same row, text and model. Returns the documents' versions."""
        fingerprints = {model.fingerprint for model in index.meta.models.values()}
        by_id = defaultdict(list)
        for each in wanted:
            if each.stored is None and each.field.model.fingerprint in fingerprints:
                by_id[each.id].append(each)
        if not by_id:
            return {}
        # A routed row may have lain in any shard before this change.
        routings = self._routings(index.name, index.uuid) if "routing" in index.meta.definition else [None]
        addresses = [DocumentAddress(name, routing) for name in by_id for routing in routings]
        versions: dict[str, int] = {}
        for address, hit in self._reader(index.name).fetch(addresses):
            versions[address.id] = max(hit.version or 0, versions.get(address.id, 0))
            members = decode_row(bytes(hit.source))
            held = {_intact_digest(members[name]): members[name] for name in index.meta.models if name in members}
            for each in by_id[address.id]:
                each.stored = bytes(held[each.digest]) if each.digest in held else each.stored
        return versions

    def _embed(
        self, vector: VectorField, texts: Sequence[str], give_up_at: float, own: ViewIndex, others: Sequence[ViewIndex]
    ) -> Mapping[str, Embedding]:
        try:
            model = self._model_of(vector, own)
            found = model.embed(texts, partial(_require_time, model, give_up_at))
            for embedding in found.values():
                if not isinstance(embedding, TextRefused) and len(embedding[0]) != vector.model.dimensions:
                    raise FatalError(
                        f"{model.name} now gives {len(embedding[0])} dimensions, and {own.name} has "
                        f"{vector.model.dimensions}.",
                        "If the service has a new model, change the vector's `revision`, which embeds all rows again.",
                    )
            return found
        except FatalError as error:
            # A model that is gone for good must not stop the rebuild that replaces it.
            if own.searched and any(each.writable and vector.model not in each.meta.models.values() for each in others):
                return dict.fromkeys(texts, TextRefused(f"{error.problem} A new index is being filled without it."))
            raise

    def _model_of(self, vector: VectorField, index: ViewIndex) -> EmbeddingModel:
        settings = self._settings.get(vector.name, vector.settings)  # the file's have the key
        lazy, wanted = self._lazy(settings, vector.model.revision), vector.model.fingerprint
        if lazy.get().fingerprint != wanted and self._models.folder_fingerprint(settings) == wanted:
            lazy.forget()  # it was loaded before the edit of its folder for which this index was made
        if (model := lazy.get()).fingerprint != wanted:
            raise FatalError(
                f"{model.name} has changed since {index.name} was made.",
                "Run `cdc rebuild` for this view, or put the old files back.",
            )
        return model


def _await_loading(lazy: LazyModel) -> None:
    while True:
        with suppress(StillLoading):
            lazy.get()
            return


def _require_time(model: EmbeddingModel, give_up_at: float) -> None:
    if time.monotonic() > give_up_at:
        raise TransientError(f"{model.name} is too slow for this batch.", "Its work is kept, and smaller ones follow.")


def _size(change: Change) -> int:
    return len(change.row or b"") + len(change.unstored or b"")


def _wanted_vectors(
    changes: Sequence[Change], fields: Sequence[VectorField], id_of: Callable[[Change], str]
) -> tuple[list[_WantedVector], dict[bytes, Rejection]]:
    wanted, refused = [], {}
    for change in (each for each in changes if each.row is not None):
        for vector in fields:
            try:
                if text := vector.text(change):
                    wanted.append(_WantedVector(change, id_of(change), vector, text, vector.digest(text)))
            except TextRefused as refusal:
                refused[change.key] = _rejection(change, vector, refusal)
    return [each for each in wanted if each.change.key not in refused], refused


def _rejection(change: Change, vector: VectorField, refusal: TextRefused) -> Rejection:
    return Rejection(change, f"The vector {vector.name} cannot be made: {refusal}")


def _part_of(
    changes: Sequence[Change], wanted: Sequence[_WantedVector], refused: Mapping[bytes, Rejection]
) -> EmbeddedPart:
    part = EmbeddedPart([each for each in changes if each.key not in refused], rejections=list(refused.values()))
    for each in wanted:
        if each.stored:
            part.fields.setdefault(each.change.key, {})[each.field.name] = each.stored
    return part
