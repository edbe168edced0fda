"""A sink's process: one thread a view, which makes the view's generations, fills them, and switches to them."""

import threading
from collections.abc import Collection, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing

import structlog

from cdc.errors import CdcError, FatalError, TransientError, has_errors
from cdc.kafka import topics
from cdc.kafka.checkpoint import Checkpoint, SchemaTopic
from cdc.kafka.maintenance import TopicMaintenance
from cdc.kafka.topic_config import TopicKind
from cdc.kafka.topics import Topic
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.reader.ownership import require_own_checkpoint
from cdc.retry import Backoff, Interval
from cdc.runtime.heartbeats import LoopHeartbeat
from cdc.sink import Generation
from cdc.worker.consumer import DeleteReplayer, ViewConsumer
from cdc.worker.context import ViewContext
from cdc.worker.feed import FeedDescription
from cdc.worker.generations import fillable, restored_warning
from cdc.worker.lifecycle import GenerationLifecycle
from cdc.worker.switch import GenerationSwitch, is_held

# JOINED: Keeps a sink's workers from topics that were read from another database than their own.

log = structlog.get_logger()

POLL_SECONDS = 0.1
RETRY_SECONDS = 1


class OwnershipGuard:
    """Shared by the views of one connector. It asks no more once the topics are known to be ours."""

    def __init__(self, pipeline: LoadedPipeline, connector: str, schemas: SchemaTopic) -> None:
        self._pipeline = pipeline
        self._schemas = schemas
        names = pipeline.connectors if connector in pipeline.streams else [connector]  # a stream may read any
        self._unproven = [name for name in names if pipeline.connectors[name].addresses()]
        self._turn = threading.Lock()
        self._attempt = Interval(POLL_SECONDS)
        self._refusal: CdcError | None = None

    def admits(self, stop: threading.Event, pulse: LoopHeartbeat) -> bool:
        """Waits until the view may start. False if it was told to stop first."""
        while True:
            with self._turn:
                if self._unproven and self._attempt.due():
                    self._try()
            if not self._unproven:
                return True
            if refusal := self._refusal:
                pulse.failed("retrying" if isinstance(refusal, TransientError) else "stopped", refusal)
            else:
                pulse.went_well()
            if stop.wait(self._attempt.seconds):
                return False

    def _try(self) -> None:
        try:
            # Until there is a schema there is nothing to apply, and any database could yet take the name.
            while self._unproven and not self._schemas.catch_up(stable=True).is_empty():
                self._require_own(self._unproven[-1])
                self._unproven.pop()
            self._refusal, self._attempt.seconds = None, POLL_SECONDS
        except CdcError as error:
            if self._refusal is None or error.problem != self._refusal.problem:
                log.warning(error.problem, remedy=error.remedy or None, action="no view is written meanwhile")
            self._refusal, self._attempt.seconds = error, RETRY_SECONDS
        self._attempt.restart()

    def _require_own(self, name: str) -> None:
        with Checkpoint(self._pipeline.kafka, self._pipeline.internal_topics(name)) as checkpoint:
            if checkpoint.catch_up(stable=True).head() is None:
                checkpoint.catch_up()  # the first commit may show here a moment later than among the schemas
            require_own_checkpoint(self._pipeline.connectors[name], checkpoint)


# JOINED: Keeps one view going: makes the generations that are missing, fills them, and switches to them.

REVIEW_SECONDS = 2
UNSETTLED_REVIEW_SECONDS = 0.3
IDLE_SECONDS = 0.25
SHARED_IDLE_SECONDS = 0.01  # so that an idle follower does not hold up a busy one
STOPPED_SECONDS = 5
_REFUSED = "refused"  # logged once, though its figures change


