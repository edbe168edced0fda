"""What a pipeline file says under a connector of `type: postgres`."""

import codecs
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

from psycopg.conninfo import conninfo_to_dict
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    SecretStr,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from cdc import ConnectorSettings, Settings
from cdc.settings import TEXT, AlsoWritten, AwsIam, AwsIamSettings, ColumnNames, Name, invalid
from cdc.tls import TlsSettings
from cdc.topic_names import is_topic_name
from cdc.view_settings import Where
from cdc_postgres import identifiers
from cdc_postgres.url import libpq_url

SHORTEST_MASK_KEY = 16
MAX_TABLES = 200
MAX_SQL_BYTES = 64 << 10  # of one document, which the checkpoint holds

_REGION_IN_HOST = re.compile(r"\.([a-z]{2,4}(?:-[a-z]+)+-\d+)\.(?:rds\.)?amazonaws\.com")


def _table(name: object) -> tuple[str, str]:
    pattern = identifiers.parse(name) if isinstance(name, str) else None
    if not (pattern and pattern.exact):
        raise invalid("expected one table's name, such as orders, sales.orders or '\"Order Lines\"'.")
    return pattern.exact


def _topic(name: str) -> str:
    if not is_topic_name(name):
        raise invalid("a topic's name is up to 249 letters, digits, '.', '_' or '-'.")
    return name


def _join(value: object) -> object:
    if not isinstance(value, dict | str) or not value:
        raise invalid("expected pairs of columns, such as {customer_id: id}, or a foreign key's column or name.")
    return value


def _mask_key(key: SecretStr) -> SecretStr:
    if len(key) < SHORTEST_MASK_KEY:
        raise invalid(f"expected a secret key of {SHORTEST_MASK_KEY} characters or more: openssl rand -hex 32")
    return key


def _slot(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9_]{1,63}", name):
        raise invalid("a slot's name is up to 63 lower-case letters, digits or '_'.")
    return name


def _publication(name: str) -> str:
    if len(name.encode()) > 63 or "\0" in name:
        raise invalid("a publication's name is up to 63 bytes, with no NUL.")
    return name


def _sql(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise invalid("expected SQL.")
    return text


def _field_name(name: str) -> str:
    if not 0 < len(name.encode()) <= 63 or "\0" in name:
        raise invalid("a field's name is 1 to 63 bytes, as a column's is.")
    return name


def _read_sql(path: Path) -> str:
    """The text of a file, whichever byte order mark and line breaks its editor gave it."""
    content = None
    try:
        if path.is_file():  # a pipe could block for ever
            with path.open("rb") as file:
                content = file.read(MAX_SQL_BYTES + 1)
    except OSError as error:
        raise invalid(f"cannot read {path}: {error.strerror}.", "sql_file") from None
    if content is None:
        raise invalid(f"there is no file {path}. A relative path starts at the pipeline file's folder.", "sql_file")
    if len(content) > MAX_SQL_BYTES:
        raise invalid(f"{path} is larger than the limit of {MAX_SQL_BYTES >> 10} KB.", "sql_file")
    try:
        text = content.decode("utf-16" if content.startswith((codecs.BOM_LE, codecs.BOM_BE)) else "utf-8-sig")
    except UnicodeError:
        text = ""
    if not text.strip() or "\0" in text:
        raise invalid(f"{path} holds no SQL in UTF-8.", "sql_file")
    return text.replace("\r\n", "\n")


def _short_for(key: str) -> BeforeValidator:
    """Takes a lone value for a mapping that has only this key."""
    return BeforeValidator(lambda value: value if isinstance(value, dict) else {key: value})


TableName = Annotated[tuple[str, str], PlainValidator(_table), WithJsonSchema(TEXT)]
TopicName = Annotated[str, AfterValidator(_topic)]
Sql = Annotated[
    str, BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value), AfterValidator(_sql)
]
# The outer table's columns with the inner one's, or the column or name of a foreign key.
Join = Annotated[Mapping[str, str] | str, BeforeValidator(_join)]


class MaskSettings(Settings):
    """How a column's values are replaced before they reach Kafka."""

    hash: Annotated[SecretStr, AfterValidator(_mask_key)] | None = Field(
        None, description="A secret of 16 characters or more, with which each value is hashed."
    )
    constant: str | None = Field(None, description="The text that replaces each value. Give either this or `hash`.")

    @model_validator(mode="before")
    @classmethod
    def _hash_or_constant(cls, data: object) -> object:
        if not isinstance(data, dict) or len(data) != 1 or None in data.values():
            raise invalid('expected either {hash: "${MASK_KEY}"} or {constant: "***"}.')
        return data


