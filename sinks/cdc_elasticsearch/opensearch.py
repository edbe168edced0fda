"""The sink for OpenSearch, which differs from that for Elasticsearch only in its transport."""

from typing import Any, ClassVar

from cdc import FatalError, TransientError
from cdc_elasticsearch.sink import ElasticsearchSink
from cdc_elasticsearch.transport import (
    REQUEST_SECONDS,
    LimitedPool,
    OtherProduct,
    SearchEndpoint,
    Transport,
    Unreachable,
)

# JOINED: Signs requests to Amazon OpenSearch Service, with the credentials that AWS's own library finds and renews.


class SigV4Signer:
    def __init__(self, region: str) -> None:
        try:
            from botocore.session import Session
        except ModuleNotFoundError:
            raise FatalError(
                "`aws_iam` needs the package botocore.",
                "Install Headrace with its `aws` extra: pip install '.[aws]' in a clone.",
            ) from None
        self._session = Session()
        self._region = region

    def headers(self, method: str, url: str, body: bytes | None) -> dict[str, str]:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            credentials = self._session.get_credentials()
            if credentials is None:
                raise FatalError(
                    "`aws_iam` is set, and no AWS credentials were found.",
                    "Give this machine or container an IAM role, or set AWS_PROFILE or AWS_ACCESS_KEY_ID.",
                )
            frozen = credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError) as error:
            raise TransientError(f"Cannot get AWS credentials: {error}") from None
        request = AWSRequest(method, url, data=body)
        SigV4Auth(frozen, "es", self._region).add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}


# JOINED: The sink for OpenSearch, which differs from that for Elasticsearch only in its transport.


class OpenSearchTransport(Transport):
    product, other_product = "OpenSearch", "Elasticsearch"
    lenient_booleans = False
    has_built_in_templates = False
    flat_field: ClassVar = {"type": "flat_object"}
    open_point = "_search/point_in_time"
    close_point, point_id = f"/{open_point}", "pit_id"

    def __init__(self, address: SearchEndpoint, max_answer_bytes: int | None) -> None:
        try:
            from opensearchpy import Urllib3HttpConnection
        except ModuleNotFoundError:
            raise FatalError(
                "A sink of `type: opensearch` needs the package opensearch-py.",
                "Install Headrace with its `opensearch` extra: pip install '.[opensearch]' in a clone.",
            ) from None
        self._signer = SigV4Signer(address.aws_region) if address.aws_region else None
        self._url = f"{address.scheme}://{address}{address.prefix}"
        self._library: Any = Urllib3HttpConnection(
            address.host,
            address.port,
            headers=dict(address.headers),
            ssl_context=address.tls.context() if address.tls else None,
            use_ssl=address.scheme == "https",
            url_prefix=address.prefix,
            timeout=REQUEST_SECONDS,
            pool_maxsize=10,
        )
        if max_answer_bytes:
            self._library.pool = LimitedPool(self._library.pool, max_answer_bytes)

    def send(self, method: str, target: str, body: bytes | None, content_type: str) -> tuple[int, bytes]:
        from opensearchpy import TransportError

        signature = self._signer.headers(method, self._url + target, body) if self._signer else {}
        try:
            status, headers, text = self._library.perform_request(
                method, target, body=body, ignore=range(600), headers={"content-type": content_type, **signature}
            )
        except TransportError as error:
            raise Unreachable(error.error) from None
        if "x-elastic-product" in headers:
            raise OtherProduct
        return status, text.encode(errors="surrogatepass")


class OpenSearchSink(ElasticsearchSink):
    transport = OpenSearchTransport
