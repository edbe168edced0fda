"""Making, switching and destroying the generations of a view."""

import re
from contextlib import suppress
from functools import partial

import pytest
from msgspec.structs import replace

from cdc.conformance.store import Store
from cdc.conformance.topic import SCORES, Topic
from cdc.conformance.worker import ORIGIN, Worker, at_once
from cdc.errors import TransientError
from cdc.sink import View

_RECREATED = replace(ORIGIN, topic_id="second")


class Generations:
    def test_first_generation_is_live_and_every_worker_sees_it(self, store: Store) -> None:
        view = store.view(SCORES)
        assert [each for each in view.check(SCORES) if each.level == "error"] == []
        assert view.generations() == []
        generation = Worker.of_new_generation(store, Topic()).generation
        assert (generation.live, generation.as_configured, generation.origin) == (True, True, ORIGIN)
        assert re.fullmatch(r"[A-Za-z0-9_-]+", generation.id)
        assert view.generations() == [generation]
        assert view.needs_rebuild(generation, SCORES) is None

    def test_workers_that_find_no_generation_make_only_one(self, store: Store) -> None:
        def create(view: View) -> None:
            with suppress(TransientError):
                view.create(ORIGIN, SCORES, known=[])

        at_once(*(partial(create, store.view(SCORES)) for _ in range(3)))
        late = store.view(SCORES)
        generations = late.generations()
        assert [each.live for each in generations] == [True]
        late.create(ORIGIN, SCORES, known=[])
        assert late.generations() == generations

    def test_readers_keep_the_old_rows_until_the_switch_and_then_have_only_the_new(self, store: Store) -> None:
        old = _filled(store)
        topic = Topic()
        topic.put(1, version=10, points=1)
        new = Worker.of_new_generation(store, topic, _RECREATED)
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
        topic = Topic()
        topic.put(1, version=1, points=7, team="blue")
        topic.put(2, version=2, points=8)
        _switched(store, topic).assert_holds(topic.rows())

    def test_worker_that_missed_the_switch_is_shut_out(self, store: Store) -> None:
        old = _filled(store)
        new = _switched(store, Topic())
        old.topic.put(4, version=11, points=4)
        with pytest.raises(TransientError):
            old.apply(old.topic.batch())
        new.assert_holds([])

    def test_abandoned_generation_leaves_nothing_behind(self, store: Store) -> None:
        _filled(store)
        abandoned, topic = Topic(), Topic()
        abandoned.put(9, version=1, points=9)
        Worker.of_new_generation(store, abandoned, replace(ORIGIN, topic_id="abandoned")).catch_up()
        topic.put(1, version=1, points=7)
        _switched(store, topic).assert_holds(topic.rows())

    def test_previous_generation_if_kept_catches_up_and_goes_live_again(self, store: Store) -> None:
        old = _filled(store)
        assert old.view.previous() is None
        new = _switched(store, Topic())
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
        Worker.of_new_generation(store, old.topic, _RECREATED).catch_up()
        for _ in range(2):
            store.view(SCORES).destroy()
            assert (old.view.generations(), old.view.previous()) == ([], None)
            old.assert_holds([])
        topic = Topic()
        topic.put(1, version=1, points=7)
        new = Worker.of_new_generation(store, topic)
        assert new.generation.live
        assert new.generation.id != old.generation.id, "workers would go on from the old positions"
        new.assert_catches_up()

    def test_write_after_destroy_fails_and_leaves_nothing(self, store: Store) -> None:
        worker = _filled(store)
        store.view(SCORES).destroy()
        worker.topic.put(4, version=11, points=4)
        worker.topic.delete(1, version=12)
        with pytest.raises(TransientError):
            worker.apply(worker.topic.batch())
        worker.assert_holds([])


def _filled(store: Store) -> Worker:
    topic = Topic()
    for key in (1, 2, 3):
        topic.put(key, version=10, points=key, team="green" if key == 3 else "red")
    worker = Worker.of_new_generation(store, topic)
    worker.catch_up()
    return worker


def _switched(store: Store, topic: Topic) -> Worker:
    worker = Worker.of_new_generation(store, topic, _RECREATED)
    worker.catch_up()
    worker.view.activate(worker.generation)
    return worker
