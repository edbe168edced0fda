"""Keeps a build's Flink job running, and chooses where it resumes."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import copy_context
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import structlog

from cdc import CdcError, FatalError, TransientError
from cdc.retry import Backoff
from cdc_flink.cluster import ENDED, FlinkCluster, FolderInUse, embedded_cluster, job_options
from cdc_flink.context import BuildContext
from cdc_flink.jvm import Jvm, running_jvm
from cdc_flink.planner import FlinkPlanner
from cdc_flink.settings import milliseconds
from cdc_flink.tables import TRANSACTION_SECONDS

log = structlog.get_logger()

TRUSTED_MS = (TRANSACTION_SECONDS - 240) * 1000  # less the time that a checkpoint is open, and a start
POLL_SECONDS = 0.5
LONGEST_RESTART_SECONDS = 30
HEALTHY_CHECKPOINTS = 10  # a job may take a few before it comes to the row that it fails on
_SAVEPOINT = 2**31  # it ends its run
_ABANDONED = "abandoned"
_OPTIONS = {
    "execution.target": "remote",
    "execution.checkpointing.mode": "EXACTLY_ONCE",
    "execution.checkpointing.incremental": "true",
    "execution.checkpointing.timeout": "5 min",  # well before Kafka aborts its transaction
    "execution.checkpointing.externalized-checkpoint-retention": "RETAIN_ON_CANCELLATION",
    "execution.checkpointing.unaligned.enabled": "false",  # or one record's results could span two checkpoints
    "pipeline.max-parallelism": "128",
    "restart-strategy.type": "none",
    "state.backend.type": "rocksdb",
}
# Only when the plan is run. The planner would refuse it for the final windows, which never read it.
_EARLY = {"table.exec.emit.early-fire.enabled": "true", "table.exec.emit.early-fire.delay": "0 ms"}


class FlinkJob:
    """Submits a build's job from a thread of its own, and again whenever it ends. Flink itself restarts nothing."""

    def __init__(self, build: BuildContext) -> None:
        self.name = build.names.job
        self.newest: RestorePoint | None = None
        self.working = False  # whether the present job has taken a checkpoint
        self.failures = 0  # in a row
        self.failure = ""
        self._context = build.stream
        self._compiled = build.compiled
        self._statements = build.stream.tables(build.names.id).statements(build.compiled)
        self._checkpoint_ms = build.position.checkpoint_ms
        self._points = RestorePoints(build.stream.folder / build.names.id)
        self._stop = threading.Event()
        self._with_savepoint = False
        self._thread = ThreadPoolExecutor(1)
        self._running = self._thread.submit(copy_context().run, self._keep_running)

    def require_alive(self) -> None:
        if self._running.done():
            self._running.result()

    def stop(self, with_savepoint: bool = False) -> None:
        """Without a savepoint, a remote cluster's job keeps running for the next instance."""
        self._with_savepoint = with_savepoint
        self._stop.set()
        self._thread.shutdown()

    def _keep_running(self) -> None:
        backoff = Backoff(LONGEST_RESTART_SECONDS)
        while not self._stop.is_set():
            try:
                with running_jvm() as jvm, self._cluster(jvm) as cluster:
                    while not self._stop.is_set():
                        self._watch(cluster, self._find(cluster) or self._submit(jvm, cluster))
                        self._stop.wait(backoff.after_failure())
            except (CdcError, OSError) as error:
                log.warning(str(error), action="retrying Flink")
                is_cluster_away = self._context.flink.cluster and type(error) is TransientError
                if not (is_cluster_away or isinstance(error, FolderInUse)):  # these are waited for
                    self.failures, self.failure = self.failures + 1, str(error)
                self._stop.wait(backoff.after_failure())

    def _cluster(self, jvm: Jvm) -> AbstractContextManager[FlinkCluster]:
        context = self._context
        if context.flink.cluster:
            return nullcontext(FlinkCluster(context.flink.cluster))
        return embedded_cluster(jvm, context.names, context.folder, context.slots)

    def _find(self, cluster: FlinkCluster) -> str | None:
        ours = None
        for job, name in cluster.live_jobs(self._context.names.builds).items():
            if name == self.name and ours is None:
                ours = job
            else:
                cluster.cancel(job)
        return ours

    def _submit(self, jvm: Jvm, cluster: FlinkCluster) -> str:
        self.working = False
        context, point = self._context, self._points.choose(self._checkpoint_ms)
        self._points.prune()
        options = _OPTIONS | (_EARLY if self._compiled.provisional else {})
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
        planner = FlinkPlanner(jvm, options)
        planner.declare(self._statements)
        job = planner.submit(self._compiled.plan)
        log.info("Flink runs the stream", job=job, at=cluster.address, resumed_from=point and str(point.path))
        return job

    def _watch(self, cluster: FlinkCluster, job: str) -> None:
        self._note_checkpoint()
        checkpoints = 0
        while (state := cluster.state(job)) not in ENDED:
            if self._note_checkpoint():
                if self._points.has_pause():
                    self.working = False
                    log.warning("Flink paused for so long that Kafka may have dropped results", action="rewinding")
                    cluster.cancel(job)
                    return
                self.working, checkpoints = True, checkpoints + 1
                if checkpoints == HEALTHY_CHECKPOINTS:
                    self.failures = 0
            if self._stop.wait(POLL_SECONDS):
                if self._with_savepoint:
                    self._take_savepoint(cluster, job)
                return
        self.failures, self.failure = self.failures + 1, cluster.failure(job) or f"It was {state.lower()}."
        kind = self.failure.partition(":")[0]  # the rest may quote a row
        remedy = "If it keeps failing, `cdc status` has the whole cause."
        log.warning("Flink's job ended", why=kind, remedy=remedy, action="resuming from its checkpoint")

    def _note_checkpoint(self) -> bool:
        """Records the newest checkpoint. Returns True if it is new."""
        if not (points := self._points.all()) or points[-1] == self.newest:
            return False
        self.newest, self._checkpoint_ms = points[-1], points[-1].written_ms
        if points[0].rank[0] != self.newest.rank[0]:
            self._points.prune()
        return True

    def _take_savepoint(self, cluster: FlinkCluster, job: str) -> None:
        if cluster.state(job) == "RUNNING" and cluster.stop_with_savepoint(job, f"file://{self._points.last_run()}"):
            self._note_checkpoint()
            log.info("Took a savepoint", path=self.newest and str(self.newest.path))
        else:
            cluster.cancel(job)
            log.warning("The job was not ready for a savepoint. It will resume from its last checkpoint")


