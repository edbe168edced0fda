"""A sink's process. Each view has a thread, so that a slow or stopped view holds up no other.

A view's loop reviews its generations now and then, applies batch after batch, and sleeps while it is idle.
"""

import random
import threading
import time
from collections.abc import Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing

import structlog

from cdc.errors import CdcError, FatalError, TransientError
from cdc.kafka import topics
from cdc.kafka.checkpoint import SchemaTopic
from cdc.kafka.maintenance import TopicMaintenance
from cdc.kafka.topic_config import TopicKind
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.retry import Backoff, Interval
from cdc.runtime.heartbeats import LoopHeartbeat
from cdc.sink import Generation
from cdc.topic_names import failures_topic, verify_topic
from cdc.worker.assignment import GenerationConsumers
from cdc.worker.consumer import ViewConsumer
from cdc.worker.context import ViewContext
from cdc.worker.data_loss import DataLossRecorder
from cdc.worker.feed import FeedDescription
from cdc.worker.generations import fillable, is_edited, live_generation, restored_warning
from cdc.worker.idle import IdleViewWatcher, ViewWatch
from cdc.worker.lifecycle import GenerationLifecycle, GenerationSwitch, is_live_paused
from cdc.worker.ownership import OwnershipGuard

log = structlog.get_logger()

