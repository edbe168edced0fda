"""How long verify waits. It runs from cron, so it goes on only while the pipeline moves."""

import time
from collections.abc import Callable
from copy import copy
from typing import Self

from cdc.connector import Connector
from cdc.errors import FatalError, TransientError
from cdc.interval import Interval
from cdc.monitor.wait import Deadline, Pending

GRACE_SECONDS = 8  # for a reader that is starting
STALL_SECONDS = 60


class Stalled(FatalError):
    """The pipeline does not move, so a difference cannot be told from lag."""


class Patience(Deadline):
    """With a time-out, a pipeline that runs is waited for until then, whether it moves or not."""

    def __init__(self, connector: Connector, timeout: float | None) -> None:
        super().__init__(None)
        self._connector = connector
        self._expires = None if timeout is None else time.monotonic() + timeout
        self._progress: object = None
        self._moved = 0.0
        self._look = Interval(1)

    def with_reader(self, connector: Connector) -> Self:
        """For a wait on this connector's reader, within the same time-out."""
        other = copy(self)
        other._connector = connector
        return other

    def note(self, progress: object) -> None:
        """Any value that changes while the awaited work goes on."""
        if progress != self._progress:
            self._progress, self._moved = progress, time.monotonic()

    def require_time(self, doing: str = "The comparison is unfinished.") -> None:
        if self._expires is not None and time.monotonic() >= self._expires:
            raise FatalError(f"Gave up at the time-out. {doing}", "Allow more with --timeout, or leave it out.")

    def until(self, attempt: Callable[[], None]) -> None:
        def watched() -> None:
            try:
                attempt()
            except (Pending, TransientError) as obstacle:
                self.require_time(str(obstacle))
                self._require_movement(obstacle)
                raise

        self._moved = time.monotonic()
        super().until(watched)

    def _require_movement(self, obstacle: Exception) -> None:
        still = time.monotonic() - self._moved
        if still >= STALL_SECONDS and self._expires is None:
            raise Stalled(
                f"The pipeline has made no progress for {STALL_SECONDS:g} s. {obstacle}",
                "`cdc status` and the log of `cdc run` say why. --timeout waits for longer.",
            )
        if still >= GRACE_SECONDS and self._look.due() and not self._connector.status().reading:
            raise Stalled(f"The pipeline is not running: {self._connector.name} has no reader.", "Start `cdc run`.")
