"""Every example of docs/guides/elasticsearch.md, on the servers that `cdc dev up` starts."""

import json

from ruamel.yaml import YAML

from cdc.verify import verify
from tests.manual.pages import blocks, page

TABLES = """
    CREATE TABLE orders (id int PRIMARY KEY, customer_id int, note text, details jsonb, tags jsonb, payload jsonb,
        stay daterange, spot point);
    CREATE TABLE lines (order_id int REFERENCES orders, sku text, PRIMARY KEY (order_id, sku));
    INSERT INTO orders VALUES (1, 7, 'Ring twice', '{"weight": 2.5}', '["a"]', '3', '[2026-01-01,)', '(13,52)');
    INSERT INTO lines VALUES (1, 'hat')
"""


def test_each_example_makes_a_view_that_equals_postgres(rig):
    views = {}
    for number, text in enumerate(blocks(page("elasticsearch"), "yaml")):
        example = YAML(typ="safe", pure=True).load(text)
        [view] = example["sinks"]["search"]["views"].values() if "sinks" in example else [example | {"from": "order"}]
        views[f"example{number}"] = view
        if "sinks" in example:  # its address is not ours, so it is only loaded
            rig.configure(["orders"], documents={"order": {"table": "orders"}})
            rig.file.write_text(json.dumps(json.loads(rig.file.read_text()) | example))
            rig.pipeline()
    rig.sql(TABLES)
    rig.configure(["orders"], views, documents={"order": {"table": "orders", "embed": {"lines": {"table": "lines"}}}})
    rig.start()
    rig.wait()
    assert [list(rig.documents(view)) for view in views] == [["1"]] * 4
    pipeline = rig.pipeline()
    assert [report for plan in pipeline.views if not (report := verify(pipeline, plan)).ok] == []
