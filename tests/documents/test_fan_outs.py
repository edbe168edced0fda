"""A change that touches many documents holds up nothing, survives a kill, and costs queries by the batch."""

import threading

from cdc_postgres import document_selects, selects
from cdc_postgres.reader import documents
from tests.documents.shop import TABLES, assert_documents_are_right, events, streaming, topic
from tests.support.forked import ForkedReader
from tests.support.waiting import eventually


def many_products(count):
    return f"""{TABLES}
        CREATE TABLE other (id int PRIMARY KEY);
        INSERT INTO categories VALUES (1, 'old'), (2, 'small');
        INSERT INTO products SELECT n, 'p', n, true, 1 FROM generate_series(1, {count}) n;
        INSERT INTO reviews SELECT n, 1, 1, true, n FROM generate_series(1, {count}) n;
    """


def test_queries_grow_with_batches_and_other_changes_pass_meanwhile(rig, monkeypatch):
    streaming(rig, many_products(5000), tables=["other"])
    queries = []

    def counting(copy_rows):
        return lambda *given: queries.append(1) or copy_rows(*given)

    def advance_after_other_changes(*given, advance=documents._advance_fan_out):
        rig.sql("INSERT INTO other VALUES (1) ON CONFLICT DO NOTHING")
        advance(*given)

    for module in (document_selects, selects):
        monkeypatch.setattr(module, "copy_rows", counting(module.copy_rows))
    monkeypatch.setattr(documents, "_advance_fan_out", advance_after_other_changes)
    rig.sql("UPDATE categories SET name = 'new' WHERE id = 1")
    renamed = [each["version"] for each in events(rig) if each["op"] == "u"]
    assert len(renamed) == 5000
    assert len(queries) < 60
    [other] = rig.events("other")
    assert renamed[0] < other["version"] < renamed[-1]
    assert_documents_are_right(rig)


def test_fan_out_resumes_after_a_kill_and_sends_each_document_once(rig):
    streaming(rig, many_products(100)).stop()
    rig.sql("UPDATE categories SET name = 'new' WHERE id = 1")

    def renamed():
        return [r.key for r in rig.records(topic(rig), settled=True) if b'"new"' in r.value]

    for crash in [("after", 2), ("before", 2), ("after", 3)]:
        eventually(ForkedReader(rig, crash).died)
    assert 0 < len(renamed()) < 100
    rig.start()
    assert_documents_are_right(rig)
    assert len(renamed()) == 100


def test_wait_returns_while_a_hot_row_keeps_fan_outs_going_and_they_stay_few(rig, monkeypatch):
    monkeypatch.setattr(documents, "MAX_AT_ONCE", 5)
    monkeypatch.setattr(selects, "MAX_ROWS", 20)
    monkeypatch.setattr(documents, "MAX_VALUES_BYTES", 100)
    streaming(rig, many_products(100))
    queued, busy = [], threading.Event()

    def advance_after_a_rename(captured, origin, advance=documents._advance_fan_out):
        if busy.is_set():
            rig.sql("UPDATE categories SET name = name || '!' WHERE id = 1")
        queued.append(len(captured.state.fan_outs))
        advance(captured, origin)

    monkeypatch.setattr(documents, "_advance_fan_out", advance_after_a_rename)
    busy.set()
    rig.sql("UPDATE categories SET name = 'new' WHERE id = 1")
    rig.wait(30)
    assert max(queued) == 3
    busy.clear()
    rig.sql("UPDATE reviews SET stars = 2")  # too many values to keep
    assert_documents_are_right(rig)
