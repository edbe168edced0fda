"""The HTTP server. It runs in the supervisor's process, never beside a reader or a worker."""

import ipaddress
import os
import re
import socket
import sys
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from io import BytesIO
from pathlib import PurePath
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple
from urllib.parse import parse_qs

import msgspec
import structlog

from cdc.errors import ConfigError, FatalError
from cdc.health.figures import StatusReport
from cdc.health.model import FILLING, assess
from cdc.health.probes import InstanceHealth
from cdc.health.readiness import Readiness
from cdc.web import DEFAULT_HOST, DEFAULT_PORT
from cdc.web.wait import MAX_CALLERS, WaitRefused, WaitRoute

log = structlog.get_logger()

WITHHELD = "The cause is not shown here, since others can reach this page. `cdc status` and the log have it."

_FOR_MACHINES = {"/healthz", "/readyz", "/metrics"}  # these hold no row data, and no error's text
_INPUTS_OF_THE_MODEL = {"barriers_ms", "without_worker", "failures"}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<name>[A-Za-z0-9._-]+))(?::(?P<port>[0-9]{1,5}))?")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_HEADERS_OF_REFUSALS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
}


class ListenAddress(NamedTuple):
    """A host and a port to listen on."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


DEFAULT_ADDRESS = ListenAddress(DEFAULT_HOST, DEFAULT_PORT)

_Report = Callable[[], StatusReport]
_Recent = Callable[[bool], StatusReport | None]  # given whether it may wait
_Health = Callable[[], InstanceHealth]


def serve(
    address: ListenAddress | None,
    report: _Report,
    health: _Health,
    names: Collection[str] = (),
    recent: _Recent | None = None,
    wait: WaitRoute | None = None,
) -> ListenAddress:
    """Serves until the process ends. With no address it takes the default one, or a free port if that is in use.

    `report` measures the pipeline, and `recent` does so quickly enough for a probe.
    """
    try:
        server = _HttpServer(address or DEFAULT_ADDRESS, report, recent or (lambda _: report()), health, names)
    except OSError as error:
        if address is None:
            return serve(ListenAddress(DEFAULT_HOST, 0), report, health, names, recent, wait)
        remedy = "Give --listen an address of this machine, and a port that is free. Port 0 takes any free one."
        raise FatalError(f"Cannot listen on {address}: {error.strerror}.", remedy) from None
    server.wait = wait
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 3600}, daemon=True).start()
    log.info("Serving the status page", url=f"http://{server.address}/")
    return server.address


def parse_address(text: str) -> ListenAddress:
    match = _HOST_AND_PORT.fullmatch(text.strip())
    if not match or not match["port"] or int(match["port"]) > 65535:
        remedy = f"Write {DEFAULT_ADDRESS} for this machine alone, 0.0.0.0:{DEFAULT_PORT} for all, or off."
        raise ConfigError(f"--listen takes HOST:PORT, and {text!r} is not that.", remedy)
    return ListenAddress(match["v6"] or match["name"], int(match["port"]))


def parse_host_name(text: str) -> str:
    if name := _host_name(text):
        return name
    raise ConfigError(f"--allow-host takes a host name, and {text!r} is not one.", "Write it as in cdc.example.com.")


def is_ours(host_header: str, names: Collection[str]) -> bool:
    """Guards against DNS rebinding, by which another site's script reaches this server under a name of its own."""
    name = _host_name(host_header)
    try:
        ipaddress.ip_address(name or "")
    except ValueError:
        return name == "localhost" or name in names
    return True


def _host_name(text: str) -> str | None:
    match = _HOST_AND_PORT.fullmatch(text.strip())
    return (match["v6"] or match["name"]).lower().removesuffix(".") if match else None


