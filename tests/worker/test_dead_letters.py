"""Rows that a store refuses, and records that are no events."""

import json

import pytest
from msgspec.structs import replace

from cdc import Generation, Origin, Rejection
from cdc.errors import FatalError
from cdc.kafka.dead_letters import DeadLetterTopic
from cdc.kafka.records import Record
from cdc.operations import dlq, tail
from cdc.operations.rebuild import rebuild
from cdc.worker.consumer import DeadLetterQueue
from cdc.worker.context import ViewContext
from tests.sinks.direct import Direct
from tests.worker.items import assert_views_equal_table, cached, event, producer, searched, streaming, view_status


def with_strict_prices(rig):
    running = streaming(rig, cache=None)
    rig.sql("ALTER TABLE items ADD price float8")
    rig.wait()
    strict_prices(rig, True)
    return running


def strict_prices(rig, strict):
    price = {"type": "double", "ignore_malformed": not strict}
    rig.search.indices.put_mapping(index=f"{rig.name}-items", properties={"price": price})


def test_rejected_row_is_reported_until_it_is_next_applied(rig):
    running = with_strict_prices(rig)
    rig.sql("UPDATE items SET price = CASE WHEN id <= 3 THEN 'NaN'::float8 ELSE 1.5 END")
    with pytest.raises(FatalError, match=r"3 dead letters are unresolved"):
        rig.wait()
    assert sum(row.get("price") == 1.5 for row in searched(rig)) == 17
    assert view_status(rig, "search").dead_letters == 3
    letters = json.loads(rig.cdc("dlq", "list", "--json").stdout)["dead_letters"]
    assert sorted((each["view"], each["key"]) for each in letters) == [
        ("search.items", f'{{"id":{key}}}') for key in (1, 2, 3)
    ]
    assert all("failed to parse field [price]" in each["reason"] for each in letters)

    running.stop()  # the next worker must learn of the letters from their topic
    rig.start()
    rig.sql("UPDATE items SET price = 2.5 WHERE id = 1; DELETE FROM items WHERE id = 2")
    with pytest.raises(FatalError, match=r'1 dead letter is unresolved. The first row .* is {"id":3}'):
        rig.wait()
    assert rig.cdc("dlq", "list").stdout.startswith('search.items {"id":3}: document_parsing_exception')

    strict_prices(rig, False)
    assert "Asked for 1 row to" in rig.cdc("dlq", "retry").stdout
    assert_views_equal_table(rig)
    assert dlq.unresolved(rig.pipeline()) == []


def test_letters_go_with_the_generation_that_a_rebuild_replaces(rig):
    with_strict_prices(rig)
    rig.sql("UPDATE items SET price = 'NaN' WHERE id = 1")
    with pytest.raises(FatalError, match="dead letter"):
        rig.wait()
    pipeline = rig.pipeline()
    rebuild(pipeline, pipeline.view("items"), lambda *_: None)
    assert_views_equal_table(rig)
    assert dlq.unresolved(pipeline) == []


def test_foreign_records_stop_no_view_and_are_unresolved_until_they_are_dismissed(rig):
    streaming(rig)
    row = {"id": 99, "name": "foreign"}
    records = {
        b"\xff not JSON": b"nor this",
        b"plain": event(row),
        b'{"id":1,"other":2}': event(row),
        b'{"id":"\\ud800"}': event(row),
        b"k" * 300_000: None,
        b'{"id":1}': None,
        b'{"id":2}': event(None),
        b'{"id":3}': event(row, version=2**63),
        b'{"id":4}': event(row, version=-1),
        b'{"id":5}': event(row).replace(b'"name"', b'\n"name"'),
    }
    outsider = producer(rig)
    for key, value in records.items():
        outsider.produce(rig.topic("items"), value, key)
    assert outsider.flush(20) == 0
    rig.sql("INSERT INTO items VALUES (21, 'after them')")
    with pytest.raises(FatalError, match=rf"{2 * len(records)} dead letter"):
        rig.wait(30)
    assert searched(rig) == cached(rig) == rig.table_rows("items")

    assert "Choose one with --of" in rig.cdc("dlq", "dismiss", "2").stderr
    assert rig.cdc("dlq", "dismiss", "2", "--of", "search.items").stdout.count("Dismissed ") == 1
    dlq.retry(rig.pipeline())
    with pytest.raises(FatalError, match=r"^10 dead letter"):  # the others' keys have rows, which were read again
        rig.wait(30)
    assert rig.cdc("dlq", "dismiss", "--all").stdout.count("Dismissed ") == 10
    assert_views_equal_table(rig)
    last = {record.key: record for record in rig.records(rig.topic("items"))}
    assert last[b'{"id":1}'].event["after"] == {"id": 1, "name": "item 1"}  # what compaction will keep


class Letters:
    """A view's dead-letter queues, driven by hand."""

    def __init__(self, rig):
        self.items = Direct(rig, "search")
        pipeline = rig.pipeline()
        self.context = ViewContext(pipeline, pipeline.view("items"))

    def queue(self, generation):
        return DeadLetterQueue(self.context, generation)

    def reject(self, generation, change):
        self.queue(generation).update([change], [Rejection(change, "no")], {})

    def unresolved(self):
        with DeadLetterTopic(self.context.kafka, self.context.sink_topics) as topic:
            return [(letter.generation, letter.version) for letter in topic.catch_up().unresolved()]


def test_replay_of_an_older_change_does_not_clear_a_letter(rig):
    letters = Letters(rig)
    items, generation = letters.items, letters.items.generation
    letters.reject(generation, items.put(5, id=1))
    queue = letters.queue(generation)
    queue.load()
    queue.update([items.put(4, id=1)], [], {})
    assert letters.unresolved() == [(generation.id, 5)]
    queue.update([items.put(5, id=1)], [], {})
    assert letters.unresolved() == []


def test_long_keys_of_unreadable_records_are_cut_with_a_mark_and_keep_a_letter_each(rig):
    letters = Letters(rig)
    queue, change = letters.queue(letters.items.generation), letters.items.put(5, id=1)
    of_a_row, huge = b'{"id":"%b"}' % (b"k" * 5000), b"k" * 300_000
    queue.update([], [], dict.fromkeys([of_a_row, huge + b"1", huge + b"2"], "It is no event."))
    queue.update([replace(change, key=of_a_row)], [], {})
    keys = [letter.key for letter in letters.context.dead_letters()]
    assert [(len(key) < 21_000, "k [... 300,001 bytes in all" in key) for key in keys] == [(True, True)] * 2


def test_worker_clears_the_letters_of_a_lost_generation_and_not_of_one_newer_than_itself(rig):
    letters = Letters(rig)
    items = letters.items
    queue = letters.queue(items.generation)
    items.create()
    letters.reject(items.generation, items.put(5, id=1))
    letters.reject(Generation("lost", "lost", Origin("items", "", 0), 0, True, True), items.put(6, id=1))
    queue.load()
    assert letters.unresolved() == [(items.generation.id, 5)]


def test_tail_survives_records_that_are_no_events():
    late, deep = event({}, version=2**63), b'{"after":%b}' % (b"[" * 100_000 + b"]" * 100_000)
    assert "not an event" in tail.as_text(Record(b"{}", late, 0, 0, None))
    assert all("not an event" in show(Record(b"{}", deep, 0, 0, None)) for show in (tail.as_text, tail.as_json))
