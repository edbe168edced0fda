"""Faults of the application's webhook."""

import time
from random import Random

from chaos.checker.receiver import NO_ANSWER
from chaos.faults.scene import Scene
from chaos.waiting import within

MEET_SECONDS = 6


def fail_requests(scene: Scene, chance: Random) -> bool:
    """It is down, limits the rate, has another secret, or hangs up after it has taken the events."""
    receiver = scene.cluster.receiver
    with scene.turns["webhook"]:
        usual, receiver.status = receiver.status, chance.choice([503, 503, 429, 401, NO_ANSWER])
        earlier = receiver.requests
        met = within(MEET_SECONDS, lambda: receiver.requests > earlier)
        time.sleep(chance.choice([0, 0.5, 2]))
        receiver.status = usual
    return met