class _HttpServer(ThreadingTCPServer):
    """The listening socket, and the host names that it answers to."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 2 * MAX_CALLERS
    wait: WaitRoute | None = None

    def __init__(
        self, address: ListenAddress, report: _Report, recent: _Recent, health: _Health, names: Collection[str]
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        super().__init__(address, _RequestHandler)
        self.report, self.recent, self.health, self.readiness = report, recent, health, Readiness()
        self.address = ListenAddress(*self.socket.getsockname()[:2])
        self.connections: set[object] = set()
        self._names = {address.host.lower(), *names}
        self._on_loopback = ipaddress.ip_address(self.address.host).is_loopback
        self.is_local = self._on_loopback and not names  # a further name is that of a proxy

    def admits(self, host: str | None, path: str) -> bool:
        # Off loopback, probes and scrapers come under any service's name. Only a browser can be tricked, and it
        # always sends a host.
        if path == "/wait" and self.wait and self.wait.has_token:
            return True
        return host is None or (path in _FOR_MACHINES and not self._on_loopback) or is_ours(host, self._names)

    def finish_request(self, request: Any, client_address: Any) -> None:
        self.connections.add(request)
        try:
            super().finish_request(request, client_address)
        finally:
            self.connections.remove(request)

    def handle_error(self, *_: object) -> None:
        if not isinstance(sys.exception(), OSError):  # a client that left
            log.exception("Could not answer a request")


class _RequestHandler(BaseHTTPRequestHandler):
    """Answers GET and HEAD for each route."""

    server: _HttpServer
    timeout = 10
    protocol_version = "HTTP/1.1"  # so that a caller of /wait can keep its connection
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        (path, _, query), report, health = self.path.partition("?"), self.server.report, self.server.health
        has_body = self.headers.get("Content-Length", "0") != "0" or "Transfer-Encoding" in self.headers
        self.close_connection |= path != "/wait" or has_body
        if not self.server.admits(self.headers["Host"], path):
            message = "This server does not know that host name. Use its IP address, or `cdc run --allow-host NAME`."
            self._send_text(HTTPStatus.MISDIRECTED_REQUEST, message)
        elif path == "/wait" and self.server.wait:
            self.server.wait.answer(query, self.headers, self.server.is_local, self.connection, self._reply_to_wait)
        elif path == "/healthz":
            stalled = [f"{loop.name}: {loop.state}" for loop in health().stalled]
            self._send_probe(not stalled, "\n".join(["not alive" if stalled else "alive", *stalled]))
        elif path == "/readyz":
            answer = self.server.readiness.answer(self.server.recent(not health().unready), health())
            is_strict = "strict" in parse_qs(query, keep_blank_values=True)
            self._send_probe(answer.ready and not (answer.reasons and is_strict), answer.text)
        elif path == "/metrics":
            from cdc.web import metrics  # slow to import, and many runs are never scraped

            measured, instance = report(), health()
            ready = self.server.readiness.answer(measured, instance).ready
            self._send(metrics.CONTENT_TYPE, metrics.render(assess(measured, instance.loops), instance, ready))
        elif path == "/status.json":
            measured, instance = report(), health()
            shown = {**msgspec.structs.asdict(assess(measured, instance.loops)), "processes": instance.processes}
            shown = {name: value for name, value in shown.items() if name not in _INPUTS_OF_THE_MODEL}
            if not self.server.is_local:
                shown = _without_causes(msgspec.to_builtins(shown | {"letters": []}))
            self._send("application/json", msgspec.json.encode(shown))
        else:
            self._send_file("index.html" if path == "/" else path.removeprefix("/"))

    do_HEAD = do_GET

    def end_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.send_header(name, value)
        super().end_headers()

    def version_string(self) -> str:
        return "Headrace"

    def log_message(self, *_: object, **__: object) -> None:
        return

    def _reply_to_wait(self, refusal: WaitRefused | None) -> None:
        """One thread replies to all callers, so a client that does not read loses its connection."""
        status, answer = HTTPStatus.OK, dict[str, object](ok=True)
        if refusal:
            status, answer = refusal.status, {"ok": False, "problem": refusal.problem, "remedy": refusal.remedy}
        # Idle connections must leave descriptors for the probes, and for restarting a process.
        self.close_connection |= 400 <= status < 500 or len(self.server.connections) > MAX_CALLERS
        wfile, self.wfile = self.wfile, (buffer := BytesIO())
        self._send("application/json", msgspec.json.encode(answer) + b"\n", status, _HEADERS_OF_REFUSALS.get(status))
        self.wfile, data = wfile, buffer.getvalue()
        with suppress(OSError):  # a socket with a time-out does not block, though its own methods wait
            data = data[os.write(self.connection.fileno(), data) :]
        self.close_connection |= bool(data)
        if self.close_connection:
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_WR)

    def _send_probe(self, passes: bool, message: str) -> None:
        self._send_text(HTTPStatus.OK if passes else HTTPStatus.SERVICE_UNAVAILABLE, message)

    def _send_file(self, name: str) -> None:
        """The name is compared with the files that exist, so that no path is ever made from a request."""
        for file in files("cdc.web").joinpath("static").iterdir():
            if file.name == name and (kind := _TYPES.get(PurePath(name).suffix)):
                self._send(f"{kind}; charset=utf-8", file.read_bytes())
                return
        self._send_text(HTTPStatus.NOT_FOUND, "There is no such page. Try /, /healthz, /readyz, /metrics or /wait.")

    def _send_text(self, status: HTTPStatus, message: str) -> None:
        self._send("text/plain; charset=utf-8", f"{message}\n".encode(), status)

    def _send(
        self, content_type: str, body: bytes, status: HTTPStatus = HTTPStatus.OK, headers: dict[str, str] | None = None
    ) -> None:
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.send_header("Connection", "close" if self.close_connection else "keep-alive")
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _without_causes(part: Any) -> Any:
    """A server's or a plugin's error may quote a row."""
    if isinstance(part, dict):
        if "examples" in part:
            return part | {"examples": []}  # the keys of drifted rows
        if part.get("state") in ("starting", *FILLING, "incomplete"):
            return part  # the reasons for these are our own words
        return {key: WITHHELD if key == "problem" and each else _without_causes(each) for key, each in part.items()}
    return [_without_causes(each) for each in part] if isinstance(part, list | tuple) else part
