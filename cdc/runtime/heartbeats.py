"""How each loop shows the supervisor that it is running. A loop that hangs stops beating."""

import os
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct

from cdc.errors import CdcError

LoopState = Literal["starting", "working", "standby", "waiting", "retrying", "stopped"]
Phase = Literal["opening", "running", "closing"]

HEARTBEAT_SECONDS = 1
QUIET_SECONDS = 15  # a longer silence is no longer normal
RECOVERY_SECONDS = 3  # a worker's other steps succeed between two refused writes, so one success is no recovery


class LoopBeat(Struct, frozen=True):
    """What one reader's or view's loop last reported."""

    loop: str
    state: LoopState
    phase: Phase
    at: float  # on the monotonic clock, which a machine's processes share
    retries: int
    problem: str | None


class ProcessHeartbeat(Struct, frozen=True):
    """What a child sends to the supervisor each second."""

    at: float  # when it was sent, so that one that waited in the pipe does not pass for new
    beats: list[LoopBeat]


class LoopHeartbeat:
    """The state of one loop, which the loop's own thread writes and any thread may read."""

    def __init__(self, loop: str = "") -> None:
        self._loop = loop
        self._state: LoopState = "starting"
        self._phase: Phase = "running"
        self._at = time.monotonic()
        self._retries = 0
        self._problem: str | None = None
        self._recovering_since: float | None = None

    def enter(self, phase: Phase) -> None:
        self._at, self._phase = time.monotonic(), phase

    def succeeded(self, state: LoopState = "working") -> None:
        self.enter("running")
        if self._problem:
            self._recovering_since = self._recovering_since or self._at
            if self._at - self._recovering_since < RECOVERY_SECONDS:
                return
        self._state, self._problem = state, None

    def failed(self, state: LoopState, error: CdcError) -> None:
        self.enter("running")
        self._state, self._problem, self._recovering_since = state, str(error), None
        self._retries += state == "retrying"

    def beat(self) -> LoopBeat:
        return LoopBeat(self._loop, self._state, self._phase, self._at, self._retries, self._problem)


def send_heartbeats(descriptor: int, loops: Collection[LoopHeartbeat]) -> None:
    def send() -> None:
        with suppress(BrokenPipeError), open(descriptor, "wb") as pipe:
            while True:
                heartbeat = ProcessHeartbeat(time.monotonic(), [each.beat() for each in loops])
                pipe.write(msgspec.json.encode(heartbeat) + b"\n")
                pipe.flush()
                time.sleep(HEARTBEAT_SECONDS)

    os.set_inheritable(descriptor, False)
    threading.Thread(target=send, daemon=True).start()


class HeartbeatReceiver:
    """The supervisor's end of a child's heartbeat pipe."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.pipe = open(descriptor, "rb", buffering=0)  # noqa: SIM115  (the supervisor closes it)
        self._partial_line = b""
        self._newest = b""

    def receive(self) -> None:
        if data := self.pipe.readall():
            *lines, self._partial_line = (self._partial_line + data).split(b"\n")
            self._newest = lines[-1] if lines else self._newest

    def newest(self) -> ProcessHeartbeat | None:
        return msgspec.json.decode(self._newest, type=ProcessHeartbeat) if self._newest else None
