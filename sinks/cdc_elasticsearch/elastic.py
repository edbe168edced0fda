"""The transport to Elasticsearch. The 8.19 client is the one that both 8.x and 9.x servers take."""

from typing import Any, ClassVar

from cdc_elasticsearch.field_types import MAX_KEYWORD
from cdc_elasticsearch.transport import (
    REQUEST_SECONDS,
    LimitedPool,
    OtherProduct,
    SearchEndpoint,
    Transport,
    Unreachable,
)


class _Untouched:
    """In place of the library's serializers, which would round numbers."""

    def loads(self, data: bytes) -> bytes:
        return data

    dumps = loads


class ElasticTransport(Transport):
    product, other_product = "Elasticsearch", "OpenSearch"
    lenient_booleans = True
    has_built_in_templates = True
    flat_field: ClassVar = {"type": "flattened", "ignore_above": MAX_KEYWORD, "depth_limit": 1000}
    open_point, close_point, point_id = "_pit", "/_pit", "id"

    def __init__(self, address: SearchEndpoint, max_answer_bytes: int | None) -> None:
        from elasticsearch import Elasticsearch

        untouched: Any = _Untouched()
        tls: dict[str, Any] = {"ssl_context": address.tls.context()} if address.tls else {}
        self._library = Elasticsearch(
            f"{address.scheme}://{address}{address.prefix}",
            headers=address.headers,
            request_timeout=REQUEST_SECONDS,
            max_retries=0,
            serializers=dict.fromkeys(("application/json", "application/x-ndjson", "text/*"), untouched),
            **tls,
        )
        if max_answer_bytes:
            node: Any = self._library.transport.node_pool.get()
            node.pool = LimitedPool(node.pool, max_answer_bytes)

    def send(self, method: str, target: str, body: bytes | None, content_type: str) -> tuple[int, bytes]:
        from elasticsearch import ApiError, TransportError, UnsupportedProductError

        headers = {"accept": "application/json", "content-type": content_type}
        try:
            answer = self._library.perform_request(method, target, headers=headers, body=body)
        except ApiError as error:
            # OpenSearch answers 406 to the media types that this library sends.
            if isinstance(error, UnsupportedProductError) or error.meta.status == 406:
                raise OtherProduct from None
            return error.meta.status, error.body or b""
        except TransportError as error:
            raise Unreachable(error.errors[0] if error.errors else error.message) from None
        return answer.meta.status, answer.body
