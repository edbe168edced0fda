"""A Flink cluster: a remote one, or one within our own JVM, on loopback.

Whoever reaches the embedded one's ports can run code, so they require mutual TLS.
"""

import base64
import re
import secrets
import shutil
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import urllib3

from cdc import FatalError, TransientError
from cdc.retry import attempts
from cdc_flink.build import StreamNames
from cdc_flink.jvm import EXIT_SECONDS, Jvm

SERIES = "2.2"
REQUEST_SECONDS = 20
CONNECTIONS = 32  # to keep open, since each stream asks from a thread of its own
RETAINED_KEY = "execution.checkpointing.num-retained"  # which a job cannot set for itself
RETAINED = 5  # so that a checkpoint from before a pause still exists when the pause is noticed
ENDED = ("FAILED", "CANCELED", "FINISHED", "SUSPENDED")
LOOPBACK = "127.0.0.1"
SCRATCH = "scratch"  # a folder beside those of the builds
ROCKSDB_MB = 256  # at most, for each stream's caches and write buffers
WINDOW_BUFFERS_MB = 64  # at most, for each slot
NETWORK_MB = 8  # for each slot, taken at the start
_VALID_SECONDS = 200 * 365 * 86_400  # from 1970, so that no setting of the clock ends it
_STORE_TYPE = "JKS"  # PKCS12 would stretch the password at each of a dozen loads
# A JobManager that has just started answers 503 until it has made itself the leader.
_ELECTION = urllib3.Retry(
    30, connect=False, read=False, redirect=False, status_forcelist=[503], backoff_factor=0.05, backoff_max=1
)
_CAUSE = re.compile(r"^(?:Caused by: )?(?:[\w$]+\.)+([\w$]+(?:: .*)?)$", re.MULTILINE)
_HOSTS = ("jobmanager.bind-host", "rest.address", "rest.bind-address", "taskmanager.bind-host", "taskmanager.host")


@dataclass(frozen=True)
class MutualTls:
    """A key that lasts for one start of the embedded Flink, whose ports take only clients that have it."""

    options: dict[str, str] = field(repr=False)  # for Flink's servers and clients alike
    context: ssl.SSLContext


class FlinkCluster:
    """A JobManager, remote or embedded, through its REST interface."""

    def __init__(self, address: str, tls: MutualTls | None = None) -> None:
        self.address = address
        host, _, port = address.rpartition(":")
        self.client_options = {"rest.address": host, "rest.port": port, **(tls.options if tls else {})}  # for Java's
        url = f"{'https' if tls else 'http'}://{address}"
        secured = {"ssl_context": tls.context, "assert_hostname": False} if tls else {}
        self._pool = urllib3.connection_from_url(
            url, retries=_ELECTION, timeout=REQUEST_SECONDS, maxsize=CONNECTIONS, **secured
        )

    def require_fit(self, slots: int) -> None:
        overview = self._request("GET", "/overview") or {}
        version = str(overview.get("flink-version"))
        if not version.startswith(f"{SERIES}."):
            raise FatalError(f"The Flink at {self.address} is of version {version}.", f"Streams need Flink {SERIES}.")
        if overview["slots-total"] < slots and overview["taskmanagers"]:  # with none, it may start them on demand
            raise FatalError(f"The Flink at {self.address} has fewer than {slots} slots.", "Lower `parallelism`.")

    def retains_enough(self) -> bool:
        settings = {each["key"]: each["value"] for each in self._request("GET", "/jobmanager/config") or ()}
        return int(settings.get(RETAINED_KEY) or settings.get("state.checkpoints.num-retained") or 1) >= RETAINED

    def live_jobs(self, prefix: str) -> dict[str, str]:
        """Returns the name of each running job with this prefix, by its id."""
        jobs = (self._request("GET", "/jobs/overview") or {}).get("jobs", [])
        return {job["jid"]: job["name"] for job in jobs if job["name"].startswith(prefix) and job["state"] not in ENDED}

    def state(self, job: str) -> str:
        return str((self._request("GET", f"/jobs/{job}/status") or {}).get("status", "CANCELED"))

    def failure(self, job: str) -> str | None:
        """Returns a job's innermost exception, as `Class: message`. The message may quote a row."""
        history = (self._request("GET", f"/jobs/{job}/exceptions") or {}).get("exceptionHistory", {}).get("entries")
        causes = _CAUSE.findall(history[0]["stacktrace"]) if history else None
        return str(causes[-1][:500]) if causes else None

    def cancel(self, job: str) -> None:
        self._request("PATCH", f"/jobs/{job}?mode=cancel")
        self._await_end(job)

    def stop_with_savepoint(self, job: str, folder: str) -> bool:
        """Stops a job without draining it, since draining would close every open window."""
        started = self._request("POST", f"/jobs/{job}/stop", {"targetDirectory": folder, "formatType": "NATIVE"})
        while started and (answer := self._request("GET", f"/jobs/{job}/savepoints/{started['request-id']}")):
            if answer["status"]["id"] == "COMPLETED":
                if taken := "location" in answer["operation"]:
                    self._await_end(job)
                return taken
            if self.state(job) in (
                "FAILED",
                "CANCELED",
                "SUSPENDED",
            ):  # its savepoint may then stay in progress for ever
                return False
            time.sleep(0.1)
        return False

    def _await_end(self, job: str) -> None:
        while self.state(job) not in ENDED:
            time.sleep(0.1)

    def _request(self, method: str, path: str, body: object = None) -> Any:
        """Returns None if the job is unknown, or has ended."""
        try:
            answer = self._pool.request(method, path, json=body)
            if answer.status in (404, 409):
                return None
            if answer.status < 300:
                return answer.json()
            trouble = f"status {answer.status}"
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            trouble = str(error).rpartition("): ")[2]
        raise TransientError(f"Flink at {self.address} does not answer: {trouble}", "Check that it is running.")


