"""The Postgres connector."""

from cdc_postgres.connector import PostgresConnector

__all__ = ["PostgresConnector"]
