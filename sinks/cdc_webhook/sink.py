"""The sink that posts changes to an HTTP endpoint."""

import hashlib
import secrets
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing

from cdc import CdcError, ChangeEvent, ContentRefused, FatalError, Finding, Sink, StatelessView
from cdc_webhook.endpoint import WebhookEndpoint
from cdc_webhook.settings import WebhookSettings


class WebhookView(StatelessView):
    """Posts one view's events, a batch in each request."""

    def __init__(self, settings: WebhookSettings) -> None:
        self.batch_size = settings.batch_size
        self._endpoint = WebhookEndpoint(settings)

    def send(self, events: Sequence[ChangeEvent]) -> None:
        message_id = hashlib.sha256(" ".join(event.id for event in events).encode()).hexdigest()[:32]
        body = b'{"events":[%b]}' % b",".join(event.to_json() for event in events)
        answer = self._endpoint.post(f"msg_{message_id}", body)
        if answer.status == 400 and len(events) == 1:
            self.send_nothing()  # many receivers answer a wrong signature with 400, and that is no event's fault
        if failure := self._endpoint.failure_of(answer):
            raise failure

    def send_nothing(self) -> None:
        """Posts an empty batch, which tests all but the content."""
        answer = self._endpoint.post(f"msg_{secrets.token_hex(16)}", b'{"events":[]}')
        if isinstance(failure := self._endpoint.failure_of(answer), ContentRefused):
            raise FatalError(
                f"{self._endpoint.name} answers {answer.status} even to a request with no event.",
                'Check that it has the same `secret`, and that it accepts {"events":[]}. No change is lost.',
            )
        if failure:
            raise failure

    def close(self) -> None:
        self._endpoint.close()


class WebhookSink(Sink):
    """A sink of `type: webhook`."""

    Settings = WebhookSettings

    def __init__(self, pipeline: str, name: str, settings: WebhookSettings) -> None:
        super().__init__(pipeline, name, settings)
        self._settings = settings

    def check(self) -> list[Finding]:
        try:
            with closing(WebhookView(self._settings)) as view:
                view.send_nothing()
        except CdcError as error:
            return [Finding.of(error, ("url",))]
        return []

    def view(self, name: str) -> WebhookView:
        return WebhookView(self._settings)

    def fingerprints(self, views: Collection[str]) -> Mapping[str, object]:
        """A webhook has nothing that could change while it is idle."""
        return dict.fromkeys(views, "")
