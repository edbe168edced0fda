"""An OpenAI-compatible service, and what each of its answers means."""

import re
import time
from collections.abc import Sequence
from http.client import responses
from typing import NoReturn

import msgspec
import urllib3
from msgspec import Struct
from pydantic import SecretStr
from urllib3 import BaseHTTPResponse, exceptions

from cdc import CdcError, FatalError, TransientError
from cdc.retry import pause_seconds
from cdc.settings import digest
from cdc.tls import tls_refusal
from cdc_elasticsearch.embeddings.model import EmbeddingModel, TextTooLong
from cdc_elasticsearch.embeddings.settings import ModelChoice
from cdc_elasticsearch.embeddings.text import TextRefused

REQUEST_SECONDS = 30
_MOST_TEXTS = 128
_QUICK_SECONDS = 2  # after an answer this quick, a request gets twice as many texts
_QUOTED_LENGTH = 300
_ABOUT_CONTENT = (400, 413, 422)
_TEMPORARY = (408, 409, 425, 429)
_TOO_LONG = re.compile(r"too (long|large)|(context|input|sequence) (length|size)|\d tokens", re.IGNORECASE)


class _ServiceVector(Struct):
    """The vector of one input."""

    embedding: list[float]
    index: int | None = None


class _ServiceAnswer(Struct):
    """The body of a successful answer."""

    data: list[_ServiceVector]


class EmbeddingService(EmbeddingModel):
    """A model behind `POST <url>/embeddings`. An error's body may quote a text, and so is never logged."""

    def __init__(self, choice: ModelChoice, api_key: SecretStr | None) -> None:
        super().__init__(f"The model {choice.model} at {choice.url}", digest(*choice))
        self._choice = choice
        self._key = api_key.get_secret_value() if api_key else None
        self._pool = urllib3.PoolManager(retries=False, timeout=urllib3.Timeout(total=REQUEST_SECONDS), maxsize=4)
        self._most_texts = _MOST_TEXTS
        self._paused_until = 0.0
        self._paused_by = ""

    def fits(self, text: str) -> bool:
        return len(text.encode()) <= self._choice.passage_bytes

    def run(self, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        if (left := self._paused_until - (began := time.monotonic())) > 0:
            raise TransientError(self._paused_by, f"It has asked for no request for another {left:.0f} s.")
        answer = self._post(texts)
        if answer.status != 200:
            self._refuse(answer)
        if len(texts) >= self.batch_size and time.monotonic() - began < _QUICK_SECONDS:
            self.batch_size = min(2 * self.batch_size, self._most_texts)
        return self._vectors_in(answer.data, len(texts))

    def limit_batches(self, size: int) -> None:
        super().limit_batches(size)
        self._most_texts = self.batch_size

    def _post(self, texts: Sequence[str]) -> BaseHTTPResponse:
        choice = self._choice
        body = {"model": choice.model, "input": texts} | (
            {"dimensions": choice.dimensions} if choice.dimensions else {}
        )
        headers = {"content-type": "application/json", "user-agent": "Headrace"}
        headers |= {"authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            url, data = f"{choice.url}/embeddings", msgspec.json.encode(body)
            return self._pool.urlopen("POST", url, redirect=False, body=data, headers=headers)
        except exceptions.HTTPError as error:
            if isinstance(error, exceptions.ReadTimeoutError):
                self.batch_size = max(1, len(texts) // 4)
            raise self._unanswered(error) from None

    def _unanswered(self, error: exceptions.HTTPError) -> CdcError:
        if isinstance(error, exceptions.SSLError) and (refusal := tls_refusal(self.name, str(error))):
            return FatalError(refusal.problem, "Check `url`. SSL_CERT_FILE names other authorities to trust.")
        if isinstance(error, exceptions.ReadTimeoutError):
            return TransientError(f"{self.name} has not answered within {REQUEST_SECONDS:g} s.")
        # Only the system's own words, since the library's may quote what the server sent.
        causes = (each.strerror for each in (error.__cause__, *error.args) if isinstance(each, OSError))
        cause = next(filter(None, causes), "no answer came in HTTP")
        return TransientError(f"{self.name} cannot be reached: {cause}.", "Check that it is running, and `url`.")

    def _refuse(self, answer: BaseHTTPResponse) -> NoReturn:
        status, body = answer.status, answer.data.decode(errors="replace")
        answered = f"answered {status} {responses.get(status, '')}".strip() + "."
        quoted = " ".join((body.replace(self._key, "***") if self._key else body).split())[:_QUOTED_LENGTH]
        # llama.cpp's server refuses a long text with 500.
        if status == 413 or (status in (*_ABOUT_CONTENT, 500) and _TOO_LONG.search(quoted)):
            raise TextTooLong(f"the service {answered} {quoted}")
        if status in _ABOUT_CONTENT:
            raise TextRefused(f"the service {answered} {quoted}")
        problem = f"{self.name} {answered}"
        if status in _TEMPORARY or status >= 500:
            self._paused_until = time.monotonic() + pause_seconds(answer.headers.get("retry-after", ""), time.time())
            self._paused_by = problem
            raise TransientError(problem)
        if status in (401, 403):
            raise FatalError(problem, "Correct `api_key`.")
        raise FatalError(problem, "Check `model` and `url`, which usually ends in /v1. No redirect is followed.")

    def _vectors_in(self, body: bytes, count: int) -> list[list[float]]:
        try:
            found = msgspec.json.decode(body, type=_ServiceAnswer).data
        except msgspec.DecodeError:
            found = []
        vectors = {at if each.index is None else each.index: each.embedding for at, each in enumerate(found)}
        if len(found) != count or vectors.keys() != set(range(count)):
            raise FatalError(f"{self.name} did not answer with one vector for each text.", "Check `url`.")
        return [vectors[at] for at in range(count)]
