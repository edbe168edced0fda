"""An OpenAI-compatible service on loopback, and the real model that the tests run."""

import hashlib
import json
import random
import threading
from contextlib import suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cdc_elasticsearch.embeddings.files import files_on_hub
from cdc_elasticsearch.embeddings.local import LocalModel
from cdc_elasticsearch.embeddings.model import PROBE

MODEL = "Xenova/all-MiniLM-L6-v2"
KEY = "sk-the-key-of-the-tests-alone"

opensearch_if_extended = pytest.mark.parametrize(
    "search_rig", ["elasticsearch", pytest.param("opensearch", marks=pytest.mark.extended)], indirect=True
)


@cache
def model_files():
    return files_on_hub(MODEL, MODEL, None)


@cache
def real_model():
    return LocalModel(MODEL, model_files())


def vector_of(text, model="small", dimensions=8):
    """Exact as 32-bit floats and in nine digits, and different for each text and model."""
    numbers = random.Random(hashlib.sha256(f"{model} {text}".encode()).digest())
    return [numbers.randint(1, 128) / 128 * numbers.choice((1, -1)) for _ in range(dimensions)]


class Service(ThreadingHTTPServer):
    """`refuse(request)` may give a status, a body and headers in place of the vectors."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.refuse = lambda request: None
        self.key = KEY
        self.dimensions = 8
        self.requests = []
        self._taken = 0
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def vector(self, text="{name}", model="small", **more):
        """The settings of a vector."""
        return {"text": text, "model": model, "url": self.url, "api_key": self.key, **more}

    def take(self, probes=True):
        """The texts of all requests since the last call, in order of their spelling."""
        requests = self.requests[self._taken :]
        self._taken += len(requests)
        return sorted(text for each in requests for text in each["input"] if probes or text != PROBE)

    def answer(self, path, key, request):
        if path != "/v1/embeddings":
            return 404, {}
        if key != f"Bearer {self.key}":
            return 401, {"error": {"message": f"Incorrect API key provided: {key}"}}
        self.requests.append(request)
        size = request.get("dimensions", self.dimensions)
        vectors = [vector_of(text, request["model"], size) for text in request["input"]]
        data = [{"object": "embedding", "index": at, "embedding": each} for at, each in enumerate(vectors)]
        return self.refuse(request) or (200, {"object": "list", "data": data[::-1]})

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        status, body, *headers = self.server.answer(self.path, self.headers["authorization"], request)
        data = json.dumps(body).encode()
        with suppress(OSError):  # the client was killed, or has given up
            self.send_response(status)
            for name, value in {"content-length": len(data), **dict(*headers)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass
