"""What the settings alone decide: which tables are meant, and the names of topics, slot and publication."""

import hashlib

from msgspec import Struct

from cdc.log.names import InternalTopics, topic_name
from cdc_postgres.settings import PostgresSettings

MAX_NAME_BYTES = 63


class Rules(Struct, frozen=True, omit_defaults=True):
    """What the settings ask of one table."""

    topic: str
    exclude: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    key: tuple[str, ...] = ()


class Scope:
    def __init__(self, pipeline: str, connector: str, settings: PostgresSettings) -> None:
        self.settings = settings
        self.owner = f"Headrace pipeline {pipeline}, connector {connector}"
        self.reserved_topics = InternalTopics(pipeline, connector).all
        self._prefix = (pipeline, connector)
        name = f"cdc_{pipeline}_{connector}".lower().replace("-", "_")
        if len(name) > MAX_NAME_BYTES:
            name = f"{name[: MAX_NAME_BYTES - 9]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        self.slot = settings.slot or name
        self.publication = settings.publication or name
        self.application_name = name
        self.named = {table.pattern.exact: i for i, table in enumerate(settings.tables) if table.pattern.exact}
        self._wildcards = [(i, table.pattern) for i, table in enumerate(settings.tables) if not table.pattern.exact]

    def entries(self, schema: str, table: str) -> list[int]:
        """The indexes in `tables` that match, one that names the table first."""
        matching = [index for index, pattern in self._wildcards if pattern.matches(schema, table)]
        return [self.named[schema, table], *matching] if (schema, table) in self.named else matching

    def rules(self, schema: str, table: str) -> Rules | None:
        entries = [self.settings.tables[index] for index in self.entries(schema, table)]
        if not entries:
            return None
        # Every matching entry's exclusions hold, so that naming a table never uncovers a column.
        exclude = tuple(sorted({column for entry in entries for column in entry.exclude}))
        first = entries[0]
        return Rules(first.topic or topic_name(*self._prefix, schema, table), exclude, first.columns, first.key)
