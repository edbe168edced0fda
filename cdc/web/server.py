"""The read-only HTTP server. It runs in the supervisor's process, never beside a reader or a worker."""

import ipaddress
import re
import socket
import sys
import threading
from collections.abc import Callable, Collection
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from pathlib import PurePath
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple

import msgspec
import structlog

from cdc.errors import ConfigError, FatalError
from cdc.health.probes import InstanceHealth, LoopHealth
from cdc.health.status import StatusReport

# JOINED: Where to listen, and which `Host` headers to believe.

_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<name>[A-Za-z0-9._-]+))(?::(?P<port>[0-9]{1,5}))?")


class ListenAddress(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


DEFAULT_ADDRESS = ListenAddress("127.0.0.1", 8642)


def parse_address(text: str) -> ListenAddress:
    match = _HOST_AND_PORT.fullmatch(text.strip())
    if not match or not match["port"] or int(match["port"]) > 65535:
        raise ConfigError(
            f"--listen takes HOST:PORT, and {text!r} is not that.",
            f"Write {DEFAULT_ADDRESS} for this machine alone, 0.0.0.0:{DEFAULT_ADDRESS.port} for all, or off.",
        )
    return ListenAddress(match["v6"] or match["name"], int(match["port"]))


def host_name(text: str) -> str | None:
    """Without its port, as names are compared. None if it is no host."""
    match = _HOST_AND_PORT.fullmatch(text.strip())
    return (match["v6"] or match["name"]).lower().removesuffix(".") if match else None


def parse_host_name(text: str) -> str:
    if name := host_name(text):
        return name
    raise ConfigError(f"--allow-host takes a host name, and {text!r} is not one.", "Write it as in cdc.example.com.")


def is_ours(header: str, names: Collection[str]) -> bool:
    """Another site's script can reach us only under a name of its own, which it has made resolve to our address."""
    name = host_name(header)
    try:
        ipaddress.ip_address(name or "")
    except ValueError:
        return name == "localhost" or name in names
    return True


# JOINED: What each path answers.

FOR_MACHINES = {"/healthz", "/readyz", "/metrics"}  # these hold no row data, and no error's text
WITHHELD = "The cause is not shown here, since others can reach this page. `cdc status` and the log have it."

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


class _HttpResponse(NamedTuple):
    status: HTTPStatus
    content_type: str
    body: bytes


def text(status: HTTPStatus, message: str) -> _HttpResponse:
    return _HttpResponse(status, "text/plain; charset=utf-8", f"{message}\n".encode())


class HttpRoutes:
    def __init__(self, look: Callable[[], StatusReport], health: Callable[[], InstanceHealth]) -> None:
        self._look = look
        self._health = health

    def get(self, path: str, local: bool) -> _HttpResponse:
        """`local` if only this machine can ask."""
        match path:
            case "/healthz":
                return _verdict("alive", self._health().stalled)
            case "/readyz":
                return _verdict("ready", self._health().unready)
            case "/metrics":
                from cdc.web import metrics  # slow to import, and many runs are never scraped

                return _HttpResponse(HTTPStatus.OK, metrics.CONTENT_TYPE, metrics.render(self._look(), self._health()))
            case "/status.json":
                report = {**msgspec.structs.asdict(self._look()), "processes": self._health().processes}
                shown = report if local else _without_causes(msgspec.to_builtins(report | {"letters": []}))
                return _HttpResponse(HTTPStatus.OK, "application/json", msgspec.json.encode(shown))
        return _file("index.html" if path == "/" else path.removeprefix("/"))


def _without_causes(part: Any) -> Any:
    """A server's or a plugin's error may quote a row."""
    if isinstance(part, dict):
        return {key: WITHHELD if key == "problem" and each else _without_causes(each) for key, each in part.items()}
    return [_without_causes(each) for each in part] if isinstance(part, list | tuple) else part


def _verdict(word: str, objections: list[LoopHealth]) -> _HttpResponse:
    if objections:
        lines = [f"not {word}", *(f"{loop.name}: {loop.state}" for loop in objections)]
        return text(HTTPStatus.SERVICE_UNAVAILABLE, "\n".join(lines))
    return text(HTTPStatus.OK, word)


def _file(name: str) -> _HttpResponse:
    """Found among the files that there are, so that no path is ever made from a request."""
    for file in files("cdc.web").joinpath("static").iterdir():
        if file.name == name and (kind := _TYPES.get(PurePath(name).suffix)):
            return _HttpResponse(HTTPStatus.OK, f"{kind}; charset=utf-8", file.read_bytes())
    return text(HTTPStatus.NOT_FOUND, "There is no such page. There are /, /healthz, /readyz and /metrics.")


# JOINED: The HTTP server. It only reads, and shares its process with the supervisor, never with a reader or a worker.

log = structlog.get_logger()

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


class _HttpServer(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, address: ListenAddress, routes: HttpRoutes, names: Collection[str]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        super().__init__(address, _Handler)
        self.routes = routes
        self.address = ListenAddress(*self.socket.getsockname()[:2])
        self._names = {address.host.lower(), *names}
        self._on_loopback = ipaddress.ip_address(self.address.host).is_loopback
        self.local = self._on_loopback and not names  # a further name is that of a proxy

    def admits(self, host: str | None, path: str) -> bool:
        # Off loopback, probes and scrapers come under any service's name. Only a browser can be tricked, and it
        # always sends a host.
        return host is None or (path in FOR_MACHINES and not self._on_loopback) or is_ours(host, self._names)

    def handle_error(self, *_: object) -> None:
        if not isinstance(sys.exception(), OSError):  # a client that left
            log.exception("Could not answer a request")


class _Handler(BaseHTTPRequestHandler):
    server: _HttpServer
    timeout = 10

    def do_GET(self) -> None:
        self.wfile.write(self._begin_answer())

    def do_HEAD(self) -> None:
        self._begin_answer()

    def end_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.send_header(name, value)
        super().end_headers()

    def version_string(self) -> str:
        return "Headrace"

    def log_message(self, *_: object, **__: object) -> None:
        return

    def _begin_answer(self) -> bytes:
        status, content_type, body = self._response()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def _response(self) -> _HttpResponse:
        path = self.path.partition("?")[0]
        if not self.server.admits(self.headers["Host"], path):
            message = "This server does not know that host name. Use its IP address, or `cdc run --allow-host NAME`."
            return text(HTTPStatus.MISDIRECTED_REQUEST, message)
        return self.server.routes.get(path, self.server.local)


def serve(address: ListenAddress | None, routes: HttpRoutes, names: Collection[str] = ()) -> ListenAddress:
    """For as long as the process lives. With no address, on the default one, or on a free port if that is taken."""
    server = _bind(address, routes, names)
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 3600}, daemon=True).start()
    log.info("Serving the status page", url=f"http://{server.address}/")
    return server.address


def _bind(address: ListenAddress | None, routes: HttpRoutes, names: Collection[str]) -> _HttpServer:
    try:
        return _HttpServer(address or DEFAULT_ADDRESS, routes, names)
    except OSError as error:
        if address is None:
            return _bind(DEFAULT_ADDRESS._replace(port=0), routes, names)
        raise FatalError(
            f"Cannot listen on {address}: {error.strerror}.",
            "Give --listen an address of this machine, and a port that is free. Port 0 takes any free one.",
        ) from None
