"""A proxy before a shared server that can lose one answer, after the server has acted on the request."""

import select
import socket
import threading
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit


class Lossy(ThreadingTCPServer):
    daemon_threads = True
    doomed = None  # the next request that holds these bytes gets no answer
    closing = False

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), _Relay)
        parts = urlsplit(url)
        self.upstream = (parts.hostname, parts.port)
        self.url = parts._replace(netloc=f"127.0.0.1:{self.server_address[1]}").geturl()


class _Relay(BaseRequestHandler):
    def handle(self):
        proxy, client, losing = self.server, self.request, False
        with suppress(ConnectionError), socket.create_connection(proxy.upstream) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not proxy.closing:
                for source in select.select([client, server], [], [], 1)[0]:
                    data = source.recv(1 << 16)
                    if not data or (losing and source is server):
                        return
                    if source is client and proxy.doomed and proxy.doomed in data:
                        losing, proxy.doomed = True, None
                    (server if source is client else client).sendall(data)


@contextmanager
def lossy(url):
    with Lossy(url) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        try:
            yield proxy
        finally:
            proxy.closing = True
            proxy.shutdown()
    assert proxy.doomed is None, "the answer that was to be lost was never asked for"
