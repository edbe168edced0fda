"""What a pipeline file says under `outbox:`."""

from cdc import Settings
from cdc_postgres.names import TableName, TopicName


class OutboxSettings(Settings):
    """All but `table` and `topic_prefix` name a column."""

    table: TableName
    topic_prefix: TopicName
    topic: str = "topic"
    key: str = "key"
    payload: str = "payload"
    headers: str | None = None

    @property
    def columns(self) -> dict[str, str]:
        """By the key that names each."""
        named = {"topic": self.topic, "key": self.key, "payload": self.payload, "headers": self.headers}
        return {role: column for role, column in named.items() if column is not None}
