"""The sink for OpenSearch, which has a transport of its own and can sign requests for AWS."""

from typing import Any
from urllib.parse import urlsplit

from cdc import FatalError
from cdc.tls import AWS_REMEDY, aws_errors
from cdc_elasticsearch.client import REQUEST_SECONDS, LimitedPool, NoResponse, OtherProduct, Transport
from cdc_elasticsearch.settings import ElasticsearchSettings
from cdc_elasticsearch.sink import ElasticsearchSink


class OpenSearchTransport(Transport):
    """The transport to OpenSearch, through the optional package opensearch-py."""

    product = "OpenSearch"

    def __init__(self, settings: ElasticsearchSettings, max_answer_bytes: int | None) -> None:
        try:
            from opensearchpy import Urllib3HttpConnection
        except ModuleNotFoundError:
            remedy = "Install Headrace with its `opensearch` extra: pip install '.[opensearch]' in a clone."
            raise FatalError("A sink of `type: opensearch` needs the package opensearch-py.", remedy) from None
        self._signer = _SigV4Signer(settings.aws_region) if settings.aws_region else None
        self._url = settings.base_url
        parts = urlsplit(self._url)
        self._library: Any = Urllib3HttpConnection(
            parts.hostname or "",
            parts.port,
            headers=settings.login_headers,
            ssl_context=settings.tls.context() if settings.tls else None,
            use_ssl=parts.scheme == "https",
            url_prefix=parts.path,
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
            raise NoResponse(error.error) from None
        if "x-elastic-product" in headers:
            raise OtherProduct
        return status, text.encode(errors="surrogatepass")


class OpenSearchSink(ElasticsearchSink):
    """A sink of `type: opensearch`."""

    transport = OpenSearchTransport


class _SigV4Signer:
    """Signs requests to Amazon OpenSearch Service, with the credentials that AWS's own library finds and renews."""

    def __init__(self, region: str) -> None:
        with aws_errors():
            from botocore.session import Session
        self._session = Session()
        self._region = region

    def headers(self, method: str, url: str, body: bytes | None) -> dict[str, str]:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        with aws_errors():
            if (credentials := self._session.get_credentials()) is None:
                raise FatalError("`aws_iam` is set, and no AWS credentials were found.", AWS_REMEDY)
            frozen = credentials.get_frozen_credentials()
        request = AWSRequest(method, url, data=body)
        SigV4Auth(frozen, "es", self._region).add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}
