"""Every test gets real servers: one shared set, or servers of its own if it stops or reconfigures them."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import psycopg
import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from cdc.dev.servers import Elasticsearch, Postgres, Redis, SearchServer
from cdc.dev.stack import Stack
from cdc.operations import wait
from cdc.packages import POSTGRES_MAJOR
from cdc_flink.jvm import running_jvm

pytest.register_assert_rewrite("tests.support")

from tests.support.rig import OfflineRig, Rig  # noqa: E402

SERVERS = "CDC_TEST_SERVERS"  # the folder of a `cdc dev up`, to use instead of temporary servers
SEARCH = os.environ.get("CDC_TEST_SEARCH", "elasticsearch")  # or opensearch, for every rig
MAJOR = int(os.environ.get("CDC_TEST_POSTGRES", POSTGRES_MAJOR))
SHARED_MEMORY = Path("/dev/shm")
Elasticsearch.version = os.environ.get("CDC_TEST_ELASTICSEARCH", Elasticsearch.version)
Redis.valkey = os.environ.get("CDC_TEST_CACHE") == "valkey"
wait.POLL_SECONDS *= 2  # each look takes the processor from the work that it waits for
os.environ.setdefault("CDC_JAVA_OPTIONS", "-XX:TieredStopAtLevel=1")  # no test's job runs long enough to gain by more

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def _in_memory():
    """A folder for servers' data where there is room, since they sync each new topic and index to the disk."""
    found = os.statvfs(SHARED_MEMORY) if SHARED_MEMORY.is_dir() else None
    usable = found and found.f_bavail * found.f_frsize > 8 << 30 and not found.f_flag & os.ST_NOEXEC
    return SHARED_MEMORY if usable else None


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        # Linux shares the processor out by session, and each server has its own. In one session, all the workers
        # and their JVMs together would get no more than one server.
        os.setsid()
    if SERVERS not in os.environ:  # parallel workers inherit it
        directory = os.environ[SERVERS] = tempfile.mkdtemp(prefix="headrace-test-", dir=_in_memory())
        Path(directory).chmod(0o755)  # or under root the data would go elsewhere, where the servers' user can reach it
        stack = Stack(Path(directory))
        for step in (lambda: shutil.rmtree(directory), stack.delete_data, stack.down):  # they run in reverse
            config.add_cleanup(step)


def pytest_keyboard_interrupt():
    """The terminal's Ctrl-C does not reach the workers' sessions."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        for worker in psutil.Process().children():
            worker.send_signal(signal.SIGINT)


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """One worker goes first, so that the others find every module compiled."""
    gc.disable()  # all that is imported stays
    with ExitStack() as first:
        if worker := getattr(session.config, "workerinput", None):
            collected = Path(session.config.option.basetemp).parent / f"collected-{worker['testrunuid']}"
            first.enter_context(FileLock(f"{collected}.lock"))
            if collected.exists() or sys.dont_write_bytecode:
                first.close()
            collected.touch()
        try:
            return (yield)
        finally:
            gc.freeze()  # or each pass would go through all the tests, with the pipeline's threads stopped
            gc.set_threshold(20_000)  # as in `cdc run`
            gc.enable()


@pytest.hookimpl(tryfirst=True)  # before `-m` selects, and before xdist reads the groups
def pytest_collection_modifyitems(items):
    for item in items:
        if not {"stack", "own_server", "jvm", "browser"}.isdisjoint(item.fixturenames):
            item.add_marker("servers")
        if not item.get_closest_marker("xdist_group"):  # a file's tests share its fixtures, so one worker runs them
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}/{item.path.stem}"))
    early = {item.path for item in items if item.get_closest_marker("early")}
    items.sort(key=lambda item: item.path not in early)


@pytest.fixture(scope="session")
def stack():
    stack = Stack(Path(os.environ[SERVERS]), MAJOR)
    with FileLock(stack.directory / "tests.lock"):
        stack.up()
        _make_cheap(stack.postgres)
    return stack


def _make_cheap(postgres):
    """No test cuts the power, and they log in thousands of times."""
    with psycopg.connect(postgres.address, autocommit=True) as admin:
        for setting in ("fsync", "full_page_writes"):
            admin.execute(f"ALTER SYSTEM SET {setting} = off")
        admin.execute("SELECT pg_reload_conf()")
        if postgres.major >= 16:
            admin.execute(f"SET scram_iterations = 1; ALTER ROLE postgres PASSWORD '{admin.info.password}'")


@pytest.fixture(scope="session")
def jvm():
    """Streams that run in the tests' own process share it."""
    with running_jvm() as running:
        yield running


def shared_search_server(stack, search_type):
    """OpenSearch is started for the first test that needs it, and stops with the stack."""
    server = {"elasticsearch": stack.elasticsearch, "opensearch": stack.opensearch}[search_type]
    if server.name == "opensearch":
        with FileLock(stack.directory / "opensearch.lock"):
            server.start()
    return server


def _copy_new_cluster(postgres):
    """In place of initdb. So the tests' own servers have one system id, which is not the shared server's."""
    new = Postgres(postgres.directory.with_name("initdb"), postgres.major)
    kept = Path(os.environ[SERVERS]) / f"initdb-{postgres.major}"
    with FileLock(f"{kept}.lock"):
        if not kept.exists():
            new.make_directory(new.directory)
            new.prepare()
            (new.directory / "client.port").unlink()
            subprocess.run(["mv", new.directory, kept], check=True)
    subprocess.run(["cp", "-a", kept, postgres.directory], check=True)


@pytest.fixture
def own_server():
    """`own_server(Redis)` starts a server for this test alone. `start=False` only names it."""
    directory = Path(tempfile.mkdtemp(prefix="headrace-own-", dir=_in_memory()))
    directory.chmod(0o755)
    servers = []

    def make(kind, start=True, **options):
        options = {"major": MAJOR, **options} if kind is Postgres else options
        servers.append(kind(directory / f"{kind.name}{len(servers)}", **options))
        if start and kind is Postgres:
            _copy_new_cluster(servers[-1])
        if start:
            servers[-1].start()
        return servers[-1]

    yield make
    for server in servers:
        server.stop(9)
    shutil.rmtree(directory)


@pytest.fixture
def make_rig(stack, own_server, tmp_path):
    """`make_rig(server, ...)` is a rig that uses these servers in place of the shared ones."""
    rigs = []

    def make(*servers, search=SEARCH):
        own = {"ELASTICSEARCH_URL" if isinstance(each, SearchServer) else each.variable: each for each in servers}
        chosen = {"ELASTICSEARCH_URL": own.get("ELASTICSEARCH_URL") or shared_search_server(stack, search)} | own
        addresses = stack.addresses() | {variable: server.address for variable, server in chosen.items()}
        rigs.append(Rig(addresses, tmp_path, private=set(own), search_type=chosen["ELASTICSEARCH_URL"].name))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()
    gc.collect()  # Kafka's clients are in cycles, and their threads run until they are freed


@pytest.fixture
def rig(make_rig):
    return make_rig()


@pytest.fixture
def offline_rig(tmp_path):
    """For tests that only load a file, or ask the code something. Nothing listens at its addresses."""
    return OfflineRig(tmp_path)


@pytest.fixture(params=["elasticsearch", "opensearch"])
def search_rig(make_rig, request):
    return make_rig(search=request.param)
