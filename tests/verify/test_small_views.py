"""Small views are compared a few at once, and any that is large or differs has its turn alone."""

import threading

from cdc import ServerWait
from cdc.verify import Verifier
from cdc_postgres.verify import tables as postgres
from cdc_redis.inspector import RedisInspector
from tests.worker.items import streaming

NAMES = ["first", "equal", "edited", "also_equal"]


def test_only_small_and_equal_views_are_proved_ahead_of_their_turn(rig, monkeypatch):
    streaming(rig, search=None, cache={name: {"from": "items", "key": f"{name}:{{id}}"} for name in NAMES})
    rig.cache.hset(f"{rig.name}:edited:1", "name", "edited")
    pipeline, scan, in_turn = rig.pipeline(), RedisInspector.scan, []
    together, released = threading.Barrier(3, timeout=30), threading.Event()

    connect, connections, open_in_turn = postgres.connect, [], set()
    monkeypatch.setattr(postgres, "connect", lambda scope: connections.append(made := connect(scope)) or made)

    def verified(ahead, repair=False, timeout=None):
        def scanning(inspector):
            if threading.current_thread().name.startswith("verify"):
                ahead()
            else:
                in_turn.append(inspector._settings.key.split(":")[1])
                open_in_turn.add(sum(not each.closed for each in connections))
            return scan(inspector)

        in_turn.clear()
        monkeypatch.setattr(RedisInspector, "scan", scanning)
        with Verifier(pipeline, timeout, pipeline.views) as verifier:
            return [verifier.verify(plan, repair) for plan in pipeline.views]

    reports = verified(together.wait, repair=True)
    assert [(each.ok, each.rows, each.repaired) for each in reports] == [(True, 20, int(n == "edited")) for n in NAMES]
    assert (in_turn, open_in_turn) == (["first", "edited", "edited"], {1})

    def hang():
        with ServerWait("Redis at cache:6379"):
            released.wait(30)

    with monkeypatch.context() as patch:
        patch.setattr("cdc.verify.MAX_ROWS", 19)
        assert all(each.ok for each in verified(lambda: None))
        assert in_turn == NAMES

    problem = verified(hang, timeout=2)[1].problem
    released.set()
    assert "Gave up at the time-out. Redis at cache:6379 has not answered" in problem
