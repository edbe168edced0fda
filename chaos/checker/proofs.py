"""Follows what the pipeline's own comparison reports. No fault corrupts a view, so any drift is a false alarm."""

import json
from collections.abc import Collection
from typing import Any

from confluent_kafka import Message

from chaos.checker.topics import TopicConsumer

TOPIC = "chaos._verify"


class ProofChecker:
    def __init__(self, brokers: str) -> None:
        self.proofs = 0
        self._consumer = TopicConsumer(brokers, [TOPIC], 1)
        self._proved_from_ms: dict[str, int] = {}  # when each view's last proof began

    def check(self) -> list[str]:
        """Reads every record since the last call, so drift counts even if a later round has cleared it."""
        return [problem for _, message in self._consumer.new_messages() for problem in self._take(message)]

    def unproved(self, views: Collection[str], since_ms: float) -> list[str]:
        return [view for view in views if self._proved_from_ms.get(view, 0) < since_ms]

    def _take(self, message: Message) -> list[str]:
        kind, _, view = (message.key() or b"").decode().partition(":")
        record: dict[str, Any] = json.loads(message.value() or b"{}")
        if kind == "result" and record and record["proved_ms"] == record["ended_ms"]:
            self.proofs += 1
            self._proved_from_ms[view] = record["began_ms"]
        findings = (record.get("walk") or record).get("findings", {})
        if any(findings.get(each) for each in ("missing", "extra", "different")):
            return [f"drift that nobody planted: {view} has {findings}"]
        return []
