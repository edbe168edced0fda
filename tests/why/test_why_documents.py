"""`cdc why` for documents."""

import threading

import pytest

from cdc.health.observer import read_checkpoint
from cdc.why import inquiry
from cdc.why.events import KeyEvents
from cdc_postgres.reader.documents.updater import DocumentUpdater
from tests.support.waiting import eventually
from tests.why.asking import wait_for_a_dead_letter, why

SHOP = """
    CREATE TABLE products (id int PRIMARY KEY, slug text NOT NULL UNIQUE, active bool, stock int);
    CREATE TABLE reviews (id int PRIMARY KEY, product_id int REFERENCES products, stars int);
    CREATE TABLE tags (id int PRIMARY KEY, label text);
    CREATE TABLE product_tags (product_id int REFERENCES products, tag_id int REFERENCES tags,
                               PRIMARY KEY (product_id, tag_id));
    CREATE TABLE notes (id int PRIMARY KEY, product_id int);
    ALTER TABLE products REPLICA IDENTITY FULL; ALTER TABLE reviews REPLICA IDENTITY FULL;
    ALTER TABLE notes REPLICA IDENTITY FULL;
    INSERT INTO products VALUES (1, 'pot', true, 1), (2, 'cup', true, 0), (3, 'jug', false, 1), (4, 'pan', true, 1);
    INSERT INTO reviews VALUES (1, 1, 5), (2, 1, 1), (3, 2, 5), (4, 3, 5);
    INSERT INTO products VALUES (5, 'lid', true, 1);
    INSERT INTO reviews SELECT i, 4, 5 FROM generate_series(10, 60) i;
    INSERT INTO tags VALUES (7, 'red'), (8, 'blue');
    INSERT INTO product_tags VALUES (1, 7), (2, 8);
    INSERT INTO notes VALUES (30, 1), (31, 2);
"""
DOCUMENTS = {
    "product": {
        "table": "products",
        "key": ["slug"],
        "where": {"active": True, "stock": {"gt": 0}},
        "fields": {"notes": "SELECT count(*) FROM notes WHERE product_id = products.id"},
        "embed": {"reviews": {"table": "reviews", "where": {"stars": {"gte": 3}}}, "tags": {"table": "tags"}},
    },
    "rated": {
        "sql": "SELECT p.id, 10 / p.stock AS share, max(stars) AS best FROM products p "
        "JOIN reviews r ON r.product_id = p.id WHERE p.id > 0 AND active AND stars > 0 GROUP BY p.id "
        "HAVING count(*) < 9",
        "key": ["id"],
    },
}


def test_document_names_its_rows_and_what_leaves_it_out(rig):
    rig.sql(SHOP)
    rig.configure(["tags"], search={name: {"from": name} for name in DOCUMENTS}, documents=DOCUMENTS)
    running = rig.start()
    wait_for_a_dead_letter(rig)

    assert why(rig, "product", "pot").says("right").parts == {
        "public.products": [{"slug": "pot"}],
        "public.reviews": [{"id": 1}],
        "public.product_tags": [{"product_id": 1, "tag_id": 7}],
        "public.tags": [{"id": 7}],
        "public.notes": [{"id": 30}],
    }
    [reviews] = [each for each in why(rig, "product", "pan")["made_of"] if each["table"] == "public.reviews"]
    assert (len(reviews["keys"]), reviews["more"]) == (10, True)
    why(rig, "product", "cup").says("left_out", "the document's `where: {stock: {gt: 0}}`")
    why(rig, "product", "jug").says("left_out", "the document's `where: {active: true}`")
    why(rig, "product", "urn").says("no_row")
    parts = why(rig, "rated", 1).says("right").parts
    assert parts == {"public.products": [{"id": 1}], "public.reviews": [{"id": 1}, {"id": 2}]}
    why(rig, "rated", 2).says("rejected", "DivisionByZero")
    why(rig, "rated", 3).says("left_out", "the condition `active` in the document's SQL")
    why(rig, "rated", 4).says("left_out", "the condition `count(*) < 9`")
    why(rig, "rated", 5).says("left_out", "the document's SQL", '{"id":5} of public.products')
    why(rig, "rated", 6).says("no_row")

    running.stop()
    rig.sql("UPDATE tags SET label = 'green' WHERE id = 7")
    assert why(rig, "product", "pot").says("waiting", "not in Kafka yet").fields == {"tags[0].label": ("green", "red")}


@pytest.mark.extended
def test_document_that_waits_in_the_readers_queue_is_not_lost_if_that_empties_meanwhile(rig, monkeypatch):
    rig.sql(SHOP)
    rig.configure(["tags"], search={"product": {"from": "product"}}, documents={"product": DOCUMENTS["product"]})
    rig.start()
    rig.wait()
    is_due, searches, search = threading.Event(), [], KeyEvents.search
    monkeypatch.setattr(DocumentUpdater, "_is_due", lambda *_: is_due.is_set())
    monkeypatch.setattr(inquiry, "READER_SECONDS", 30)  # other tests write WAL, which an idle reader confirms late
    rig.sql("UPDATE tags SET label = 'green' WHERE id = 7")
    eventually(lambda: read_checkpoint(rig.pipeline(), "store").jobs())

    def search_and_then_let_the_reader_on(*given):
        searches.append(search(*given))
        if len(searches) == 2:
            is_due.set()
            rig.wait()

    monkeypatch.setattr(KeyEvents, "search", search_and_then_let_the_reader_on)
    why(rig, "product", "pot").says("waiting", "queue of documents")
    why(rig, "product", "pot").says("right")
