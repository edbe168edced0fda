"""Offsets, where a store keeps them with its data. Workers trust that all before them has been applied."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import count

from msgspec.structs import replace

from cdc.conformance.store import Store
from cdc.conformance.topic import PARTITIONS, Topic
from cdc.conformance.worker import Worker
from cdc.errors import TransientError
from cdc.sink import Batch


class Offsets:
    def test_offsets_follow_the_batches_even_those_with_no_change(self, store: Store) -> None:
        if (worker := _keeping_offsets(store)) is None:
            return
        topic = worker.topic
        assert _stored(worker) == topic.offsets(0)
        topic.churn(range(1, 40))
        worker.catch_up()
        assert _stored(worker.another()) == topic.offsets(len(topic))
        start = len(topic)
        topic.churn(range(40, 50))
        worker.apply(replace(topic.batch(start), changes=[]))  # transaction markers take up offsets too
        assert _stored(worker) == topic.offsets(len(topic))
        assert _stored(Worker.of_new_generation(store, topic)) == topic.offsets(0)

    def test_offsets_do_not_pass_over_writes_that_the_store_has_lost(self, store: Store) -> None:
        if (worker := _keeping_offsets(store)) is None:
            return
        worker.topic.churn(range(1, 90), keys=200)
        worker.apply(worker.topic.batch(0, 30))
        with suppress(TransientError):
            worker.apply(worker.topic.batch(60))
        _assert_resumes(worker)

    def test_offsets_do_not_pass_the_end_of_a_batch_that_was_cut_short(self, store: Store) -> None:
        if (worker := _keeping_offsets(store)) is None:
            return
        for requests in range(3):
            start = len(worker.topic)
            worker.topic.churn(range(start + 1, start + 1200), keys=5000)
            whole = worker.topic.batch(start)
            with suppress(TransientError):
                worker.apply(_Expiring(whole.changes, whole.spans, whole.deadline, count(requests, -1)))
            _assert_resumes(worker)


class _Expiring(Batch, frozen=True):
    requests_left: Iterator[int]

    def require_fresh(self) -> None:
        if next(self.requests_left) <= 0:
            raise TransientError("The batch has expired.")


def _keeping_offsets(store: Store) -> Worker | None:
    worker = Worker.of_new_generation(store, Topic())
    return None if worker.view.offsets(worker.generation) is None else worker


def _stored(worker: Worker) -> dict[int, int]:
    return dict.fromkeys(range(PARTITIONS), 0) | dict(worker.view.offsets(worker.generation) or {})


def _assert_resumes(worker: Worker) -> None:
    topic = worker.topic
    worker.apply(topic.between(_stored(worker), topic.offsets(len(topic))))
    worker.assert_holds(topic.rows())
