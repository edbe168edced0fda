"""What is sent to an OpenAI-compatible service, and what its answers lead to."""

import socket
import threading
import time

import pytest

from cdc import FatalError, TransientError
from cdc.silence import longest_silence
from cdc_elasticsearch.embeddings import service as service_module
from cdc_elasticsearch.embeddings.service import EmbeddingService
from cdc_elasticsearch.embeddings.settings import VectorSettings
from cdc_elasticsearch.embeddings.text import TextRefused
from tests.support.embeddings import KEY, vector_of
from tests.support.waiting import eventually

TEXTS = [f"text {number}" for number in range(300)]
TOO_LONG = "This model's maximum context length is 8192 tokens, however you requested 9000 tokens"


def model_of(service, **more):
    settings = VectorSettings(**service.vector(**more))
    return EmbeddingService(settings.choice, settings.api_key)


def listed(found):
    return {text: each if isinstance(each, TextRefused) else list(map(list, each)) for text, each in found.items()}


def test_texts_go_in_batches_and_each_once(service):
    model = model_of(service, dimensions=4, url=f"{service.url}/embeddings/")
    for _ in range(2):
        assert listed(model.embed(TEXTS * 2)) == {text: [vector_of(text, dimensions=4)] for text in TEXTS}
    assert len(service.requests) <= 10
    assert service.take() == sorted(TEXTS)


def test_no_request_is_made_until_retry_after_has_passed(service):
    times, model = [], model_of(service)

    def refuse(request):
        times.append(time.monotonic())
        return len(times) == 2 and (429, {}, {"retry-after": "1"})

    def attempt():
        try:
            return model.embed(TEXTS)
        except TransientError as error:
            assert error.problem == f"The model small at {service.url} answered 429 Too Many Requests."

    service.refuse = refuse
    assert len(eventually(attempt)) == len(TEXTS)
    assert times[2] - times[1] >= 1
    assert service.take() == sorted(TEXTS + service.requests[1]["input"])  # what was paid for is kept


def test_refused_text_is_found_and_its_reason_has_no_key(service):
    service.refuse = lambda request: "text 7" in request["input"] and (400, {"error": f"Not for {KEY}."})
    found = listed(model_of(service).embed(TEXTS))
    assert str(found.pop("text 7")) == 'the service answered 400 Bad Request. {"error": "Not for ***."}'
    assert found == {text: [vector_of(text)] for text in TEXTS if text != "text 7"}


def test_service_that_refuses_every_text_stops_the_view(service):
    service.refuse = lambda request: (400, {"error": "No such model."})
    with pytest.raises(FatalError, match=r"embeds no text.*No such model"):
        model_of(service).embed(TEXTS)


@pytest.mark.parametrize("refusal", [(400, TOO_LONG), (413, ""), (500, "input is too large to process")])
def test_text_past_the_limit_of_the_service_is_split_further(service, refusal):
    service.refuse = lambda request: max(map(len, request["input"])) > 300 and refusal
    text = " ".join(f"Sentence {number:03}." for number in range(200))
    [vectors] = listed(model_of(service).embed([text])).values()
    taken = sorted({each for each in service.take() if len(each) <= 300})
    assert " ".join(taken) == text
    assert vectors == [vector_of(each) for each in taken]
    assert max(len(each) for request in service.requests for each in request["input"]) <= 1000


def test_limit_on_the_size_of_a_batch_is_learned(service):
    service.refuse = lambda request: len(request["input"]) > 10 and (413, "batch size > maximum allowed batch size")
    assert listed(model_of(service).embed(TEXTS)) == {text: [vector_of(text)] for text in TEXTS}
    assert sum(len(each["input"]) > 10 for each in service.requests) <= 3


@pytest.mark.parametrize(
    ("answer", "kind", "told"),
    [
        ((401, KEY), FatalError, "api_key"),
        ((404, KEY), FatalError, "Check `model` and `url`"),
        ((307, KEY, {"location": "/v1/embeddings"}), FatalError, "No redirect"),
        ((503, f"{KEY} text"), TransientError, "503"),
        ((200, KEY), FatalError, "one vector for each text"),
        ((200, {"data": [{"embedding": [1], "index": 0}] * 2}), FatalError, "one vector for each text"),
    ],
)
def test_failures_name_the_model_and_quote_nothing(service, answer, kind, told):
    service.refuse = lambda request: answer
    with pytest.raises(kind, match=told) as raised:
        model_of(service).embed(TEXTS[:2])
    assert f"The model small at {service.url}" in str(raised.value)
    assert KEY not in str(raised.value)


@pytest.mark.parametrize("numbers", [[0, 0], [1e300, 1], []])
def test_vector_that_no_index_takes_is_refused(service, numbers):
    service.refuse = lambda request: (200, {"data": [{"embedding": numbers}]})
    assert "zero or not finite" in str(model_of(service).embed(["text"])["text"])


def test_silent_service_is_named_and_gets_smaller_batches(service, monkeypatch):
    monkeypatch.setattr(service_module, "REQUEST_SECONDS", 0.3)
    model, awaited, ended, thread = model_of(service), [], threading.Event(), threading.get_ident()

    def hang(request):
        awaited.append(longest_silence(thread))
        ended.wait(30)

    service.refuse = hang
    with pytest.raises(TransientError, match="has not answered"):
        model.embed(TEXTS)
    ended.set()
    assert model.batch_size == 8
    assert eventually(lambda: awaited)[0].server == model.name


def test_absent_service_is_waited_for(service):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(TransientError, match="cannot be reached: Connection refused"):
            model_of(service, url=f"http://127.0.0.1:{unused.getsockname()[1]}/v1").embed(TEXTS)
