"""What a pipeline file says under a connector of `type: postgres`."""

import re
from functools import cached_property
from typing import Annotated, Self

import psycopg
from psycopg.conninfo import conninfo_to_dict
from pydantic import BeforeValidator, Field, SecretStr, field_validator, model_validator

from cdc import ConnectorSettings, Settings
from cdc.config.settings import ColumnNames, invalid, is_host
from cdc.log.names import is_topic_name
from cdc_postgres import identifiers


class TableSettings(Settings):
    name: str
    exclude: ColumnNames = ()
    columns: ColumnNames = ()
    key: ColumnNames = ()
    topic: str | None = None

    @cached_property
    def pattern(self) -> identifiers.Pattern:
        if pattern := identifiers.parse(self.name):
            return pattern
        raise invalid(
            f"'{self.name}' is not a table's name. Write table, schema.table or schema.*, "
            """with double quotes as in SQL where a part needs them: '"Order Lines"'."""
        )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.pattern.exact and self.topic:
            raise invalid("a wildcard cannot have a topic: each table needs its own.", "topic")
        if self.exclude and self.columns:
            raise invalid("give either `columns` or `exclude`, not both.", "exclude")
        if len(set(self.key)) < len(self.key):
            raise invalid("a column is listed twice.", "key")
        if self.topic is not None and not is_topic_name(self.topic):
            raise invalid("a topic's name is up to 249 letters, digits, '.', '_' or '-'.", "topic")
        return self


_Table = Annotated[TableSettings, BeforeValidator(lambda value: value if isinstance(value, dict) else {"name": value})]


class PostgresSettings(ConnectorSettings):
    url: SecretStr
    tables: list[_Table] = Field(min_length=1)
    slot: str | None = None
    publication: str | None = Field(None, min_length=1)

    @field_validator("url")
    @classmethod
    def _readable(cls, url: SecretStr) -> SecretStr:
        try:
            parts = conninfo_to_dict(url.get_secret_value())
        except psycopg.ProgrammingError:  # its text may quote the password
            parts = {}
        # A stray @ or / leaves part of the password in the host, port or database, which messages show.
        misplaced = "@" in f"{parts.get('host')}{parts.get('dbname')}"
        hosts = [host for host in str(parts.get("host", "")).split(",") if host and not host.startswith("/")]
        if (
            not parts
            or misplaced
            or not all(map(is_host, hosts))
            or not re.fullmatch(r"[\d,]*", str(parts.get("port", "")))
        ):
            raise invalid("expected postgresql://user:password@host:port/database. Percent-encode any @ : / or %.")
        return url

    @field_validator("slot")
    @classmethod
    def _slot_name(cls, slot: str) -> str:
        if not re.fullmatch(r"[a-z0-9_]{1,63}", slot):
            raise invalid("a slot's name is up to 63 lower-case letters, digits or '_'.")
        return slot

    @field_validator("publication")
    @classmethod
    def _publication_name(cls, publication: str) -> str:
        if len(publication.encode()) > 63 or "\0" in publication:
            raise invalid("a publication's name is up to 63 bytes, with no NUL.")
        return publication

    @model_validator(mode="after")
    def _each_table_once(self) -> Self:
        seen = set()
        for index, table in enumerate(self.tables):
            if table.pattern.exact and table.pattern.exact in seen:
                raise invalid(f"{table.name} is listed twice.", "tables", index)
            seen.add(table.pattern.exact)
        return self
