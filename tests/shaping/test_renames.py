"""A view that names a label or a column which is gone stops, and keeps what it holds, with a transform too."""

import json

import pytest

from cdc import FatalError
from cdc.health.status import status
from cdc.operations.check import check
from cdc.operations.rebuild import rebuild
from cdc.verify import verify
from cdc.worker import consumer
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.reader.catalog_watch import CatalogWatcher
from cdc_postgres.rows import RowEncoders
from tests.support.waiting import eventually
from tests.worker.test_migrations import KEPT, always_shown

ORDERS = """
    CREATE TYPE status AS ENUM ('new', 'paid');
    CREATE TABLE orders (id int PRIMARY KEY, status status, amount int, note text);
    INSERT INTO orders SELECT n, CASE WHEN n <= 10 THEN 'paid' ELSE 'new' END::status, 5 FROM generate_series(1, 12) n
"""


def rows(name, **settings):
    return {"from": "orders", "key": f"{name}:{{id}}", **settings}


def total(name, column, transform):
    return {"from": "orders", "as": "aggregate", "key": f"{name}:", "sum": {"sum": column}, "transform": transform}


def stopped(rig):
    return {view.label: view.problem for view in status(rig.pipeline()).views if "is stopped" in (view.problem or "")}


def assert_stopped(rig, labels, words):
    with pytest.raises(FatalError, match=f"is stopped.*{words}"):
        rig.wait()
    assert stopped(rig).keys() == set(labels)
    pipeline = rig.pipeline()
    assert len([each for each in check(pipeline) if each.level == "error"]) == len(labels)
    assert words in verify(pipeline, pipeline.view(labels[0])).problem


def lacking(rig, name):
    return lambda: [id for id in KEPT if not rig.cache.exists(f"{rig.name}:{name}:{id}")]


def test_renamed_label_stops_the_views_that_name_it_until_they_are_edited(rig, module, monkeypatch):
    def configure(label):
        code = module(f"def keep(row): return row if row['status'] == {label!r} else None")
        cache = {
            "paid": rows("paid", where={"status": label}),
            "coded": rows("coded", transform=f"{code}:keep"),
            "fresh": rows("fresh", where={"status": "new"}),
        }
        rig.configure(["orders"], {"paid": {"from": "orders", "where": {"status": label}}}, cache)

    def write_unnoticed(*statements):
        """The events have the new label before any scan of the catalog has found it."""
        before = len(rig.events("orders"))
        with monkeypatch.context() as patch:
            patch.setattr(CatalogWatcher, "_differs", lambda *_: False)
            for statement in statements:
                rig.sql(statement)
            eventually(lambda: len(rig.events("orders", settled=True)) > before)

    rig.sql(ORDERS + "; INSERT INTO orders VALUES (13, 'paid')")
    configure("paid")
    rig.start("store")
    workers = rig.start("search", "cache")
    rig.wait()
    with always_shown(lacking(rig, "paid"), lacking(rig, "coded")):
        write_unnoticed("ALTER TYPE status ADD VALUE 'void'", "UPDATE orders SET status = 'void' WHERE id = 13")
        rig.wait()
        assert rig.keys("paid:").keys() == rig.keys("coded:").keys() == set(KEPT)

        write_unnoticed("ALTER TYPE status RENAME VALUE 'paid' TO 'settled'", "UPDATE orders SET amount = 6")
        assert_stopped(rig, ["search.paid", "cache.paid", "cache.coded"], "label 'paid'")
        assert rig.documents("paid").keys() == set(KEPT)
        eventually(lambda: [each["amount"] for each in rig.keys("fresh:").values()] == ["6", "6"])

        workers.stop()
        configure("settled")
        monkeypatch.setattr(consumer, "MAX_RECORDS", 1)  # or a batch would fold each old row into its successor
        rig.start("search", "cache")
        rig.wait()
    for view in (rig.documents("paid"), rig.keys("paid:"), rig.keys("coded:")):
        assert {id: (row["status"], int(row["amount"])) for id, row in view.items()} == dict.fromkeys(
            KEPT, ("settled", 6)
        )


