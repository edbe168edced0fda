"""A proxy before a shared server that can lose one answer, after the server has acted on the request."""

from contextlib import contextmanager
from urllib.parse import urlsplit

from cdc.dev.servers import LOOPBACK
from tests.support.relay import relay


class Lossy:
    url = None
    doomed = None  # the next request that holds these bytes gets no answer

    def new_filter(self):
        losing = False

        def passed_on(data, is_request):
            nonlocal losing
            if is_request and self.doomed and self.doomed in data:
                losing, self.doomed = True, None
            return None if losing and not is_request else data

        return passed_on


@contextmanager
def lossy(url):
    proxy, parts = Lossy(), urlsplit(url)
    with relay((parts.hostname, parts.port), proxy.new_filter) as port:
        proxy.url = parts._replace(netloc=f"{LOOPBACK}:{port}").geturl()
        yield proxy
    assert proxy.doomed is None, "the answer that was to be lost was never asked for"
