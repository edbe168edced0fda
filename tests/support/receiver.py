"""A webhook's receiver on loopback, which checks each signature with the Standard Webhooks library."""

import json
import ssl
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from standardwebhooks import Webhook, WebhookVerificationError

SECRET = "whsec_c2lnbmluZyBrZXkgb2YgdGhlIHRlc3RzIGFsb25lIQ=="


@dataclass
class Request:
    path: str
    headers: dict
    body: bytes
    client: tuple
    status: int | None = None

    @property
    def events(self):
        return json.loads(self.body)["events"]


@dataclass
class Answer:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""


class Receiver(ThreadingHTTPServer):
    """`answer(request)` gives a status, an `Answer`, or a function that takes the connection over."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.configure_cert(context)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.address}/hook"
        self.secret = SECRET
        self.bad_signature = 401
        self.answer = lambda request: 204
        self.requests = []
        self.closing = threading.Event()
        self._taken = 0
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def sink(self, **views):
        return {"type": "webhook", "url": self.url, "secret": SECRET, "views": views}

    def accepted(self, view=None, since=0):
        requests = (each for each in self.requests[since:] if each.status and each.status < 300)
        return [event for each in requests for event in each.events if view in (None, event["view"])]

    def take(self):
        """The events that it has accepted since the last call, by view and then by key. Each comes once."""
        events, self._taken = {each["id"]: each for each in self.accepted(since=self._taken)}, len(self.requests)
        by_view = {}
        for event in sorted(events.values(), key=lambda each: (each["view"], *each["key"].values())):
            by_view.setdefault(event["view"], []).append((event["op"], event["before"], event["after"]))
        return by_view

    def handle_error(self, *_):
        """A client that does not read a huge answer resets its connection."""

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        request = Request(self.path, {k.lower(): v for k, v in self.headers.items()}, body, self.client_address)
        self.server.requests.append(request)
        try:
            Webhook(self.server.secret).verify(body, request.headers)
            answer = self.server.answer(request)
        except WebhookVerificationError:
            answer = self.server.bad_signature
        if callable(answer):
            self.close_connection = True
            with suppress(OSError):
                answer(self.wfile)
            return
        answer = answer if isinstance(answer, Answer) else Answer(answer)
        request.status = answer.status
        self.send_response(answer.status)
        for name, value in {"content-length": len(answer.body), **answer.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(answer.body)

    do_GET = do_POST

    def log_message(self, *_):
        pass
