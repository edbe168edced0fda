"""Paces a refresh by the views of its topic, since a live change waits behind each row that they have yet to apply."""

import threading
import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from typing import NamedTuple

import structlog

from cdc.errors import CdcError
from cdc.kafka import topics
from cdc.kafka.clients import Kafka
from cdc.kafka.groups import GroupOffsets, groups_with_members, lag
from cdc.kafka.topics import Topic
from cdc.retry import Interval
from cdc.topic_names import group_name

log = structlog.get_logger()

DELAY_SECONDS = 0.6  # the time that the slowest view should need for the rows in flight
FIRST_ROWS, LEAST_ROWS, MOST_ROWS = 500, 100, 50_000
MOST_GROWTH = 4
SLOW_VIEW_MARGIN = 1.3  # over the time of the fewest rows, where even those take longer than DELAY_SECONDS
# A view that is behind and has not moved for this long is not waited for. A slow one may take 20 s for a batch.
STOPPED_SECONDS = 25
POLL_SECONDS = 0.03
GROUPS_SECONDS = 2
IDLE_SECONDS = 5

Offsets = dict[int, int]
ViewOffsets = Mapping[str, Sequence[Offsets]]  # by view, those of each generation that is being filled


class _SentRows(NamedTuple):
    """Rows of a refresh that lie before `ends`."""

    ends: Offsets
    rows: int
    in_flight: int  # with the earlier ones that some view had yet to apply
    at: float


class RefreshWindow:
    """How many rows of a refresh may lie between the reader and the slowest view, by how long the last ones took.

    Live changes do not count, so a view that is always behind still lets the refresh advance.
    """

    def __init__(self) -> None:
        self.size = FIRST_ROWS
        self._least_seconds = 0.0  # that the fewest rows took
        self._sent: deque[_SentRows] = deque()
        self._ends: Offsets = {}  # after the last rows, even if those are no longer in flight
        self._moved: dict[str, tuple[Sequence[Offsets], float]] = {}

    @property
    def in_flight(self) -> int:
        return sum(each.rows for each in self._sent)

    @property
    def room(self) -> int:
        """No tiny chunk, and at most half of the window, so that a view applies one half while the other is read."""
        free = self.size - self.in_flight
        return min(free, self.size // 2) if free >= self.size // 4 else 0

    def add(self, rows: int, ends: Offsets, now: float) -> None:
        self._sent.append(_SentRows(ends, rows, self.in_flight + rows, now))
        self._ends = ends

    def advance(self, views: ViewOffsets, now: float) -> None:
        for label, offsets in views.items():
            last, moved_at = self._moved.get(label, (None, now))
            self._moved[label] = offsets, now if offsets != last or _has_passed(offsets, self._ends) else moved_at
        running = [offsets for label, offsets in views.items() if now - self._moved[label][1] < STOPPED_SECONDS]
        while self._sent and all(_has_passed(offsets, self._sent[0].ends) for offsets in running):
            sent = self._sent.popleft()
            self._resize(sent.in_flight, max(now - sent.at, POLL_SECONDS / 10))

    def _resize(self, rows: int, seconds: float) -> None:
        """Where each write is slow whatever its size, a small window would delay the refresh and help nobody."""
        if rows <= LEAST_ROWS or seconds < self._least_seconds / 2:
            self._least_seconds = seconds
        in_time = rows / seconds * max(DELAY_SECONDS, SLOW_VIEW_MARGIN * self._least_seconds)
        self.size = max(LEAST_ROWS, min(int(in_time), MOST_GROWTH * self.size, MOST_ROWS))


def _has_passed(generations: Sequence[Offsets], ends: Offsets) -> bool:
    """One is enough: a generation that is still being filled delays nothing that readers see."""
    return any(not lag(offsets, ends) for offsets in generations)


class RefreshPacer:
    """Keeps a window for each topic that is being refreshed. It follows the views' offsets on a thread."""

    def __init__(self, kafka: Kafka, views: Mapping[str, Collection[str]]) -> None:
        self._kafka = kafka
        self._views = views  # the labels, by topic
        self._windows: dict[Topic, RefreshWindow] = {}
        self._asked_at: dict[Topic, float] = {}  # only of those that have filled their window: a small refresh is free
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._thread = ThreadPoolExecutor(1)
        self._watching: Future[None] | None = None

    def add(self, topic: Topic, rows: int) -> None:
        """Counts rows of a refresh. Call it right after their commit, while the topic still ends with them."""
        if rows and self._views.get(topic.name):
            with suppress(CdcError):  # the next commit meets that failure too
                ends = topics.end_offsets(self._kafka, topic)
                with self._lock:
                    self._windows.setdefault(topic, RefreshWindow()).add(rows, ends, time.monotonic())

    def room(self, topic: Topic) -> int:
        if not self._views.get(topic.name):
            return MOST_ROWS
        with self._lock:
            room = self._windows.setdefault(topic, RefreshWindow()).room
            if not room or topic in self._asked_at:
                self._asked_at[topic] = time.monotonic()
        if self._asked_at and (self._watching is None or self._watching.done()):
            if self._watching:
                self._watching.result()
            self._watching = self._thread.submit(self._watch)
        return room

    def close(self) -> None:
        self._stop.set()
        self._thread.shutdown()

    def _watch(self) -> None:
        with closing(_ViewPositions(self._kafka)) as positions:
            while windows := self._active_windows():
                for topic, window in windows.items():
                    self._look(topic, window, positions)
                if self._stop.wait(POLL_SECONDS):
                    return

    def _active_windows(self) -> dict[Topic, RefreshWindow]:
        with self._lock:
            for topic in [each for each, at in self._asked_at.items() if time.monotonic() - at > IDLE_SECONDS]:
                del self._asked_at[topic], self._windows[topic]
            return {topic: self._windows[topic] for topic in self._asked_at}

    def _look(self, topic: Topic, window: RefreshWindow, positions: "_ViewPositions") -> None:
        views: ViewOffsets = {}
        try:
            views = positions.of(topic, self._views[topic.name])
        except CdcError as error:
            positions.warn(topic, error)
        with self._lock:
            window.advance(views, time.monotonic())


class _ViewPositions:
    """Reads the committed offsets of the views that have a worker."""

    def __init__(self, kafka: Kafka) -> None:
        self._kafka = kafka
        self._clients: dict[str, GroupOffsets] = {}  # by view
        self._groups: list[str] = []
        self._listing, self._warning = Interval(GROUPS_SECONDS), Interval(600)

    def of(self, topic: Topic, labels: Collection[str]) -> ViewOffsets:
        if self._listing.due():
            self._groups = sorted(groups_with_members(self._kafka))
        found = {}
        for label in labels:
            prefix = group_name(self._kafka.pipeline, label, "")
            if groups := [each for each in self._groups if each.startswith(prefix)]:
                client = self._clients.setdefault(label, GroupOffsets(self._kafka))
                found[label] = [client.committed(group, topic) for group in groups]
        return found

    def warn(self, topic: Topic, error: CdcError) -> None:
        if self._warning.due():
            log.warning("A refresh is not paced by its views", topic=topic.name, because=error.problem)

    def close(self) -> None:
        for client in self._clients.values():
            client.close()
