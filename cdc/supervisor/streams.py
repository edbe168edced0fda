"""The streams' process: one thread a stream, and one JVM for them all."""

import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import structlog

from cdc.backoff import Backoff
from cdc.errors import CdcError, TransientError
from cdc.pipeline import Pipeline
from cdc.pulse import Pulse
from cdc.reader.loop import run_reader
from cdc.streams.flink.jvm import tuned_for_jobs

log = structlog.get_logger()


def run_streams(pipeline: Pipeline, stop: threading.Event, pulses: Mapping[str, Pulse]) -> bool:
    """Runs those that `pulses` names. False if one met an error that needs a person, which stops them all."""

    def run_stream(name: str) -> bool:
        structlog.contextvars.bind_contextvars(component=name)
        backoff, pulse = Backoff(), pulses[name]
        while not stop.is_set():
            try:
                run_reader(pipeline.kafka, pipeline.streams[name], stop, pulse=pulse)
            except CdcError as error:
                log.error(error.problem, remedy=error.remedy)
                stop.set()
                return False
            except Exception:  # to restart the process would be to restart every other stream's job
                log.exception("Crashed", action="retrying from the checkpoint")
                pulse.failed("retrying", TransientError("The stream crashed.", "The log has the traceback."))
                stop.wait(backoff.after_failure())
        pulse.enter("turning")  # or it would seem to be closing still, and win a stream that hangs more time
        return True

    with tuned_for_jobs(len(pulses)), ThreadPoolExecutor(len(pulses)) as threads:
        return all(threads.map(run_stream, pulses))
