"""Steps that the tests of the reader share."""

from tests.support.waiting import eventually

# Incompressible and past 2 kB, so that Postgres stores it out of line and leaves it out of updates.
LARGE = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 400) n)"


def streaming(rig, ddl, tables=("items",), **options):
    rig.sql(ddl)
    rig.configure(list(tables), **options)
    running = rig.start()
    rig.wait()
    return running


def changes(rig, table="items"):
    rig.wait()
    return [(event["op"], event["before"], event["after"]) for event in rig.events(table)]


def reads(rig, table="items"):
    """The keys that refreshes have emitted, in order."""
    return [after["id"] for op, _, after in changes(rig, table) if op == "r"]


def drop_slot(rig):
    free = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = %s AND NOT active"
    eventually(lambda: rig.sql(free, [rig.slot]))
