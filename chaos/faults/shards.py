"""Faults of the Redis Cluster."""

import signal
import time
from random import Random

from redis.crc import key_slot

from chaos.faults.scene import Scene

_HOME_TAGS = (b"shards:sharded_order", b"shards:sharded_spend", b"shards:sharded_token")


def crash_redis_node(scene: Scene, chance: Random) -> bool:
    """It alone comes back with its last dump, as a replica that lags would. It may have lost whole hash slots."""
    shards = scene.cluster.shards
    with scene.turns["shards"]:
        node = chance.choice(shards.nodes)
        if chance.random() < 0.7:
            node.command("SAVE")
            time.sleep(1)
        node.stop(signal.SIGKILL)
        time.sleep(chance.uniform(0, 2))
        node.start()
        shards.wait_until_agreed()
    return True


def reshard(scene: Scene, chance: Random) -> bool:
    """Moves a view's home slot and some busy slots, and pauses in the middle of each."""
    shards = scene.cluster.shards
    keys = [chance.choice(_HOME_TAGS)]
    keys += [b"%b:%d" % (prefix, chance.randint(1, 10)) for prefix in (b"order", b"spend", b"token") * 3]
    with scene.turns["shards"]:
        for key in keys:
            shards.move(key_slot(key), halfway=lambda: time.sleep(chance.choice([0, 0.1, 0.5])))
        for node in shards.nodes:  # an older dump would bring back the keys of slots that it has given away
            node.command("SAVE")
        shards.wait_until_agreed()
    return True
