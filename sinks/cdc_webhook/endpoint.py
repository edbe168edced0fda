"""Posts signed requests as Standard Webhooks describes, and decides what each answer means."""

import base64
import hmac
import re
import time
from contextlib import suppress
from http.client import responses
from typing import NamedTuple
from urllib.parse import unquote, unquote_to_bytes

import urllib3
from urllib3 import BaseHTTPResponse, exceptions

from cdc import CdcError, ContentRefused, FatalError, ServerWait, TransientError
from cdc.retry import pause_seconds
from cdc.tls import tls_refusal
from cdc_webhook.settings import WebhookSettings

_BODY_BYTES = 8 << 10  # of an answer. If it has more, the connection is closed and the rest is never read.
_BODY_SECONDS = 1
_QUOTED_LENGTH = 300
_SHORTEST_SECRET = 6
_ABOUT_CONTENT = (400, 409, 413, 422)
_TEMPORARY = (408, 421, 423, 425, 429)


class EndpointAnswer(NamedTuple):
    """An answer's status, its Retry-After, and the start of its body."""

    status: int
    retry_after: str
    body: bytes


class WebhookEndpoint:
    """One connection to a webhook's URL. No error quotes more of that URL than its host and port."""

    def __init__(self, settings: WebhookSettings) -> None:
        url = settings.url_parts
        login, _, address = url.netloc.rpartition("@")
        self.name = f"The webhook at {address}"
        self._settings = settings
        self._url = url._replace(netloc=address).geturl()
        self._headers = urllib3.HTTPHeaderDict({"content-type": "application/json", "user-agent": "Headrace"})
        if login:
            pair = unquote_to_bytes(login if ":" in login else f"{login}:")
            self._headers["authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        self._headers.update({name: value.get_secret_value().strip() for name, value in settings.headers.items()})
        self._pool: urllib3.PoolManager | None = None
        self._paused_until = 0.0
        self._paused_by = ""

    def post(self, message_id: str, body: bytes) -> EndpointAnswer:
        """Raises if there is no answer, and makes no request while the last answer's Retry-After lasts."""
        if (left := self._paused_until - time.monotonic()) > 0:
            raise TransientError(self._paused_by, f"It has asked for no request for another {left:.0f} s.")
        with ServerWait(self.name):
            answer = self._request(self._signed_headers(message_id, body), body)
        if isinstance(failure := self.failure_of(answer), TransientError):
            self._paused_until = time.monotonic() + pause_seconds(answer.retry_after, time.time())
            self._paused_by = failure.problem
        return answer

    def failure_of(self, answer: EndpointAnswer) -> CdcError | None:
        status = answer.status
        problem = f"{self.name} answered {status} {responses.get(status, '')}".strip() + "."
        if 200 <= status < 300:
            return None
        if status in _ABOUT_CONTENT:  # the body may quote a row, so it goes only into a dead letter
            return ContentRefused(f"{problem} {self._quoted(answer.body)}".strip())
        if status in _TEMPORARY or status >= 500:
            return TransientError(problem)
        if status in (401, 403, 407):
            return FatalError(problem, "Correct `secret`, `headers` or the login in `url`. No change is lost.")
        if 300 <= status < 400:
            return FatalError(problem, "No redirect is followed. Put the address that it leads to in `url`.")
        return FatalError(problem, "Check `url`, and that it takes a POST of JSON. No change is lost.")

    def close(self) -> None:
        if self._pool:
            self._pool.clear()

    def _signed_headers(self, message_id: str, body: bytes) -> urllib3.HTTPHeaderDict:
        headers, now = self._headers.copy(), int(time.time())
        headers.update({"webhook-id": message_id, "webhook-timestamp": str(now)})
        if key := self._settings.signing_key:
            signature = hmac.digest(key, f"{message_id}.{now}.".encode() + body, "sha256")
            headers["webhook-signature"] = f"v1,{base64.b64encode(signature).decode()}"
        return headers

    def _request(self, headers: urllib3.HTTPHeaderDict, body: bytes) -> EndpointAnswer:
        seconds = self._settings.timeout.total_seconds()
        if self._pool is None:
            context = self._settings.tls.context() if self._settings.tls else None
            self._pool = urllib3.PoolManager(ssl_context=context, retries=False, timeout=urllib3.Timeout(total=seconds))
        try:
            response = self._pool.urlopen(
                "POST", self._url, redirect=False, body=body, headers=headers, preload_content=False
            )
        except exceptions.HTTPError as error:
            raise self._unanswered(error, seconds) from None
        return EndpointAnswer(response.status, response.headers.get("retry-after", ""), _start_of_body(response))

    def _unanswered(self, error: exceptions.HTTPError, seconds: float) -> CdcError:
        if isinstance(error, exceptions.SSLError) and (refusal := tls_refusal(self.name, str(error))):
            return refusal
        if isinstance(error, exceptions.TimeoutError) and not isinstance(error, exceptions.NewConnectionError):
            return TransientError(f"{self.name} has not answered within {seconds:g} s.")
        # Only the system's own words, since the library's may quote the URL or what the server sent.
        causes = (each.strerror for each in (error.__cause__, *error.args) if isinstance(each, OSError))
        cause = next(filter(None, causes), "the connection ended without an answer in HTTP")
        return TransientError(f"{self.name} cannot be reached: {cause}.", "Check that it is running, and `url`.")

    def _quoted(self, body: bytes) -> str:
        """An error page may repeat the request's path or headers."""
        url, text = self._settings.url_parts, body.decode(errors="replace")
        given = [url.path, url.query, url.netloc.rpartition("@")[0], self._headers.get("authorization", "")]
        given += [each.get_secret_value() for each in (self._settings.secret, *self._settings.headers.values()) if each]
        parts = {part for each in given for part in (each, *re.split(r"[/&=: ]", each))}
        for secret in sorted(parts | set(map(unquote, parts)), key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        text = " ".join(text.split())
        return text if len(text) <= _QUOTED_LENGTH else f"{text[:_QUOTED_LENGTH]} [...]"


def _start_of_body(response: BaseHTTPResponse) -> bytes:
    """The status has decided, so a body that is huge, slow or broken costs only its connection."""
    body, deadline = b"", time.monotonic() + _BODY_SECONDS
    with suppress(exceptions.HTTPError, OSError):
        while len(body) < _BODY_BYTES and time.monotonic() < deadline:
            if not (part := response.read1(_BODY_BYTES, decode_content=False)):
                response.release_conn()
                return body
            body += part
    response.close()
    response.release_conn()
    return body