class TableSettings(Settings):
    """One entry of `tables`: a table or a wildcard, and what to capture of it."""

    name: str = Field(description="[A name or a wildcard](configuration.md#table-names).")
    exclude: ColumnNames = Field(
        (),
        description="Columns that [never reach Kafka](../guides/postgres.md#excluded-columns), even if `columns` lists "
        "them. The exclusions of every matching entry hold. A column that no matching table has is an error.",
    )
    columns: ColumnNames = Field((), description="The only columns to capture, the key among them.")
    key: ColumnNames = Field(
        (),
        description="The columns of a unique index: `NOT NULL`, and within the replica identity. If "
        "left out, the primary key, or the replica identity's index.",
    )
    mask: Mapping[str, MaskSettings] = Field(
        {},
        description="Columns whose values are [hashed or replaced](../guides/postgres.md#masked-columns) before Kafka.",
    )
    only: bool = Field(
        False,
        description="Leaves out the rows of [tables that inherit from it](../guides/postgres.md#inheritance), as in "
        "SQL.",
    )
    topic: TopicName | None = Field(
        None,
        description="Up to 249 letters, digits, `.`, `_` or `-`. Not for a wildcard. If left out, "
        "`<pipeline>.<connector>.<schema>.<table>`.",
    )

    merge: Name | None = Field(
        None,
        description="Gives its tables [one topic](../guides/postgres.md#merged-tables), "
        "`<pipeline>.<connector>.<merge>`, which views read by this name.",
    )

    @cached_property
    def pattern(self) -> identifiers.TablePattern:
        if pattern := identifiers.parse(self.name):
            return pattern
        raise invalid(
            f"'{self.name}' is not a table's name. Write table, schema.table or schema.*, "
            """with double quotes as in SQL where a part needs them: '"Order Lines"'."""
        )

    @property
    def hidden(self) -> tuple[str, ...]:
        """The columns that it excludes or masks."""
        return tuple(dict.fromkeys((*self.exclude, *self.mask)))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.merge and self.topic:
            raise invalid("`merge` names the topic already. Keep one.", "topic")
        if not self.pattern.exact and self.topic:
            raise invalid("a wildcard cannot have a topic: each table needs its own. `merge` gives them one.", "topic")
        if len(set(self.key)) < len(self.key):
            raise invalid("a column is listed twice.", "key")
        return self


class ThroughSettings(Settings):
    """The link table of a many-to-many embed."""

    table: TableName = Field(description="The link table. It needs no key.")
    join: Join | None = Field(None, description="The join into it, written as an embed's is.")


class PartSettings(Settings):
    """What a document and an embed both have: a table, its columns, a filter, fields and embeds."""

    table: TableName | None = Field(
        None, description="One table, spelt as in `tables`, or a Postgres view. Give this, `sql` or `sql_file`."
    )
    columns: ColumnNames = Field(
        (), description="The columns to hold. All, if left out. A document always holds its key."
    )
    where: Where = Field(
        (),
        description="[Conditions](../guides/shaping.md#where) on the table's rows, which Postgres evaluates. A "
        "document that stops matching is deleted.",
    )
    embed: Mapping[str, "EmbedSettings"] = Field(
        {}, description="Embeds by field name, nested to any depth, with up to 200 tables in all."
    )
    fields: Mapping[Annotated[str, AfterValidator(_field_name)], Sql] = Field(
        {},
        description="[Computed fields](../guides/documents.md#computed-fields) by name: each an SQL expression, or a "
        "`SELECT` of one value, in which the row goes by its table's name.",
    )

    def parts(self) -> Iterator["PartSettings"]:
        """Yields this part, and its embeds at any depth."""
        yield self
        for embed in self.embed.values():
            yield from embed.parts()

    def table_names(self) -> list[tuple[str, str]]:
        links = (embed.through for part in self.parts() for embed in part.embed.values())
        return [part.table for part in self.parts() if part.table] + [link.table for link in links if link]


