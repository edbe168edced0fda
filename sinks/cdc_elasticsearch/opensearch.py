"""The sink for OpenSearch, which has a client of its own and can sign requests for AWS."""

from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from cdc import FatalError
from cdc.tls import aws_errors, no_aws_credentials
from cdc_elasticsearch.client import REQUEST_SECONDS, LimitedPool, SearchClient
from cdc_elasticsearch.sink import ElasticsearchSink


class OpenSearchClient(SearchClient):
    """The client for OpenSearch, on the optional package opensearch-py."""

    product = "OpenSearch"

    @cached_property
    def _library(self) -> Any:
        try:
            from opensearchpy import Urllib3HttpConnection
        except ModuleNotFoundError:
            remedy = "Install Headrace with its `opensearch` extra: pip install '.[opensearch]' in a clone."
            raise FatalError("A sink of `type: opensearch` needs the package opensearch-py.", remedy) from None
        url = urlsplit(self._settings.base_url)
        library: Any = Urllib3HttpConnection(
            url.hostname or "",
            url.port,
            headers=self._settings.login_headers,
            ssl_context=self._settings.tls.context() if self._settings.tls else None,
            use_ssl=url.scheme == "https",
            url_prefix=url.path,
            timeout=REQUEST_SECONDS,
            pool_maxsize=10,
        )
        if self._max_answer_bytes:
            library.pool = LimitedPool(library.pool, self._max_answer_bytes)
        return library

    @cached_property
    def _aws_session(self) -> Any:
        from botocore.session import Session

        return Session()

    def _signature(self, method: str, target: str, body: bytes | None) -> dict[str, str]:
        """The headers for Amazon OpenSearch Service, with the credentials that AWS's own library finds and renews."""
        with aws_errors():
            from botocore.auth import SigV4Auth
            from botocore.awsrequest import AWSRequest

            if (credentials := self._aws_session.get_credentials()) is None:
                raise no_aws_credentials()
            frozen = credentials.get_frozen_credentials()
        request = AWSRequest(method, self._settings.base_url + target, data=body)
        SigV4Auth(frozen, "es", self._settings.aws_region).add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}

    def _http(self, method: str, target: str, body: bytes | None, content_type: str) -> tuple[int, bytes]:
        library = self._library  # first, since it explains a missing package
        from opensearchpy import TransportError

        signature = self._signature(method, target, body) if self._settings.aws_iam else {}
        try:
            status, headers, text = library.perform_request(
                method, target, body=body, ignore=range(600), headers={"content-type": content_type, **signature}
            )
        except TransportError as error:
            raise self._unreachable(error.error) from None
        if "x-elastic-product" in headers:
            raise self._other_product()
        return status, text.encode(errors="surrogatepass")


class OpenSearchSink(ElasticsearchSink):
    """A sink of `type: opensearch`."""

    client_class = OpenSearchClient
