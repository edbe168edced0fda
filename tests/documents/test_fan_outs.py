"""A change that touches many documents holds up nothing, survives a kill, and costs queries by the batch."""

import threading

from cdc_postgres import selects
from cdc_postgres.documents import nested
from cdc_postgres.reader.documents import reads
from cdc_postgres.reader.documents.reads import DocumentReader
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

    def step_before_other_changes(reader, lane, *given, step=DocumentReader.step):
        step(reader, lane, *given)
        if lane:
            rig.sql("INSERT INTO other VALUES (1) ON CONFLICT DO NOTHING")

    for module in (nested, selects):
        monkeypatch.setattr(module, "copy_rows", counting(module.copy_rows))
    monkeypatch.setattr(DocumentReader, "step", step_before_other_changes)
    monkeypatch.setattr(reads, "STEP_SECONDS", 60)  # so that the count does not depend on the machine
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
    monkeypatch.setattr(reads, "MAX_AT_ONCE", 20)
    streaming(rig, many_products(100))
    queued, busy = [], threading.Event()

    def step_after_a_rename(reader, *given, step=DocumentReader.step):
        if busy.is_set():  # to the same name in the end, so that no event tells one job from the next
            rig.sql("UPDATE categories SET name = 'other'; UPDATE categories SET name = 'new'")
        queued.append(len(reader._queue.jobs))
        step(reader, *given)

    monkeypatch.setattr(DocumentReader, "step", step_after_a_rename)
    busy.set()
    rig.sql("UPDATE categories SET name = 'new' WHERE id = 1")
    rig.wait(30)
    rig.wait(30)
    assert 2 <= max(queued) <= 3
    busy.clear()
    assert_documents_are_right(rig)
