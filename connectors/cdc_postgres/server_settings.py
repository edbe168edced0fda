"""The server's settings that a reader depends on."""

import re

from cdc import FatalError
from cdc_postgres.connection import Connection, one_row
from cdc_postgres.scope import Scope

_FREE_SLOTS = "SELECT current_setting('max_replication_slots')::int - count(*) FROM pg_replication_slots"


def setting(connection: Connection, name: str) -> str:
    return str(one_row(connection, "SELECT current_setting(%s)", name)[0])


def require_logical_wal(connection: Connection) -> None:
    if (level := setting(connection, "wal_level")) != "logical":
        raise FatalError(
            f"Postgres runs with wal_level={level}, so its log does not hold the rows.",
            "ALTER SYSTEM SET wal_level = logical; -- then restart Postgres. On Amazon RDS: rds.logical_replication=1",
        )


def require_free_slot(connection: Connection) -> None:
    if one_row(connection, _FREE_SLOTS)[0] < 1:
        raise FatalError(
            "Postgres has no replication slot free.",
            "Drop one that is no longer used, or raise max_replication_slots and restart Postgres.",
        )


def require_not_synchronous(connection: Connection, scope: Scope) -> None:
    """We confirm only what SELECT sees, and SELECT would see only what we confirm."""
    names = setting(connection, "synchronous_standby_names")
    if {"*", scope.application_name} & set(re.split(r'[\s,()"]+', names.lower())):
        raise FatalError(
            f"With synchronous_standby_names = '{names}' the reader could count as a synchronous standby, "
            "and every commit would hang.",
            "List your real standbys there by name.",
        )
