import json

from cdc.operations import dlq
from tests.support.waiting import eventually


def configure(rig, receiver, tables, views, cache=None, **options):
    """A pipeline whose sink `hooks` has these views."""
    rig.configure(tables, cache=cache, **options)
    rig.set_keys(sinks=json.loads(rig.file.read_text())["sinks"] | {"hooks": receiver.sink(**views)})


def letters(rig):
    return sorted((each.place, each.letter.key) for each in dlq.unresolved(rig.pipeline()))


def drop_slot(rig):
    """Call it while no reader runs. All that was written since is lost in a gap."""
    eventually(
        lambda: rig.sql("SELECT active FROM pg_replication_slots WHERE slot_name = %s", [rig.slot]) == [(False,)]
    )
    rig.sql("SELECT pg_drop_replication_slot(%s)", [rig.slot])
