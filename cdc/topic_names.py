"""The names of Kafka topics and consumer groups."""

import hashlib
import re
from dataclasses import dataclass

MAX_TOPIC_LENGTH = 249


def topic_name(*parts: str) -> str:
    """Joins parts with dots. A byte that Kafka refuses, or a dot inside a part, becomes `-` and its hex."""
    name = ".".join(re.sub(rb"[^\w-]", lambda match: b"-%02x" % match[0][0], part.encode()).decode() for part in parts)
    if len(name) > MAX_TOPIC_LENGTH:
        return f"{name[: MAX_TOPIC_LENGTH - 17]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"
    return name


def is_topic_name(name: str) -> bool:
    return bool(re.fullmatch(rf"[A-Za-z0-9._-]{{1,{MAX_TOPIC_LENGTH}}}", name)) and name not in (".", "..")


def collision_key(topic: str) -> str:
    """Kafka refuses two topics that differ only in `.` and `_`."""
    return topic.replace(".", "_")


@dataclass(frozen=True)
class InternalTopics:
    """The topics that one connector or sink keeps for itself."""

    pipeline: str
    component: str

    @property
    def checkpoint(self) -> str:
        return topic_name(self.pipeline, self.component, "_checkpoint")

    @property
    def schemas(self) -> str:
        return topic_name(self.pipeline, self.component, "_schemas")

    @property
    def dead_letters(self) -> str:
        return topic_name(self.pipeline, self.component, "_dead-letters")

    @property
    def all(self) -> list[str]:
        return [self.checkpoint, self.schemas, self.dead_letters]


def definitions_topic(pipeline: str) -> str:
    return topic_name(pipeline, "_definitions")


def failures_topic(pipeline: str) -> str:
    return topic_name(pipeline, "_failures")


def verify_topic(pipeline: str) -> str:
    """Also the name of the consumer group and of the transactional id of the instance that verifies."""
    return topic_name(pipeline, "_verify")


def verify_journal_topic(pipeline: str) -> str:
    return topic_name(pipeline, "_verify-journal")


def group_name(pipeline: str, view_label: str, generation_id: str) -> str:
    return f"{pipeline}.{view_label}.{generation_id}"
