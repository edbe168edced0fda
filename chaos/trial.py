"""A running pipeline with its application and its checker, and the quiet points at which it is checked."""

import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from chaos.bursts import Bursts
from chaos.checker import expected
from chaos.checker.proofs import ProofChecker
from chaos.checker.sessions import SessionChecker
from chaos.checker.stores import Stores, Unreadable
from chaos.checker.verdict import Checker
from chaos.cluster import Cluster
from chaos.definition import Definition
from chaos.faults.scene import Scene
from chaos.progress import say
from chaos.waiting import within
from chaos.workload import Workload

WAIT_SECONDS = 300


class Trial:
    def __init__(self, cluster: Cluster, stores: Stores, workload: Workload) -> None:
        self.cluster = cluster
        self.workload = workload
        self.bursts = Bursts(cluster.databases)
        self.checker = Checker(
            cluster.databases.query, cluster.bootstrap, stores, cluster.definitions, cluster.receiver
        )
        self.sessions = SessionChecker(cluster.databases.query, cluster.cache.address, cluster.shards.address)
        self.proofs = ProofChecker(cluster.bootstrap)
        self.scene = Scene(cluster, stores, self.checker.watcher)
        self.problems: list[str] = []

    def quiet_point(self) -> bool:
        """Whether all is well. Once `cdc wait` has returned, the views get no further time to come right."""
        scene, cluster = self.scene, self.cluster
        # After a failover, only its reader vouches for our address.
        within(WAIT_SECONDS, lambda: scene.reading() or not any(each.running for each in cluster.instances))
        waited = cluster.cdc("wait", "--timeout", str(WAIT_SECONDS), timeout=2 * WAIT_SECONDS)
        if waited.returncode:
            self.problems.append(f"`cdc wait` failed: {waited.stderr[-2000:]}")
        else:
            cluster.databases.wait_for_standby()  # or a failover could undo what has been checked
            try:
                self.problems += self.checker.check(scene.had_gap, scene.lost_commits)
                if cluster.definition.has_sessions:
                    self.problems += self.sessions.check(expected.views(cluster.definition))
            except Unreadable as error:
                self.problems.append(f"A view cannot be read: {error}")
        if cluster.definition.is_verified:
            self.problems += self.proofs.check()
        for instance in cluster.instances:
            self.problems += instance.new_crashes() + ([] if instance.running else [f"{instance.name} has stopped"])
        self.problems += scene.problems
        scene.had_gap, scene.lost_commits, scene.problems = False, False, []
        return not self.problems

    def await_proofs(self) -> None:
        """A comparison that had given up would raise no false alarm either, so each view must be proved anew."""
        views, since_ms = self.cluster.definition.verifiable_views, time.time() * 1000

        def is_settled() -> bool:
            self.problems += self.proofs.check()
            return bool(self.problems) or not self.proofs.unproved(views, since_ms)

        if not within(WAIT_SECONDS, is_settled):
            self.problems.append(f"never proved: {self.proofs.unproved(views, since_ms)}")


@contextmanager
def trial(
    seed: int,
    rate: float,
    definition: Definition,
    brokers: int,
    instances: int,
    product: Mapping[str, str] | None = None,
) -> Iterator[Trial]:
    """On servers of its own. Their folder is kept, with every log, if anything went wrong."""
    directory = Path(tempfile.mkdtemp(prefix="headrace-chaos-"))
    directory.chmod(0o755)
    say(f"Starting servers in {directory}")
    with ExitStack() as stack:
        cluster = stack.enter_context(closing(Cluster(directory, definition, brokers, instances, product)))
        cluster.start()
        stores = stack.enter_context(closing(Stores(cluster.search.address, cluster.cache.address)))
        running = Trial(cluster, stores, stack.enter_context(closing(Workload(cluster.databases, seed, rate))))
        stack.callback(running.checker.watcher.close)
        yield running
    if not running.problems:
        shutil.rmtree(directory)
