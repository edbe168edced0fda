"""Runs a sentence-transformers model in this process, on ONNX Runtime. Importing this needs the `vectors` extra."""

import os
from collections.abc import Sequence
from typing import Any

import numpy
from numpy.typing import NDArray
from tokenizers import Tokenizer

from cdc import FatalError
from cdc_elasticsearch.embeddings.files import ModelFiles
from cdc_elasticsearch.embeddings.model import EmbeddingModel

_TOKENS_AT_ONCE = 2048  # memory grows with a run's tokens, and larger runs are no faster
_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
_ONLY_FATAL_LOGS = 4


class LocalModel(EmbeddingModel):
    """A tokenizer, a transformer and its pooling."""

    def __init__(self, name: str, files: ModelFiles) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or the library reports to its maker, from its import on
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = _ONLY_FATAL_LOGS  # it raises its errors too
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # other views need the cores too
        try:
            super().__init__(name, files.fingerprint, files.revision)
            self._tokenizer = Tokenizer.from_str(files.tokenizer.read_text("utf-8-sig")).compile()
            self._session = onnxruntime.InferenceSession(files.graph, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # the libraries' errors share no narrower class
            raise FatalError(f"{name} cannot be loaded: {error}", "Get the model's files again.") from error
        self._usage = files.usage
        self._inputs = {each.name for each in self._session.get_inputs()}
        outputs = [each.name for each in self._session.get_outputs()]
        self._output = next((each for each in _TOKEN_OUTPUTS if each in outputs), outputs[0])

    def fits(self, text: str) -> bool:
        return len(self._tokens(text)) <= self._usage.max_tokens

    def run(self, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        tokens = [self._tokens(text) for text in texts]
        count = max(1, _TOKENS_AT_ONCE // max(1, *map(len, tokens)))
        return [vector for at in range(0, len(tokens), count) for vector in self._run(tokens[at : at + count])]

    def _tokens(self, text: str) -> list[int]:
        """In spite of the tokenizer's own file, which may ask for a text to be cut off."""
        text = text.lower() if self._usage.lower_case else text
        return self._tokenizer.encode(text, padding=None, truncation=None).ids

    def _run(self, tokens: Sequence[list[int]]) -> Any:
        lengths = numpy.array([len(each) for each in tokens])
        places = numpy.arange(lengths.max(), dtype=numpy.int64)
        mask = places < lengths[:, None]
        ids = numpy.zeros(mask.shape, numpy.int64)
        ids[mask] = [token for each in tokens for token in each]
        inputs = {
            "input_ids": ids,
            "attention_mask": mask.astype(numpy.int64),
            "token_type_ids": numpy.zeros_like(ids),
            "position_ids": mask * places,
        }
        try:
            [states] = self._session.run([self._output], {name: inputs[name] for name in self._inputs & inputs.keys()})
            vectors = pooled(states.astype(numpy.float32, copy=False), mask, self._usage.pooling)
        except Exception as error:  # as above
            raise FatalError(f"{self.name} cannot be run: {error}", "Serve this model, and give its `url`.") from error
        if self._usage.normalize:
            vectors /= numpy.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        return vectors.tolist()


def pooled(states: NDArray[Any], mask: NDArray[Any], mode: str) -> Any:
    """One vector for each text, from those of its tokens. `mask` is false for the padding, which is at the end."""
    lengths = mask.sum(axis=1)
    if mode in ("cls", "lasttoken"):
        return states[numpy.arange(len(states)), 0 if mode == "cls" else lengths - 1]
    if mode == "max":
        return states.max(axis=1, where=mask[:, :, None], initial=-numpy.inf)
    sums = numpy.einsum("btd,bt->bd", states, mask.astype(states.dtype))
    return sums / (lengths if mode == "mean" else numpy.sqrt(lengths))[:, None]