def test_renamed_column_stops_the_views_whose_transform_needs_it_until_they_are_edited(rig, module, monkeypatch):
    same = module("def tidy(row): return row") + ":tidy"
    ready = module("def tidy(row): return {'n': row.get('price') or row.get('amount')}") + ":tidy"
    nested = module("def tidy(row): return {**row, 'tip': {}.get('amount')}") + ":tidy"

    def configure(column):
        lenient = module(f"def tidy(row): return {{'price': row.get({column!r})}}") + ":tidy"
        cache = {
            "summed": total("summed", column, same),
            "read": total("read", "price", lenient),
            "ready": total("ready", "n", ready),
            "indifferent": rows("indifferent", transform=same),
        }
        rig.configure(["orders"], {"nested": {"from": "orders", "transform": nested}}, cache)

    def sums():
        return [rig.keys(f"{name}:").get("") for name in ("summed", "read", "ready")]

    rig.sql(ORDERS)
    configure("amount")
    rig.start("store")
    workers = rig.start("search", "cache")
    rig.wait()
    rig.sql("ALTER TABLE orders DROP note")
    rig.wait()
    with always_shown(lambda: [number for number, each in enumerate(sums()) if not each]):
        rig.sql("ALTER TABLE orders RENAME amount TO price; UPDATE orders SET price = 6")
        assert_stopped(rig, ["cache.summed", "cache.read", "search.nested"], "column 'amount'")
        eventually(lambda: sums() == [{"sum": "60"}, {"sum": "60"}, {"sum": "72"}])

        pipeline = rig.pipeline()
        rebuild(pipeline, pipeline.view("nested"), lambda *_: None)  # its code means another `amount`
        workers.stop()
        configure("price")
        monkeypatch.setattr(consumer, "MAX_RECORDS", 1)
        rig.start("search", "cache")
        rig.wait()
    assert sums() == [{"sum": "72"}] * 3
    assert [row["price"] for row in rig.documents("nested").values()] == [6] * 12
    assert rig.records(f"{rig.name}.cache._dead-letters") == []


def test_misspelt_field_after_a_transform_is_warned_of_and_rejects_its_rows(rig, module):
    tidy = module("def tidy(row): return {name: value for name, value in row.items() if value is not None}") + ":tidy"
    rig.sql(ORDERS)
    cache = {
        "misspelt": rows("misspelt:{staus}", transform=tidy),
        "null": rows("null:{note}", transform=tidy),
    }
    rig.configure(["orders"], {"routed": {"from": "orders", "routing": "staus", "transform": tidy}}, cache)
    findings = [each for each in check(rig.pipeline()) if "staus" in each.problem]
    assert ["Did you mean 'status'?" in each.remedy for each in findings[:2]] == [True, True]
    assert ["would be dead-lettered" in each.problem for each in findings[2:]] == [True, True]
    rig.start()
    with pytest.raises(FatalError, match=r"uses the field 'staus', and \S+ returned none"):
        rig.wait()
    letters = json.loads(rig.cdc("dlq", "list", "--json").stdout)["dead_letters"]
    assert sorted(each["view"] for each in letters) == ["cache.misspelt"] * 12 + ["search.routed"] * 12
    pipeline = rig.pipeline()
    assert verify(pipeline, pipeline.view("misspelt")).rejected == 12


def test_labels_reach_a_quiet_topic_whose_schema_had_none_and_no_row_is_read_again(rig, monkeypatch):
    rig.sql(ORDERS)
    rig.sql("ALTER TYPE status RENAME VALUE 'new' TO 'waiting'")  # now first, but not in the alphabet
    rig.sql("CREATE DOMAIN stage AS status; ALTER TABLE orders ALTER status TYPE stage")
    rig.configure(["orders"], cache={"paid": rows("paid", where={"status": "payed"})})
    with monkeypatch.context() as patch:
        patch.setattr(RowEncoders, "_comparison", lambda *_: None)  # as release 0.1.0 declares it
        patch.setattr(TypeCatalog, "_declared_as", lambda types, oid, _: types.get(oid))
        running = rig.start()
        rig.wait()
        running.stop()
    rig.start("store")
    with pytest.raises(FatalError, match="has no label 'payed'"):
        rig.wait()
    rig.configure(["orders"], cache={"paid": rows("paid", where={"status": {"gt": "waiting"}})})
    rig.start("cache")
    rig.wait()
    assert rig.keys("paid:").keys() == set(KEPT)
    assert len(rig.events("orders")) == 12


def test_renamed_label_stops_the_document_that_names_it_until_it_is_edited(rig):
    def configure(label):
        documents = {"paid": {"table": "orders", "where": {"status": label}}}
        rig.configure(["orders"], cache={"paid": rows("paid") | {"from": "paid"}}, documents=documents)

    rig.sql(ORDERS)
    configure("paid")
    running = rig.start()
    rig.wait()
    with always_shown(lacking(rig, "paid")):
        rig.sql("ALTER TYPE status RENAME VALUE 'paid' TO 'settled'")
        rig.sql("UPDATE orders SET amount = 6")
        with pytest.raises(FatalError, match="has no label 'paid'"):
            rig.wait()
        running.stop()
        configure("settled")
        rig.start()
        rig.wait()
    assert [row["amount"] for row in rig.keys("paid:").values()] == ["6"] * 10
