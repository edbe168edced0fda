"""Keeps a worker from copying the rows of another database that has the same pipeline's name."""

import threading

import structlog

from cdc.errors import CdcError, TransientError
from cdc.kafka.checkpoint import Checkpoint, SchemaTopic
from cdc.pipeline import LoadedPipeline
from cdc.reader.ownership import require_own_checkpoint
from cdc.retry import Interval
from cdc.runtime.heartbeats import LoopHeartbeat

log = structlog.get_logger()

_POLL_SECONDS = 0.1
_REFUSED_SECONDS = 1


class OwnershipGuard:
    """Keeps the views of one connector waiting until its topics are known to come from this pipeline's database."""

    def __init__(self, pipeline: LoadedPipeline, connector: str, schemas: SchemaTopic) -> None:
        self._pipeline = pipeline
        self._schemas = schemas
        names = pipeline.connectors if connector in pipeline.streams else [connector]  # a stream may read any
        self._unchecked = [name for name in names if pipeline.connectors[name].addresses()]
        self._lock = threading.Lock()
        self._attempt = Interval(_POLL_SECONDS)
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
            self._refusal, self._attempt.seconds = None, _POLL_SECONDS
        except CdcError as error:
            if self._refusal is None or error.problem != self._refusal.problem:
                log.warning(error.problem, remedy=error.remedy or None, action="no view is written meanwhile")
            self._refusal, self._attempt.seconds = error, _REFUSED_SECONDS
        self._attempt.restart()
