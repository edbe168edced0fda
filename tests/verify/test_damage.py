import pytest

from cdc.verify import verify
from tests.support.waiting import eventually
from tests.verify import shop
from tests.verify.damage import plant
from tests.worker.items import streaming

ROWS = 2000


@pytest.mark.early
@pytest.mark.timeout(600)
def test_every_kind_of_damage_is_found_exactly_and_repaired_under_live_writes(rig):
    shop.prepare(rig, ROWS)
    rig.run()
    rig.wait()
    pipeline = rig.pipeline()
    with shop.live_writes(rig, ROWS, a_second=100):
        for plan in pipeline.views:
            # Each just before its own repair, whose refresh reaches every view.
            planted, found = plant(rig, plan.name, ROWS, count=24), []
            report = verify(pipeline, plan, repair=True, each_drift=found.append)
            assert {(each.kind, each.id) for each in found} == planted, (plan.name, report.problem)
            assert (report.ok, report.repaired) == (True, len(planted)), report

    # Versions that were pushed ahead are truly gone only if each view takes its rows' next changes.
    rig.sql("UPDATE items SET n = n + 1, price = price + 1, brand = brand + 1")
    rig.wait()
    for plan in pipeline.views:
        report = verify(pipeline, plan)
        assert (report.ok, report.too_hot) == (True, 0), report


def test_expired_key_is_no_drift_but_one_deleted_before_its_time_is(rig):
    lives = {"brief": "1s", "lasting": "1h"}
    streaming(
        rig,
        search=None,
        cache={name: {"from": "items", "key": f"{name}:{{id}}", "ttl": ttl} for name, ttl in lives.items()},
    )
    eventually(lambda: not rig.keys("brief:"))
    rig.cache.delete(f"{rig.name}:lasting:1")
    pipeline = rig.pipeline()
    brief, lasting = (verify(pipeline, plan) for plan in pipeline.views)
    assert (brief.ok, lasting.missing, lasting.drifted) == (True, 1, 1), (brief, lasting)
