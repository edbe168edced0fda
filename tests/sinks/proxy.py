"""A proxy before the shared search server, for faults that must not touch the server itself."""

import http.client
import json
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class Proxy(ThreadingHTTPServer):
    away = False  # hangs up on every request
    bulk_limit = None  # a size in bytes, and the status that a larger bulk request gets
    search_answer = None  # given to every search in place of the server's
    intercept = None  # given the request's handler and its body, it may return a status and an answer of its own

    def __init__(self, upstream, product):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream
        self.product = product


class _Handler(BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.server.away:
            return
        limit = self.server.bulk_limit
        if limit and "_bulk" in self.path and len(body) > limit[0]:
            status, answer, product = limit[1], b"{}", None
        elif own := self.server.intercept and self.server.intercept(self, body):
            status, answer, product = own[0], json.dumps(own[1]).encode(), self.server.product
        else:
            with closing(http.client.HTTPConnection(self.server.upstream)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                status, answer, product = response.status, response.read(), response.getheader("x-elastic-product")
        if self.server.search_answer and self.path.endswith("/_search"):
            answer = self.server.search_answer
        self.send_response(status)
        self.send_header("content-type", "application/json")
        if product:
            self.send_header("x-elastic-product", product)
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass


@contextmanager
def search_proxy(rig):
    """The rig's pipeline goes through it, and the rig's own client does not."""
    product = "Elasticsearch" if rig.search_type == "elasticsearch" else None
    with Proxy(urlsplit(rig.addresses["ELASTICSEARCH_URL"]).netloc, product) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02]).start()
        rig.environment["ELASTICSEARCH_URL"] = f"http://127.0.0.1:{proxy.server_port}"
        try:
            yield proxy
        finally:
            proxy.shutdown()
