"""The application's webhook, which keeps each event that it accepts."""

import base64
import json
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from standardwebhooks import Webhook, WebhookVerificationError

Event = dict[str, Any]

NO_ANSWER = 0  # as a status: it takes the events, and hangs up


class Receiver(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.secret = f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"
        self.status = 204  # which a fault changes
        self.requests = 0
        self.lock = threading.Lock()
        self.events: list[Event] = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def environment(self) -> dict[str, str]:
        return {"HOOK_URL": f"http://127.0.0.1:{self.server_port}/hook", "HOOK_SECRET": self.secret}

    def take(self) -> list[Event]:
        """The events since the last call, as they arrived."""
        with self.lock:
            events, self.events = self.events, []
        return events

    def handle_error(self, *_: object) -> None:
        """A worker that is killed leaves its connection broken."""

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Receiver

    def do_POST(self) -> None:
        body, status = self.rfile.read(int(self.headers["content-length"])), self.server.status
        try:
            Webhook(self.server.secret).verify(body, dict(self.headers))
        except WebhookVerificationError:
            status = 401
        with self.server.lock:
            self.server.requests += 1
            if status < 300:
                self.server.events += json.loads(body)["events"]
        if status == NO_ANSWER:
            self.close_connection = True
            return
        self.send_response(status)
        self.send_header("content-length", "0")
        self.send_header("retry-after", "1")
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        return
