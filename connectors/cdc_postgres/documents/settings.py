"""What a pipeline file says under `documents:`."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from cdc import Settings
from cdc.config.conditions import Where
from cdc.config.settings import ColumnNames, invalid
from cdc.config.spellings import TEXT, AlsoWritten
from cdc_postgres.names import TableName, TopicName

MAX_TABLES = 200


def _join(value: object) -> object:
    if not isinstance(value, dict | str) or not value:
        raise invalid("expected pairs of columns, such as {customer_id: id}, or a foreign key's column or name.")
    return value


# The outer table's columns with the inner one's, or the column or name of a foreign key.
Join = Annotated[Mapping[str, str] | str, BeforeValidator(_join)]


class ThroughSettings(Settings):
    table: TableName = Field(description="The link table. It needs no key.")
    join: Join | None = Field(None, description="The join into it, written as an embed's is.")


class PartSettings(Settings):
    table: TableName = Field(description="One table, spelt as in `tables`. It needs a key.")
    columns: ColumnNames = Field(
        (), description="The columns to hold. All, if left out. A document always holds its key."
    )
    where: Where = Field(
        (),
        description="[Conditions](shaping.md#where) on the table's rows, which Postgres evaluates. A document that "
        "stops matching is deleted.",
    )
    embed: Mapping[str, "EmbedSettings"] = Field(
        {}, description="Embeds by field name, nested to any depth, with up to 200 tables in all."
    )

    def table_names(self) -> Iterator[tuple[str, str]]:
        yield self.table
        for embed in self.embed.values():
            yield from [embed.through.table] if embed.through else []
            yield from embed.table_names()


_Through = Annotated[
    ThroughSettings,
    BeforeValidator(lambda value: value if isinstance(value, dict) else {"table": value}),
    AlsoWritten(TEXT),
]


class EmbedSettings(PartSettings):
    join: Join | None = Field(
        None,
        description="`{outer column: embedded column, ...}`, which needs no foreign key. Or a foreign key's column or"
        " name. If left out, the one foreign key.",
    )
    through: _Through | None = Field(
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
    topic: TopicName | None = Field(None, description="If left out, `<pipeline>.<connector>.<name>`.")

    @model_validator(mode="before")
    @classmethod
    def _has_no_order(cls, data: object) -> object:
        if isinstance(data, dict) and "order_by" in data:
            raise invalid("documents have no order among themselves. It belongs on an embed.", "order_by")
        return data

    @model_validator(mode="after")
    def _within_limit(self) -> Self:
        if sum(1 for _ in self.table_names()) > MAX_TABLES:
            raise invalid(f"a document can join at most {MAX_TABLES} tables.", "embed")
        return self
