"""Every kind of fault, and how often each is drawn."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from random import Random

from chaos.faults import connections, edits, migrations, operations, processes, servers, shards, webhook
from chaos.faults.scene import Scene


@dataclass(frozen=True)
class Kind:
    """`inflict` returns once its fault has been lifted. It is true only if the fault met something."""

    inflict: Callable[[Scene, Random], bool]
    weight: int
    slow: bool = False  # it takes half a minute or more
    heals: bool = False  # a table or a view is filled again after it, which would hide another fault's damage

    @property
    def name(self) -> str:
        return self.inflict.__name__

    @property
    def group(self) -> str:
        return self.inflict.__module__.rpartition(".")[2]


KINDS = {
    kind.name: kind
    for kind in (
        Kind(processes.kill_reader, 7),
        Kind(processes.kill_worker, 10),
        Kind(processes.kill_copy, 1),
        Kind(processes.kill_stream, 2),
        Kind(processes.zombie_stream, 1, slow=True),
        Kind(processes.kill_verifier, 2),
        Kind(processes.zombie_verifier, 2),
        Kind(processes.rebalance, 6),
        Kind(processes.zombie_reader, 5),
        Kind(processes.zombie_worker, 6),
        Kind(processes.long_zombie_reader, 1, slow=True),
        Kind(processes.long_zombie_worker, 1, slow=True),
        Kind(connections.cut, 18),
        Kind(connections.stall, 16),
        Kind(connections.half_open, 12),
        Kind(connections.half_open_for_good, 1, slow=True),
        Kind(connections.lose_reply, 18),
        Kind(webhook.fail_requests, 6),
        Kind(shards.crash_redis_node, 3),
        Kind(shards.reshard, 4),
        Kind(servers.crash_postgres, 2),
        Kind(servers.crash_broker, 1),
        Kind(servers.crash_elasticsearch, 1, slow=True),
        Kind(servers.crash_redis, 3),
        Kind(servers.fail_over, 1, heals=True),
        Kind(servers.fail_over_losing_commits, 1, heals=True),
        Kind(operations.drop_slot, 1, heals=True),
        Kind(operations.flush_redis, 3, heals=True),
        Kind(operations.delete_index, 2, heals=True),
        Kind(operations.alter_table, 6, heals=True),
        Kind(operations.rebuild, 2, heals=True),
        Kind(migrations.truncate_and_reload, 2, heals=True),
        Kind(migrations.rename_table, 2, heals=True),
        Kind(migrations.swap_table, 2, heals=True),
        Kind(migrations.change_key, 2, heals=True),
        Kind(migrations.rename_column, 2, heals=True),
        Kind(edits.edit_mapping, 1, heals=True),
        Kind(edits.edit_filter, 1, heals=True),
        Kind(edits.edit_columns, 1, heals=True),
        Kind(edits.edit_embed, 1, heals=True),
        Kind(edits.edit_exclude, 1, heals=True),
        Kind(edits.edit_transform, 1, heals=True),
        Kind(edits.wrong_mapping, 1, heals=True),
    )
}
GROUPS = list(dict.fromkeys(kind.group for kind in KINDS.values()))


def kinds_named(names: Collection[str]) -> list[Kind]:
    """By their own names, or their groups'."""
    return [kind for kind in KINDS.values() if kind.name in names or kind.group in names]
