"""How `cdc run` starts while a server is away, or a view must be rebuilt or cannot be made."""

import socket
from unittest.mock import Mock

import pytest

from cdc.errors import FatalError
from cdc.operations.startup import check_at_start
from tests.sinks.proxy import search_proxy
from tests.support.waiting import eventually
from tests.web.serving import Site
from tests.worker.items import CACHE, SEARCH, assert_views_equal_table, cached, prepare, streaming


@pytest.mark.extended
def test_known_file_starts_without_a_store_and_an_edited_one_waits_for_it(rig):
    with search_proxy(rig) as proxy:
        streaming(rig).stop()
        proxy.away = True
        rig.sql("INSERT INTO items VALUES (21)")
        running = rig.run("--listen", "127.0.0.1:0")
        eventually(lambda: len(cached(rig)) == 21)
        assert Site.of(running).get("/readyz").status == 503
        assert running.stop() == 0

        rig.configure(["items"], SEARCH | {"more": {"from": "items"}}, CACHE)
        running = rig.run("--listen", "127.0.0.1:0")
        site = Site.of(running)
        assert (site.get("/healthz").status, site.get("/readyz").status) == (200, 503)
        assert [entry for entry in running.entries() if entry.get("component") in ("store", "cache")] == []
        proxy.away = False
        assert_views_equal_table(rig)


def test_start_waits_for_kafka_if_the_source_has_the_pipelines_slot(rig, monkeypatch):
    streaming(rig, search=None).stop()
    monkeypatch.setattr("cdc.kafka.preflight._ROUND_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(InterruptedError):
        rig.environment["KAFKA_BROKERS"] = f"127.0.0.1:{silent.getsockname()[1]}"
        check_at_start(rig.pipeline(), (), {}, waiting=Mock(side_effect=InterruptedError))


def test_wait_fails_with_the_reason_for_which_a_worker_cannot_make_its_view(rig):
    with search_proxy(rig) as proxy:
        refusal = 400, {"error": {"type": "validation_exception", "reason": "this action would add too many shards"}}
        proxy.intercept = lambda request, _: request.command == "PUT" and request.path.endswith("-cdc-1") and refusal
        prepare(rig, cache=None)
        rig.run("--listen", "off")
        with pytest.raises(FatalError, match=r"^The view search.items is stopped. .*too many shards"):
            rig.wait()
        proxy.intercept = None
        assert_views_equal_table(rig)  # at once, though the failure is still on record


@pytest.mark.extended
def test_new_instance_is_ready_while_it_rebuilds_a_view(rig):
    streaming(rig, cache=None)
    rig.sql("INSERT INTO items SELECT generate_series(21, 5000)")
    (rig.file.parent / "slow.py").write_text("import time\n\ndef row(row):\n    time.sleep(0.02)\n    return row\n")
    rig.configure(["items"], {"items": {"from": "items", "transform": "slow:row"}})
    site = Site.of(rig.run("--listen", "127.0.0.1:0"))
    eventually(lambda: site.get("/readyz")[:2] == (200, "ready, but not current\nview search.items: rebuilding\n"))
    progress = site.report()["status"]["views"][0]["progress"]
    assert (progress["done"] < 5000 <= progress["total"], site.get("/readyz?strict").status) == (True, 503)
