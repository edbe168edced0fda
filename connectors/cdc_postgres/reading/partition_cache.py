"""Postgres 14 remembers whether a table is published, and does not think again when it is attached or detached.

The changes of a new partition would then never come, and those of a former one would go on coming as its root's.
"""

import secrets
from collections.abc import Mapping

from cdc_postgres.catalog.publication import may_create_publications
from cdc_postgres.catalog.table import Table
from cdc_postgres.reading.captured import Tables
from cdc_postgres.stream.history import Gap

MENDED_IN = 150000


def forget_moved_partitions(tables: Tables, found: Mapping[str, Table], slot_is_new: bool) -> None:
    """Call before the mark that `found` waits for, so that the refresh after it covers all that went astray."""
    connection = tables.connection
    if connection.info.server_version >= MENDED_IN:
        return
    moved = False
    for captured in tables:
        old, new = captured.table, found.get(captured.table.topic)
        if new is None or (_leaves(new) == _leaves(old) and not captured.state.strays):
            continue
        moved = True
        if {*(old.leaves or ()), *captured.state.strays} - (new.leaves or {}).keys():
            captured.mark_stale()  # a former partition's writes may have overwritten any row
    if not moved:
        return
    if may_create_publications(connection):
        # Any change to any publication empties that memory, and does so again whenever the log is read again.
        name = f"cdc_{secrets.token_hex(8)}"
        connection.execute(f"CREATE PUBLICATION {name}; DROP PUBLICATION {name}".encode())
    elif not slot_is_new:
        raise Gap("partitions changed, which Postgres 14 may not follow unless the role has CREATE on the database")


def _leaves(table: Table) -> list[dict[int, str]]:
    return [member.leaves for member in table.members if member.leaves]
