"""Rows' keys and values stay out of the log, and off any page that others can reach."""

import json
import subprocess
import sys

import pytest

from cdc.health.figures import DeadLetterSummary
from cdc.health.probes import InstanceHealth, LoopHealth, ProcessHealth
from cdc.web.server import WITHHELD, ListenAddress, serve
from cdc_elasticsearch.client import BulkResult
from cdc_postgres.connection import reason
from cdc_redis.client import classify
from tests.support.waiting import eventually
from tests.web.samples import large_look
from tests.web.serving import Site

ROUTES = ("/", "/status.json", "/metrics", "/healthz", "/readyz")
CRASHES = """
import threading, structlog
from cdc.runtime.logs import configure_logging

def crash(value="pri" + "vate"):
    try:
        {}[value]
    except KeyError:
        int(value)

configure_logging()
threading.Thread(target=crash).start()
try:
    crash()
except ValueError:
    structlog.get_logger().exception("Crashed")
"""


def test_refused_rows_show_in_dlq_list_and_neither_in_the_log_nor_on_the_page_of_the_image(rig, tmp_path):
    (tmp_path / "ages.py").write_text("def as_number(row):\n    return row | {'age': int(row['age'])}\n")
    rig.sql("CREATE TABLE users (email text PRIMARY KEY, age text, photo text)")
    rig.sql("INSERT INTO users VALUES ('private-1', 'private-age', ''), ('private-2', '2', repeat('x', 9000000))")
    rig.configure(
        ["users"],
        search={"typed": {"from": "users", "mappings": {"properties": {"age": {"type": "integer"}}}}},
        cache={"shaped": {"from": "users", "key": "user:{email}", "transform": "ages:as_number"}},
    )
    running = rig.run("--listen", "0.0.0.0:0")
    site = Site(Site.of(running).url.replace("0.0.0.0", "127.0.0.1"))
    letters = ("cdc_table_dead_letters", {}), *(("cdc_view_dead_letters", {"view": it}) for it in ("typed", "shaped"))
    site.scrape(lambda metric: all(metric(name, **labels) == 1 for name, labels in letters))

    assert [route for route in ROUTES if "private" in site.get(route).text] == []
    eventually(lambda: running.log.count("dead-lettered") >= 3)
    assert "private" not in running.log
    listed = rig.cdc("dlq", "list").stdout
    assert all(each in listed for each in ("private-1", "private-2", "private-age"))


@pytest.mark.parametrize(
    ("host", "names", "shown"), [("127.0.0.1", [], True), ("127.0.0.1", ["proxy"], False), ("0.0.0.0", [], False)]
)
def test_keys_reasons_and_errors_are_served_only_to_this_machine(host, names, shown):
    look = large_look(tables=2)
    look.letters = [DeadLetterSummary("search.t000", "private key", "private reason", 0)]
    look.status.views[0].problem = look.status.connectors[1].tables[0].problem = "private cause"
    health = InstanceHealth(
        [ProcessHealth("search", 0, [LoopHealth("search.t000", "retrying", 0, 1, "private cause")])]
    )
    site = Site(f"http://127.0.0.1:{serve(ListenAddress(host, 0), lambda: look, lambda: health, names).port}/")
    assert [site.get(route).text.count("private") for route in ROUTES] == [0, 7 * shown, 0, 0, 0]
    assert [view["problem"] for view in site.report()["status"]["views"][:2]] == [
        "private cause" if shown else WITHHELD,
        None,
    ]


def test_traceback_has_each_place_and_kind_but_no_message_that_quotes_a_value():
    log = subprocess.run([sys.executable, "-c", CRASHES], capture_output=True, text=True, check=True).stderr
    tracebacks = [json.loads(line)["exception"] for line in log.splitlines()]
    assert [all(part in each for part in ("KeyError", "ValueError", "in crash")) for each in tracebacks] == [True] * 2
    assert "private" not in log


def test_servers_errors_lose_the_values_that_they_quote(rig):
    for statement, kept in {
        "SELECT 'private'::int": "InvalidTextRepresentation (SQLSTATE 22P02)",
        "SELECT 'private & &'::tsquery": "syntax error in tsquery",
        "DO $$ BEGIN RAISE 'no such user: private'; END $$": "RaiseException",
    }.items():
        with pytest.raises(Exception, match="private") as raised:
            rig.sql(statement)
        assert (kept in reason(raised.value), "private" in reason(raised.value)) == (True, False)

    with pytest.raises(Exception, match="private") as raised:
        rig.cache.execute_command("RENAMED", "private")
    assert str(classify(raised.value, "Redis")) == "Redis takes no writes: unknown command 'RENAMED'."

    # A real server gives this only after a minute.
    request = "[BulkShardRequest [[users][0]] containing [index {[users][private], source[{}]}]]"
    away = {"type": "unavailable_shards_exception", "reason": f"primary shard is not active, request: {request}"}
    assert BulkResult(503, error=away).refusal.reason == "unavailable_shards_exception."
