"""Records in Kafka why an instance's loops fail, so that `cdc status` and `cdc wait` can tell on any machine."""

import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec
import structlog
from msgspec.structs import replace

from cdc.errors import CdcError, FatalError
from cdc.health.probes import InstanceHealth
from cdc.kafka.failures import REPEAT_SECONDS, InstanceFailures, LoopFailure, abandoned_keys
from cdc.kafka.maintenance import maintenance_seconds
from cdc.kafka.records import CompactedTopic
from cdc.pipeline import LoadedPipeline
from cdc.retry import Interval
from cdc.topic_names import failures_topic

log = structlog.get_logger()

LOOK_SECONDS = 1
WITHDRAW_SECONDS = 2  # at a stop. If Kafka takes longer, the record expires by itself.
MAX_RECORD_BYTES = 500_000
MAX_PROBLEM_LENGTH = 2000


@contextmanager
def recording_failures(pipeline: LoadedPipeline, health: Callable[[], InstanceHealth]) -> Iterator[None]:
    """It runs in the supervisor, which also knows of a loop that hangs and of a process that crashes."""
    recorder, stop = _FailureRecorder(pipeline), threading.Event()

    def record() -> None:
        while not stop.wait(LOOK_SECONDS):
            recorder.record([failure for loop in health().loops if (failure := loop.failure)])
            recorder.remove_abandoned_if_due()
        recorder.record([])

    thread = threading.Thread(target=record, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(WITHDRAW_SECONDS)


class _FailureRecorder:
    """Writes one instance's record when it changes, and repeats it while it holds any failure."""

    def __init__(self, pipeline: LoadedPipeline) -> None:
        self._kafka, self._pipeline = pipeline.kafka, pipeline.name
        self._topic = CompactedTopic(pipeline.kafka, failures_topic(pipeline.name))
        self._definitions = pipeline.definition.parts
        self._key = secrets.token_hex(8).encode()
        self._written: list[LoopFailure] = []
        self._repeat = Interval(REPEAT_SECONDS)
        self._warning = Interval(3600)
        self._removal = Interval(maintenance_seconds(pipeline.kafka.settings.history))

    def record(self, failures: list[LoopFailure]) -> None:
        if failures == self._written and not (failures and self._repeat.due()):
            return
        try:
            self._topic.send({self._key: self._encode(failures) if failures else None}, once=True)
        except CdcError as error:  # the loops themselves report that Kafka is away
            if isinstance(error, FatalError) and self._warning.due():
                action = f"`cdc status` and `cdc wait` cannot see a worker's failure without {self._topic.name}"
                log.warning(error.problem, remedy=error.remedy, action=action)
        else:
            self._written = failures
            self._repeat.restart()

    def remove_abandoned_if_due(self) -> None:
        if self._removal.due():
            with suppress(CdcError):
                self._topic.send(dict.fromkeys(abandoned_keys(self._kafka, self._pipeline)), once=True)

    def _encode(self, failures: list[LoopFailure]) -> bytes:
        most = min(MAX_PROBLEM_LENGTH, MAX_RECORD_BYTES // len(failures))
        shortened = (x if len(x.problem) <= most else replace(x, problem=f"{x.problem[:most]} [...]") for x in failures)
        return msgspec.json.encode(
            InstanceFailures([replace(x, definition=self._definitions[x.loop]) for x in shortened])
        )
