"""What `cdc rebuild` does: fills a view's new generation, returns to its previous one, or builds a stream again."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import structlog

from cdc.errors import FatalError, TransientError
from cdc.health.figures import counted
from cdc.health.observer import Observer, no_topic_problem, read_dead_letters
from cdc.kafka import topics
from cdc.kafka.checkpoint import Checkpoint
from cdc.kafka.groups import lag
from cdc.kafka.topics import Topic
from cdc.operations.deployment import deployed_parts
from cdc.operations.wait import Deadline, Pending, wait_for_reader
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.reader.loop import run_reader
from cdc.retry import Backoff, Interval
from cdc.sink import Generation
from cdc.stream import Stream, StreamRebuild
from cdc.worker.deletes import MissedDeleteDetector, missed_deletes_problem
from cdc.worker.feed import FeedDescription
from cdc.worker.generations import fillable, is_as_configured, is_edited, is_reopened, require_compatible
from cdc.worker.lifecycle import SwitchRefused
from cdc.worker.loop import ViewWorker
from cdc.worker.shaping import ShapedView

log = structlog.get_logger()

POLL_SECONDS = 0.5
UNLOCKED_POLLS = 6  # after this many in a row, we assume that no instance runs the stream
TAKEOVER_SECONDS = 60
CREATE_SECONDS = 120  # a new generation may have to wait for a download

ShowProgress = Callable[[int, int], None]  # is given the offsets done, and their total

_REBUILD_INSTEAD = "With the settings that you want in the file, run `cdc rebuild {}`."


class _RebuildMissedDeletes(FatalError):
    """Compaction removed tombstones before the new generation had read them."""


def rebuild(pipeline: LoadedPipeline, plan: ViewPlan, show: ShowProgress, force: bool = False) -> Generation:
    """Returns the new generation once it is live. Its progress is in the store and Kafka, so a killed one resumes."""
    with Observer(pipeline) as observer:
        view, guard = observer.views[plan], observer.contexts[plan].transform_guard
        _, feed = _require_feed(observer, plan, view.generations())
        require_compatible(view, feed.schema, plan, "cannot be built")
        if view.stateless and not force:
            problem = f"The view {plan.label} holds no rows, so a rebuild would send it all that its topic has."
            raise FatalError(problem, "`cdc run` applies an edit without that. To send it all, add --force.")
        with deployed_parts(pipeline, [plan.label]):
            if view.stateless:
                view.stateless.start_over(feed.origin)
                return fill(observer, plan, show, force)
            known = view.generations()
            begun = [each for each in fillable(known, feed.origin) if not (each.live or is_reopened(each, known))]
            if begun and not (view.needs_rebuild(begun[0], feed.schema) or guard.refusal(begun[0], feed.schema)):
                try:
                    return fill(observer, plan, show, force)
                except (_RebuildMissedDeletes, SwitchRefused) as error:  # whose cause may be gone
                    log.warning("Restarting the unfinished rebuild", because=error.problem, view=plan.label)
                    known = view.generations()
            Deadline(CREATE_SECONDS).until(lambda: view.create(feed.origin, feed.schema, known))
            return fill(observer, plan, show, force)


def roll_back(pipeline: LoadedPipeline, plan: ViewPlan, show: ShowProgress, force: bool = False) -> Generation:
    """Returns the previous generation once it is live again. A rollback that was killed resumes."""
    with Observer(pipeline) as observer:
        view = observer.views[plan]
        known = view.generations()
        reopened = next((each for each in known if is_reopened(each, known)), None)
        if (previous := reopened or view.previous()) is None:
            why = "Only a search index keeps one, for kafka.history after a rebuild."
            remedy = _REBUILD_INSTEAD.format(plan.label)
            raise FatalError(f"The view {plan.label} has no previous generation. {why}", remedy)
        _require_usable(observer, plan, previous)
        with deployed_parts(pipeline, [plan.label]):
            if reopened is None:
                view.reopen(previous)
            generation = fill(observer, plan, show, force)
    if generation.id != previous.id:
        raise FatalError(f"Someone else made {generation.name} live meanwhile.", "`cdc status` shows the view's state.")
    return generation


def fill(observer: Observer, plan: ViewPlan, show: ShowProgress, force: bool = False) -> Generation:
    """Runs one more worker, beside any that run already, until the generation that is being filled is live."""
    never, backoff, poll = threading.Event(), Backoff(), Interval(POLL_SECONDS)
    goals: dict[Topic, dict[int, int]] = {}
    with closing(ViewWorker(observer.pipeline, plan, force=force)) as worker:
        while True:
            try:
                worker.step(never)
                if worker.refusal:
                    raise worker.refusal
                if poll.due():
                    if generation := _finished(observer, plan, goals, show):
                        return generation
                    poll.restart()
            except TransientError as error:
                log.warning(error.problem, remedy=error.remedy, action="retrying")
                never.wait(backoff.after_failure())


def _finished(
    observer: Observer, plan: ViewPlan, goals: dict[Topic, dict[int, int]], show: ShowProgress
) -> Generation | None:
    observer.read_checkpoint(plan)
    if observer.contexts[plan].definition_age() != "current":
        raise FatalError(f"A later file has other settings for {plan.label} now, so this rebuild ends.")
    if (progress := observer.progress(plan)) is None:
        return None
    if progress.missed_deletes:
        remedy = f"Raise the topic's delete.retention.ms, then run `cdc rebuild {plan.label}`."
        raise _RebuildMissedDeletes(missed_deletes_problem(plan), remedy)
    generation, ends = progress.generation, topics.end_offsets(observer.pipeline.kafka, progress.topic)
    show(sum(progress.positions.values()), sum(ends.values()))
    # A view's first generation is live while it is still empty.
    if lag(progress.positions, goals.setdefault(progress.topic, ends)) or not generation.live:
        return None
    observer.views[plan].make_readable(generation)
    # Dead letters hold up no switch, and another instance's worker may have been the one to log them.
    if refused := sum(each.generation == generation.id for each in read_dead_letters(observer.pipeline, plan.sink)):
        problem = f"{generation.name} is live without {counted(refused, 'dead-lettered change')}."
        remedy = "`cdc dlq list` shows them. If the view's settings are the cause, correct them or roll back."
        log.warning(problem, remedy=remedy, view=plan.label)
    return generation


def _require_feed(observer: Observer, plan: ViewPlan, generations: list[Generation]) -> tuple[Topic, FeedDescription]:
    def require_own_reader() -> None:  # or the topic would hold the rows that another file asked for
        if plan.source.connector and (problem := observer.awaits_own_reader(plan.source.connector)):
            raise Pending(problem.problem)

    Deadline(TAKEOVER_SECONDS).until(require_own_reader)
    topic, record = observer.topic(plan), observer.read_checkpoint(plan)
    feed, name = observer.feed(plan, topic, generations), plan.source.topic
    if plan.source.foreign:
        if not (topic and feed):
            problem = f"The topic {name} has no row to build {plan.label} from." if topic else no_topic_problem(plan)
            raise FatalError(problem, "Check the spelling, or start its writer.")
    elif not (topic and feed and record and record.topic.id == topic.id):
        problem = f"The reader has yet to fill the topic {name}, so there is nothing to rebuild {plan.label} from."
        raise FatalError(problem, "`cdc run` fills it, or `cdc check` says why not.")
    elif stopped := observer.source_problem(record, topic):
        raise FatalError(stopped)
    return topic, feed


def _require_usable(observer: Observer, plan: ViewPlan, previous: Generation) -> None:
    context, refusal = observer.contexts[plan], f"Cannot roll {plan.label} back to {previous.name}"
    if not is_as_configured(previous, plan):
        remedy = f"Put back those that it was built from (it read {previous.origin.topic}), and run this again."
        raise FatalError(f"{refusal}: it was built from other settings than the pipeline file now has.", remedy)
    topic, feed = _require_feed(observer, plan, [previous])
    require_compatible(context.view, feed.schema, plan, "cannot be rolled back")
    if previous.origin.topic_id != topic.id:
        reason = f"it was filled from an earlier topic of the name {topic.name}, which is gone"
    elif previous.origin != feed.origin:
        reason = "the rows' key has changed since it was filled"
    elif previous.restored:
        reason = "it was restored from a backup, so its position in the topic is unknown"
    elif (
        context.checkpoint.catch_up().missed_deletes(previous.id)
        or MissedDeleteDetector(context, topic, previous).would_miss_deletes()
    ):
        reason = f"it is behind {topic.name} by more than delete.retention.ms, so it may hold rows that are gone"
    else:
        return
    raise FatalError(f"{refusal}: {reason}.", _REBUILD_INSTEAD.format(plan.label))


def rebuild_stream(
    pipeline: LoadedPipeline, stream: Stream, show: ShowProgress, say: Callable[[str], None], force: bool = False
) -> None:
    """Runs a stream's kept history through its present logic, and then switches its views.

    The instance that runs the stream does the work, or else this process. Streams that read it are rebuilt next.
    """
    plans = [plan for plan in pipeline.views if plan.source.connector == stream.name]
    with pipeline.stream_engine.prepare_rebuild(stream.name) as build:
        for warning in build.warnings:
            say(f"Warning: {warning}")
        for plan in plans:
            with closing(ShapedView(pipeline, plan)) as view:
                require_compatible(view, build.schema, plan, "cannot be built")
        parts = [stream.name, *(plan.label for plan in plans)]
        with Observer(pipeline) as observer, deployed_parts(pipeline, parts):
            build.request()
            _await_build(observer, stream, build, show)
            say(f"Rebuilt the stream {stream.name}.")
            for plan in plans:
                # Workers fill a new generation by themselves, unless the view's own settings have changed too.
                if is_edited(observer.views[plan].generations(), plan):
                    rebuild(pipeline, plan, show, force)
                else:
                    fill(observer, plan, show, force)
                say(f"Switched {plan.label} to its results.")
        for later in pipeline.streams.values():
            if any(each.topic == stream.topic for each in later.upstreams.values()):
                rebuild_stream(pipeline, later, show, say, force)


def _await_build(observer: Observer, stream: Stream, build: StreamRebuild, show: ShowProgress) -> None:
    checkpoint, stop = observer.checkpoints[stream.name], threading.Event()

    def run_if_free() -> None:
        """An instance releases the lock for a moment when it changes builds, and it should be the one to continue."""
        unlocked = 0
        while unlocked < UNLOCKED_POLLS and not stop.wait(POLL_SECONDS):
            unlocked = 0 if stream.is_running() else unlocked + 1
        run_reader(observer.pipeline.kafka, stream, stop)

    def watch(checkpoint: Checkpoint) -> None:
        if standby.done():
            standby.result()
        if (record := checkpoint.source(stream.topic)) and record.refresh:
            show(record.refresh.rows, record.refresh.total)

    def require_begun() -> None:
        watch(checkpoint.catch_up(stable=True))
        if not build.has_begun():
            raise Pending

    with ThreadPoolExecutor(1) as thread:
        try:
            standby = thread.submit(run_if_free)
            Deadline(None).until(require_begun)
            wait_for_reader(observer, stream.name, Deadline(None), watch)
        finally:
            stop.set()
    if (record := checkpoint.source(stream.topic)) and (problem := record.problem):
        raise FatalError(problem, "Its views keep what they had.")
