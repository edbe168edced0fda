"""Keeps a build's Flink job running, from a thread of its own. Flink restarts nothing: we choose where it resumes."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import structlog

from cdc.backoff import Backoff
from cdc.config.streams import FlinkSettings
from cdc.errors import CdcError, TransientError
from cdc.streams.flink.cluster import ENDED, Cluster
from cdc.streams.flink.embedded import embedded_cluster
from cdc.streams.flink.jvm import Jvm, running_jvm
from cdc.streams.flink.planner import Planner
from cdc.streams.flink.restore_points import RestorePoint, RestorePoints
from cdc.streams.names import BuildNames
from cdc.streams.windows import milliseconds

log = structlog.get_logger()

LOOK_SECONDS = 0.5
LONGEST_RESTART_SECONDS = 30
_OPTIONS = {
    "execution.target": "remote",
    "execution.checkpointing.mode": "EXACTLY_ONCE",
    "execution.checkpointing.incremental": "true",
    "execution.checkpointing.num-retained": "5",  # so that one from before a pause is left when we notice that
    "execution.checkpointing.timeout": "5 min",  # well before Kafka gives up on its transaction
    "execution.checkpointing.externalized-checkpoint-retention": "RETAIN_ON_CANCELLATION",
    "execution.checkpointing.unaligned.enabled": "false",  # or one record's results could span two checkpoints
    "pipeline.max-parallelism": "128",
    "restart-strategy.type": "none",
    "state.backend.type": "rocksdb",
}
# Only when the plan is run. The planner would refuse it for the final windows, which never read it.
_EARLY = {"table.exec.emit.early-fire.enabled": "true", "table.exec.emit.early-fire.delay": "0 ms"}


@dataclass(frozen=True)
class JobOrder:
    names: BuildNames
    flink: FlinkSettings
    folder: Path  # the stream's
    statements: Sequence[str]
    plan: str
    provisional: bool
    parallelism: int


class Job:
    def __init__(self, order: JobOrder, checkpoint_ms: int | None) -> None:
        self.newest: RestorePoint | None = None
        self.failures = 0  # of the job itself, since its last checkpoint
        self.failure = ""
        self._order = order
        self._checkpoint_ms = checkpoint_ms
        self._points = RestorePoints(order.folder / order.names.id)
        self._stop = threading.Event()
        self._with_savepoint = False
        self._thread = ThreadPoolExecutor(1)
        self._running = self._thread.submit(self._keep_running)

    def require_alive(self) -> None:
        if self._running.done():
            self._running.result()

    def stop(self, with_savepoint: bool = False) -> None:
        """Without one, a cluster's job runs on for whoever comes next."""
        self._with_savepoint = with_savepoint
        self._stop.set()
        self._thread.shutdown()

    def _keep_running(self) -> None:
        backoff = Backoff(LONGEST_RESTART_SECONDS)
        while not self._stop.is_set():
            try:
                with running_jvm() as jvm, self._cluster(jvm) as cluster:
                    while not self._stop.is_set():
                        self._follow(cluster, self._find(cluster) or self._submit(jvm, cluster))
                        self._stop.wait(backoff.after_failure())
            except (CdcError, OSError) as error:
                log.warning(str(error), action="retrying Flink")
                if not (self._order.flink.cluster and type(error) is TransientError):  # a cluster is waited for
                    self.failures, self.failure = self.failures + 1, str(error)
                self._stop.wait(backoff.after_failure())

    def _cluster(self, jvm: Jvm) -> AbstractContextManager[Cluster]:
        order = self._order
        if order.flink.cluster:
            return nullcontext(Cluster(order.flink.cluster))
        return embedded_cluster(jvm, order.folder, order.parallelism)

    def _find(self, cluster: Cluster) -> str | None:
        ours = None
        for job, name in cluster.live_jobs(self._order.names.stream.builds).items():
            if name == self._order.names.job and ours is None:
                ours = job
            else:
                cluster.cancel(job)
        return ours

    def _submit(self, jvm: Jvm, cluster: Cluster) -> str:
        order, point = self._order, self._points.choose(self._checkpoint_ms)
        self._points.prune()
        host, _, port = cluster.address.rpartition(":")
        options = _OPTIONS | (_EARLY if order.provisional else {})
        options |= {
            "rest.address": host,
            "rest.port": port,
            "pipeline.name": order.names.job,
            "parallelism.default": str(order.parallelism),
            "execution.checkpointing.interval": f"{milliseconds(order.flink.checkpoint)} ms",
            "execution.checkpointing.dir": f"file://{self._points.next_run()}",
        }
        if point:
            options["execution.state-recovery.path"] = f"file://{point.path}"
        if order.flink.cluster:
            options["pipeline.jars"] = ";".join(jar.as_uri() for jar in jvm.installation.job_jars)
        planner = Planner(jvm, options)
        planner.declare(order.statements)
        job = planner.submit(order.plan)
        log.info("Flink runs the stream", job=job, at=cluster.address, resumed_from=point and str(point.path))
        return job

    def _follow(self, cluster: Cluster, job: str) -> None:
        while (state := cluster.state(job)) not in ENDED:
            if self._note_checkpoint() and self._points.has_pause():
                log.warning("Flink stood still for so long that Kafka may have dropped results", action="going back")
                cluster.cancel(job)
                return
            if self._stop.wait(LOOK_SECONDS):
                if self._with_savepoint:
                    self._take_savepoint(cluster, job)
                return
        self.failures, self.failure = self.failures + 1, cluster.failure(job) or f"It was {state.lower()}."
        log.warning("Flink's job ended", why=self.failure, action="resuming from its checkpoint")

    def _note_checkpoint(self) -> bool:
        """Whether there is a new one."""
        if not (points := self._points.all()) or points[-1] == self.newest:
            return False
        if self.newest:
            self.failures = 0
        self.newest, self._checkpoint_ms = points[-1], points[-1].written_ms
        if points[0].rank[0] != self.newest.rank[0]:
            self._points.prune()
        return True

    def _take_savepoint(self, cluster: Cluster, job: str) -> None:
        if cluster.state(job) == "RUNNING" and cluster.stop_with_savepoint(job, f"file://{self._points.last_run()}"):
            self._note_checkpoint()
            log.info("Took a savepoint", path=self.newest and str(self.newest.path))
        else:
            cluster.cancel(job)
            log.warning("The job was not ready for a savepoint. It will resume from its last checkpoint")
