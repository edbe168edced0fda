"""Starts Python modules by forking a process that has done their imports, which cost more than most commands do.

Each is a real process, with its own arguments, environment, descriptors and signals. A forked `cdc run` starts its
children in the same way. The tests of the supervisor and of the manual start theirs as users do.
"""

import atexit
import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from cdc.config import plugins

ROOT = Path(__file__).parents[2]
PRELOADED = (
    "cdc.cli",
    "cdc_flink.stream",
    "cdc.operations.child",
    "cdc.web.monitor",
    "cdc.web.server",
    "cdc.web.wait",
    "cdc_elasticsearch",
    "cdc_postgres",
    "cdc_redis",
    "elasticsearch",
    "tests.support.forked",
)
_MAX_REQUEST_BYTES = 200_000
_server = None  # within a forked process, our end of the server that made it


class Forked:
    """As much of `subprocess.Popen` as the tests and the supervisor use, for a command `python -m MODULE ...`."""

    def __init__(self, args, env=None, stdin=None, stdout=None, stderr=None, pass_fds=(), **grouping):
        assert grouping.keys() <= {"start_new_session", "process_group"}
        self.args, self.stdin, self.returncode = args, None, None
        self._waiting = threading.Lock()
        self._link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, ExitStack() as opened:
            if stdin == subprocess.PIPE:
                reading, writing = os.pipe()
                stdin, self.stdin = opened.enter_context(os.fdopen(reading, "rb")), os.fdopen(writing, "wb")
            elif stdin == subprocess.DEVNULL:
                stdin = opened.enter_context(open(os.devnull, "rb"))  # noqa: PTH123
            given = {number: number if each is None else each for number, each in enumerate((stdin, stdout, stderr))}
            given |= {number: number for number in pass_fds}
            request = {
                "argv": [str(each) for each in args[args.index("-m") + 1 :]],
                "environment": dict(os.environ if env is None else env),
                "folder": str(Path.cwd()),
                "numbers": list(given),
                "own_group": bool(grouping),
            }
            descriptors = [each if isinstance(each, int) else each.fileno() for each in (theirs, *given.values())]
            socket.send_fds(_server or _start_server()[0], [json.dumps(request).encode()], descriptors)
        self.pid = int(self._link.recv(32))

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None and not select.select([self._link], [], [], timeout)[0]:
            raise subprocess.TimeoutExpired(self.args, timeout)
        with self._waiting:
            if self.returncode is None:
                self.returncode = int(self._link.recv(32))
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __del__(self):
        self._link.close()


def run_forked(args, environment, timeout):
    """As `subprocess.run` with no input, and its output captured as text."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        process = Forked(args, environment, subprocess.DEVNULL, out, errors)
        try:
            process.wait(timeout)
        finally:
            process.kill()
        out.seek(0), errors.seek(0)
        return subprocess.CompletedProcess(args, process.returncode, out.read(), errors.read())


@cache
def _start_server():
    """It ends when we do, which closes its standard input."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    ends = (ours.fileno(), theirs.fileno())
    command = [sys.executable, "-c", f"from {__name__} import serve; serve{ends}"]
    with theirs:
        return ours, subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, pass_fds=ends)


def serve(clients_end, own_end):
    global _server
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    for section in ("connectors", "sinks"):
        plugins.installed(section)
    gc.freeze()  # or each fork would copy every page as it looks for cycles
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    _server = socket.socket(fileno=_above_any_passed(clients_end))
    with socket.socket(fileno=own_end) as requests:
        while sys.stdin not in select.select([sys.stdin, requests], [], [])[0]:
            request, descriptors, *_ = socket.recv_fds(requests, _MAX_REQUEST_BYTES, 16)
            if not os.fork():
                requests.close()
                return _start(json.loads(request), *descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
    return None


def _start(request, link, *descriptors):
    """Forks again, since only a parent can wait for a status. It sends the process's id, and then that status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (pid := os.fork()):
        if request["own_group"]:
            os.setsid()
        os.write(link, b"%d" % os.getpid())  # only now can its group take a signal
        os.close(link)
        _run(request, descriptors)
        return
    for descriptor in descriptors:
        os.close(descriptor)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(BrokenPipeError):
        os.write(link, b"%d" % status)
    os._exit(0)


def _run(request, descriptors):
    for number, descriptor in zip(request["numbers"], list(map(_above_any_passed, descriptors)), strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdin, sys.stdout = (open(number, mode, closefd=False) for number, mode in enumerate("rw"))  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    subprocess.Popen = _PopenOrForked
    sys.argv = request["argv"]
    sys.modules.pop(sys.argv[0], None)  # runpy warns of a module that it finds imported
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        if isinstance(ending.code, int):
            atexit.register(_exit_at_once, ending.code)
        raise


def _exit_at_once(status):
    """Once its threads have ended. Freeing every module would copy most pages, and cost as much as a command."""
    atexit.unregister(_exit_at_once)
    atexit._run_exitfuncs()
    sys.stdout.flush(), sys.stderr.flush()
    os._exit(status)


def _above_any_passed(descriptor):
    """Moves it out of the way of those that must keep their numbers."""
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 512)
    os.close(descriptor)
    return moved


class _PopenOrForked(subprocess.Popen):
    def __new__(cls, args, *more, **options):
        return Forked(args, **options) if args[:3] == [sys.executable, "-P", "-m"] else super().__new__(cls)
