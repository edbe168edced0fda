"""The sink for OpenSearch, which has a transport of its own and can sign requests for AWS."""

from typing import Any
from urllib.parse import urlsplit

from cdc import FatalError, TransientError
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
            raise _missing_extra("A sink of `type: opensearch`", "opensearch-py", "opensearch") from None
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
        try:
            from botocore.session import Session
        except ModuleNotFoundError:
            raise _missing_extra("`aws_iam`", "botocore", "aws") from None
        self._session = Session()
        self._region = region

    def headers(self, method: str, url: str, body: bytes | None) -> dict[str, str]:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            if (credentials := self._session.get_credentials()) is None:
                remedy = "Give this machine or container an IAM role, or set AWS_PROFILE or AWS_ACCESS_KEY_ID."
                raise FatalError("`aws_iam` is set, and no AWS credentials were found.", remedy)
            frozen = credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError) as error:
            raise TransientError(f"Cannot get AWS credentials: {error}") from None
        request = AWSRequest(method, url, data=body)
        SigV4Auth(frozen, "es", self._region).add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}


def _missing_extra(feature: str, package: str, extra: str) -> FatalError:
    remedy = f"Install Headrace with its `{extra}` extra: pip install '.[{extra}]' in a clone."
    return FatalError(f"{feature} needs the package {package}.", remedy)
