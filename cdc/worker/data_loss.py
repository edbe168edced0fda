"""Keeps a store's loss of data on record, since the rows are still missing once its cause has been mended."""

import threading
from collections.abc import Iterator
from contextlib import closing, suppress

import structlog

from cdc.errors import CdcError, FatalError
from cdc.kafka.dead_letters import DeadLetter, DeadLetterTopic
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.sink import View

log = structlog.get_logger()

LOOK_SECONDS = 3
LOST_ROWS = "(lost rows)"  # the key of the dead letter that says so


class DataLossRecorder:
    """Gives each of a sink's views a dead letter while `Sink.data_loss` reports one. `run` needs a thread."""

    def __init__(self, pipeline: LoadedPipeline, sink: str) -> None:
        self._sink = pipeline.sinks[sink]
        self._letters = DeadLetterTopic(pipeline.kafka, pipeline.internal_topics(sink))
        self._plans: list[ViewPlan] = []

    def add(self, plan: ViewPlan) -> None:
        self._plans.append(plan)

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(LOOK_SECONDS):
            with suppress(CdcError):  # the views meet an outage too, and report it
                if self._plans and (loss := self._sink.data_loss()):
                    self._record(loss)

    def _record(self, loss: FatalError) -> None:
        self._letters.catch_up().disconnect()
        letters = [letter for plan in self._plans.copy() for letter in self._letters_of(plan, loss)]
        if new := {
            each.record_key: each.record_value for each in letters if each.record_key not in self._letters.latest
        }:
            log.error(loss.problem, remedy=loss.remedy, action="writing a dead letter for each view")
            self._letters.send(new, once=True)

    def _letters_of(self, plan: ViewPlan, loss: FatalError) -> Iterator[DeadLetter]:
        reason = (
            f"{loss.problem} Once `cdc verify --repair` passes, run `cdc dlq dismiss --of {plan.label} '{LOST_ROWS}'`."
        )
        with closing(self._sink.view(plan.name)) as view:
            for generation in view.generations() if isinstance(view, View) else ():  # a stateless one has no rows
                yield DeadLetter(plan.source.topic, LOST_ROWS, reason, plan.name, generation.id)
