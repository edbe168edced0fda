"""Lets tests look into OpenSearch with the calls that they use for Elasticsearch."""

from urllib.parse import urlencode

import opensearchpy
from elastic_transport import ApiResponseMeta, HttpHeaders, ObjectApiResponse
from elasticsearch import ApiError, Elasticsearch
from elasticsearch.exceptions import HTTP_EXCEPTIONS


class OpenSearchClient(Elasticsearch):
    """The one library only puts requests together. OpenSearch's own sends them."""

    def __init__(self, url):
        super().__init__(url)
        self._sender = opensearchpy.OpenSearch(url, timeout=60).transport

    def options(self, **_):
        return self

    def perform_request(self, method, path, *, params=None, headers=None, body=None, **_):
        query = urlencode({name: _as_text(value) for name, value in (params or {}).items()})
        if path.endswith("_bulk"):
            body = self.transport.serializers.dumps(body, "application/x-ndjson")
        try:
            answer = self._sender.perform_request(method, f"{path}?{query}", body=body)
        except opensearchpy.TransportError as error:
            kind = HTTP_EXCEPTIONS.get(error.status_code, ApiError)
            raise kind(error.error, _meta(error.status_code), error.info) from None
        return answer if method == "HEAD" else ObjectApiResponse(body=answer, meta=_meta(200))


def _as_text(value):
    if isinstance(value, list | tuple):
        return ",".join(value)
    return str(value).lower() if isinstance(value, bool) else value


def _meta(status):
    return ApiResponseMeta(status, "1.1", HttpHeaders(), 0, None)
