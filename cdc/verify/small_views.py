"""Compares small views a few at once, since each spends most of its time waiting for one answer after another."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from cdc.pipeline import ViewPlan
from cdc.verify.report import Report

THREADS = 4
MAX_ROWS = 10_000
_VIEWS_AHEAD = 2 * THREADS


class SmallViews:
    """Tries the next of these views ahead of their turn. `attempt` gives None for one that must have its turn alone.

    `release` frees what the attempts have kept. It is called before such a turn.
    """

    def __init__(
        self, plans: Sequence[ViewPlan], attempt: Callable[[ViewPlan], Report | None], release: Callable[[], None]
    ) -> None:
        self._waiting = list(plans)
        self._attempt = attempt
        self._release = release
        self._must_release = False
        self._attempts: dict[ViewPlan, Future[Report | None]] = {}
        self._threads = ThreadPoolExecutor(THREADS, "verify")

    def take(self, plan: ViewPlan) -> Report | None:
        """The view's report. If there is none, no attempt is under way until the next call."""
        if plan in self._attempts or plan in self._waiting[:1]:
            while self._waiting and len(self._attempts) < _VIEWS_AHEAD:
                ahead = self._waiting.pop(0)
                self._attempts[ahead] = self._threads.submit(self._attempt, ahead)
                self._must_release = True
            report = self._attempts[plan].result()
            del self._attempts[plan]
            if report:
                return report
        wait(self._attempts.values())
        if self._must_release:
            self._release()
            self._must_release = False
        return None

    def close(self) -> bool:
        """Returns whether all attempts have ended."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        return all(each.done() for each in list(self._attempts.values()))
