"""A child's line to its supervisor: each second, the last beat of each of its loops."""

import os
import threading
import time
from collections.abc import Collection
from contextlib import suppress

import msgspec
from msgspec import Struct

from cdc.pulse import Beat, Pulse

HEARTBEAT_SECONDS = 1


class Heartbeat(Struct, frozen=True):
    at: float  # when it was sent, so that one that lay in the pipe is not taken for new
    beats: list[Beat]


def send_heartbeats(descriptor: int, pulses: Collection[Pulse]) -> None:
    def send() -> None:
        with suppress(BrokenPipeError), open(descriptor, "wb") as pipe:
            while True:
                pipe.write(msgspec.json.encode(Heartbeat(time.monotonic(), [each.beat() for each in pulses])) + b"\n")
                pipe.flush()
                time.sleep(HEARTBEAT_SECONDS)

    os.set_inheritable(descriptor, False)
    threading.Thread(target=send, daemon=True).start()


class Heartbeats:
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

    def newest(self) -> Heartbeat | None:
        return msgspec.json.decode(self._newest, type=Heartbeat) if self._newest else None

    def close(self) -> None:
        self._pipe.close()