class ViewWorker:
    def __init__(
        self, pipeline: LoadedPipeline, plan: ViewPlan, schemas: SchemaTopic | None = None, force: bool = False
    ) -> None:
        """With `force`, no guard holds up a switch."""
        self._context = ViewContext(pipeline, plan, schemas)
        self._lifecycle = GenerationLifecycle(self._context)
        self._force = force
        self._kafka = pipeline.kafka
        self._plan = plan
        self._view = self._context.view
        self._followers: dict[str, ViewConsumer] = {}
        self._switches: dict[str, GenerationSwitch] = {}
        self._late_writes: dict[str, DeleteReplayer] = {}  # these outlast a follower
        self._as_built: tuple[str, ViewContext | None] | None = None  # for the live generation with this id
        self._held = False
        self._restoration: str | None = None
        self._review = Interval(REVIEW_SECONDS)
        self._outages = self._kafka.outages
        self._log = log.bind(view=plan.label)

    @property
    def refusal(self) -> FatalError | None:
        """Why a new generation cannot be made, or cannot take over."""
        return next((each.refusal for each in self._switches.values() if each.refusal), self._lifecycle.failure)

    def run(self, stop: threading.Event, pulse: LoopHeartbeat | None = None) -> None:
        backoff, pulse = Backoff(), pulse or LoopHeartbeat()
        stopped_by = ""
        try:
            while not stop.is_set():
                try:
                    self.step(stop)
                    if refusal := self.refusal:
                        if stopped_by != _REFUSED:
                            self._log.error(
                                refusal.problem, remedy=refusal.remedy, action="the live generation serves on"
                            )
                        pulse.failed("stopped", refusal)
                    else:
                        pulse.went_well("standby" if self._lifecycle.stands_by else "working")
                    stopped_by = _REFUSED if refusal else ""
                except TransientError as error:
                    self._log.warning(error.problem, remedy=error.remedy or None, action="retrying")
                    pulse.failed("retrying", error)
                    stop.wait(backoff.after_failure())
                except FatalError as error:
                    # Looks again now and then, so that the remedy needs no restart.
                    if error.problem != stopped_by:
                        self._log.error(error.problem, remedy=error.remedy, action="this view is stopped")
                    stopped_by = error.problem
                    pulse.failed("stopped", error)
                    self._close_followers()
                    stop.wait(STOPPED_SECONDS)
        finally:
            self.close()

    def step(self, stop: threading.Event) -> None:
        failure: TransientError | None = None
        try:
            try:
                if self._review.due():
                    self._review_generations()
                    self._review.restart()  # so that a slow review leaves time for the work
            except TransientError as error:
                failure = error  # raised later: if Kafka fails while it is being handled, the library never frees it
            self._step_followers()  # even when the store is away, or the group would take us for dead
            if failure:
                raise failure
        except CdcError:
            self._review.expire()
            raise
        if not self._moving():
            stop.wait(UNSETTLED_REVIEW_SECONDS)

    def close(self) -> None:
        self._close_followers()
        for late_writes in self._late_writes.values():
            late_writes.close()
        self._forget_predecessor()
        self._context.close()

    def _moving(self) -> list[ViewConsumer]:
        return [each for each in self._followers.values() if not (self._held and each.generation.live)]

    def _step_followers(self) -> None:
        moving = self._moving()
        with ExitStack() as steps:  # each of them, whichever fails
            for follower in moving:
                steps.callback(follower.step, IDLE_SECONDS if len(moving) == 1 else SHARED_IDLE_SECONDS)

    def _review_generations(self) -> None:
        self._review.seconds, self._held = UNSETTLED_REVIEW_SECONDS, False
        name = self._plan.source.topic
        topic = topics.find(self._kafka, name)
        if self._outages != self._kafka.outages:  # and Kafka has just answered again
            self._close_followers()
            self._outages = self._kafka.outages
        generations = self._view.generations() if topic else []
        if topic is None or (supply := self._context.feed.describe(topic, generations)) is None:
            self._close_followers()  # its writer has yet to make or fill it
            return
        self._lifecycle.discard_what_is_over(generations)
        told, self._restoration = self._restoration, restored_warning(generations, self._plan)
        if self._restoration and self._restoration != told:
            self._log.warning(self._restoration)
        if self._lifecycle.provide(generations, supply):
            generations = self._view.generations()
        for gone in self._late_writes.keys() - {generation.id for generation in generations}:
            self._late_writes.pop(gone).close()
        live = next((generation for generation in generations if generation.live), None)
        wanted = dict.fromkeys(fillable(generations, supply.origin), self._context)
        wanted |= self._predecessor(live, topic, supply)
        # A live one that has lost a column stands still while its successor is filled.
        wanted = {each: by for each, by in wanted.items() if not by.transform_guard.refusal(each, supply.schema)}
        self._follow(wanted, topic)
        self._held = is_held(self._context.checkpoint, generations)
        for follower in self._followers.values():
            follower.review()
            if follower.generation.live:
                self._switches.pop(follower.generation.id, None)
            else:
                self._switch_once_due(follower.generation, live, topic, supply)
        is_settled = bool(wanted) and all(generation.live for generation in generations)
        if is_settled or self._lifecycle.stands_by or self._lifecycle.failure:
            self._review.seconds = REVIEW_SECONDS
            self._context.checkpoint.disconnect()  # only a rebuild or a rebalance reads them again

    def _close_followers(self, but: Collection[str] = ()) -> None:
        for gone in self._followers.keys() - but:
            self._followers.pop(gone).close()
            self._switches.pop(gone, None)

    def _predecessor(
        self, live: Generation | None, topic: Topic, supply: FeedDescription
    ) -> dict[Generation, ViewContext]:
        """A live generation of other settings is kept up to date by those, until its successor takes over."""
        if live is None or live.as_configured or live.restored or live.origin != supply.origin:
            self._forget_predecessor()
            return {}
        if self._as_built is None or self._as_built[0] != live.id:
            self._forget_predecessor()
            self._as_built = live.id, self._context.as_built(live)
        if (context := self._as_built[1]) is None or has_errors(context.view.check(supply.schema)):
            return {}
        context.feed.describe(topic, [live])  # a feed learns its schemas by being asked
        return {live: context}

    def _forget_predecessor(self) -> None:
        if self._as_built and self._as_built[1]:
            self._as_built[1].close()
        self._as_built = None

    def _follow(self, wanted: Mapping[Generation, ViewContext], topic: Topic) -> None:
        self._close_followers(but={generation.id for generation in wanted})
        for generation, context in wanted.items():
            if generation.id not in self._followers:
                self._log.info("Filling a generation", generation=generation.name, live=generation.live)
                late_writes = self._late_writes.setdefault(generation.id, DeleteReplayer(context, topic, generation))
                self._followers[generation.id] = ViewConsumer(context, topic, generation, late_writes)
            self._followers[generation.id].generation = generation

    def _switch_once_due(
        self, generation: Generation, live: Generation | None, topic: Topic, supply: FeedDescription
    ) -> None:
        switch = self._switches.setdefault(
            generation.id, GenerationSwitch(self._context, topic, generation, self._force)
        )
        if switch.is_due(live, supply.schema) and self._context.age() == "current":
            self._view.activate(generation)
            self._log.info("Switched to a new generation", generation=generation.name)
            self._held = True  # the one that was live takes no more writes