REVIEW_SECONDS = 2
BUSY_REVIEW_SECONDS = 0.3  # while the view is being set up or rebuilt
SLEEPING_REVIEW_SECONDS = 300  # at most, for the work that only the passing of time calls for
POLL_SECONDS = 0.25
SHARED_POLL_SECONDS = 0.01  # so that a consumer with no records does not hold up a busy one
# A paused consumer is polled, since only that finds a rebalance. With many views, each has its turn less often.
SLEEP_SECONDS, LONGEST_SLEEP_SECONDS = 1, 5
_SLEEPING_POLLS_A_SECOND = 20
STOPPED_SECONDS = 5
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
        guards = {name: OwnershipGuard(pipeline, name, each) for name, each in schemas.items() if name}
        names = pipeline.internal_topics(sink)
        maintenance = stack.enter_context(closing(TopicMaintenance(pipeline.kafka, names.checkpoint)))
        watcher, losses = IdleViewWatcher(pipeline, sink, schemas), DataLossRecorder(pipeline, sink)

        shared = [failures_topic(pipeline.name), *([verify_topic(pipeline.name)] if pipeline.verify else [])]

        def run_view(plan: ViewPlan) -> None:
            connector, heartbeat = plan.source.connector, (heartbeats or {}).get(plan.label) or LoopHeartbeat()
            if connector is None or guards[connector].wait(stop, heartbeat):
                # Only now are the topics known to be ours.
                maintenance.kinds = dict.fromkeys([*names.all, *shared], TopicKind.INTERNAL)
                losses.add(plan)
                with closing(ViewWorker(pipeline, plan, schemas.get(connector))) as worker:
                    worker.run(stop, heartbeat, watcher)

        threads = stack.enter_context(ThreadPoolExecutor(len(plans) + 3))
        running = [threads.submit(run_view, plan) for plan in plans]
        running += [threads.submit(run, stop) for run in (watcher.topics.run, watcher.run_surveys, losses.run)]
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
        self._consumers = GenerationConsumers(self._context)
        self._switches: dict[ViewConsumer, GenerationSwitch] = {}  # of the generations that are not live
        self._settled: ViewConsumer | None = None  # the only consumer, if the last review left nothing to wait for
        self._watch: ViewWatch | None = None
        self._watch_attempt = Interval(REVIEW_SECONDS)
        self._sleep_seconds = min(
            max(SLEEP_SECONDS, len(pipeline.views) / _SLEEPING_POLLS_A_SECOND), LONGEST_SLEEP_SECONDS
        )
        self._live_is_paused = False
        self._restored_warning: str | None = None
        self._review = Interval(REVIEW_SECONDS)
        self._outages = pipeline.kafka.outages
        self._log = log.bind(view=plan.label)

    @property
    def refusal(self) -> FatalError | None:
        """Why a new generation cannot be made, or cannot take over."""
        return next((each.refusal for each in self._switches.values() if each.refusal), self._lifecycle.failure)

    def run(self, stop: threading.Event, heartbeat: LoopHeartbeat, watcher: IdleViewWatcher) -> None:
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
                if watch := self._watch_if_idle(watcher):
                    self._sleep_while_idle(watch, watcher, heartbeat)
            except TransientError as error:
                self._log.warning(error.problem, remedy=error.remedy or None, action="retrying")
                heartbeat.failed("retrying", error)
                stop.wait(backoff.after_failure())
            except FatalError as error:  # the view is tried again now and then, so that the remedy needs no restart
                if logged != error.problem:
                    self._log.error(error.problem, remedy=error.remedy, action="this view is stopped")
                logged = error.problem
                heartbeat.failed("stopped", error)
                self._stop_consumers()
                stop.wait(STOPPED_SECONDS)

    def step(self, stop: threading.Event) -> None:
        """Reviews the generations if that is due, and applies one batch to each."""
        try:
            failure = self._review_if_due()
            # The consumers poll even when the store is unreachable, or their groups would evict them.
            active = [each for each in self._consumers if not (self._live_is_paused and each.generation.live)]
            with ExitStack() as steps:  # runs each of them, whichever fails
                for consumer in active:
                    steps.callback(consumer.step, POLL_SECONDS if len(active) == 1 else SHARED_POLL_SECONDS)
            if failure:
                raise failure
        except CdcError:
            self._review.expire()
            raise
        if not active:
            stop.wait(BUSY_REVIEW_SECONDS)

    def close(self) -> None:
        self._consumers.close()
        self._context.close()

    def _watch_if_idle(self, watcher: IdleViewWatcher) -> ViewWatch | None:
        """Has an idle view watched, and returns the watch once the view can rely on it."""
        if not ((consumer := self._settled) and consumer.is_idle):
            if self._watch:
                self._watch.ended.set()  # what it first saw may be from before the view's last write
        elif self._watch and not self._watch.ended.is_set():
            if self._watch.is_ready and consumer.has_reached(self._watch.ends) and not watcher.is_overdue:
                return self._watch
        elif self._watch_attempt.due():
            ends = topics.end_offsets(self._context.kafka, consumer.topic, stable=True)
            self._watch = watcher.watch(self._context, consumer.topic, ends)
        return None

    def _sleep_while_idle(self, watch: ViewWatch, watcher: IdleViewWatcher, heartbeat: LoopHeartbeat) -> None:
        """Makes next to no requests, until the watch ends or the consumer has work."""
        self._review_generations()  # the watch covers all that happens from here on
        if not ((consumer := self._settled) and consumer.is_idle):
            return
        longest = SLEEPING_REVIEW_SECONDS if watch.covers_store else REVIEW_SECONDS
        review_at = time.monotonic() + random.uniform(0, min(longest, consumer.longest_review_seconds))  # views in turn
        with consumer.paused():
            while self._settled is consumer and consumer.is_idle and not watcher.is_overdue:
                heartbeat.succeeded()
                self._context.disconnect_for_sleep()
                if watch.ended.wait(min(self._sleep_seconds, review_at - time.monotonic())):
                    break
                consumer.step(0)
                if time.monotonic() >= review_at:
                    self._review_generations()
                    review_at = time.monotonic() + max(REVIEW_SECONDS, min(longest, consumer.longest_review_seconds))
        self._review.seconds = BUSY_REVIEW_SECONDS  # soon, but after the change that woke it
        self._review.restart()

    def _review_if_due(self) -> TransientError | None:
        """Returns the failure. If Kafka fails too while that is being handled, the library never frees it."""
        try:
            if self._review.due():
                self._review_generations()
                self._review.restart()  # so that a slow review leaves time for the work
        except TransientError as error:
            return error
        return None

    def _review_generations(self) -> None:
        context, lifecycle = self._context, self._lifecycle
        self._review.seconds, self._live_is_paused, self._settled = BUSY_REVIEW_SECONDS, False, None
        topic = topics.find(context.kafka, context.plan.source.topic)
        if self._outages != context.kafka.outages:  # Kafka has just answered again, so start with new clients
            self._stop_consumers()
            self._outages = context.kafka.outages
        generations = context.view.generations() if topic else []
        if topic is None or (feed := context.feed.describe(topic, generations)) is None:
            self._stop_consumers()  # the topic's writer has yet to make or fill it
            return

        lifecycle.discard_obsolete(generations)
        warned, self._restored_warning = self._restored_warning, restored_warning(generations, context.plan)
        if self._restored_warning not in (None, warned):
            self._log.warning(self._restored_warning)
        try:
            if lifecycle.create_if_needed(generations, feed):
                generations = context.view.generations()
        except TransientError:
            if is_edited(generations, context.plan):  # the live generation does not wait for what its successor needs
                self._consumers.assign(generations, topic, feed)
            raise
        self._consumers.assign(generations, topic, feed)

        self._live_is_paused = is_live_paused(context.checkpoint, generations)
        filling = [each for each in self._consumers if not each.generation.live]
        self._switches = {consumer: switch for consumer, switch in self._switches.items() if consumer in filling}
        for consumer in self._consumers:
            consumer.review()
            if consumer in filling:
                self._switch_if_due(consumer, live_generation(generations), feed)

        all_live = bool(self._consumers) and all(each.live for each in generations)
        if all_live or lifecycle.is_standby or lifecycle.failure:
            self._review.seconds = REVIEW_SECONDS
            context.disconnect()
        if all_live and generations == fillable(generations, feed.origin) and not lifecycle.wants_rebuild:
            self._settled = next(iter(self._consumers)) if len(generations) == 1 else None

    def _switch_if_due(self, consumer: ViewConsumer, live: Generation | None, feed: FeedDescription) -> None:
        new = consumer.generation
        switch = self._switches.setdefault(consumer, GenerationSwitch(self._context, consumer.topic, new, self._force))
        if switch.is_due(live, feed.schema) and self._context.definition_age() == "current":
            self._context.view.activate(new)
            self._log.info("Switched to a new generation", generation=new.name)
            self._live_is_paused = True  # the one that was live takes no more writes

    def _stop_consumers(self) -> None:
        self._consumers.stop()
        self._switches, self._settled = {}, None
