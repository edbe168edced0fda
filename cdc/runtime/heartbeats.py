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

# JOINED: How a reader's or a view's loop shows that it is turning. A loop that hangs shows that by its silence.

LoopState = Literal["starting", "working", "standby", "waiting", "retrying", "stopped"]
Phase = Literal["opening", "turning", "closing"]

# Between two refused writes, a worker's other steps go well. So one good step is no recovery.
RECOVERY_SECONDS = 3


class LoopBeat(Struct, frozen=True):
    loop: str
    state: LoopState
    phase: Phase
    at: float  # on the monotonic clock, which a machine's processes share
    retries: int
    problem: str | None


class LoopHeartbeat:
    """Written by the loop's own thread, and read by any."""

    def __init__(self, loop: str = "") -> None:
        self._loop = loop
        self._state: LoopState = "starting"
        self._phase: Phase = "turning"
        self._at = time.monotonic()
        self._retries = 0
        self._problem: str | None = None
        self._well_since: float | None = None

    def enter(self, phase: Phase) -> None:
        self._at, self._phase = time.monotonic(), phase

    def went_well(self, state: LoopState = "working") -> None:
        self.enter("turning")
        if self._problem:
            self._well_since = self._well_since or self._at
            if self._at - self._well_since < RECOVERY_SECONDS:
                return
        self._state, self._problem = state, None

    def failed(self, state: LoopState, error: CdcError) -> None:
        self.enter("turning")
        self._state, self._problem, self._well_since = state, str(error), None
        self._retries += state == "retrying"

    def beat(self) -> LoopBeat:
        return LoopBeat(self._loop, self._state, self._phase, self._at, self._retries, self._problem)


# JOINED: A child's line to its supervisor: each second, the last beat of each of its loops.

HEARTBEAT_SECONDS = 1


class ProcessHeartbeat(Struct, frozen=True):
    at: float  # when it was sent, so that one that lay in the pipe is not taken for new
    beats: list[LoopBeat]


def send_heartbeats(descriptor: int, pulses: Collection[LoopHeartbeat]) -> None:
    def send() -> None:
        with suppress(BrokenPipeError), open(descriptor, "wb") as pipe:
            while True:
                pipe.write(
                    msgspec.json.encode(ProcessHeartbeat(time.monotonic(), [each.beat() for each in pulses])) + b"\n"
                )
                pipe.flush()
                time.sleep(HEARTBEAT_SECONDS)

    os.set_inheritable(descriptor, False)
    threading.Thread(target=send, daemon=True).start()


class HeartbeatReceiver:
    """The supervisor's end. It takes over the descriptor."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self._pipe = open(descriptor, "rb", buffering=0)  # noqa: SIM115  (see `close`)
        self._unfinished = b""
        self._newest: bytes | None = None

    def receive(self) -> None:
        if data := self._pipe.readall():
            *lines, self._unfinished = (self._unfinished + data).split(b"\n")
            self._newest = lines[-1] if lines else self._newest

    def newest(self) -> ProcessHeartbeat | None:
        return msgspec.json.decode(self._newest, type=ProcessHeartbeat) if self._newest else None

    def close(self) -> None:
        self._pipe.close()
