"""A sink's process. Each view has a thread, so that a slow or stopped view holds up no other."""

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
from cdc.worker.consumer import ViewConsumer
from cdc.worker.context import ViewContext
from cdc.worker.deletes import DeleteReplayer
from cdc.worker.feed import FeedDescription
from cdc.worker.generations import fillable, live_generation, restored_warning
from cdc.worker.lifecycle import GenerationLifecycle, GenerationSwitch, is_live_paused

log = structlog.get_logger()

REVIEW_SECONDS = 2
BUSY_REVIEW_SECONDS = 0.3  # while the view is being set up or rebuilt
IDLE_SECONDS = 0.25
SHARED_IDLE_SECONDS = 0.01  # so that an idle consumer does not hold up a busy one
STOPPED_SECONDS = 5
_OWNERSHIP_POLL_SECONDS = 0.1
_OWNERSHIP_REFUSED_SECONDS = 1
_REFUSED = "refused"  # stands for any refusal, which is logged once although its figures change


def run_sink(
    pipeline: LoadedPipeline, sink: str, stop: threading.Event, heartbeats: Mapping[str, LoopHeartbeat] | None = None
) -> None:
    """Returns when told to stop. An unexpected error in one view ends them all, so that the process restarts."""
    plans = [plan for plan in pipeline.views if plan.sink == sink]
    with ExitStack() as stack:
        stack.callback(pipeline.sinks[sink].close)
        schemas: dict[str | None, SchemaTopic] = {
            connector: stack.enter_context(SchemaTopic(pipeline.kafka, pipeline.internal_topics(connector)))
            for connector in {plan.source.connector for plan in plans}
            if connector
        }
        guards = {name: _OwnershipGuard(pipeline, name, each) for name, each in schemas.items() if name}
        names = pipeline.internal_topics(sink)
        maintenance = stack.enter_context(closing(TopicMaintenance(pipeline.kafka, names.checkpoint)))

        def run_view(plan: ViewPlan) -> None:
            connector, heartbeat = plan.source.connector, (heartbeats or {}).get(plan.label) or LoopHeartbeat()
            if connector is None or guards[connector].wait(stop, heartbeat):
                maintenance.kinds = dict.fromkeys(names.all, TopicKind.INTERNAL)  # only now are they known to be ours
                with closing(ViewWorker(pipeline, plan, schemas.get(connector))) as worker:
                    worker.run(stop, heartbeat)

        threads = stack.enter_context(ThreadPoolExecutor(len(plans)))
        running = [threads.submit(run_view, plan) for plan in plans]
        wait(running, return_when=FIRST_EXCEPTION)
        stop.set()
        for each in running:
            each.result()


