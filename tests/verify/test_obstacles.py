"""What stands between verify and a view ends the command, with its cause."""

import json
import socket

from psycopg.conninfo import make_conninfo

from cdc.operations.rebuild import rebuild
from cdc.verify import verify
from tests.worker.items import prepare, streaming

RULES = """
import os, re, threading, time

def copy(row):
    if os.environ.get("HANG") == "asleep":
        threading.Event().wait()
    if os.environ.get("HANG") == "slow":
        time.sleep(0.3)
    if os.environ.get("HANG") == "busy":
        re.fullmatch("(a+)+b", "a" * 100)
    return row
"""


def test_alias_that_shows_other_documents_than_the_index_is_not_equal(rig):
    streaming(rig, cache=None)
    pipeline, alias, indices = rig.pipeline(), f"{rig.name}-items", rig.search.indices
    [plan] = pipeline.views
    rebuild(pipeline, plan, lambda *_: None)
    previous, live, foreign = f"{alias}-cdc-1", f"{alias}-cdc-2", f"{rig.name}-foreign"
    indices.create(index=foreign)
    for index, options, cause in [
        (live, {"filter": {"range": {"id": {"lte": 2}}}}, "has filter"),
        (live, {"search_routing": "a"}, "has search_routing"),
        (live, {"index_routing": "a"}, "has index_routing"),
        (previous, {}, f"also leads to {previous}"),
        (foreign, {}, f"taken by the index {foreign}"),
    ]:
        indices.put_alias(index=index, name=alias, **options)
        report = verify(pipeline, plan, repair=True, timeout=30)
        assert (report.ok, cause in report.problem) == (False, True), report
        if index == live:
            assert f"PUT /{live}/_alias/{alias}" in report.problem
            indices.put_alias(index=live, name=alias)
        else:
            indices.delete_alias(index=index, name=alias)
    assert verify(pipeline, plan).ok


def test_time_out_holds_whatever_hangs_and_a_wrong_url_is_named(rig):
    rig.file.with_name("hanging_rules.py").write_text(RULES)
    views = {name: {"from": "items", "key": f"{name}:{{id}}", "transform": "hanging_rules:copy"} for name in "ab"}
    prepare(rig, search=None, cache=views)
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))

        def problems(*options, **variables):
            before = dict(rig.environment)
            rig.environment |= variables
            done = rig.cdc("verify", "--json", *options, timeout=30)
            rig.environment = before
            assert done.returncode == 1, done.stdout + done.stderr
            return [view["problem"] for view in json.loads(done.stdout)["views"]]

        def require_wrong_urls_named():
            for wrong, cause in [
                ({"port": closed.getsockname()[1]}, "Cannot reach Postgres at"),
                ({"dbname": "nonesuch"}, "has no such database"),
            ]:
                for problem in problems("--repair", DATABASE_URL=make_conninfo(rig.url, **wrong)):
                    assert (cause in problem, "cut short" in problem) == (True, False), problem

        require_wrong_urls_named()  # before there is a checkpoint, which a barrier would wait for
        running = rig.run()
        rig.wait()
        running.stop()
        require_wrong_urls_named()

        first, second = problems("--timeout", "2", HANG="asleep")
        assert "Gave up at the time-out. The transform hanging_rules:copy has not returned." in first
        assert "has not begun" in second
        assert "The comparison is unfinished." in problems("--timeout", "2", HANG="slow")[0]
        unanswered = make_conninfo(rig.url, port=silent.getsockname()[1])
        assert "The source of store has not answered" in problems("--timeout", "0.5", DATABASE_URL=unanswered)[0]
    rig.environment["HANG"] = "busy"
    done = rig.cdc("verify", "--timeout", "2", timeout=30)
    assert (done.returncode, "hanging_rules.py" in done.stderr) == (1, True), done.stdout + done.stderr
