"""Columns and values as our SELECTs spell them."""

import re
from contextlib import suppress

from psycopg import sql

from cdc_postgres.catalog.table import Table
from cdc_postgres.identifiers import quote
from cdc_postgres.values.types import PgType

_needs_no_escape = re.compile(rb"[\w .:+-]*").fullmatch


def comparable(column: str, pg_type: PgType) -> str:
    """A domain over an enum has no operators without the cast."""
    return f"{column}::{pg_type.name}" if pg_type.output == "enum_out" else column


def typed(value: str, table: Table, column: str) -> str:
    """As a column's type. A cast would break when that is renamed, and need a grant on its schema."""
    return f"coalesce({value}, (NULL::{quote(table.schema, table.name)}).{quote(column)})"


def literal(text: bytes) -> str:
    if _needs_no_escape(text):
        return f"'{text.decode()}'"
    if b"\0" not in text:  # which is for Postgres to refuse
        with suppress(UnicodeDecodeError):  # in a SQL_ASCII database
            return sql.quote(text.decode())
    return "E'" + "".join(f"\\x{byte:02x}" for byte in text) + "'"