# JOINED: A sink's process: one thread a view, so that a slow or stopped view holds up no other.


def run_sink(
    pipeline: LoadedPipeline, sink: str, stop: threading.Event, pulses: Mapping[str, LoopHeartbeat] | None = None
) -> None:
    """Returns when told to stop. An unexpected error in one view ends them all, so that the process restarts."""
    plans = [plan for plan in pipeline.views if plan.sink == sink]
    pulses = pulses or {}
    with ExitStack() as stack:
        schemas: dict[str | None, SchemaTopic] = {
            connector: stack.enter_context(SchemaTopic(pipeline.kafka, pipeline.internal_topics(connector)))
            for connector in {plan.source.connector for plan in plans}
            if connector
        }
        guards = {name: OwnershipGuard(pipeline, name, each) for name, each in schemas.items() if name}
        names = pipeline.internal_topics(sink)
        upkeep = stack.enter_context(closing(TopicMaintenance(pipeline.kafka, names.checkpoint)))

        def run_view(plan: ViewPlan) -> None:
            connector, pulse = plan.source.connector, pulses.get(plan.label) or LoopHeartbeat()
            if connector is None or guards[connector].admits(stop, pulse):
                upkeep.kinds = dict.fromkeys(names.all, TopicKind.INTERNAL)  # only now are they known to be ours
                ViewWorker(pipeline, plan, schemas.get(connector)).run(stop, pulse)

        threads = stack.enter_context(ThreadPoolExecutor(len(plans)))
        running = [threads.submit(run_view, plan) for plan in plans]
        wait(running, return_when=FIRST_EXCEPTION)
        stop.set()
        for each in running:
            each.result()
