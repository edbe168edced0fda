"""A build's checkpoints and savepoints on disk: `<folder>/<run>/<job id>/chk-<n>` and `<folder>/<run>/savepoint-*`."""

import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from cdc.errors import FatalError
from cdc.streams.tables import TRANSACTION_SECONDS

TRUSTED_MS = (TRANSACTION_SECONDS - 240) * 1000  # less the time that a checkpoint is open, and a start
_SAVEPOINT = 2**31  # it ends its run
_ABANDONED = "abandoned"


@dataclass(frozen=True, order=True)
class RestorePoint:
    rank: tuple[int, int]  # its run, and its number in that
    path: Path
    written_ms: int


class RestorePoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def all(self) -> list[RestorePoint]:
        """Oldest first."""
        found = []
        for run, folder in self._runs().items():
            with suppress(FileNotFoundError):  # Flink removes old ones as we look
                for path in [*folder.glob("*/chk-*"), *folder.glob("savepoint-*")]:
                    number = int(path.name[4:]) if path.name.startswith("chk-") else _SAVEPOINT
                    with suppress(FileNotFoundError):
                        written_ms = int((path / "_metadata").stat().st_mtime * 1000)
                        found.append(RestorePoint((run, number), path, written_ms))
        return sorted(found)

    def choose(self, known_ms: int | None) -> RestorePoint | None:
        """Where to resume. `known_ms` is when we last saw a checkpoint, in case the files have been copied since.

        A checkpoint's results are committed just after it is written, or else on resuming from it. If Kafka has given
        up on them by then, Flink goes on without. So we resume from before any long pause, be it a freeze or an outage.
        """
        points = self.all()
        run = self._last_run_of(points)
        doubtful = _from_first_pause(run)
        crashed = any(each.rank[1] != _SAVEPOINT for each in run)  # a clean stop leaves no checkpoint
        if crashed and time.time() * 1000 - min(run[-1].written_ms, known_ms or run[-1].written_ms) > TRUSTED_MS:
            doubtful = doubtful or run[-1:]
        for each in doubtful:
            (each.path / _ABANDONED).touch()
        if not (usable := self._usable()) and points and points[0].rank[1] > 1:
            raise FatalError("It has no checkpoint left from before a long pause, and needs a rebuild.")
        return usable[-1] if usable else None

    def has_pause(self) -> bool:
        return bool(_from_first_pause(self._last_run_of(self._usable())))

    def last_run(self) -> Path:
        return self._folder / str(max(self._runs(), default=0))

    def next_run(self) -> Path:
        return self._folder / str(max(self._runs(), default=0) + 1)

    def prune(self) -> None:
        """Of the runs that are over, keep those that the next start may need."""
        points, runs = self.all(), self._runs()
        needed = {max(runs, default=0), *(each.rank[0] for each in [*self._usable()[-2:], *points[-1:]])}
        for run in runs.keys() - needed:
            shutil.rmtree(runs[run], ignore_errors=True)

    def _last_run_of(self, points: list[RestorePoint]) -> list[RestorePoint]:
        return [each for each in points if each.rank[0] == points[-1].rank[0]]

    def _usable(self) -> list[RestorePoint]:
        return [each for each in self.all() if not (each.path / _ABANDONED).exists()]

    def _runs(self) -> dict[int, Path]:
        return {int(path.name): path for path in self._folder.glob("[0-9]*") if path.name.isdecimal()}


def _from_first_pause(run: list[RestorePoint]) -> list[RestorePoint]:
    gaps = (later.written_ms - earlier.written_ms for earlier, later in pairwise(run))
    return next((run[index:] for index, gap in enumerate(gaps) if gap > TRUSTED_MS), [])
