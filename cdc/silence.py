"""Knows which servers this process is waiting for, so that the report of a hung loop can name the silent one."""

import threading
import time
from typing import NamedTuple

_awaited: dict["ServerWait", tuple[int, float]] = {}  # each with its thread, and when it began


class ServerWait:
    """Encloses a request, as in `with ServerWait("Redis at cache:6379"):`. The name is shown, so it holds no secret."""

    __slots__ = ("server",)

    def __init__(self, server: str) -> None:
        self.server = server

    def __enter__(self) -> None:
        _awaited[self] = threading.get_ident(), time.monotonic()

    def __exit__(self, *_: object) -> None:
        del _awaited[self]


class Silence(NamedTuple):
    """A request that has had no answer yet."""

    server: str
    seconds: float

    def __str__(self) -> str:
        return f"{self.server} has not answered for {self.seconds:.0f} s."


def longest_silence(thread: int | None = None) -> Silence | None:
    """The oldest unanswered request of that thread, or of the whole process."""
    now, awaited = time.monotonic(), _awaited.copy().items()
    found = (Silence(wait.server, now - began) for wait, (owner, began) in awaited if thread in (None, owner))
    return max(found, key=lambda each: each.seconds, default=None)
