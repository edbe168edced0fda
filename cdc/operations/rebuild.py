"""Fills a new generation of a view, or catches its previous one up, and switches to it."""

import threading
from collections.abc import Callable, Sequence
from contextlib import closing

import structlog

from cdc.errors import FatalError, TransientError
from cdc.health.observer import Observer, no_topic_problem
from cdc.kafka import topics
from cdc.kafka.groups import lag
from cdc.kafka.topics import Topic
from cdc.operations.deployment import deployed_parts
from cdc.operations.wait import Deadline, Pending
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.retry import Backoff, Interval
from cdc.sink import Generation
from cdc.worker.consumer import MissedDeleteDetector, missed_deletes_problem
from cdc.worker.feed import FeedDescription
from cdc.worker.generations import fillable, is_as_configured, is_reopened, require_compatible
from cdc.worker.loop import ViewWorker
from cdc.worker.switch import SwitchRefused

# JOINED: Fills a new generation of a view from its topic, and switches to it. Nothing here asks the source.

log = structlog.get_logger()

LOOK_SECONDS = 0.5
TAKEOVER_SECONDS = 60

ShowProgress = Callable[[int, int], None]  # is given the offsets done, and their total


class _RebuildMissedDeletes(FatalError):
    pass


def rebuild(pipeline: LoadedPipeline, plan: ViewPlan, show: ShowProgress, force: bool = False) -> Generation:
    """Returns the new generation once it is live.

    Its worker is one more copy, which shares the work with any that run. All progress is in the store and in
    Kafka, so a rebuild that was killed is resumed.
    """
    with Observer(pipeline) as observer:
        view = observer.views[plan]
        _, supply = require_supply(observer, plan, view.generations())
        require_compatible(view, supply.schema, plan, "cannot be built")
        with deployed_parts(pipeline, [plan.label]):
            known = view.generations()
            begun = [each for each in fillable(known, supply.origin) if not (each.live or is_reopened(each, known))]
            guard = observer.contexts[plan].transform_guard
            if begun and not (view.needs_rebuild(begun[0], supply.schema) or guard.refusal(begun[0], supply.schema)):
                try:
                    return fill(observer, plan, show, force)
                except (_RebuildMissedDeletes, SwitchRefused) as error:  # whose cause may be gone
                    log.warning("The rebuild that was under way starts again", because=error.problem, view=plan.label)
                    known = view.generations()
            view.create(supply.origin, supply.schema, known)
            return fill(observer, plan, show, force)


def require_supply(
    observer: Observer, plan: ViewPlan, generations: Sequence[Generation]
) -> tuple[Topic, FeedDescription]:
    _await_own_reader(observer, plan)
    topic, record = observer.topic(plan), observer.read_checkpoint(plan)
    supply = observer.supply(plan, topic, generations) if topic else None
    if plan.source.foreign:
        if not (topic and supply):
            problem = f"The topic {topic.name} has no row to build {plan.label} from." if topic else None
            raise FatalError(problem or no_topic_problem(plan), "Check the spelling, or start its writer.")
    elif not (topic and supply and record and record.topic.id == topic.id):
        raise FatalError(
            f"The reader has yet to fill the topic {plan.source.topic}, "
            f"so there is nothing to rebuild {plan.label} from.",
            "`cdc run` fills it, or `cdc check` says why not.",
        )
    elif problem := observer.source_problem(record, topic):
        raise FatalError(problem)
    return topic, supply


def _await_own_reader(observer: Observer, plan: ViewPlan) -> None:
    """Or the topic would hold the rows that another file asked for."""

    def attempt() -> None:
        if plan.source.connector and (problem := observer.awaits_own_reader(plan.source.connector)):
            raise Pending(problem.problem)

    Deadline(TAKEOVER_SECONDS).until(attempt)


def fill(observer: Observer, plan: ViewPlan, show: ShowProgress, force: bool = False) -> Generation:
    """Works on the view until the generation that is being filled is live."""
    never, backoff, look = threading.Event(), Backoff(), Interval(LOOK_SECONDS)
    goals: dict[Topic, dict[int, int]] = {}
    with closing(ViewWorker(observer.pipeline, plan, force=force)) as worker:
        while True:
            try:
                worker.step(never)
                if worker.refusal:
                    raise worker.refusal
                if look.due():
                    if generation := _finished(observer, plan, goals, show):
                        return generation
                    look.restart()
            except TransientError as error:
                log.warning(error.problem, remedy=error.remedy or None, action="retrying")
                never.wait(backoff.after_failure())


