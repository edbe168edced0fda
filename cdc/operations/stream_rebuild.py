"""Runs a stream's kept history through its present logic, and then switches its views."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from cdc.errors import FatalError
from cdc.health.observer import Observer
from cdc.kafka.checkpoint import Checkpoint
from cdc.operations import rebuild as views
from cdc.operations.deployment import deployed_parts
from cdc.operations.wait import Deadline, Pending, wait_for_reader
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.reader.loop import run_reader
from cdc.worker.generations import is_edited, require_compatible
from cdc.worker.shaping import ShapedView
from cdc_flink.build import CompiledStream, open_build
from cdc_flink.compiler import compile_stream, input_records, reads_as_events, require_final_events, settled_schemas
from cdc_flink.inputs import StreamConfigError
from cdc_flink.jvm import running_jvm
from cdc_flink.rebuilds import lost_history
from cdc_flink.requests import is_locked
from cdc_flink.stream import FlinkStream, located

LOOK_SECONDS = 0.5
FREE_LOOKS = 6  # in a row, after which no copy is taken to run the stream

Say = Callable[[str], None]


def rebuild_stream(
    pipeline: LoadedPipeline, stream: FlinkStream, show: views.ShowProgress, say: Say, force: bool = False
) -> None:
    """The copy that runs the stream does the work, or else this process. Streams that read it are rebuilt after it."""
    plans = [plan for plan in pipeline.views if plan.source.connector == stream.name]
    with running_jvm():
        blueprint = _compile(pipeline, stream, say)
        for plan in plans:
            require_compatible(ShapedView(pipeline, plan), blueprint.schema(stream.topic), plan, "cannot be built")
        parts = [stream.name, *(plan.label for plan in plans)]
        with Observer(pipeline) as observer, deployed_parts(pipeline, parts):
            token = _request(stream, observer.checkpoints[stream.name], blueprint)
            with _standing_by(pipeline, stream) as standby:
                _await_build(observer, stream, blueprint, token, standby, show)
            say(f"Rebuilt the stream {stream.name}.")
            for plan in plans:
                _switch(observer, plan, show, force)
                say(f"Switched {plan.label} to its results.")
        for later in dict.fromkeys(each for each, _ in _downstream(pipeline, stream)):
            rebuild_stream(pipeline, later, show, say, force)


def _downstream(pipeline: LoadedPipeline, stream: FlinkStream) -> list[tuple[FlinkStream, str]]:
    """The streams that read this one, each with the name of its input."""
    inputs = (
        (each, name, upstream)
        for each in pipeline.streams.values()
        for name, upstream in each.context.upstreams.items()
    )
    return [(later, name) for later, name, upstream in inputs if upstream.topic == stream.topic]


def _compile(pipeline: LoadedPipeline, stream: FlinkStream, say: Say) -> CompiledStream:
    if not (schemas := settled_schemas(input_records(stream.context))):
        raise FatalError(
            f"An input of {stream.name} has yet to be filled.", "`cdc run` fills it. Try again after that."
        )
    try:
        blueprint = compile_stream(stream.context, schemas)
    except StreamConfigError as mistake:
        raise located(pipeline, stream.name, mistake) from None
    for later, name in _downstream(pipeline, stream):
        try:
            if reads_as_events(later.context, name):
                require_final_events(later.context, name, blueprint)
        except StreamConfigError as mistake:
            raise located(pipeline, later.name, mistake) from None
    for warning in lost_history(stream.context, blueprint):
        say(f"Warning: {warning}")
    return blueprint


def _request(stream: FlinkStream, checkpoint: Checkpoint, blueprint: CompiledStream) -> str:
    """A rebuild that was interrupted is taken up again."""
    record = checkpoint.catch_up(stable=True).source(stream.topic)
    if record and record.refresh and not record.problem:
        build = open_build(record.state)
        if (build.blueprint.definition, build.blueprint.inputs) == (blueprint.definition, blueprint.inputs):
            return build.request
    return stream.requester.rebuild(blueprint)


@contextmanager
def _standing_by(pipeline: LoadedPipeline, stream: FlinkStream) -> Iterator[Future[None]]:
    stop = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        try:
            yield thread.submit(_run_if_free, pipeline, stream, stop)
        finally:
            stop.set()


def _run_if_free(pipeline: LoadedPipeline, stream: FlinkStream, stop: threading.Event) -> None:
    """A copy lets go for a moment when it changes builds, and it should be the one to carry on."""
    free_looks = 0
    while free_looks < FREE_LOOKS and not stop.wait(LOOK_SECONDS):
        free_looks = 0 if is_locked(pipeline.kafka, stream.context.names) else free_looks + 1
    run_reader(pipeline.kafka, stream, stop)


def _await_build(
    observer: Observer,
    stream: FlinkStream,
    blueprint: CompiledStream,
    token: str,
    standby: Future[None],
    show: views.ShowProgress,
) -> None:
    checkpoint = observer.checkpoints[stream.name]

    def watch(checkpoint: Checkpoint) -> None:
        if standby.done():
            standby.result()
        if (record := checkpoint.source(stream.topic)) and record.refresh:
            show(record.refresh.rows, record.refresh.total)

    def require_begun() -> None:
        watch(checkpoint)
        if stream.requester.is_standing(token):
            raise Pending
        record = checkpoint.catch_up().source(stream.topic)
        if record is None or open_build(record.state).blueprint.definition != blueprint.definition:
            raise FatalError(f"Another rebuild of {stream.name} has taken the place of this one.")

    Deadline(None).until(require_begun)
    wait_for_reader(observer, stream.name, Deadline(None), watch)
    if (record := checkpoint.source(stream.topic)) and (problem := record.problem):
        raise FatalError(problem, "Its views keep what they had.")


def _switch(observer: Observer, plan: ViewPlan, show: views.ShowProgress, force: bool) -> None:
    """Workers fill a new generation by themselves, unless the view's own settings have changed too."""
    if is_edited(observer.views[plan].generations(), plan):
        views.rebuild(observer.pipeline, plan, show, force)
    else:
        views.fill(observer, plan, show, force)