class RestorePoint(NamedTuple):
    """A checkpoint or a savepoint that Flink can resume from."""

    rank: tuple[int, int]  # its run, and its number in that
    path: Path
    written_ms: int


class RestorePoints:
    """A build's restore points on disk: `<folder>/<run>/<job id>/chk-<n>` and `<folder>/<run>/savepoint-*`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def all(self) -> list[RestorePoint]:
        """Lists the restore points, oldest first."""
        found = []
        for run, folder in self._runs().items():
            with suppress(FileNotFoundError):  # Flink removes old ones as we look
                for path in [*folder.glob("*/chk-*"), *folder.glob("savepoint-*")]:
                    number = int(path.name[4:]) if path.name.startswith("chk-") else _SAVEPOINT
                    with suppress(FileNotFoundError):
                        written_ms = int((path / "_metadata").stat().st_mtime * 1000)
                        found.append(RestorePoint((run, number), path, written_ms))
        return sorted(found)

    def choose(self, known_ms: int | None) -> RestorePoint | None:
        """Chooses where to resume. `known_ms` is when we last saw a checkpoint, in case the files were copied since.

        A checkpoint's results are committed just after it is written, or else on resuming from it. If Kafka has
        aborted their transaction by then, Flink loses them. So we resume from before any long freeze or outage.
        """
        points = self.all()
        run = _last_run_of(points)
        doubtful = _from_first_pause(run)
        crashed = any(each.rank[1] != _SAVEPOINT for each in run)  # a clean stop leaves no checkpoint
        if crashed and time.time() * 1000 - min(run[-1].written_ms, known_ms or run[-1].written_ms) > TRUSTED_MS:
            doubtful = doubtful or run[-1:]
        for each in doubtful:
            (each.path / _ABANDONED).touch()
        if not (usable := self._usable()) and points and points[0].rank[1] > 1:
            raise FatalError("It has no checkpoint left from before a long pause, and needs a rebuild.")
        return usable[-1] if usable else None

    def has_pause(self) -> bool:
        return bool(_from_first_pause(_last_run_of(self._usable())))

    def last_run(self) -> Path:
        return self._folder / str(max(self._runs(), default=0))

    def next_run(self) -> Path:
        return self._folder / str(max(self._runs(), default=0) + 1)

    def prune(self) -> None:
        """Deletes the finished runs that the next start cannot need."""
        points, runs = self.all(), self._runs()
        needed = {max(runs, default=0), *(each.rank[0] for each in [*self._usable()[-2:], *points[-1:]])}
        for run in runs.keys() - needed:
            shutil.rmtree(runs[run], ignore_errors=True)

    def _usable(self) -> list[RestorePoint]:
        return [each for each in self.all() if not (each.path / _ABANDONED).exists()]

    def _runs(self) -> dict[int, Path]:
        return {int(path.name): path for path in self._folder.glob("[0-9]*") if path.name.isdecimal()}


def _last_run_of(points: list[RestorePoint]) -> list[RestorePoint]:
    return [each for each in points if each.rank[0] == points[-1].rank[0]]


def _from_first_pause(run: list[RestorePoint]) -> list[RestorePoint]:
    gaps = (later.written_ms - earlier.written_ms for earlier, later in pairwise(run))
    return next((run[index:] for index, gap in enumerate(gaps) if gap > TRUSTED_MS), [])
