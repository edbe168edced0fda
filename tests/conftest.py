"""Every test gets real servers: one shared set, or servers of its own if it stops or reconfigures them."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from cdc.dev.packages import POSTGRES_MAJOR
from cdc.dev.servers import Postgres
from cdc.dev.stack import Stack

pytest.register_assert_rewrite("tests.support")

from tests.support.rig import Rig  # noqa: E402

SERVERS = "CDC_TEST_SERVERS"  # the folder of a `cdc dev up`, to use instead of temporary servers
MAJOR = int(os.environ.get("CDC_TEST_POSTGRES", POSTGRES_MAJOR))

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_configure(config):
    if SERVERS not in os.environ:  # parallel workers inherit it
        directory = os.environ[SERVERS] = tempfile.mkdtemp(prefix="headrace-test-")
        stack = Stack(Path(directory))
        for step in (lambda: shutil.rmtree(directory), stack.delete_data, stack.down):  # they run in reverse
            config.add_cleanup(step)


@pytest.fixture(scope="session")
def stack():
    stack = Stack(Path(os.environ[SERVERS]), MAJOR)
    with FileLock(stack.directory / "tests.lock"):
        stack.up()
    return stack


@pytest.fixture
def own_server():
    """`own_server(Redis)` starts a server for this test alone. `start=False` only names it."""
    directory = Path(tempfile.mkdtemp(prefix="headrace-own-"))
    directory.chmod(0o755)
    servers = []

    def make(kind, start=True, **options):
        options = {"major": MAJOR, **options} if kind is Postgres else options
        servers.append(kind(directory / f"{kind.name}{len(servers)}", **options))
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

    def make(*servers):
        addresses = stack.addresses() | {server.variable: server.address for server in servers}
        rigs.append(Rig(addresses, tmp_path, private={server.variable for server in servers}))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()


@pytest.fixture
def rig(make_rig):
    return make_rig()
