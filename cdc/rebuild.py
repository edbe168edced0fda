"""Fills a new generation of a view from its topic, and switches to it."""

import threading
from collections.abc import Callable
from contextlib import closing

import structlog

from cdc.backoff import Backoff
from cdc.config.pipeline import Pipeline, ViewPlan
from cdc.errors import FatalError, TransientError
from cdc.interval import Interval
from cdc.log import topics
from cdc.log.schemas import Schemas
from cdc.log.topics import Topic
from cdc.monitor.observer import Observer
from cdc.schema import Schema
from cdc.sink import Generation
from cdc.worker.generations import fillable, origin_of, require_fit
from cdc.worker.positions import lag
from cdc.worker.view_worker import ViewWorker

log = structlog.get_logger()

LOOK_SECONDS = 0.5


def rebuild(pipeline: Pipeline, plan: ViewPlan, show: Callable[[int, int], None]) -> Generation:
    """Returns the new generation once it is live. `show` is given the offsets done, and their total.

    Its worker is one more copy, which shares the work with any that run. All progress is in the store and in
    Kafka, so a rebuild that was killed is resumed.
    """
    kafka, names = pipeline.kafka, pipeline.internal_topics(plan.source.connector)
    with Observer(pipeline) as observer, Schemas(kafka, names) as schemas:
        topic, schema = _source(observer, plan, schemas)
        view = observer.views[plan]
        require_fit(view, schema, plan, "cannot be built")
        origin, known = origin_of(topic, schema), view.generations()
        unfinished = [each for each in fillable(known, origin) if not each.live]
        if not unfinished or view.needs_rebuild(unfinished[0], schema):
            view.create(origin, schema, known)
        with closing(ViewWorker(pipeline, plan, schemas)) as worker:
            return _fill(observer, plan, worker, show)


def _source(observer: Observer, plan: ViewPlan, schemas: Schemas) -> tuple[Topic, Schema]:
    name = plan.source.topic
    topic = topics.describe(observer.pipeline.kafka, [name]).get(name)
    record = observer.checkpoints[plan.source.connector].catch_up(settled=True).source(name)
    schema = schemas.catch_up(settled=True).newest(name)
    if not (topic and record and schema and record.topic.id == topic.id):
        raise FatalError(
            f"The reader has yet to fill the topic {name}, so there is nothing to rebuild {plan.label} from.",
            "`cdc run` fills it, or `cdc check` says why not.",
        )
    if problem := observer.source_problem(record, topic):
        raise FatalError(problem)
    return topic, schema


def _fill(observer: Observer, plan: ViewPlan, worker: ViewWorker, show: Callable[[int, int], None]) -> Generation:
    never, backoff, look = threading.Event(), Backoff(), Interval(LOOK_SECONDS)
    goals: dict[Topic, dict[int, int]] = {}
    while True:
        try:
            worker.step(never)
            if not look.due():
                continue
            observer.checkpoints[plan.source.connector].catch_up(settled=True)
            if standing := observer.standing(plan):
                ends = topics.end_offsets(observer.pipeline.kafka, standing.topic)
                show(sum(standing.positions.values()), sum(ends.values()))
                # A view's first generation is live while it is still empty.
                if not lag(standing.positions, goals.setdefault(standing.topic, ends)) and standing.generation.live:
                    observer.views[plan].make_readable(standing.generation)
                    return standing.generation
        except TransientError as error:
            log.warning(error.problem, remedy=error.remedy or None, action="retrying")
            never.wait(backoff.after_failure())
