"""The tests that every sink must pass."""

import random
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal
from functools import partial
from itertools import count
from typing import Any

import msgspec
import pytest
from msgspec.structs import replace

from cdc.conformance.harness import ORIGIN, PARTITIONS, SCORES, SimulatedTopic, SimulatedWorker, Store, schema_keyed_by
from cdc.errors import TransientError
from cdc.rows import VERSION_LIMIT
from cdc.schema import Column, Schema, Type, ViewSchema
from cdc.sink import Batch, Inspector, Item, Origin, View

_ODD_TEXTS = [
    *("", " ", "a", "a ", "A", "null", "1", "01", "1.0", '"a"', "a\nb", "a/b?c#d", "%41", "*", "{id}", "..", "\\", ":"),
    *("\u00e9", "e\u0301", "\U0001f600", "x" * 2000, "x" * 2000 + "y"),
]
_RECREATED = replace(ORIGIN, topic_id="second")
_AHEAD = 2**52

_decode = msgspec.json.Decoder(dict[str, Any], float_hook=Decimal).decode


class Conformance:
    """The tests of one view. A test of something optional passes for a sink that does without it."""

    # Delivery: writes are idempotent, so however changes arrive, a view ends with the newest of each key.

    def test_rows_are_added_changed_and_deleted(self, store: Store) -> None:
        topic, worker = _start(store)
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
        topic, worker = _start(store)
        topic.churn(range(1, 60))
        worker.catch_up()
        worker.apply(topic.batch())
        worker.assert_holds(topic.rows())
        topic.churn(range(1, 60))  # at other offsets, where only their versions tell
        worker.assert_catches_up()

    def test_reordered_changes_end_as_the_newest_of_each_key(self, store: Store) -> None:
        topic, worker = _start(store)
        topic.churn(random.Random(7).sample([*range(1, 150)] * 2, 298))
        worker.assert_catches_up(batch_size=20)

    def test_late_batch_of_a_replaced_worker_changes_nothing(self, store: Store) -> None:
        topic, replaced = _start(store)
        topic.churn(range(1, 100))
        replaced.another().catch_up()
        replaced.apply(topic.batch(0, 30))
        replaced.assert_holds(topic.rows())

    def test_changes_that_come_again_out_of_turn_are_applied_and_move_no_offset(self, store: Store) -> None:
        """This happens when a dead letter is retried."""
        topic, worker = _start(store)
        topic.churn(range(1, 60))
        whole = topic.batch()
        worker.apply(replace(whole, changes=whole.changes[::2]))
        offsets = dict(worker.view.offsets(worker.generation) or {})
        worker.apply(Batch.out_of_turn(whole.changes, whole.deadline))
        worker.assert_holds(topic.rows())
        assert dict(worker.view.offsets(worker.generation) or {}) == offsets

    def test_old_write_does_not_undo_a_delete_even_of_a_row_never_seen(self, store: Store) -> None:
        topic, worker = _start(store)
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
        topic, worker = _start(store)
        top = [VERSION_LIMIT - below for below in (3, 2, 3, 1, 2, 1)]
        for points, version in enumerate([0, 0, 9, 10, 9, 2**32, *top], start=1):
            topic.put(1, version, points)
            worker.assert_catches_up()

    def test_write_that_landed_but_reported_failure_counts_once(self, store: Store) -> None:
        topic, worker = _start(store)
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
        topic, worker = _start(store)
        topic.churn(range(1, 1500), keys=2000)
        whole = topic.batch()
        if worker.view.offsets(worker.generation) is None:
            worker.apply(replace(whole, changes=whole.changes[1::2]))
        else:  # such a store takes each partition in order
            worker.apply(topic.batch(0, len(topic) // 2))
        worker.another().assert_catches_up(batch_size=len(topic))

    def test_two_workers_at_once_end_with_the_newer_ones_rows(self, store: Store) -> None:
        topic, first = _start(store)
        second = first.another()
        for _ in range(15):
            start = len(topic)
            keys = range(start, start + 20)  # new ones each time, so that no later write covers up a lost race
            for key in keys:
                topic.put(key, version=1, points=1)
            older = topic.batch(start)
            for key in keys:
                topic.put(key, version=2, points=2, team="blue") if key % 4 else topic.delete(key, version=2)
            newer = topic.batch(start)
            _at_once(partial(_apply_with_retries, first, older), partial(_apply_with_retries, second, newer))
            first, second = second, first
        first.assert_holds(topic.rows())

    def test_batch_past_its_deadline_is_not_sent(self, store: Store) -> None:
        topic, worker = _start(store)
        topic.put(1, version=1, points=10)
        with pytest.raises(TransientError):
            worker.apply(replace(topic.batch(), deadline=time.monotonic() - 1))
        worker.assert_holds([])
        worker.assert_catches_up()

    def test_odd_text_keys_stay_apart(self, store: Store) -> None:
        _assert_apart(store, schema_keyed_by(id="text"), [*_ODD_TEXTS])

    def test_large_integer_keys_stay_apart(self, store: Store) -> None:
        _assert_apart(store, SCORES, [0, 1, -1, 2**53, 2**53 + 1, 2**63 - 2, 2**63 - 1, -(2**63)])

    def test_composite_keys_stay_apart(self, store: Store) -> None:
        keys: list[object] = [("a", "b"), ("b", "a"), ("ab", ""), ("", "ab"), ("", ""), ("a\\", ":b"), ("a:\\", "b")]
        for separator in ':|/,-_. \\"':
            keys += [(f"a{separator}b", "c"), ("a", f"b{separator}c")]
        _assert_apart(store, schema_keyed_by(id="text", part="text"), keys)

    def test_rows_may_gain_and_lose_a_column(self, store: Store) -> None:
        topic, worker = _start(store)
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
        shaped = ViewSchema(SCORES.topic, SCORES.columns, SCORES.key, id=1, unstored=left_out, open=True)
        topic, worker = _start(store, shaped)
        for key in (1, 2):
            row, unstored = b'{"id":%d,"team":"red","points":5}' % key, b'{"id":%d,"secret":"s"}' % key
            topic.append(b'{"was":%d}' % key, key, row, unstored)
        topic.append(b'{"was":1}', 3, None)
        worker.assert_catches_up(batch_size=2)

    # Generations: making, switching and destroying them.

    def test_first_generation_is_live_and_every_worker_sees_it(self, store: Store) -> None:
        view = store.view(SCORES)
        assert [each for each in view.check(SCORES) if each.level == "error"] == []
        assert view.generations() == []
        generation = SimulatedWorker.of_new_generation(store, SimulatedTopic()).generation
        assert (generation.live, generation.as_configured, generation.origin) == (True, True, ORIGIN)
        assert re.fullmatch(r"[A-Za-z0-9_-]+", generation.id)
        assert view.generations() == [generation]
        assert view.needs_rebuild(generation, SCORES) is None

    def test_workers_that_find_no_generation_make_only_one(self, store: Store) -> None:
        def create(view: View) -> None:
            with suppress(TransientError):
                view.create(ORIGIN, SCORES, known=[])

        _at_once(*(partial(create, store.view(SCORES)) for _ in range(3)))
        late = store.view(SCORES)
        generations = late.generations()
        assert [each.live for each in generations] == [True]
        late.create(ORIGIN, SCORES, known=[])
        assert late.generations() == generations

    def test_readers_keep_the_old_rows_until_the_switch_and_then_have_only_the_new(self, store: Store) -> None:
        old = _filled(store)
        topic, new = _start(store, origin=_RECREATED)
        topic.put(1, version=10, points=1)
        assert not new.generation.live
        new.catch_up()
        new.assert_holds(old.topic.rows())
        for _ in range(2):
            new.view.activate(new.generation)
            assert [(each.id, each.live) for each in old.view.generations()] == [(new.generation.id, True)]
            new.assert_holds(topic.rows())

    def test_new_generation_owes_nothing_to_the_versions_of_the_old(self, store: Store) -> None:
        old = _filled(store)
        old.topic.delete(2, version=11)
        old.catch_up()
        topic = SimulatedTopic()
        topic.put(1, version=1, points=7, team="blue")
        topic.put(2, version=2, points=8)
        _switched(store, topic).assert_holds(topic.rows())

    def test_worker_that_missed_the_switch_is_shut_out(self, store: Store) -> None:
        old = _filled(store)
        new = _switched(store, SimulatedTopic())
        old.topic.put(4, version=11, points=4)
        with pytest.raises(TransientError):
            old.apply(old.topic.batch())
        new.assert_holds([])

    def test_abandoned_generation_leaves_nothing_behind(self, store: Store) -> None:
        _filled(store)
        abandoned, topic = SimulatedTopic(), SimulatedTopic()
        abandoned.put(9, version=1, points=9)
        SimulatedWorker.of_new_generation(store, abandoned, replace(ORIGIN, topic_id="abandoned")).catch_up()
        topic.put(1, version=1, points=7)
        _switched(store, topic).assert_holds(topic.rows())

    def test_previous_generation_if_kept_catches_up_and_goes_live_again(self, store: Store) -> None:
        old = _filled(store)
        assert old.view.previous() is None
        new = _switched(store, SimulatedTopic())
        if (previous := new.view.previous()) is None:
            return
        assert (previous.id, previous.live) == (old.generation.id, False)
        new.view.reopen(previous)
        assert previous.id in [each.id for each in old.view.generations()]
        old.topic.delete(1, version=11)
        old.catch_up()
        new.assert_holds([])
        new.view.activate(previous)
        old.assert_holds(old.topic.rows())

    def test_destroy_removes_every_generation_and_every_version(self, store: Store) -> None:
        old = _filled(store)
        SimulatedWorker.of_new_generation(store, old.topic, _RECREATED).catch_up()
        for _ in range(2):
            store.view(SCORES).destroy()
            assert (old.view.generations(), old.view.previous()) == ([], None)
            old.assert_holds([])
        topic, new = _start(store)
        topic.put(1, version=1, points=7)
        assert new.generation.live
        assert new.generation.id != old.generation.id, "workers would resume from the old positions"
        new.assert_catches_up()

    def test_write_after_destroy_fails_and_leaves_nothing(self, store: Store) -> None:
        worker = _filled(store)
        store.view(SCORES).destroy()
        worker.topic.put(4, version=11, points=4)
        worker.topic.delete(1, version=12)
        with pytest.raises(TransientError):
            worker.apply(worker.topic.batch())
        worker.assert_holds([])

    # Offsets, where a store keeps them with its data. Workers trust that all before them has been applied.

    def test_offsets_follow_the_batches_even_those_with_no_change(self, store: Store) -> None:
        topic, worker = _start(store)
        if worker.view.offsets(worker.generation) is None:
            return
        assert _stored(worker) == topic.offsets(0)
        topic.churn(range(1, 40))
        worker.catch_up()
        assert _stored(worker.another()) == topic.offsets(len(topic))
        start = len(topic)
        topic.churn(range(40, 50))
        worker.apply(replace(topic.batch(start), changes=[]))  # transaction markers take up offsets too
        assert _stored(worker) == topic.offsets(len(topic))
        assert _stored(SimulatedWorker.of_new_generation(store, topic)) == topic.offsets(0)

    def test_offsets_do_not_pass_over_writes_that_the_store_has_lost(self, store: Store) -> None:
        topic, worker = _start(store)
        if worker.view.offsets(worker.generation) is None:
            return
        topic.churn(range(1, 90), keys=200)
        worker.apply(topic.batch(0, 30))
        with suppress(TransientError):
            worker.apply(topic.batch(60))
        _assert_resumes(worker)

    def test_offsets_do_not_pass_the_end_of_a_batch_that_was_cut_short(self, store: Store) -> None:
        topic, worker = _start(store)
        if worker.view.offsets(worker.generation) is None:
            return
        for requests in range(3):
            start = len(topic)
            topic.churn(range(start + 1, start + 1200), keys=5000)
            whole = topic.batch(start)
            with suppress(TransientError):
                worker.apply(_ExpiringBatch(whole.changes, whole.spans, whole.deadline, count(requests, -1)))
            _assert_resumes(worker)

    # The inspector, where a view has one: `cdc verify` must raise no false alarm, miss no drift, and repair it.

    def test_inspector_finds_just_what_it_expects(self, store: Store) -> None:
        topic, worker = _start(store, schema_keyed_by(id="text", part="text"))
        for number in range(1200):
            topic.put((f"a:{number}", "\\ é"), version=1, points=number, team=f"team {number % 700}")
        if (inspector := _inspector(worker)) is None:
            return
        worker.catch_up()
        expected = _expected(inspector, topic)
        assert expected
        assert _scanned(inspector, worker) == expected
        assert _contents(inspector.fetch(list(expected))) == expected

    def test_inspector_fetches_each_write_as_soon_as_it_is_acknowledged(self, store: Store) -> None:
        topic, worker = _start(store)
        if (inspector := _inspector(worker)) is None:
            return
        topic.put(1, version=1, points=10)
        topic.put(1, version=2, points=11, team="blue")
        topic.delete(1, version=3)
        states = [_expected(inspector, topic, stop) for stop in (1, 2, 3)]
        assert states[0] != states[1], "a changed row must make a difference"
        for start, expected in enumerate(states):
            worker.apply(topic.batch(start, start + 1))
            assert _contents(inspector.fetch(list(states[0] | states[1]))) == expected
        assert _scanned(inspector, worker) == {}

    def test_mend_and_a_refresh_undo_versions_that_were_pushed_ahead(self, store: Store) -> None:
        (topic, worker), truth = _start(store), SimulatedTopic()
        if (inspector := _inspector(worker)) is None:
            return
        for key, team in enumerate(["changed", "deleted", "untouched"]):
            topic.put(key, version=1, points=10, team=team)
            truth.put(key, version=1, points=10, team=team)
        topic.put(0, version=_AHEAD, points=99, team="moved")
        topic.delete(1, version=_AHEAD)
        topic.put(3, version=_AHEAD, points=99, team="stray")
        worker.catch_up(batch_size=3)

        expected, found = _expected(inspector, truth), _scanned(inspector, worker)
        drifted = [name for name in expected | found if expected.get(name) != found.get(name)]
        fetched = {item.id: item for item in inspector.fetch(drifted)}
        inspector.mend([(name, fetched.get(name)) for name in drifted], newest_version=1)

        topic.put(0, version=2, points=10, team="changed")
        topic.put(1, version=2, points=10, team="deleted")
        topic.delete(3, version=2)
        worker.catch_up()
        worker.assert_holds(truth.rows())
        assert _scanned(inspector, worker) == expected


def _start(store: Store, schema: Schema = SCORES, origin: Origin = ORIGIN) -> tuple[SimulatedTopic, SimulatedWorker]:
    """An empty topic, and the worker of a new generation."""
    topic = SimulatedTopic(schema)
    return topic, SimulatedWorker.of_new_generation(store, topic, origin)


def _at_once(*tasks: Callable[[], object]) -> None:
    with ThreadPoolExecutor(len(tasks), initializer=threading.Barrier(len(tasks)).wait) as threads:
        list(threads.map(lambda task: task(), tasks))


def _assert_apart(store: Store, schema: Schema, keys: list[object]) -> None:
    topic, worker = _start(store, schema)
    for number, key in enumerate(keys, start=1):
        topic.put(key, version=number, points=number)
    worker.assert_catches_up()
    for key in keys[::2]:
        topic.delete(key, version=len(keys) + 1)
    worker.assert_catches_up()


def _apply_with_retries(worker: SimulatedWorker, batch: Batch) -> None:
    """A store may answer a race with a transient failure."""
    for _ in range(10):
        with suppress(TransientError):
            return worker.apply(batch)
    return worker.apply(batch)


def _filled(store: Store) -> SimulatedWorker:
    topic, worker = _start(store)
    for key in (1, 2, 3):
        topic.put(key, version=10, points=key, team="green" if key == 3 else "red")
    worker.catch_up()
    return worker


def _switched(store: Store, topic: SimulatedTopic) -> SimulatedWorker:
    worker = SimulatedWorker.of_new_generation(store, topic, _RECREATED)
    worker.catch_up()
    worker.view.activate(worker.generation)
    return worker


class _ExpiringBatch(Batch, frozen=True):
    """A batch that passes its deadline after some requests."""

    requests_left: Iterator[int]

    def require_fresh(self) -> None:
        if next(self.requests_left) <= 0:
            raise TransientError("The batch has expired.")


def _stored(worker: SimulatedWorker) -> dict[int, int]:
    return dict.fromkeys(range(PARTITIONS), 0) | dict(worker.view.offsets(worker.generation) or {})


def _assert_resumes(worker: SimulatedWorker) -> None:
    topic = worker.topic
    worker.apply(topic.between(_stored(worker), topic.offsets(len(topic))))
    worker.assert_holds(topic.rows())


def _inspector(worker: SimulatedWorker) -> Inspector | None:
    if type(worker.view).inspect is View.inspect:
        return None
    return worker.view.inspect(worker.generation, worker.topic.schema)


def _contents(items: Iterable[Item]) -> dict[str, Any]:
    return {item.id: _decode(item.content) for item in items}


def _scanned(inspector: Inspector, worker: SimulatedWorker) -> dict[str, Any]:
    worker.view.make_readable(worker.generation)
    return _contents(item for page in inspector.scan() for item in page)


def _expected(inspector: Inspector, topic: SimulatedTopic, stop: int | None = None) -> dict[str, Any]:
    upserts = topic.upserts(stop)
    items = inspector.expect(upserts)
    assert len(items) == len(upserts)
    parts = defaultdict(list)
    for item in filter(None, items):
        parts[item.id].append(item.content)
    if inspector.shared:
        return {name: _decode(inspector.combine(contents)) for name, contents in parts.items()}
    assert all(len(contents) == 1 for contents in parts.values()), "two rows have one id, and `shared` is not set"
    return {name: _decode(content) for name, [content] in parts.items()}
