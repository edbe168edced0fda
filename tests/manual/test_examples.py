"""The manual's SQL and Python, on real servers. Security, plugins, Docker and the API test their own pages."""

import json
import subprocess
import sys
from contextlib import closing

from ruamel.yaml import YAML

from tests.manual.pages import ROOT, blocks, page
from tests.support.tools import promtool
from tests.support.waiting import eventually

PRODUCTS = """
    CREATE TABLE products (id int PRIMARY KEY, name text, price numeric(8, 2), brand text, discontinued boolean);
    INSERT INTO products VALUES (1, 'Kettle', 100, 'Acme', false), (2, 'TEST', 1, 'Acme', false),
                                (3, 'Old', 5, 'Acme', true), (4, 'Free', 0, 'Acme', false)
"""
VERIFY_AS_IN_0_1_0 = """
from pathlib import Path

from cdc.pipeline import load
from cdc.verify import verify

pipeline = load(Path("cdc.yaml"))
report = verify(pipeline, pipeline.view("products"), repair=False, each_drift=print)
assert report.ok, report
"""


def test_shaped_view_holds_what_its_page_says_and_verify_runs_from_python(rig, tmp_path):
    rig.sql(PRODUCTS)
    [rules], [view] = blocks(page("shaping"), "python"), blocks(page("shaping"), "yaml")
    (tmp_path / "rules.py").write_text(rules)
    rig.configure(["products"], search=YAML(typ="safe", pure=True).load(view)["views"])
    with closing(rig.run()):
        rig.wait()
        assert rig.documents("products") == {"1": {"title": "Kettle", "price": "100.00", "brand": "Acme", "gross": 119}}
        (tmp_path / "cdc.yaml").symlink_to(rig.file)
        [shown] = blocks(page("verify"), "python")
        for program in (shown, VERIFY_AS_IN_0_1_0):
            subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=rig.environment, check=True)


def test_outbox_transaction_sends_its_message(rig):
    table, _, transaction = blocks(page("outbox"), "sql")[0].replace("shop.", f"{rig.name}.").partition("\n")
    rig.sql(f"CREATE TABLE orders (id int PRIMARY KEY, paid boolean); {table}")
    rig.configure(["orders"], outbox={"table": "outbox", "topic_prefix": f"{rig.name}.events."})
    rig.start()
    rig.wait()
    rig.sql(transaction)
    rig.wait()
    assert [json.loads(each.value) for each in rig.records(f"{rig.name}.events.orders")] == [{"type": "paid"}]


def test_runbook_finds_an_open_transaction_and_gives_up_the_slot(rig):
    finding, giving_up = blocks(page("runbook"), "sql")
    rig.sql(PRODUCTS)
    rig.configure(["products"])
    with closing(rig.start()):
        rig.wait()
    with rig.connect() as forgotten:
        forgotten.execute("DELETE FROM products")
        assert forgotten.info.backend_pid in [pid for pid, *_ in rig.sql(finding)]
    slot = f"SELECT active FROM pg_replication_slots WHERE slot_name = '{rig.slot}'"
    eventually(lambda: rig.sql(slot) == [(False,)])
    for statement in giving_up.replace("<pipeline>", rig.name).replace("<connector>", "store").splitlines():
        rig.sql(statement)
    assert rig.sql(slot) == []
    rig.start()
    rig.assert_topic_equals_table("products")


def test_prometheus_takes_the_scrape_settings(tmp_path):
    [settings] = blocks(page("monitoring"), "yaml")
    (tmp_path / "prometheus.yml").write_text(settings)
    (tmp_path / "alerts.yml").symlink_to(ROOT / "config/alerts.yml")
    promtool("check", "config", tmp_path / "prometheus.yml")