class FolderInUse(TransientError):
    """The Flink of an instance that has lost the stream has yet to end, as when its process is frozen."""


@dataclass
class _SharedCluster:
    """The embedded Flink that a pipeline's streams share, and how many of them use it."""

    cluster: FlinkCluster
    parts: ExitStack
    users: int = 0


_lock = threading.Lock()
_clusters: dict[tuple[Jvm, Path, int], _SharedCluster] = {}


@contextmanager
def embedded_cluster(jvm: Jvm, names: StreamNames, folder: Path, slots: int) -> Iterator[FlinkCluster]:
    """Lends the embedded Flink to one stream, whose jobs end on exit. `slots` counts all streams."""
    with ExitStack() as stack:
        for _ in attempts(EXIT_SECONDS):
            if stack.enter_context(_claim(jvm, folder)):
                break
            stack.close()
        else:
            raise FolderInUse(f"Another Flink is still using {folder}.", "The stream resumes once that ends.")
        cluster = stack.enter_context(_shared(jvm, folder.with_name(names.cluster_folder), slots))
        stack.callback(_end_jobs, jvm, cluster, names.builds)
        yield cluster


def job_options(folder: Path, parallelism: int) -> dict[str, str]:
    """A stream's state stays in its own folder, and takes no memory from another's."""
    return {
        "state.backend.rocksdb.localdir": str(folder / SCRATCH),
        "state.backend.rocksdb.memory.fixed-per-slot": f"{ROCKSDB_MB // parallelism}m",
    }


def _end_jobs(jvm: Jvm, cluster: FlinkCluster, prefix: str) -> None:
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
def _shared(jvm: Jvm, folder: Path, slots: int) -> Iterator[FlinkCluster]:
    key = jvm, folder, slots
    with _lock, ExitStack() as parts:
        if key not in _clusters:
            _clusters[key] = _SharedCluster(_start(jvm, folder, slots, parts), parts.pop_all())
        shared = _clusters[key]
        shared.users += 1
    try:
        yield shared.cluster
    finally:
        with _lock:
            shared.users -= 1
            if not shared.users:
                _clusters.pop(key).parts.close()


def _start(jvm: Jvm, folder: Path, slots: int, parts: ExitStack) -> FlinkCluster:
    """Starts Flink in the first numbered folder that no other instance is using."""
    own = next(each for number in count() if parts.enter_context(_claim(jvm, each := folder / str(number))))
    scratch = own / SCRATCH
    parts.callback(shutil.rmtree, scratch, ignore_errors=True)
    tls = _new_mutual_tls(jvm, scratch / "tls")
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
    return FlinkCluster(f"{LOOPBACK}:{cluster.getRestAddress().get().getPort()}", tls)


def _new_mutual_tls(jvm: Jvm, folder: Path) -> MutualTls:
    """Makes the folder, which only its owner can enter. This JVM makes the key, since keytool is slow to start."""
    folder.mkdir(mode=0o700)
    store_file, pem_file, password = folder / "store.jks", folder / "client.pem", secrets.token_hex(24)
    pair = jvm.sun.security.tools.keytool.CertAndKeyGen("EC", "SHA256withECDSA")
    pair.generate("secp256r1")
    name = jvm.sun.security.x509.X500Name("CN=headrace")
    key, certificate = pair.getPrivateKey(), pair.getSelfCertificate(name, jvm.java.util.Date(0), _VALID_SECONDS)

    secret = jvm.java.nio.CharBuffer.allocate(len(password)).put(password).array()
    chain = jvm.array(jvm.java.security.cert.Certificate, 1)
    chain[0] = certificate
    store = jvm.java.security.KeyStore.getInstance(_STORE_TYPE)
    store.load(None, None)
    store.setKeyEntry("headrace", key, secret, chain)
    with closing(jvm.java.io.FileOutputStream(str(store_file))) as file:
        store.store(file, secret)

    public = ssl.DER_cert_to_PEM_cert(certificate.getEncoded())
    private = base64.encodebytes(key.getEncoded()).decode()
    pem_file.write_text(f"{public}-----BEGIN PRIVATE KEY-----\n{private}-----END PRIVATE KEY-----\n")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # it trusts this one certificate
    context.load_verify_locations(cadata=public)
    context.load_cert_chain(pem_file)
    pem_file.unlink()
    return MutualTls(_tls_options(store_file, password), context)


def _tls_options(store: Path, password: str) -> dict[str, str]:
    """`internal` covers the blob server, and is always mutual."""
    each = {"enabled": "true", "key-password": password}
    for role in ("keystore", "truststore"):
        each |= {role: str(store), f"{role}-password": password, f"{role}-type": _STORE_TYPE}
    options = {f"{ports}.{key}": value for ports in ("rest", "internal") for key, value in each.items()}
    options |= {
        "rest.authentication-enabled": "true",
        "protocol": "TLSv1.3",
        "algorithms": "TLS_AES_128_GCM_SHA256",
        "verify-hostname": "false",
    }
    return {f"security.ssl.{key}": value for key, value in options.items()}