def _finished(
    observer: Observer, plan: ViewPlan, goals: dict[Topic, dict[int, int]], show: ShowProgress
) -> Generation | None:
    observer.read_checkpoint(plan)
    if observer.contexts[plan].age() != "current":
        raise FatalError(f"A later file has other settings for {plan.label} now, so this rebuild ends.")
    if (standing := observer.standing(plan)) is None:
        return None
    if standing.missed_deletes:
        remedy = f"Raise the topic's delete.retention.ms, then run `cdc rebuild {plan.label}`."
        raise _RebuildMissedDeletes(missed_deletes_problem(plan), remedy)
    ends = topics.end_offsets(observer.pipeline.kafka, standing.topic)
    show(sum(standing.positions.values()), sum(ends.values()))
    # A view's first generation is live while it is still empty.
    if lag(standing.positions, goals.setdefault(standing.topic, ends)) or not standing.generation.live:
        return None
    observer.views[plan].make_readable(standing.generation)
    _warn_of_refused_rows(observer, plan, standing.generation)
    return standing.generation


def _warn_of_refused_rows(observer: Observer, plan: ViewPlan, generation: Generation) -> None:
    """They hold up no switch, and another copy's worker may have been the one to log them."""
    letters = [each for each in observer.dead_letters(plan.sink) if each.generation == generation.id]
    if letters:
        problem = f"{generation.name} is live without {len(letters)} change(s), which were dead-lettered."
        remedy = "`cdc dlq list` shows them. If the view's settings are the cause, correct them or roll back."
        log.warning(problem, remedy=remedy, view=plan.label)


# JOINED: Catches a view's previous generation up, and switches back to it.


def roll_back(pipeline: LoadedPipeline, plan: ViewPlan, show: ShowProgress, force: bool = False) -> Generation:
    """Returns that generation once it is live. A rollback that was killed is resumed."""
    with Observer(pipeline) as observer:
        view = observer.views[plan]
        known = view.generations()
        reopened = next((each for each in known if is_reopened(each, known)), None)
        if (previous := reopened or view.previous()) is None:
            raise FatalError(
                f"The view {plan.label} has no previous generation. "
                "Only a search index keeps one, for kafka.history after a rebuild.",
                _rebuild_instead(plan),
            )
        _require_usable(observer, plan, previous)
        with deployed_parts(pipeline, [plan.label]):
            if reopened is None:
                view.reopen(previous)
            generation = fill(observer, plan, show, force)
    if generation.id != previous.id:
        raise FatalError(f"Someone else made {generation.name} live meanwhile.", "`cdc status` shows where it stands.")
    return generation


def _require_usable(observer: Observer, plan: ViewPlan, previous: Generation) -> None:
    context, refusal = observer.contexts[plan], f"Cannot roll {plan.label} back to {previous.name}"
    if not is_as_configured(previous, plan):
        raise FatalError(
            f"{refusal}: it was built from other settings than the pipeline file now has.",
            f"Put back those that it was built from (it read {previous.origin.topic}), and run this again.",
        )
    topic, supply = require_supply(observer, plan, [previous])
    require_compatible(context.view, supply.schema, plan, "cannot be rolled back")
    if previous.origin.topic_id != topic.id:
        reason = f"it was filled from an earlier topic of the name {topic.name}, which is gone"
    elif previous.origin != supply.origin:
        reason = "the rows' key has changed since it was filled"
    elif previous.restored:
        reason = "it was restored from a backup, so its position in the topic is unknown"
    elif (
        context.checkpoint.catch_up().missed_deletes(previous.id)
        or MissedDeleteDetector(context, topic, previous).would_miss_deletes()
    ):
        reason = f"it has been away for longer than {topic.name} keeps its deletes, so it may hold rows that are gone"
    else:
        return
    raise FatalError(f"{refusal}: {reason}.", _rebuild_instead(plan))


def _rebuild_instead(plan: ViewPlan) -> str:
    return f"With the settings that you want in the file, run `cdc rebuild {plan.label}`."
