"""Runs a stream's kept history through its present logic, and then switches its views."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from cdc.errors import FatalError
from cdc.health.observer import Observer
from cdc.kafka.checkpoint import Checkpoint
from cdc.operations import rebuild as views
from cdc.operations.deployment import deployed_parts
from cdc.operations.wait import Deadline, Pending, wait_for_reader
from cdc.pipeline import LoadedPipeline
from cdc.reader.loop import run_reader
from cdc.stream import Stream, StreamRebuild
from cdc.worker.generations import is_edited, require_compatible
from cdc.worker.shaping import ShapedView

POLL_SECONDS = 0.5
UNLOCKED_POLLS = 6  # after this many in a row, we assume that no instance runs the stream


def rebuild_stream(
    pipeline: LoadedPipeline, stream: Stream, show: views.ShowProgress, say: Callable[[str], None], force: bool = False
) -> None:
    """The instance that runs the stream does the work, or else this process. Streams that read it are rebuilt next."""
    plans = [plan for plan in pipeline.views if plan.source.connector == stream.name]
    with pipeline.stream_engine.prepare_rebuild(stream.name) as rebuild:
        for warning in rebuild.warnings:
            say(f"Warning: {warning}")
        for plan in plans:
            with closing(ShapedView(pipeline, plan)) as view:
                require_compatible(view, rebuild.schema, plan, "cannot be built")
        parts = [stream.name, *(plan.label for plan in plans)]
        with Observer(pipeline) as observer, deployed_parts(pipeline, parts):
            rebuild.request()
            _await_build(observer, stream, rebuild, show)
            say(f"Rebuilt the stream {stream.name}.")
            for plan in plans:
                # Workers fill a new generation by themselves, unless the view's own settings have changed too.
                if is_edited(observer.views[plan].generations(), plan):
                    views.rebuild(pipeline, plan, show, force)
                else:
                    views.fill(observer, plan, show, force)
                say(f"Switched {plan.label} to its results.")
        for later in pipeline.streams.values():
            if any(each.topic == stream.topic for each in later.upstreams.values()):
                rebuild_stream(pipeline, later, show, say, force)


def _await_build(observer: Observer, stream: Stream, rebuild: StreamRebuild, show: views.ShowProgress) -> None:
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
        if not rebuild.has_begun():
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