class EmbedSettings(PartSettings):
    """Related rows that are nested in a document."""

    table: TableName = Field(description="One table, spelt as in `tables`. It needs a key.")
    join: Join | None = Field(
        None,
        description="`{outer column: embedded column, ...}`, which needs no foreign key. Or a foreign key's column or"
        " name. If left out, the one foreign key.",
    )
    through: Annotated[ThroughSettings, _short_for("table"), AlsoWritten(TEXT)] | None = Field(
        None,
        description="A link table. The embed's own `join` then leads out of it, and `where` and `order_by` may name "
        "its columns. If left out, the one table that refers to both.",
    )
    order_by: ColumnNames = Field(
        (),
        description="Columns, each with `desc` if wanted. The table's key breaks ties, so an array's order is fixed.",
    )

    @property
    def order(self) -> list[tuple[str, bool]]:
        """Each column, and whether it descends."""
        terms = (term.strip() for listed in self.order_by for term in listed.split(","))
        matches = (re.fullmatch(r"(-?)(.*?)(?:\s+(asc|desc))?", term, re.IGNORECASE | re.DOTALL) for term in terms)
        return [(match[2], bool(match[1]) or (match[3] or "").lower() == "desc") for match in matches if match]


class DocumentSettings(PartSettings):
    """A table's rows, each with its related rows and computed fields, or the rows of any query."""

    topic: TopicName | None = Field(None, description="If left out, `<pipeline>.<connector>.<name>`.")
    sql: Sql | None = Field(
        None,
        description="[A `SELECT`](../guides/documents.md#any-select) whose rows are the documents. It needs `key`.",
    )
    sql_file: str | None = Field(None, description="A file that holds the `sql`, relative to the pipeline file.")
    key: ColumnNames = Field(
        (),
        description="The columns that identify a document. Required for a query or a view. For a table, those of a "
        "unique index; if left out, the table's key.",
    )
    depends_on: Annotated[
        tuple[TableName, ...] | None,
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
        AlsoWritten(TEXT),
    ] = Field(
        None,
        description="The tables that [your own functions](../guides/documents.md#your-own-functions) read, or `[]`. "
        "Required if the SQL calls one.",
    )

    @property
    def sql_texts(self) -> list[str]:
        return [self.sql] if self.sql else [text for part in self.parts() for text in part.fields.values()]

    @model_validator(mode="before")
    @classmethod
    def _has_one_source(cls, data: object, info: ValidationInfo) -> object:
        if not isinstance(data, dict):
            return data
        if len(given := [key for key in ("table", "sql", "sql_file") if data.get(key) is not None]) > 1:
            raise invalid(f"`{given[0]}` says where the documents come from too. Keep one.", given[1])
        if not isinstance(name := data.get("sql_file"), str):
            return data
        return {**data, "sql": _read_sql((info.context or {}).get("folder", Path.cwd()) / name)}

    @model_validator(mode="before")
    @classmethod
    def _has_no_order(cls, data: object) -> object:
        if isinstance(data, dict) and "order_by" in data:
            raise invalid("documents have no order among themselves. It belongs on an embed.", "order_by")
        return data

    @model_validator(mode="after")
    def _within_limit(self) -> Self:
        if len(self.table_names()) > MAX_TABLES:
            raise invalid(f"a document can join at most {MAX_TABLES} tables.", "embed")
        if sum(len(text.encode()) for text in self.sql_texts) > MAX_SQL_BYTES:
            raise invalid(
                f"a document can have at most {MAX_SQL_BYTES >> 10} KB of SQL. Move some into a Postgres view."
            )
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not (self.table or self.sql):
            raise invalid("this key is required, unless there is `sql` or `sql_file`.", "table")
        if len(set(self.key)) < len(self.key):
            raise invalid("a column is listed twice.", "key")
        if self.sql and not self.key:
            raise invalid("this key is required: the columns of the query that identify a document.", "key")
        for key in ("columns", "where", "fields", "embed") if self.sql else ():
            if getattr(self, key):
                raise invalid("this goes with `table`. Write it into the query instead.", key)
        return self


class OutboxSettings(Settings):
    """A table whose inserts become messages. All but `table`, `topic_prefix` and `existing_rows` name a column."""

    table: TableName = Field(description="The outbox. It needs a primary key.")
    topic_prefix: TopicName = Field(
        description="Each row's topic must start with this. It cannot lie within `<pipeline>.<connector>.`."
    )
    existing_rows: Literal["send", "skip"] | None = Field(
        None,
        description="What [the first start](../guides/outbox.md#the-start) does with the rows that the table already "
        "holds. Required if it holds any then.",
    )
    topic: str = Field("topic", description="The column with the topic's whole name.")
    key: str = Field("key", description="The column with the message's key. Messages with a NULL key have no order.")
    payload: str = Field(
        "payload",
        description="The column with its value: JSON as JSON, `bytea` as its bytes, anything else as text. NULL is a "
        "tombstone.",
    )
    headers: str | None = Field(None, description="A column with a JSON object of headers.")

    @property
    def columns(self) -> dict[str, str]:
        """The outbox's columns, by the setting that names each."""
        named = {"topic": self.topic, "key": self.key, "payload": self.payload, "headers": self.headers}
        return {role: column for role, column in named.items() if column is not None}


