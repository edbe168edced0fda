"""Keeps one view going: makes the generations that are missing, fills them, and switches to them."""

import threading
from contextlib import ExitStack

import structlog

from cdc.backoff import Backoff
from cdc.config.pipeline import Pipeline, ViewPlan
from cdc.errors import CdcError, FatalError, TransientError
from cdc.interval import Interval
from cdc.log import topics
from cdc.log.checkpoint import Checkpoint
from cdc.log.schemas import Schemas
from cdc.schema import Schema
from cdc.sink import Generation
from cdc.worker.follower import Follower
from cdc.worker.generations import fillable, is_whole, origin_of, require_as_configured, require_fit
from cdc.worker.positions import lag
from cdc.worker.shaped_view import ShapedView

log = structlog.get_logger()

REVIEW_SECONDS = 2
UNSETTLED_REVIEW_SECONDS = 0.3
IDLE_SECONDS = 0.25
STOPPED_SECONDS = 5


class ViewWorker:
    def __init__(self, pipeline: Pipeline, plan: ViewPlan, schemas: Schemas) -> None:
        self._pipeline = pipeline
        self._kafka = pipeline.kafka
        self._plan = plan
        self._view = ShapedView(pipeline, plan)
        self._schemas = schemas
        self._checkpoint = Checkpoint(self._kafka, pipeline.internal_topics(plan.source.connector))
        self._followers: dict[str, Follower] = {}
        self._review = Interval(REVIEW_SECONDS)
        self._reviewed_schema: Schema | None = None
        self._goal: dict[int, int] | None = None
        self._complaint = Interval(30)
        self._outages = self._kafka.outages
        self._log = log.bind(view=plan.label)

    def run(self, stop: threading.Event) -> None:
        backoff = Backoff()
        stopped_by = ""
        try:
            while not stop.is_set():
                try:
                    self.step(stop)
                    stopped_by = ""
                except TransientError as error:
                    self._log.warning(error.problem, remedy=error.remedy or None, action="retrying")
                    stop.wait(backoff.after_failure())
                except FatalError as error:
                    # Looks again now and then, so that the remedy needs no restart.
                    if error.problem != stopped_by:
                        self._log.error(error.problem, remedy=error.remedy, action="this view is stopped")
                    stopped_by = error.problem
                    self._follow([])
                    stop.wait(STOPPED_SECONDS)
        finally:
            self.close()

    def step(self, stop: threading.Event) -> None:
        try:
            try:
                if self._review.due():
                    self._review_generations()
            finally:
                # Even when the store is away, or the group would take us for dead.
                with ExitStack() as steps:  # each of them, whichever fails
                    for follower in self._followers.values():
                        steps.callback(follower.step, IDLE_SECONDS if len(self._followers) == 1 else 0.01)
        except CdcError:
            self._review.expire()
            raise
        if not self._followers:
            stop.wait(UNSETTLED_REVIEW_SECONDS)

    def close(self) -> None:
        self._follow([])
        self._checkpoint.close()

    def _review_generations(self) -> None:
        self._review.seconds = UNSETTLED_REVIEW_SECONDS
        name = self._plan.source.topic
        topic = topics.describe(self._kafka, [name]).get(name)
        if self._outages != self._kafka.outages:  # and Kafka has just answered again
            self._follow([])
            self._outages = self._kafka.outages
        schema = self._schemas.catch_up(settled=True).newest(name)
        if topic is None or schema is None:
            self._follow([])  # the reader has yet to make them
            return
        require_fit(self._view, schema, self._plan)
        origin = origin_of(topic, schema)
        generations = self._view.generations()
        require_as_configured(generations, self._plan)
        if not fillable(generations, origin):
            self._view.create(origin, schema, known=generations)
            generations = self._view.generations()
        self._follow(fillable(generations, origin), topic)
        for follower in self._followers.values():
            follower.rewind_if_store_lost_writes()
            if not follower.generation.live:
                self._activate_once_filled(follower, topic)
            elif schema != self._reviewed_schema:
                self._reviewed_schema = schema
                if reason := self._view.needs_rebuild(follower.generation, schema):
                    self._log.error(reason, remedy=f"Run `cdc rebuild {self._plan.label}`.")
        if all(follower.generation.live for follower in self._followers.values()):
            self._review.seconds = REVIEW_SECONDS

    def _follow(self, wanted: list[Generation], topic: topics.Topic | None = None) -> None:
        for gone in self._followers.keys() - {generation.id for generation in wanted}:
            self._followers.pop(gone).close()
        for generation in wanted:
            if generation.id not in self._followers and topic:
                self._log.info("Filling a generation", generation=generation.name, live=generation.live)
                self._goal = None
                self._followers[generation.id] = Follower(
                    self._pipeline, self._plan, self._view, generation, topic, self._schemas
                )
            self._followers[generation.id].generation = generation

    def _activate_once_filled(self, follower: Follower, topic: topics.Topic) -> None:
        if self._goal is None:
            record = self._checkpoint.catch_up(settled=True).source(topic.name)
            if not is_whole(record, follower.generation.origin):
                if self._complaint.due():
                    self._log.info("The switch waits until the reader has refreshed the topic", topic=topic.name)
                return
            self._checkpoint.close()
            self._goal = topics.end_offsets(self._kafka, topic)
        if lag(follower.positions(), self._goal) == 0:
            self._view.activate(follower.generation)
            self._log.info("Switched to a new generation", generation=follower.generation.name)
            self._review.expire()
