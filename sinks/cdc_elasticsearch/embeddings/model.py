"""What local models and services have in common: passages, batches, a cache, and finding the text that is refused."""

import hashlib
import math
import threading
from abc import ABC, abstractmethod
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from cdc import FatalError, ServerWait
from cdc_elasticsearch.embeddings.text import TextRefused, halves, passages

Vector: TypeAlias = "array[float]"
Embedding = Sequence[Vector] | TextRefused  # a vector for each passage

PROBE = "headrace"  # a text that any model takes
_CACHE_BYTES = 48 << 20  # more than the longest text needs, so that one which outlasts a batch still gets through
_CACHE_ENTRY_BYTES = 300
_SHORTEST_SPLIT = 40  # characters. A model that calls less than this too long has another reason.


class TextTooLong(TextRefused):
    """The model may take the text in smaller parts."""


class EmbeddingModel(ABC):
    """A model that is ready for use. Threads may share it."""

    def __init__(self, name: str, fingerprint: str, revision: str | None = None) -> None:
        self.name = name  # as the subject of a sentence
        self.fingerprint = fingerprint  # while it stays the same, so do the vectors
        self.revision = revision  # with which Hugging Face gives the same files again
        self.batch_size = 32
        self._cache = _PassageCache()
        self._sample: Vector | None = None

    @abstractmethod
    def fits(self, text: str) -> bool: ...

    @abstractmethod
    def run(self, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        """One call of the model. Raises `TextRefused` if any of the texts, or their number, is at fault."""

    def limit_batches(self, size: int) -> None:
        """Called once the model has refused a larger batch, and none of the texts in it."""
        self.batch_size = min(self.batch_size, size)

    def sample(self) -> Vector:
        """Any one of its vectors. Only the first use calls the model."""
        self._sample = self._sample or self._probe()
        return self._sample

    def embed(self, texts: Iterable[str], before_call: Callable[[], None] = lambda: None) -> dict[str, Embedding]:
        """What is embedded before an error stays in the cache, so the next try pays only for the rest."""
        split = {text: passages(text, self.fits) for text in texts}
        known = {passage: self._cache.get(passage) for each in split.values() for passage in each}
        found: dict[str, Embedding] = {passage: vectors for passage, vectors in known.items() if vectors}
        waiting = sorted(known.keys() - found.keys(), key=len)  # a call pads its texts to the longest
        while waiting:
            some, waiting = waiting[: self.batch_size], waiting[self.batch_size :]
            found |= self._embed_passages(some, before_call)
        return {text: _joined(found[passage] for passage in each) for text, each in split.items()}

    def _embed_passages(self, texts: Sequence[str], before_call: Callable[[], None]) -> dict[str, Embedding]:
        before_call()
        found: dict[str, Embedding]
        try:
            with ServerWait(self.name):
                found = dict(zip(texts, map(_embedding, self.run(texts)), strict=True))
        except TextRefused as refusal:
            if (half := len(texts) // 2) == 0:
                found = {texts[0]: self._after_refusal(texts[0], refusal, before_call)}
            else:
                found = self._embed_passages(texts[:half], before_call) | self._embed_passages(
                    texts[half:], before_call
                )
                if all(not isinstance(each, TextRefused) and len(each) == 1 for each in found.values()):
                    self.limit_batches(len(texts) - half)
        for text, vectors in found.items():
            if not isinstance(vectors, TextRefused):
                self._cache.put(text, vectors)
        return found

    def _after_refusal(self, text: str, refusal: TextRefused, before_call: Callable[[], None]) -> Embedding:
        if isinstance(refusal, TextTooLong) and len(text) > _SHORTEST_SPLIT:
            parts = halves(text)
            return _joined(self._embed_passages([part], before_call)[part] for part in parts)
        self._probe()  # a model that refuses everything must not make a dead letter of every row
        return refusal

    def _probe(self) -> Vector:
        try:
            with ServerWait(self.name):
                return _as_vector(self.run([PROBE])[0])
        except TextRefused as refusal:
            raise FatalError(f"{self.name} embeds no text: {refusal}", "Check the vector's settings.") from None


def _as_vector(numbers: Sequence[float]) -> Vector:
    vector = array("f", numbers)
    if not (any(vector) and math.isfinite(sum(vector))):
        raise TextRefused("the model gave a vector that is zero or not finite.")
    return vector


def _embedding(numbers: Sequence[float]) -> Embedding:
    try:
        return [_as_vector(numbers)]
    except TextRefused as refusal:
        return refusal


def _joined(parts: Iterable[Embedding]) -> Embedding:
    vectors: list[Vector] = []
    for part in parts:
        if isinstance(part, TextRefused):
            return part
        vectors += part
    return vectors


class _PassageCache:
    """The newest vectors, for a batch that is tried again, and for a text that two indexes or rows need."""

    def __init__(self) -> None:
        self._entries: OrderedDict[bytes, Sequence[Vector]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, text: str) -> Sequence[Vector] | None:
        with self._lock:
            if vectors := self._entries.get(key := self._key(text)):
                self._entries.move_to_end(key)
            return vectors

    def put(self, text: str, vectors: Sequence[Vector]) -> None:
        with self._lock:
            if (key := self._key(text)) not in self._entries:
                self._entries[key] = vectors
                self._bytes += self._size(vectors)
            while self._bytes > _CACHE_BYTES:
                self._bytes -= self._size(self._entries.popitem(last=False)[1])

    @staticmethod
    def _key(text: str) -> bytes:
        return hashlib.sha256(text.encode()).digest()

    @staticmethod
    def _size(vectors: Sequence[Vector]) -> int:
        return sum(_CACHE_ENTRY_BYTES + each.itemsize * len(each) for each in vectors)
