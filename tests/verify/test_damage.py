from cdc.verify import judge, verify
from tests.verify import shop
from tests.verify.damage import plant

ROWS = 2000


def test_every_kind_of_damage_is_found_exactly_and_repaired_under_live_writes(rig, monkeypatch):
    monkeypatch.setattr(judge, "ROUNDS", 2)
    shop.prepare(rig, ROWS)
    rig.run()
    rig.wait()
    pipeline, too_hot = rig.pipeline(), 0
    with shop.live_writes(rig, ROWS, a_second=100):
        for plan in pipeline.views:
            # Each just before its own repair, whose refresh reaches every view.
            planted, found = plant(rig, plan.name, ROWS, count=24), []
            report = verify(pipeline, plan, repair=True, each_drift=found.append)
            assert {(each.kind, each.id) for each in found} == planted, (plan.name, report.problem)
            assert (report.ok, report.repaired) == (True, len(planted)), report
            too_hot += report.too_hot
    assert too_hot

    # Versions that were pushed ahead are truly gone only if each view takes its rows' next changes.
    rig.sql("UPDATE items SET n = n + 1, price = price + 1, brand = brand + 1")
    rig.wait()
    for plan in pipeline.views:
        report = verify(pipeline, plan)
        assert (report.ok, report.too_hot) == (True, 0), report
