"""A proxy on loopback that keeps what clients send to a server, so that a sink's own requests can be sent again."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from urllib.parse import urlsplit

from cdc.dev.servers import LOOPBACK


@dataclass
class Recording:
    url: str  # the proxy's
    chunks: list[tuple[int, bytes]] = field(default_factory=list)  # as they came, each with its connection's number


@contextmanager
def recording(url: str) -> Iterator[Recording]:
    server = urlsplit(url)
    with socket.create_server((LOOPBACK, 0)) as listener:
        record = Recording(server._replace(netloc=f"{LOOPBACK}:{listener.getsockname()[1]}").geturl())

        def carry(source: socket.socket, target: socket.socket, connection: int | None) -> None:
            with suppress(OSError), source:
                target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while chunk := source.recv(1 << 16):
                    if connection is not None:
                        record.chunks.append((connection, chunk))
                    target.sendall(chunk)
                target.shutdown(socket.SHUT_WR)

        def accept() -> None:
            with suppress(OSError):
                for connection in count():
                    near, _ = listener.accept()
                    far = socket.create_connection((server.hostname, server.port))
                    for direction in ((near, far, connection), (far, near, None)):
                        threading.Thread(target=carry, args=direction, daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()
        try:
            yield record
        finally:
            listener.shutdown(socket.SHUT_RDWR)
