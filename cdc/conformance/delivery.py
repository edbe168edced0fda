"""However changes arrive, a view ends with the newest of each key."""

import random
import time
from contextlib import suppress
from functools import partial

import pytest
from msgspec.structs import replace

from cdc.conformance.store import Store
from cdc.conformance.topic import SCORES, Topic, schema_keyed_by
from cdc.conformance.worker import Worker, at_once
from cdc.errors import TransientError
from cdc.event import VERSION_LIMIT
from cdc.schema import Column, Type, ViewSchema
from cdc.sink import Batch

_ODD_TEXTS = [
    *("", " ", "a", "a ", "A", "null", "1", "01", "1.0", '"a"', "a\nb", "a/b?c#d", "%41", "*", "{id}", "..", "\\", ":"),
    *("\u00e9", "e\u0301", "\U0001f600", "x" * 2000, "x" * 2000 + "y"),
]


class Delivery:
    def test_rows_are_added_changed_and_deleted(self, store: Store) -> None:
        topic = Topic()
        worker = Worker.of_new_generation(store, topic)
        topic.put(1, version=1, points=10)
        topic.put(2, version=2, points=20)
        worker.assert_catches_up()
        assert list(store.read()), "the suite can prove nothing if `read` finds nothing"
        topic.put(1, version=3, points=11, team="blue")
        worker.assert_catches_up()
        topic.delete(1, version=4)
        topic.delete(2, version=5)
        worker.assert_catches_up()

    def test_duplicates_change_nothing(self, store: Store) -> None:
        topic = Topic()
        worker = Worker.of_new_generation(store, topic)
        topic.churn(range(1, 60))
        worker.catch_up()
        worker.apply(topic.batch())
        worker.assert_holds(topic.rows())
        topic.churn(range(1, 60))  # at other offsets, where only their versions tell
        worker.assert_catches_up()

    def test_reordered_changes_end_as_the_newest_of_each_key(self, store: Store) -> None:
        topic = Topic()
        topic.churn(random.Random(7).sample([*range(1, 150)] * 2, 298))
        Worker.of_new_generation(store, topic).assert_catches_up(batch_size=20)

    def test_late_batch_of_a_replaced_worker_changes_nothing(self, store: Store) -> None:
        topic = Topic()
        topic.churn(range(1, 100))
        replaced = Worker.of_new_generation(store, topic)
        replaced.another().catch_up()
        replaced.apply(topic.batch(0, 30))
        replaced.assert_holds(topic.rows())

    def test_changes_that_come_again_out_of_turn_are_applied_and_move_no_offset(self, store: Store) -> None:
        """As when a dead letter is retried."""
        topic = Topic()
        topic.churn(range(1, 60))
        worker = Worker.of_new_generation(store, topic)
        whole = topic.batch()
        worker.apply(replace(whole, changes=whole.changes[::2]))
        offsets = dict(worker.view.offsets(worker.generation) or {})
        worker.apply(Batch.out_of_turn(whole.changes, whole.deadline))
        worker.assert_holds(topic.rows())
        assert dict(worker.view.offsets(worker.generation) or {}) == offsets

    def test_old_write_does_not_undo_a_delete_even_of_a_row_never_seen(self, store: Store) -> None:
        topic = Topic()
        worker = Worker.of_new_generation(store, topic)
        topic.put(1, version=1, points=10)
        topic.delete(1, version=4)
        topic.delete(2, version=5)
        topic.put(1, version=2, points=11)
        topic.put(2, version=3, points=20)
        worker.assert_catches_up(batch_size=1)
        topic.put(1, version=6, points=12)
        topic.delete(1, version=4)
        worker.assert_catches_up(batch_size=1)

    def test_versions_from_zero_to_the_limit_are_told_apart(self, store: Store) -> None:
        topic = Topic()
        worker = Worker.of_new_generation(store, topic)
        top = [VERSION_LIMIT - below for below in (3, 2, 3, 1, 2, 1)]
        for points, version in enumerate([0, 0, 9, 10, 9, 2**32, *top], start=1):
            topic.put(1, version, points)
            worker.assert_catches_up()

    def test_write_that_landed_but_reported_failure_counts_once(self, store: Store) -> None:
        topic = Topic()
        worker = Worker.of_new_generation(store, topic)
        topic.churn(range(1, 30))
        worker.catch_up()
        start = len(topic)
        topic.churn(range(30, 60))
        store.lose_next_answer()
        with suppress(TransientError):
            worker.apply(topic.batch(start))
        topic.churn(range(60, 70))  # so the batch is longer when it is read again
        worker.apply(topic.batch(start))
        worker.assert_holds(topic.rows())

    def test_batch_of_which_half_landed_is_completed(self, store: Store) -> None:
        topic = Topic()
        topic.churn(range(1, 1500), keys=2000)
        worker = Worker.of_new_generation(store, topic)
        whole = topic.batch()
        if worker.view.offsets(worker.generation) is None:
            worker.apply(replace(whole, changes=whole.changes[1::2]))
        else:  # such a store takes each partition in order
            worker.apply(topic.batch(0, len(topic) // 2))
        worker.another().assert_catches_up(batch_size=len(topic))

    def test_two_workers_at_once_end_with_the_newer_ones_rows(self, store: Store) -> None:
        topic = Topic()
        first = Worker.of_new_generation(store, topic)
        second = first.another()
        for _ in range(15):
            start = len(topic)
            keys = range(start, start + 20)  # new ones each time, so that no later write covers up a lost race
            for key in keys:
                topic.put(key, version=1, points=1)
            older = topic.batch(start)
            for key in keys:
                topic.put(key, version=2, points=2, team="blue") if key % 4 else topic.delete(key, version=2)
            at_once(partial(_persist, first, older), partial(_persist, second, topic.batch(start)))
            first, second = second, first
        first.assert_holds(topic.rows())

    def test_batch_past_its_deadline_is_not_sent(self, store: Store) -> None:
        topic = Topic()
        worker = Worker.of_new_generation(store, topic)
        topic.put(1, version=1, points=10)
        with pytest.raises(TransientError):
            worker.apply(replace(topic.batch(), deadline=time.monotonic() - 1))
        worker.assert_holds([])
        worker.assert_catches_up()

    def test_odd_text_keys_stay_apart(self, store: Store) -> None:
        _assert_apart(store, Topic(schema_keyed_by(id="text")), [*_ODD_TEXTS])

    def test_large_integer_keys_stay_apart(self, store: Store) -> None:
        _assert_apart(store, Topic(), [0, 1, -1, 2**53, 2**53 + 1, 2**63 - 2, 2**63 - 1, -(2**63)])

    def test_composite_keys_stay_apart(self, store: Store) -> None:
        keys: list[object] = [("a", "b"), ("b", "a"), ("ab", ""), ("", "ab"), ("", ""), ("a\\", ":b"), ("a:\\", "b")]
        for mark in ':|/,-_. \\"':
            keys += [(f"a{mark}b", "c"), ("a", f"b{mark}c")]
        _assert_apart(store, Topic(schema_keyed_by(id="text", part="text")), keys)

    def test_rows_may_gain_and_lose_a_column(self, store: Store) -> None:
        topic = Topic()
        worker = Worker.of_new_generation(store, topic)
        topic.put(1, version=1, points=10)
        topic.schema = replace(SCORES, columns=(*SCORES.columns, Column("note", Type("text", "text"))), id=2)
        worker.view.follow(worker.generation, topic.schema)
        topic.put(2, version=2, points=20, note="new")
        worker.assert_catches_up()
        topic.schema = replace(SCORES, id=3)
        worker.view.follow(worker.generation, topic.schema)
        topic.put(2, version=3, points=20)
        worker.assert_catches_up()

    def test_shaped_rows_keep_their_identity_and_their_unstored_columns_stay_out(self, store: Store) -> None:
        """After a rename, a key's own fields have their old names. They are in the order of `schema.key`."""
        left_out = (SCORES.columns[0], Column("secret", Type("text", "text")))
        topic = Topic(ViewSchema(SCORES.topic, SCORES.columns, SCORES.key, id=1, left_out=left_out, loose=True))
        worker = Worker.of_new_generation(store, topic)
        for key in (1, 2):
            row, unstored = b'{"id":%d,"team":"red","points":5}' % key, b'{"id":%d,"secret":"s"}' % key
            topic.append(b'{"was":%d}' % key, key, row, unstored)
        topic.append(b'{"was":1}', 3, None)
        worker.assert_catches_up(batch_size=2)


def _assert_apart(store: Store, topic: Topic, keys: list[object]) -> None:
    worker = Worker.of_new_generation(store, topic)
    for number, key in enumerate(keys, start=1):
        topic.put(key, version=number, points=number)
    worker.assert_catches_up()
    for key in keys[::2]:
        topic.delete(key, version=len(keys) + 1)
    worker.assert_catches_up()


def _persist(worker: Worker, batch: Batch) -> None:
    """A store may answer a race with a failure that passes."""
    for _ in range(10):
        with suppress(TransientError):
            return worker.apply(batch)
    return worker.apply(batch)
