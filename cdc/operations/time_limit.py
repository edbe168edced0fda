"""Bounds work that may never return, such as a user's transform or a request to a silent server."""

import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from types import FrameType
from typing import TypeVar

from cdc.silence import Silence, longest_silence
from cdc.worker import transform

T = TypeVar("T")

KeepWaiting = Callable[[], bool]

_SILENT_SECONDS = 2
_LOOK_SECONDS = 0.1


class Overdue(Exception):
    """The work was abandoned in a daemon thread, since nothing can end a thread. It says where that was."""

    def __init__(self, frame: FrameType | None, silence: Silence | None) -> None:
        self.silence = silence
        stack = list(traceback.walk_stack(frame)) if frame else []
        self.modules = [str(each.f_globals.get("__name__")) for each, _ in stack]  # the innermost first
        self.in_transform = transform.__name__ in self.modules


def run_until(expires: float, work: Callable[[KeepWaiting], T], grace: float = 0) -> T:
    """Raises `Overdue` at that time on the monotonic clock, or `grace` seconds later unless a server is seen silent.

    `work` is given a function that lifts the limit. That returns False if the work has been abandoned already.
    """
    outcome: Future[T] = Future()
    lifted: Future[None] = Future()

    def run() -> None:
        try:
            outcome.set_result(work(lifted.set_running_or_notify_cancel))
        except BaseException as error:  # noqa: BLE001 - the caller raises it
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    seconds = min(expires - time.monotonic(), threading.TIMEOUT_MAX)
    while wait([outcome], max(0, seconds)).not_done:
        silence, seconds = longest_silence(thread.ident), _LOOK_SECONDS
        if time.monotonic() >= expires + grace or (silence and silence.seconds >= _SILENT_SECONDS):
            if lifted.cancel():
                raise Overdue(sys._current_frames().get(thread.ident or 0), silence)
            break
    return outcome.result()