class ViewWorker:
    """Keeps one view up to date: it makes any generation that is needed, runs a consumer for each, and switches."""

    def __init__(
        self, pipeline: LoadedPipeline, plan: ViewPlan, schemas: SchemaTopic | None = None, force: bool = False
    ) -> None:
        self._context = ViewContext(pipeline, plan, schemas)
        self._lifecycle = GenerationLifecycle(self._context)
        self._force = force  # whether to switch whatever the new generation has rejected
        self._consumers: dict[str, ViewConsumer] = {}  # by generation, like the next two
        self._switches: dict[str, GenerationSwitch] = {}
        self._replayers: dict[str, DeleteReplayer] = {}  # these outlast a consumer
        self._stored_context: tuple[str, ViewContext | None] | None = None  # for the live generation with this id
        self._live_is_paused = False
        self._restored_warning: str | None = None
        self._review = Interval(REVIEW_SECONDS)
        self._outages = pipeline.kafka.outages
        self._log = log.bind(view=plan.label)

    @property
    def refusal(self) -> FatalError | None:
        """Why a new generation cannot be made, or cannot take over."""
        return next((each.refusal for each in self._switches.values() if each.refusal), self._lifecycle.failure)

    def run(self, stop: threading.Event, heartbeat: LoopHeartbeat) -> None:
        backoff, logged = Backoff(), ""
        while not stop.is_set():
            try:
                self.step(stop)
                if refusal := self.refusal:
                    if logged != _REFUSED:
                        self._log.error(refusal.problem, remedy=refusal.remedy, action="keeping the live generation")
                    heartbeat.failed("stopped", refusal)
                else:
                    heartbeat.succeeded("standby" if self._lifecycle.is_standby else "working")
                logged = _REFUSED if refusal else ""
            except TransientError as error:
                self._log.warning(error.problem, remedy=error.remedy or None, action="retrying")
                heartbeat.failed("retrying", error)
                stop.wait(backoff.after_failure())
            except FatalError as error:  # the view is tried again now and then, so that the remedy needs no restart
                if logged != error.problem:
                    self._log.error(error.problem, remedy=error.remedy, action="this view is stopped")
                logged = error.problem
                heartbeat.failed("stopped", error)
                self._close_consumers()
                stop.wait(STOPPED_SECONDS)

    def step(self, stop: threading.Event) -> None:
        """Reviews the generations if that is due, and applies one batch to each."""
        failure: TransientError | None = None
        try:
            try:
                if self._review.due():
                    self._review_generations()
                    self._review.restart()  # so that a slow review leaves time for the work
            except TransientError as error:
                failure = error  # raised later: if Kafka fails while it is being handled, the library never frees it
            # The consumers poll even when the store is unreachable, or their groups would evict them.
            active = [each for each in self._consumers.values() if not (self._live_is_paused and each.generation.live)]
            with ExitStack() as steps:  # runs each of them, whichever fails
                for consumer in active:
                    steps.callback(consumer.step, IDLE_SECONDS if len(active) == 1 else SHARED_IDLE_SECONDS)
            if failure:
                raise failure
        except CdcError:
            self._review.expire()
            raise
        if not active:
            stop.wait(BUSY_REVIEW_SECONDS)

    def close(self) -> None:
        self._close_consumers()
        for replayer in self._replayers.values():
            replayer.close()
        self._close_stored_context()
        self._context.close()

    def _review_generations(self) -> None:
        context, lifecycle = self._context, self._lifecycle
        self._review.seconds, self._live_is_paused = BUSY_REVIEW_SECONDS, False
        topic = topics.find(context.kafka, context.plan.source.topic)
        if self._outages != context.kafka.outages:  # Kafka has just answered again, so start with new clients
            self._close_consumers()
            self._outages = context.kafka.outages
        generations = context.view.generations() if topic else []
        if topic is None or (feed := context.feed.describe(topic, generations)) is None:
            self._close_consumers()  # the topic's writer has yet to make or fill it
            return

        lifecycle.discard_obsolete(generations)
        warned, self._restored_warning = self._restored_warning, restored_warning(generations, context.plan)
        if self._restored_warning not in (None, warned):
            self._log.warning(self._restored_warning)
        if lifecycle.create_if_needed(generations, feed):
            generations = context.view.generations()
        self._assign_consumers(generations, topic, feed)

        self._live_is_paused = is_live_paused(context.checkpoint, generations)
        for consumer in self._consumers.values():
            consumer.review()
            if consumer.generation.live:
                self._switches.pop(consumer.generation.id, None)
            else:
                self._switch_if_due(consumer.generation, live_generation(generations), topic, feed)
        if (self._consumers and all(each.live for each in generations)) or lifecycle.is_standby or lifecycle.failure:
            self._review.seconds = REVIEW_SECONDS
            context.checkpoint.disconnect()  # only a rebuild or a rebalance reads it again

    def _assign_consumers(self, generations: list[Generation], topic: Topic, feed: FeedDescription) -> None:
        """Leaves one consumer for each generation that is to be written."""
        for gone in self._replayers.keys() - {generation.id for generation in generations}:
            self._replayers.pop(gone).close()
        wanted = dict.fromkeys(fillable(generations, feed.origin), self._context)
        wanted |= self._live_with_stored_settings(live_generation(generations), topic, feed)
        # A live generation whose transform has lost a column gets no writes while its successor is filled.
        wanted = {each: by for each, by in wanted.items() if not by.transform_guard.refusal(each, feed.schema)}
        self._close_consumers(but={generation.id for generation in wanted})
        for generation, context in wanted.items():
            if generation.id not in self._consumers:
                self._log.info("Filling a generation", generation=generation.name, live=generation.live)
                replayer = self._replayers.setdefault(generation.id, DeleteReplayer(context, topic, generation))
                self._consumers[generation.id] = ViewConsumer(context, topic, generation, replayer)
            self._consumers[generation.id].generation = generation

    def _close_consumers(self, but: Collection[str] = ()) -> None:
        for gone in self._consumers.keys() - but:
            self._consumers.pop(gone).close()
            self._switches.pop(gone, None)

    def _live_with_stored_settings(
        self, live: Generation | None, topic: Topic, feed: FeedDescription
    ) -> dict[Generation, ViewContext]:
        """After an edit, the live generation is kept up to date with its old settings until the switch."""
        if live is None or live.as_configured or live.restored or live.origin != feed.origin:
            self._close_stored_context()
            return {}
        if self._stored_context is None or self._stored_context[0] != live.id:
            self._close_stored_context()
            self._stored_context = live.id, self._context.with_stored_settings(live)
        if (context := self._stored_context[1]) is None or has_errors(context.view.check(feed.schema)):
            return {}
        context.feed.describe(topic, [live])  # which loads the schemas that its decoder needs
        return {live: context}

    def _close_stored_context(self) -> None:
        if self._stored_context and self._stored_context[1]:
            self._stored_context[1].close()
        self._stored_context = None

    def _switch_if_due(self, new: Generation, live: Generation | None, topic: Topic, feed: FeedDescription) -> None:
        switch = self._switches.setdefault(new.id, GenerationSwitch(self._context, topic, new, self._force))
        if switch.is_due(live, feed.schema) and self._context.definition_age() == "current":
            self._context.view.activate(new)
            self._log.info("Switched to a new generation", generation=new.name)
            self._live_is_paused = True  # the one that was live takes no more writes


