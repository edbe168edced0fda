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
from cdc.silence import Silence, longest_silence

LoopState = Literal["starting", "working", "standby", "waiting", "retrying", "stopped"]
Phase = Literal["opening", "running", "closing"]

SEND_SECONDS = 1
QUIET_SECONDS = 15  # a longer silence is no longer normal
RECOVERY_SECONDS = 3  # a worker's other steps succeed between two refused writes, so one success proves nothing


class LoopHeartbeat(Struct):
    """The state of one reader's or view's loop, which the loop's own thread writes and any thread may read."""

    loop: str = ""
    state: LoopState = "starting"
    phase: Phase = "running"
    at: float = msgspec.field(default_factory=time.monotonic)  # a machine's processes share that clock
    retries: int = 0
    problem: str | None = None
    recovering_since: float | None = None
    failed_ms: int = 0  # by the wall clock, since other machines are told of it
    failed_in: Phase = "running"

    def enter(self, phase: Phase) -> None:
        self.at, self.phase = time.monotonic(), phase

    def succeeded(self, state: LoopState = "working") -> None:
        self.enter("running")
        if self.problem:
            self.recovering_since = self.recovering_since or self.at
            if self.at - self.recovering_since < RECOVERY_SECONDS:
                return
        self.state, self.problem = state, None

    def failed(self, state: LoopState, error: CdcError) -> None:
        self.failed_ms, self.failed_in = time.time_ns() // 1_000_000, self.phase
        self.enter("running")
        self.state, self.problem, self.recovering_since = state, str(error), None
        self.retries += state == "retrying"


class ProcessHeartbeat(Struct, frozen=True):
    """What a child sends to the supervisor each second."""

    at: float  # when it was sent, so that one that waited in the pipe is not mistaken for new
    beats: list[LoopHeartbeat]
    silence: Silence | None = None  # the process's oldest request that has had no answer


def send_heartbeats(descriptor: int, loops: Collection[LoopHeartbeat]) -> None:
    def send() -> None:
        with suppress(BrokenPipeError), open(descriptor, "wb") as pipe:
            while True:
                heartbeat = ProcessHeartbeat(time.monotonic(), list(loops), longest_silence())
                pipe.write(msgspec.json.encode(heartbeat) + b"\n")
                pipe.flush()
                time.sleep(SEND_SECONDS)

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
