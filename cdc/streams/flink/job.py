"""Keeps a build's Flink job running, from a thread of its own. Flink restarts nothing: we choose where it resumes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context

import structlog

from cdc.backoff import Backoff
from cdc.errors import CdcError, TransientError
from cdc.streams.blueprint import Build
from cdc.streams.context import StreamContext
from cdc.streams.flink.cluster import ENDED, Cluster
from cdc.streams.flink.embedded import embedded_cluster, job_options
from cdc.streams.flink.jvm import Jvm, running_jvm
from cdc.streams.flink.planner import Planner
from cdc.streams.flink.restore_points import RestorePoint, RestorePoints
from cdc.streams.names import BuildNames
from cdc.streams.windows import milliseconds

log = structlog.get_logger()

LOOK_SECONDS = 0.5
LONGEST_RESTART_SECONDS = 30
HEALTHY_CHECKPOINTS = 10  # a job may take a few before it comes to the row that it fails on
_OPTIONS = {
    "execution.target": "remote",
    "execution.checkpointing.mode": "EXACTLY_ONCE",
    "execution.checkpointing.incremental": "true",
    "execution.checkpointing.timeout": "5 min",  # well before Kafka gives up on its transaction
    "execution.checkpointing.externalized-checkpoint-retention": "RETAIN_ON_CANCELLATION",
    "execution.checkpointing.unaligned.enabled": "false",  # or one record's results could span two checkpoints
    "pipeline.max-parallelism": "128",
    "restart-strategy.type": "none",
    "state.backend.type": "rocksdb",
}
# Only when the plan is run. The planner would refuse it for the final windows, which never read it.
_EARLY = {"table.exec.emit.early-fire.enabled": "true", "table.exec.emit.early-fire.delay": "0 ms"}


class Job:
    def __init__(self, context: StreamContext, build: Build, checkpoint_ms: int | None) -> None:
        self.name = BuildNames(context.names, build.id).job
        self.newest: RestorePoint | None = None
        self.working = False  # whether the present job has taken a checkpoint
        self.failures = 0  # in a row
        self.failure = ""
        self._context = context
        self._blueprint = build.blueprint
        self._statements = context.statements(build.blueprint, build.id)
        self._checkpoint_ms = checkpoint_ms
        self._points = RestorePoints(context.folder / build.id)
        self._stop = threading.Event()
        self._with_savepoint = False
        self._thread = ThreadPoolExecutor(1)
        self._running = self._thread.submit(copy_context().run, self._keep_running)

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
                if not (self._context.flink.cluster and type(error) is TransientError):  # a cluster is waited for
                    self.failures, self.failure = self.failures + 1, str(error)
                self._stop.wait(backoff.after_failure())

    def _cluster(self, jvm: Jvm) -> AbstractContextManager[Cluster]:
        context = self._context
        if context.flink.cluster:
            return nullcontext(Cluster(context.flink.cluster))
        return embedded_cluster(jvm, context.names, context.folder, context.slots)

    def _find(self, cluster: Cluster) -> str | None:
        ours = None
        for job, name in cluster.live_jobs(self._context.names.builds).items():
            if name == self.name and ours is None:
                ours = job
            else:
                cluster.cancel(job)
        return ours

    def _submit(self, jvm: Jvm, cluster: Cluster) -> str:
        self.working = False
        context, point = self._context, self._points.choose(self._checkpoint_ms)
        self._points.prune()
        options = _OPTIONS | (_EARLY if self._blueprint.provisional else {})
        options |= {
            **cluster.client_options,
            "pipeline.name": self.name,
            "parallelism.default": str(context.settings.parallelism),
            "execution.checkpointing.interval": f"{milliseconds(context.flink.checkpoint)} ms",
            "execution.checkpointing.dir": f"file://{self._points.next_run()}",
        }
        if point:
            options["execution.state-recovery.path"] = f"file://{point.path}"
        if context.flink.cluster:
            options["pipeline.jars"] = ";".join(jar.as_uri() for jar in jvm.installation.job_jars)
        else:
            options |= job_options(context.folder, context.settings.parallelism)
        planner = Planner(jvm, options)
        planner.declare(self._statements)
        job = planner.submit(self._blueprint.plan)
        log.info("Flink runs the stream", job=job, at=cluster.address, resumed_from=point and str(point.path))
        return job

    def _follow(self, cluster: Cluster, job: str) -> None:
        self._note_checkpoint()
        checkpoints = 0
        while (state := cluster.state(job)) not in ENDED:
            if self._note_checkpoint():
                if self._points.has_pause():
                    self.working = False
                    log.warning(
                        "Flink stood still for so long that Kafka may have dropped results", action="going back"
                    )
                    cluster.cancel(job)
                    return
                self.working, checkpoints = True, checkpoints + 1
                if checkpoints == HEALTHY_CHECKPOINTS:
                    self.failures = 0
            if self._stop.wait(LOOK_SECONDS):
                if self._with_savepoint:
                    self._take_savepoint(cluster, job)
                return
        self.failures, self.failure = self.failures + 1, cluster.failure(job) or f"It was {state.lower()}."
        kind = self.failure.partition(":")[0]  # the rest may quote a row
        remedy = "If it keeps failing, `cdc status` has the whole cause."
        log.warning("Flink's job ended", why=kind, remedy=remedy, action="resuming from its checkpoint")

    def _note_checkpoint(self) -> bool:
        """Whether there is a new one."""
        if not (points := self._points.all()) or points[-1] == self.newest:
            return False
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