class _OwnershipGuard:
    """Keeps the views of one connector waiting until its topics are known to come from this pipeline's database."""

    def __init__(self, pipeline: LoadedPipeline, connector: str, schemas: SchemaTopic) -> None:
        self._pipeline = pipeline
        self._schemas = schemas
        names = pipeline.connectors if connector in pipeline.streams else [connector]  # a stream may read any
        self._unchecked = [name for name in names if pipeline.connectors[name].addresses()]
        self._lock = threading.Lock()
        self._attempt = Interval(_OWNERSHIP_POLL_SECONDS)
        self._refusal: CdcError | None = None

    def wait(self, stop: threading.Event, heartbeat: LoopHeartbeat) -> bool:
        """Returns True once the view may start, and False if it was told to stop first."""
        while True:
            with self._lock:
                if self._unchecked and self._attempt.due():
                    self._check()
            if not self._unchecked:
                return True
            if refusal := self._refusal:
                heartbeat.failed("retrying" if isinstance(refusal, TransientError) else "stopped", refusal)
            else:
                heartbeat.succeeded()
            if stop.wait(self._attempt.seconds):
                return False

    def _check(self) -> None:
        try:
            # Until there is a schema there is nothing to apply, and any database could yet take the name.
            while self._unchecked and self._schemas.catch_up(stable=True).topics():
                name = self._unchecked[-1]
                with Checkpoint(self._pipeline.kafka, self._pipeline.internal_topics(name)) as checkpoint:
                    if checkpoint.catch_up(stable=True).head() is None:
                        checkpoint.catch_up()  # the first commit may show here a moment later than among the schemas
                    require_own_checkpoint(self._pipeline.connectors[name], checkpoint)
                self._unchecked.pop()
            self._refusal, self._attempt.seconds = None, _OWNERSHIP_POLL_SECONDS
        except CdcError as error:
            if self._refusal is None or error.problem != self._refusal.problem:
                log.warning(error.problem, remedy=error.remedy or None, action="no view is written meanwhile")
            self._refusal, self._attempt.seconds = error, _OWNERSHIP_REFUSED_SECONDS
        self._attempt.restart()
