"""From a table's topic to a window's results, against plain Flink SQL on the same topic."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import msgspec
from confluent_kafka.admin import NewTopic

from benchmarks.bench import payments, plain_flink
from benchmarks.bench.bench import PARTITIONS, WAIT_SECONDS, Bench, catch_up, cdc_run
from benchmarks.bench.clock import Sample, timed, watch
from benchmarks.bench.outcomes import Outcome, Outcomes, in_turn
from benchmarks.bench.topics import Ends, Topics
from cdc.health.observer import Observer
from cdc.operations.wait import Deadline, wait_for_reader
from tests.support.rig import Rig

USERS = 1000
STILL_SECONDS = 5  # several checkpoints
WINDOW = {
    "from": "payments",
    "time": "paid_at",
    "watermark": "3m",
    "window": {"tumbling": "1h"},
    "by": ["user_id"],
    "compute": {"total": "sum(amount)", "payments": "count(*)"},
}

Row = Mapping[str, Any]


class Results:
    """A topic of totals. Each has the number of its payments, so the topic shows how many have been through."""

    def __init__(self, rig: Rig, topic: str, row_of: Callable[[Row], Row | None]) -> None:
        self._rig, self._row_of = rig, row_of
        self._topics = Topics(rig, [topic])
        self.ends = self._topics.ends
        self._rows: dict[bytes, Row] = {}
        self._steps: dict[tuple[str, int], list[tuple[int, int]]] = {}  # each offset, and the payments up to it

    def counts(self, ends: Ends, wanted: int) -> bool:
        self._rows, self._steps = {}, defaultdict(lambda: [(-1, 0)])
        for message in chain.from_iterable(self._topics.batches()):
            before = self._rows.pop(message.key(), {}).get("payments", 0)
            row = message.value() and self._row_of(msgspec.json.decode(message.value()))
            if row and row["user_id"] != payments.NOBODY:
                self._rows[message.key()] = row
            steps = self._steps[message.topic(), message.partition()]
            steps.append(
                (message.offset(), steps[-1][1] + self._rows.get(message.key(), {}).get("payments", 0) - before)
            )
        return self.payments_below(ends) >= wanted

    def payments_below(self, ends: Ends) -> int:
        return sum(steps[bisect_left(steps, (ends.get(place, 0),)) - 1][1] for place, steps in self._steps.items())

    def outcome(self, samples: list[Sample[Ends]], warm_up: int) -> Outcome:
        payments.require_totals(self._rig, "1 hour", payments.totals_of(list(self._rows.values())))
        return timed(samples, self.payments_below, warm_up)


def following(bench: Bench) -> Outcomes:
    return _race(bench, WINDOW, plain_flink.FOLLOWING)


def closed(bench: Bench) -> Outcomes:
    return _race(bench, WINDOW | {"late": "dead_letter"}, plain_flink.CLOSED)


def _race(bench: Bench, stream: Mapping[str, object], in_plain_sql: tuple[str, str]) -> Outcomes:
    warm_up, rows = bench.scaled(400_000), bench.scaled(1_000_000)

    def headrace() -> Outcome:
        """Its gate would get ahead while its JVM starts. So it is warmed up, and paused while the topic fills."""
        with cdc_run(rig, "spend") as running:
            with cdc_run(rig, "store"):
                rig.wait(WAIT_SECONDS)
                payments.write(rig, 0, warm_up, USERS)
                rig.wait(WAIT_SECONDS)
            payments.write(rig, warm_up, rows, USERS)
            payments.close_windows(rig)
            results = Results(rig, f"{rig.name}.spend.results", lambda event: event["after"])
            gate = running.child("spend")
            gate.suspend()
            try:
                with cdc_run(rig, "store"), Observer(rig.pipeline()) as observer:
                    wait_for_reader(observer, "store", Deadline(WAIT_SECONDS), lambda _: None)
                results.ends()
            finally:
                gate.resume()
            samples = watch(results.ends, lambda ends: results.counts(ends, warm_up + rows), gate, STILL_SECONDS)
        # From its first result after the pause, so that both clocks run from one committed result to another.
        return results.outcome(samples, results.payments_below(samples[0].position) + 1)

    def flink() -> Outcome:
        topic = f"{rig.name}.plain"
        rig.kafka.create_topics([NewTopic(topic, PARTITIONS)])[topic].result()
        results = Results(rig, topic, lambda row: row)
        with plain_flink.running(rig, in_plain_sql, topic) as jvm:
            samples = watch(results.ends, lambda ends: results.counts(ends, warm_up + rows), jvm, STILL_SECONDS)
        return results.outcome(samples, warm_up)

    with bench.rig() as rig:
        payments.create(rig)
        outlasts_pause = {"session.timeout.ms": 120_000}
        rig.configure(["payments"], kafka={"partitions": PARTITIONS, "properties": outlasts_pause})
        catch_up(rig)
        rig.set_keys(streams={"spend": stream})
        return in_turn({"headrace": headrace, "flink": flink})
