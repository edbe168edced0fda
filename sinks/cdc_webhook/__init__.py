"""The webhook sink."""

from cdc_webhook.sink import WebhookSink

__all__ = ["WebhookSink"]