class PostgresSettings(ConnectorSettings):
    """A Postgres database, and what to capture from it."""

    url: Annotated[SecretStr, AfterValidator(lambda url: SecretStr(libpq_url(url.get_secret_value())))] = Field(
        description="A libpq URL or `key=value` string, or [an application's URL](../guides/postgres.md#the-url). It "
        "may list several hosts, of which the primary is used. It must lead to Postgres itself, not to a pooler."
    )
    password: SecretStr | None = Field(
        None,
        description="The password, if `url` has none. It takes [any character](../operations/security.md#secrets) as "
        "it is.",
    )
    aws_iam: AwsIam = Field(
        False,
        description="Logs in to [Amazon RDS or Aurora](../guides/postgres.md#amazon-rds-and-aurora) with IAM tokens.",
    )
    tls: TlsSettings | None = Field(None, description="Turns [TLS](../operations/security.md#tls) on, even as `{}`.")
    tables: list[Annotated[TableSettings, _short_for("name"), AlsoWritten(TEXT)]] = Field(
        [],
        min_length=1,
        description="The tables to capture: names, wildcards or entries. A connector needs this, `documents` or "
        "`outbox`.",
    )
    documents: Mapping[Name, DocumentSettings] = Field(
        {}, description="[Rows with their related rows and computed fields, or any query](../guides/documents.md)."
    )
    outbox: OutboxSettings | None = Field(
        None, description="[A table whose inserts become messages](../guides/outbox.md)."
    )
    slot: Annotated[str, AfterValidator(_slot)] | None = Field(
        None,
        description="Up to 63 lower-case letters, digits or `_`. Created if it is missing. If left out, "
        "`cdc_<pipeline>_<connector>`.",
    )
    publication: Annotated[str, Field(min_length=1), AfterValidator(_publication)] | None = Field(
        None,
        description="Up to 63 bytes. One that is named here is a DBA's: Headrace never creates, alters or drops it. "
        "If left out, `cdc_<pipeline>_<connector>`.",
    )
    wal_limit: Literal["unlimited"] | None = Field(
        None,
        description="Lets a slot be made though `max_slot_wal_keep_size` [sets no "
        "cap](../operations/runbook.md#the-cap-on-wal). A stopped pipeline can then fill Postgres's disk.",
    )

    @property
    def aws_region(self) -> str | None:
        """The region for IAM tokens, or None without `aws_iam`."""
        if isinstance(self.aws_iam, AwsIamSettings):
            return self.aws_iam.region
        named = _REGION_IN_HOST.search(str(conninfo_to_dict(self.url.get_secret_value()).get("host")))
        return named[1] if named and self.aws_iam else None

    @model_validator(mode="after")
    def _fits_the_url(self) -> Self:
        parts = conninfo_to_dict(self.url.get_secret_value())
        if self.password and parts.get("password"):
            raise invalid("`url` has a password too. Keep one.", "password")
        if self.tls and parts.get("sslmode") in ("disable", "allow"):
            raise invalid(f"`url` has sslmode={parts['sslmode']}. Remove one of the two.", "tls")
        if not self.aws_iam:
            return self
        if self.password or parts.get("password"):
            raise invalid("this takes the place of a password. Keep one.", "aws_iam")
        if not (parts.get("user") and parts.get("host")) or "," in f"{parts['host']}{parts.get('port')}":
            raise invalid("a token is for one user at one endpoint. Name one host and the user in `url`.", "aws_iam")
        if parts.get("sslmode") in ("disable", "allow"):
            raise invalid(f"a token is sent only over TLS, and `url` has sslmode={parts['sslmode']}.", "aws_iam")
        if not self.aws_region:
            raise invalid("`url` does not tell the region. Name it: {region: eu-west-1}.", "aws_iam")
        return self

    @model_validator(mode="after")
    def _each_table_once(self) -> Self:
        if not (self.tables or self.documents or self.outbox):
            raise invalid("this key is required, unless there are `documents` or an `outbox`.", "tables")
        seen = set()
        for index, table in enumerate(self.tables):
            if table.pattern.exact and table.pattern.exact in seen:
                raise invalid(f"{table.name} is listed twice.", "tables", index)
            if table.merge in self.documents:
                raise invalid("a document has this name too. Rename one of them.", "tables", index, "merge")
            seen.add(table.pattern.exact)
        return self
