"""A TCP proxy that can change what passes through it, or hang up."""

import select
import socket
import threading
from contextlib import contextmanager, suppress
from socketserver import ThreadingTCPServer

from cdc.dev.servers import LOOPBACK


@contextmanager
def relay(upstream, new_filter):
    """Yields the port of a proxy to the host and port `upstream`.

    Each connection gets a `new_filter()`. That is given some bytes and whether the client sent them, and returns the
    bytes to pass on, or None to hang up.
    """
    closed = threading.Event()

    def serve(client, *_):
        passed_on = new_filter()
        with suppress(ConnectionError), socket.create_connection(upstream) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not closed.is_set():
                for source in select.select([client, server], [], [], 1)[0]:
                    data = source.recv(1 << 16)
                    if not data or (data := passed_on(data, source is client)) is None:
                        return
                    (server if source is client else client).sendall(data)

    with ThreadingTCPServer((LOOPBACK, 0), serve) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        try:
            yield proxy.server_address[1]
        finally:
            closed.set()
            proxy.shutdown()
