"""A Flink cluster within our own JVM, on loopback, which a pipeline's streams share.

Whoever reaches its ports can run code, so they take only us.
"""

import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from cdc.errors import TransientError
from cdc.streams.flink.cluster import RETAINED, RETAINED_KEY, Cluster
from cdc.streams.flink.jvm import EXIT_SECONDS, Jvm
from cdc.streams.flink.mutual_tls import new_mutual_tls
from cdc.streams.names import StreamNames

LOOPBACK = "127.0.0.1"
SCRATCH = "scratch"  # a folder beside those of the builds
ROCKSDB_MB = 256  # at most, for each stream's caches and write buffers
WINDOW_BUFFERS_MB = 64  # at most, for each slot
NETWORK_MB = 8  # for each slot, taken at the start
_HOSTS = ("jobmanager.bind-host", "rest.address", "rest.bind-address", "taskmanager.bind-host", "taskmanager.host")


@dataclass
class _Shared:
    cluster: Cluster
    parts: ExitStack
    users: int = 0


_lock = threading.Lock()
_clusters: dict[tuple[Jvm, Path, int], _Shared] = {}


def job_options(folder: Path, parallelism: int) -> dict[str, str]:
    """A stream's state stays in its own folder, and takes no memory from another's."""
    return {
        "state.backend.rocksdb.localdir": str(folder / SCRATCH),
        "state.backend.rocksdb.memory.fixed-per-slot": f"{ROCKSDB_MB // parallelism}m",
    }


@contextmanager
def embedded_cluster(jvm: Jvm, names: StreamNames, folder: Path, slots: int) -> Iterator[Cluster]:
    """For one stream, whose jobs end with this. `slots` are those of all the pipeline's streams."""
    deadline = time.monotonic() + EXIT_SECONDS
    with ExitStack() as stack:
        while not stack.enter_context(_claim(jvm, folder)):
            stack.close()
            if time.monotonic() > deadline:
                raise TransientError(f"Another Flink is still using {folder}.", "The stream goes on once that ends.")
            time.sleep(0.2)
        cluster = stack.enter_context(_shared(jvm, folder.with_name(f"{names.pipeline}._flink"), slots))
        stack.callback(_end_jobs, jvm, cluster, names.builds)
        yield cluster


def _end_jobs(jvm: Jvm, cluster: Cluster, prefix: str) -> None:
    try:
        for job in cluster.live_jobs(prefix):
            cluster.cancel(job)
    except TransientError:
        jvm.kill()  # no job may outlast the lock on its folder
        raise


@contextmanager
def _claim(jvm: Jvm, folder: Path) -> Iterator[bool]:
    """Whether the folder was free, and so has an empty scratch folder now.

    It is the JVM that holds the lock, since it may outlive us for a moment, or work on while we are frozen.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with closing(jvm.java.io.RandomAccessFile(str(folder / "lock"), "rw")) as lock:
        if free := lock.getChannel().tryLock() is not None:
            shutil.rmtree(folder / SCRATCH, ignore_errors=True)
            (folder / SCRATCH).mkdir()
        yield free


@contextmanager
def _shared(jvm: Jvm, folder: Path, slots: int) -> Iterator[Cluster]:
    key = jvm, folder, slots
    with _lock, ExitStack() as parts:
        if key not in _clusters:
            _clusters[key] = _Shared(_start(jvm, folder, slots, parts), parts.pop_all())
        shared = _clusters[key]
        shared.users += 1
    try:
        yield shared.cluster
    finally:
        with _lock:
            shared.users -= 1
            if not shared.users:
                _clusters.pop(key).parts.close()


def _start(jvm: Jvm, folder: Path, slots: int, parts: ExitStack) -> Cluster:
    """In the first numbered folder that no other instance's Flink is using."""
    own = next(each for number in count() if parts.enter_context(_claim(jvm, each := folder / str(number))))
    scratch = own / SCRATCH
    parts.callback(shutil.rmtree, scratch, ignore_errors=True)
    tls = new_mutual_tls(jvm, scratch / "tls")
    options = dict.fromkeys(_HOSTS, LOOPBACK) | {
        **tls.options,
        RETAINED_KEY: str(RETAINED),
        "rest.bind-port": "0",
        "io.tmp.dirs": str(scratch),
        "web.tmpdir": str(scratch),
        "web.submit.enable": "false",
        "metrics.fetcher.update-interval": "0",
        "heartbeat.timeout": "10 min",  # nothing here can be lost alone, and the machine may be busy
        "pekko.ask.timeout": "2 min",
        "task.cancellation.timeout": "0",  # or one task that does not end would end every stream's TaskManager
        "taskmanager.memory.managed.size": f"{slots * WINDOW_BUFFERS_MB}m",
        "taskmanager.memory.network.min": f"{slots * NETWORK_MB}m",
        "taskmanager.memory.network.max": f"{slots * NETWORK_MB}m",
    }
    minicluster = jvm.flink.runtime.minicluster
    settings = minicluster.MiniClusterConfiguration.Builder().setNumSlotsPerTaskManager(slots)
    settings.setConfiguration(jvm.flink.configuration.Configuration.fromMap(options))
    cluster = parts.enter_context(closing(minicluster.MiniCluster(settings.build())))
    cluster.start()
    return Cluster(f"{LOOPBACK}:{cluster.getRestAddress().get().getPort()}", tls)
