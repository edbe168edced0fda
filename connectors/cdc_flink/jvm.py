"""The one JVM of this process. It runs while someone uses it, and ends when we do, however that happens."""

import hashlib
import os
import re
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import structlog
from py4j.clientserver import ClientServer, JavaParameters, PythonParameters
from py4j.java_gateway import find_jar_path
from py4j.protocol import Py4JError, Py4JJavaError

from cdc import FatalError, TransientError

log = structlog.get_logger()

_OPENED = ("io", "lang", "lang.reflect", "net", "nio", "text", "time", "util", "util.concurrent")
# Flink reaches into these by reflection, and so does py4j for a file lock.
JAVA_OPTIONS = [
    *(f"--add-opens=java.base/java.{name}=ALL-UNNAMED" for name in _OPENED),
    "--add-opens=java.base/sun.nio.ch=ALL-UNNAMED",
]
EXIT_SECONDS = 10
KILL_SECONDS = 3  # from when it begins to exit
LINGER_SECONDS = 60
_SOURCES = sorted(Path(__file__).parent.glob("java/*.java"))
_KEY_PACKAGES = ("pkcs", "tools.keytool", "x509")  # Java has no public way to make a certificate
_OPTIONS = [
    "-XX:+UseSerialGC",
    "-XX:+ExitOnOutOfMemoryError",
    "-Djava.net.preferIPv4Stack=true",
    *(f"--add-exports=java.base/sun.security.{name}=ALL-UNNAMED" for name in _KEY_PACKAGES),
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=error",  # at lower levels Kafka's clients print their settings
]
_FOR_PLANS = ["-Xmx1g", "-XX:TieredStopAtLevel=1"]  # the quickest start, but a job takes twice the CPU
# Twenty times the defaults, at which the optimizing compiler spends its time on code that only a start runs.
_HOT = {"Invocation": 100_000, "MinInvocation": 12_000, "Compile": 300_000, "BackEdge": 800_000}
_ERROR_LINE = re.compile(r"\] ERROR ([\w.$]+) - ")


class FlinkError(TransientError):
    """An exception that Java threw."""


class Jvm:
    """A Java process with Flink on its class path, which py4j drives."""

    def __init__(self, tuning: Sequence[str]) -> None:
        self.installation = found = install()
        path = os.pathsep.join(map(str, [find_jar_path(), *found.own_jars, *found.job_jars]))
        options = [*JAVA_OPTIONS, *_OPTIONS, *tuning, *os.environ.get("CDC_JAVA_OPTIONS", "").split(), "-cp", path]
        command = [str(found.java), *options, "py4j.GatewayServer", "--die-on-broken-pipe", "--enable-auth", "0"]
        pipe = subprocess.PIPE
        # In a process group of its own, so that Ctrl-C leaves it time for a savepoint.
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, process_group=0)
        assert self._process.stdout and self._process.stderr
        port, token = self._process.stdout.readline().strip(), self._process.stdout.readline().strip()
        if not port.isdecimal():
            raise FatalError(f"Java did not start: {port} {self._process.communicate()[1]}", "See CDC_JAVA_OPTIONS.")
        for output in (self._process.stdout, self._process.stderr):
            threading.Thread(target=_log_output, args=[output], daemon=True).start()
        # This client gives each of our threads one of Java's, and the planner keeps things in thread-locals.
        java = JavaParameters(port=int(port), auth_token=token, auto_convert=True)
        self._client = ClientServer(java, PythonParameters(eager_load=False))
        self.java: Any = self._client.jvm.java
        self.sun: Any = self._client.jvm.sun
        self.flink: Any = self._client.jvm.org.apache.flink
        self.own: Any = self._client.jvm.cdc  # the classes in java/
        self.array: Any = self._client.new_array
        self.users = 0
        with java_errors():
            self.own.Exit.killAfter(KILL_SECONDS)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        assert self._process.stdin
        self._client.close()
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        self.kill()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


_lock = threading.Lock()
_current: Jvm | None = None
_for_jobs: list[str] | None = None


@contextmanager
def running_jvm() -> Iterator[Jvm]:
    global _current
    with _lock:
        if _current is None or not _current.alive:
            _current = Jvm(_for_jobs or _FOR_PLANS)
        jvm = _current
        jvm.users += 1
    try:
        with java_errors():
            yield jvm
    finally:
        with _lock:
            jvm.users -= 1
        if _for_jobs and jvm.alive:
            later = threading.Timer(LINGER_SECONDS, _close_if_unused, [jvm])
            later.daemon = True
            later.start()
        else:
            _close_if_unused(jvm)


@contextmanager
def tuned_for_jobs(streams: int) -> Iterator[None]:
    """Within this, a JVM has room for that many streams, and outlasts a pause such as that between plan and job."""
    global _for_jobs
    _for_jobs = [f"-Xmx{streams}g", *(f"-XX:Tier4{name}Threshold={count}" for name, count in _HOT.items())]
    try:
        yield
    finally:
        _for_jobs = None
        if _current:
            _close_if_unused(_current)


def _close_if_unused(jvm: Jvm) -> None:
    with _lock:
        if not jvm.users:
            jvm.close()


@contextmanager
def java_errors() -> Iterator[None]:
    try:
        try:
            yield
        except Py4JJavaError as error:
            raise FlinkError(_message(error.java_exception)) from None
    except (Py4JError, ConnectionError) as error:
        raise TransientError(f"Flink's JVM does not answer: {str(error).splitlines()[0]}") from None


def _message(exception: Any) -> str:
    """Returns the innermost message, unless an outer one points into the SQL. Others may list a table's options."""
    messages: list[str] = []
    while exception is not None:
        messages.append(exception.getMessage() or exception.toString())
        exception = exception.getCause()
    return next((each for each in reversed(messages) if "line " in each and ", column " in each), messages[-1])


def _log_output(output: IO[str]) -> None:
    """Logs only which class reported each error, since the text may quote a row."""
    with output:
        for line in output:
            if line.startswith("Terminating due to java.lang.OutOfMemoryError"):
                log.warning("Flink ran out of memory", remedy="Raise -Xmx in CDC_JAVA_OPTIONS.")
            elif error := _ERROR_LINE.search(line):
                log.warning("Flink reports an error", where=error[1])


class FlinkInstallation(NamedTuple):
    """Where Java and Flink's jars are."""

    java: Path
    own_jars: list[Path]  # what any Flink has
    job_jars: list[Path]  # what a job must bring to a cluster


def install() -> FlinkInstallation:
    """Finds Flink and a JDK in the cache, fetches them on first use, and compiles our Java."""
    try:
        from cdc import packages  # slow to import, and only a process that runs Flink needs it
    except ModuleNotFoundError as error:
        remedy = "Install Headrace with its `local` extra: pip install '.[local]' in a clone."
        raise FatalError(f"Fetching Flink needs the package {error.name}.", remedy) from None
    jdk, flink = packages.java_home() / "bin", packages.flink()

    def build(target: Path) -> None:
        options = ["--release", "11", "-proc:none", "-nowarn", "-cp", f"{flink}/lib/*", "-d", str(target)]
        subprocess.run([jdk / "javac", *options, *_SOURCES], check=True)
        subprocess.run([jdk / "jar", "--create", "--file=functions.jar", "cdc"], cwd=target, check=True)

    digest = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:12]
    functions = packages.installed(f"flink-{packages.FLINK}-functions-{digest}", build) / "functions.jar"
    return FlinkInstallation(jdk / "java", sorted(flink.glob("lib/*.jar")), [flink / "kafka.jar", functions])
