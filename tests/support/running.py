"""A pipeline under test: as real processes, or as threads where no signal is needed."""

import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil

from cdc.operations.deployment import Deployment
from cdc.reader.loop import run_reader
from cdc.reader.ownership import accept_present_sources
from cdc.worker.loop import run_sink
from tests.support.fork_server import Forked
from tests.support.waiting import eventually

CDC = (sys.executable, "-m", "cdc")


class Processes:
    """`cdc run`, with its log in a file. It is forked, unless `program` says how to start it."""

    def __init__(self, arguments, environment, log_path, program=None):
        self.log_path = log_path
        self._children = {}  # those that a test has asked for, and may have stopped
        with log_path.open("w") as log:
            start, command = subprocess.Popen if program else Forked, [*(program or CDC), "run", *arguments]
            self.supervisor = start(command, env=environment, stderr=log, start_new_session=True)

    @property
    def log(self):
        return self.log_path.read_text()

    def entries(self):
        return [json.loads(line) for line in self.log.splitlines(keepends=True) if line[0] == "{" and line[-1] == "\n"]

    def child(self, name):
        """The process of a connector or sink, once it runs."""

        def find():
            assert self.supervisor.poll() is None, self.log
            pids = [e["pid"] for e in self.entries() if e["event"] == "Started" and e["component"] == name]
            try:
                return pids and (process := psutil.Process(pids[-1])).status() != psutil.STATUS_ZOMBIE and process
            except psutil.NoSuchProcess:
                return None

        self._children[name] = eventually(find)
        return self._children[name]

    def kill(self, name):
        """SIGKILL a child. The supervisor will restart it."""
        process = self.child(name)
        process.kill()
        eventually(lambda: not process.is_running())

    def stop(self, how=signal.SIGTERM):
        self.supervisor.send_signal(how)
        return self.supervisor.wait(60)

    def close(self):
        if self.supervisor.poll() is None:
            for child in self._children.values():
                with suppress(psutil.NoSuchProcess):
                    child.resume()
            self.stop()
        print(self.log, file=sys.stderr)


class Threads:
    def __init__(self, pipeline, only=(), accept_new_source=False):
        accepted = accept_present_sources(pipeline, only) if accept_new_source else {}
        self.deployment, self._deployed = Deployment(pipeline, only), ExitStack()
        self._deployed.enter_context(self.deployment.running())
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(len(pipeline.connectors) + len(pipeline.sinks))
        self._running = [
            self._pool.submit(run_reader, pipeline.kafka, connector, self._stop, accepted.get(name))
            for name, connector in pipeline.connectors.items()
            if not only or name in only
        ]
        sinks = [name for name in pipeline.sinks if not only or name in only]
        self._running += [self._pool.submit(run_sink, pipeline, name, self._stop) for name in sinks]

    def failure(self):
        """Waits for one of them to end with an error, and returns it."""
        [ended, *_] = eventually(lambda: [each for each in self._running if each.done()])
        self._running.remove(ended)
        return ended.exception()

    def stop(self):
        """Raises what any of them raised."""
        self._stop.set()
        self._pool.shutdown()
        self._deployed.close()
        while self._running:
            self._running.pop().result()

    close = stop
