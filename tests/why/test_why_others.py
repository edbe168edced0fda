"""`cdc why` where there is no source to ask, during a rebuild, and on other servers."""

import pytest

from tests.flink import streaming
from tests.support.redis_cluster import running_cluster
from tests.why.asking import reach_kafka, why
from tests.why.test_why_rows import CACHE, ITEMS
from tests.worker.test_foreign_topics import Theirs, configure


@pytest.mark.extended
def test_foreign_topic_is_judged_by_its_last_record(rig):
    rig.configure(["items"])
    theirs = Theirs(rig)
    theirs.send(*((f'{{"id": {n}}}', {"id": n, "name": "old"}) for n in range(6)))
    configure(rig, search={"items": theirs.source})
    running = rig.start()
    rig.wait()
    running.stop()

    assert why(rig, "items", 1).says("right", "last record")["source"] is None
    why(rig, "items", 9).says("no_row")
    rig.search.update(index=f"{rig.name}-items", id="2", doc={"name": "mine"})
    why(rig, "items", 2).says("edited", "cdc rebuild")
    theirs.send(('{"id": 3}', {"id": 3, "name": "new"}))
    assert why(rig, "items", 3).says("waiting").fields == {"name": ("new", "old")}

    configure(rig, search={"items": {**theirs.source, "columns": ["id"]}})
    why(rig, "items", 1).says("waiting", "other settings")


@pytest.mark.extended
@pytest.mark.usefixtures("jvm")
def test_view_of_a_stream_is_judged_by_the_streams_last_result(rig):
    rig.sql(streaming.PAYMENTS)
    following = {name: value for name, value in streaming.SPEND.items() if name != "late"}
    streaming.configure(rig, ["payments"], {"spend": following})
    streaming.pay(rig, (1, 5, "10:01"))
    running = rig.start()
    rig.wait(150)
    [(name, document)] = rig.documents("spend").items()

    why(rig, "spend", name).says("right", "stream's last result")
    running.stop()
    why(rig, "spend", name).says("waiting", "stream is not current")
    rig.search.index(index=f"{rig.name}-spend", id=name, document=document | {"total": "6.00"})
    assert why(rig, "spend", name).says("edited").fields == {"total": ("5.00", "6.00")}


@pytest.mark.extended
def test_opensearch_and_a_view_that_invalidates(make_rig):
    rig = make_rig(search="opensearch")
    rig.sql(ITEMS.format(2))
    pages = {"from": "items", "as": "invalidate", "key": "page:{id}"}
    rig.configure(["items"], search={"items": {"from": "items"}}, cache={"pages": pages})
    rig.start("store")
    workers = rig.start("search", "cache")
    rig.wait()
    workers.stop()
    rig.search.index(index=f"{rig.name}-items", id="1", document={"id": 1})
    rig.sql("DELETE FROM items WHERE id = 2")
    reach_kafka(rig)

    why(rig, "items", 1).says("edited")
    why(rig, "pages", 1).says("right")
    why(rig, "items", 2).says("waiting", "last event")
    why(rig, "pages", 2).says("waiting", "last event")


@pytest.mark.extended
def test_rows_are_found_in_the_slots_of_a_cluster(rig):
    with running_cluster() as cluster:
        rig.environment["REDIS_URL"] = cluster.address
        rig.sql(ITEMS.format(5))
        rig.configure(["items"], cache=CACHE)
        running = rig.start()
        rig.wait()
        running.stop()
        rig.sql("DELETE FROM items WHERE id = 2")
        for view in CACHE:
            why(rig, view, 1).says("right")
            assert [each["kind"] for each in why(rig, view, 2).says("waiting")["drift"]] == ["extra"]
