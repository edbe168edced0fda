"""One `cdc run`, as it might be on a machine of its own."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from cdc.dev.servers import LOOPBACK
from chaos.network import Link

READER, STREAMS, VERIFIER, SINKS = "store", "_streams", "_verify", ("search", "cache")


def command(file: Path, *arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", "cdc", *arguments, "-c", str(file)]


class Instance:
    def __init__(
        self, name: str, directory: Path, file: Path, environment: Mapping[str, str], links: Mapping[str, Link]
    ) -> None:
        self.name = name
        self.file = file  # for the next start, as are the options
        self.options: tuple[str, ...] = ()
        self.links = links
        self.log = directory / f"{name}.log"
        self.supervisor: psutil.Popen | None = None
        self._environment = {**os.environ, **environment, "CDC_LISTEN": f"{LOOPBACK}:0", "PYTHONFAULTHANDLER": "1"}
        self._read_bytes = 0

    @property
    def running(self) -> bool:
        return self.supervisor is not None and self.supervisor.poll() is None

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.supervisor = psutil.Popen(
                command(self.file, "run", *self.options), env=self._environment, stdin=subprocess.DEVNULL, stderr=log
            )

    def child(self, component: str) -> psutil.Process | None:
        with suppress(psutil.NoSuchProcess):
            for process in self.supervisor.children() if self.supervisor else ():
                if process.cmdline()[-1:] == [component]:
                    return process
        return None

    def status_page(self) -> str:
        *_, last = (line for line in self.log.read_text().splitlines() if "Serving the status page" in line)
        return str(json.loads(last)["url"])

    def stop(self, how: signal.Signals = signal.SIGKILL) -> None:
        if not (self.supervisor and self.running):
            return
        children = self.supervisor.children()
        self.supervisor.send_signal(how)
        self.supervisor.wait()
        for child in children:  # a frozen one would not notice
            with suppress(psutil.NoSuchProcess):
                child.kill()

    def logged_since(self, offset: int) -> bytes:
        with self.log.open("rb") as log:
            log.seek(offset)
            return log.read()

    def new_crashes(self) -> list[str]:
        """What its processes died of since the last call, other than the signals that faults send."""
        text, newline, _ = self.logged_since(self._read_bytes).rpartition(b"\n")
        self._read_bytes += len(text + newline)
        crashes = []
        for line in text.splitlines():
            with suppress(ValueError):
                entry = json.loads(line)
                # A reason that is no signal of ours: an exception, a fatal error, or a fault in native code.
                has_died = entry.get("status", 0) not in (0, 1, -signal.SIGKILL, -signal.SIGTERM)
                if has_died or entry["event"] in ("Crashed", "A thread crashed"):
                    crashes.append(f"{self.name} logged {line.decode()[-1500:]}")
        return crashes
