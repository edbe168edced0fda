"""A Redis Cluster that can lose writes, and a proxy that hides one behind a single address, as some services do."""

import shutil
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path

import redis
from redis.crc import key_slot

from cdc.dev.servers import LOOPBACK
from chaos.redis_cluster import RedisCluster
from tests.support.relay import relay
from tests.support.waiting import eventually

_DUMP_ALL = """
    local found = {}
    for _, key in ipairs(redis.call('KEYS', '*')) do
      found[#found + 1] = { key, redis.call('DUMP', key), redis.call('PEXPIRETIME', key) }
    end
    return found
"""


class Cluster(RedisCluster):
    """It stands for a server in `make_rig`."""

    variable = "REDIS_URL"

    def replicate(self, primary):
        """Returns a new replica that has all the primary's data, and gets no more."""
        replica = self.spares.pop()
        replica.command("CLUSTER", "REPLICATE", primary.id)
        with replica.connect() as client:
            eventually(lambda: client.info("replication")["master_link_status"] == "up")
            client.config_set("masterauth", "wrong", "masteruser", "nobody")
            client.client_kill_filter(_type="master")
        return replica

    def fail_over(self, primary, replica):
        primary.stop(signal.SIGKILL)
        replica.command("CLUSTER", "FAILOVER", "TAKEOVER")
        self.primaries[self.primaries.index(primary)] = replica
        self.wait_until_agreed()

    def snapshot(self):
        """Every key, for `roll_back`."""
        return {key: rest for node in self.primaries for key, *rest in node.command("EVAL", _DUMP_ALL, 0)}

    def roll_back(self, snapshot, slots):
        """Takes these slots of a cluster of one node back in time, as the failover of a hidden shard would."""
        [node] = self.primaries
        with node.connect() as client, client.pipeline(transaction=False) as calls:
            for key in (key for key in client.scan_iter(count=5000) if key_slot(key) in slots):
                calls.delete(key)
            for key, (value, expires) in snapshot.items():
                if key_slot(key) in slots:
                    calls.restore(key, max(expires, 0), value, absttl=True)
            calls.execute()

    def client(self, **options):
        """One that knows the primaries as they are now."""
        kind = redis.RedisCluster if len(self.nodes) > 1 else redis.Redis
        return kind.from_url(self.primaries[0].address, **options)

    def flush(self):
        for node in self.primaries:
            node.command("FLUSHALL")


@contextmanager
def running_cluster(primaries=3, spares=0):
    directory = Path(tempfile.mkdtemp(prefix="headrace-cluster-"))
    directory.chmod(0o755)
    cluster = Cluster(directory, primaries, spares)
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()
        shutil.rmtree(directory)


def _deny_cluster(data, is_request):
    if is_request:
        return data.replace(b"\nCLUSTER\r", b"\nUNKNOWN\r")
    return data.replace(b"cluster_enabled:1", b"cluster_enabled:0")


@contextmanager
def hidden_shards():
    """A cluster of one node, whose `address` denies that it is one. It still refuses what crosses hash slots."""
    with (
        running_cluster(primaries=1) as cluster,
        relay((LOOPBACK, cluster.nodes[0].port()), lambda: _deny_cluster) as port,
    ):
        cluster.address = f"redis://{LOOPBACK}:{port}/0"
        yield cluster
