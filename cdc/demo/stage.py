"""What the demo needs around it: servers, a database of its own, and the pipeline as a process."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import psycopg
from psycopg.conninfo import make_conninfo

from cdc.dev.stack import Stack
from cdc.errors import FatalError

PIPELINE_FILE = Path(__file__).with_name("pipeline.yaml")


@contextmanager
def stage(directory: Path | None) -> Iterator[dict[str, str]]:
    """Gives the environment that the pipeline file needs. Whatever it starts or makes is gone afterwards."""
    with ExitStack() as undo:
        stack = Stack(directory or Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="headrace-demo-"))))
        if directory is None:
            undo.callback(stack.delete_data)
        if not any(server.process() for server in stack.servers):
            undo.callback(stack.down)
        stack.up()
        name = f"demo{secrets.token_hex(3)}"
        admin = undo.enter_context(psycopg.connect(stack.postgres.address, autocommit=True))
        admin.execute(f"CREATE DATABASE {name}".encode())
        undo.callback(admin.execute, f"DROP DATABASE {name} WITH (FORCE)".encode())
        yield {
            **stack.addresses(),
            "DATABASE_URL": make_conninfo(stack.postgres.address, dbname=name),
            "DEMO_NAME": name,
        }


class RunningPipeline:
    def __init__(self, addresses: Mapping[str, str]) -> None:
        self._environment = {**os.environ, **addresses}
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115  (closed by `destroy`)
        self._supervisor: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self._supervisor = subprocess.Popen(_cdc("run"), env=self._environment, stdout=self._log, stderr=self._log)

    def page_address(self) -> str | None:
        """Of the status page, as the newest `cdc run` logged it."""
        log = os.pread(self._log.fileno(), 1 << 24, 0)  # without moving the place at which the pipeline writes
        addresses = [json.loads(line)["url"] for line in log.splitlines() if b'"Serving the status page"' in line]
        return addresses[-1] if addresses else None

    def wait(self) -> None:
        self._command("wait", "--timeout", "120")

    def kill(self) -> int:
        """SIGKILL to every process of the pipeline. Returns how many there were."""
        assert self._supervisor
        supervisor = psutil.Process(self._supervisor.pid)
        supervisor.suspend()  # so that it restarts none
        processes = [*supervisor.children(), supervisor]
        for process in processes:
            process.kill()
        self._supervisor.wait()
        return len(processes)

    def destroy(self) -> None:
        with self._log:
            if self._supervisor:
                self._supervisor.terminate()
                self._supervisor.wait()
            self._command("destroy", "--yes", "--topics", "--views")

    def _command(self, *arguments: str) -> None:
        done = subprocess.run(_cdc(*arguments), env=self._environment, capture_output=True, text=True)
        if done.returncode:
            self._log.seek(0)
            raise FatalError(f"`cdc {arguments[0]}` failed: {done.stderr}", f"The pipeline's log:\n{self._log.read()}")


def _cdc(*arguments: str) -> list[str]:
    return [sys.executable, "-m", "cdc", *arguments, "-c", str(PIPELINE_FILE)]
