"""The barriers that the callers of a wait for named views share, and the stages through which those callers pass.

A caller joins the next barrier, whose number is taken before it is written. So its barrier always follows its request
in the source's log. One message serves every topic that is asked for, and the reader passes it for each by itself.
"""

import math
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import structlog

from cdc.errors import CdcError, FatalError, TransientError
from cdc.health.figures import progress_text
from cdc.kafka.checkpoint import Checkpoint, CheckpointHead, TopicCheckpoint, now_ms
from cdc.operations.wait import Pending, require_own_source_or_wait
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.reader.loop import other_reader_problem
from cdc.reader.ownership import SILENCE_SECONDS
from cdc.retry import Backoff, Interval
from cdc.silence import longest_silence

log = structlog.get_logger()

BARRIERS_A_SECOND = 80  # of all senders together. Each counts the others by their tokens in the checkpoint.
MOST_UNANSWERED = 4  # a topic with so many gets only the barriers that are sent again
RESEND_SECONDS = 0.5  # a barrier is lost if there is no slot, or if the reader restarts while it holds that
SOURCE_SHARE = 0.25  # of the time, at most, goes to writing barriers, which takes longer with a large catalog
IDLE_SECONDS = 30  # with no caller for this long, a stage closes its connections
REVIEW_SECONDS = 1
FOLLOW_SECONDS = 0.1

_SENDER_DIGITS, _NUMBER_DIGITS = 24, 16


class BarrierSchedule:
    """Decides when to send which barrier, and knows which have passed. Its times are those of the monotonic clock."""

    def __init__(self) -> None:
        self._sender = secrets.token_hex(_SENDER_DIGITS // 2)
        self._number = 0
        self._others: dict[str, float] = {}  # when a barrier of each other sender last passed
        self._unanswered: dict[str, list[int]] = defaultdict(list)  # by topic, in the order sent
        self._passed: dict[str, int] = defaultdict(int)
        self._sent_at: dict[str, float] = {}
        self._last_sent_at = self._resent_at = self._last_passed_at = -math.inf

    @property
    def next_number(self) -> int:
        """No barrier with this number, or a higher one, has been written yet."""
        return self._number + 1

    def has_passed(self, topic: str, number: int) -> bool:
        return self._passed[topic] >= number

    def rest_seconds(self, now: float) -> float:
        """How long the next barrier has to wait."""
        seconds = (1 + len(self._others)) / BARRIERS_A_SECOND
        # While the reader passes nothing, the others are silent too, and may still be sending.
        since = self._last_passed_at - max(1, 2 * seconds)
        self._others = {each: at for each, at in self._others.items() if at > since}
        return max(0, self._last_sent_at + seconds - now)

    def take(self, wanted: Mapping[str, int], now: float) -> tuple[str, list[str]] | None:
        """The token and topics to send now, if any. `wanted` has the highest number that each topic's callers need."""
        may_resend, topics = now - self._resent_at >= RESEND_SECONDS, []
        for topic, number in wanted.items():
            if self.has_passed(topic, number):
                continue
            unanswered = self._unanswered[topic]
            if number > max(unanswered, default=0) and len(unanswered) < MOST_UNANSWERED:
                topics.append(topic)
            elif may_resend and now - self._sent_at[topic] >= RESEND_SECONDS:
                topics.append(topic)
                self._resent_at = now
        if not topics:
            return None
        # With no new caller the token stays, so that a reader which holds it does not gather more and more.
        self._number, self._last_sent_at = max(self._number, *(wanted[topic] for topic in topics)), now
        for topic in topics:
            self._unanswered[topic] = [*self._unanswered[topic][1 - MOST_UNANSWERED :], self._number]
            self._sent_at[topic] = now
        return f"{self._sender}{self._number:0{_NUMBER_DIGITS}x}", topics

    def note_passed(self, passed: str, now: float) -> None:
        """Takes a token from the checkpoint, whoever sent it."""
        token, _, named = passed.partition("/")  # as `topic_token` joins them
        if len(token) != _SENDER_DIGITS + _NUMBER_DIGITS:
            return  # of a command, which sends few
        self._last_passed_at = now
        if not token.startswith(self._sender):
            self._others[token[:_SENDER_DIGITS]] = now
            return
        number = int(token[_SENDER_DIGITS:], 16)
        for topic in [named] if named else list(self._unanswered):
            self._passed[topic] = max(self._passed[topic], number)
            self._unanswered[topic] = [each for each in self._unanswered[topic] if each > number]


class WaitRequest:
    """One wait, for one or more views. Cancelling its `outcome` gives it up."""

    def __init__(self, views: set[ViewPlan], keys: Collection[str]) -> None:
        self.outcome: Future[None] = Future()
        self.views = views
        # Those of the rows whose dead letters fail it, each with the views that were found to have no such key.
        self.keys: dict[str, set[ViewPlan]] = {key: set() for key in keys}
        self.began_ms = now_ms()
        self.callers: list[Caller] = []  # those that have yet to finish

    def obstacle(self) -> str:
        return next((caller.stage.obstacle(caller) for caller in list(self.callers)), "It was about to return.")


@dataclass(eq=False)
class Caller:
    """A request on its way to one view: through the reader of each topic that leads there, and then that view."""

    request: WaitRequest
    route: Sequence[tuple["Stage", str]]  # each with its topic
    at: int = 0
    barrier: int = 0  # the lowest number that will do, at a reader
    record: TopicCheckpoint | None = field(default=None, repr=False)  # of the last topic, as its barrier passed

    @property
    def stage(self) -> "Stage":
        return self.route[self.at][0]

    @property
    def topic(self) -> str:
        return self.route[self.at][1]

    def go_to(self, at: int) -> None:
        self.at = at
        self.stage.add(self)

    def finish(self, error: BaseException | None = None) -> None:
        request = self.request
        with suppress(InvalidStateError):  # it was given up, or another view has failed it
            if error:
                request.outcome.set_exception(error)
                return
            request.callers.remove(self)
            if not request.callers:
                request.outcome.set_result(None)


class Stage(ABC):
    """Works for its callers in a thread of its own, so that a silent server holds up only those who need it.

    With no caller it does nothing, and after a while it closes its connections.
    """

    def __init__(self) -> None:
        self.trouble: str | None = None  # why the last step could not help anyone
        self._lock = threading.Lock()
        self._callers: list[Caller] = []
        self._woken, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def add(self, caller: Caller) -> None:
        with self._lock:
            self._callers.append(caller)
        self.wake()

    def wake(self) -> None:
        if not self._woken.is_set():
            with self._lock:
                if self._thread.ident is None:
                    self._thread.start()
            self._woken.set()

    def callers(self) -> list[Caller]:
        with self._lock:
            self._callers = [each for each in self._callers if not each.request.outcome.done()]
            return list(self._callers)

    def obstacle(self, caller: Caller) -> str:
        return self.server_problem() or self._progress(caller)

    def server_problem(self) -> str | None:
        silence = longest_silence(self._thread.ident or 0)
        return str(silence) if silence and silence.seconds >= 1 else self.trouble

    def close(self) -> None:
        """It does not outwait a silent server."""
        self._closed.set()
        self._woken.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(1)

    @abstractmethod
    def _step(self, callers: list[Caller]) -> float:
        """Returns the seconds until the next step, unless a caller comes. A `FatalError` fails them all."""

    @abstractmethod
    def _progress(self, caller: Caller) -> str:
        """Says what the caller is waiting for. Any thread may ask."""

    @abstractmethod
    def _disconnect(self) -> None: ...

    def _remove(self, leaving: Collection[Caller]) -> None:
        gone = set(leaving)
        with self._lock:
            self._callers = [each for each in self._callers if each not in gone]

    def _run(self) -> None:
        backoff = Backoff(longest=1)
        while not self._closed.is_set():
            self._woken.clear()
            if not (callers := self.callers()):
                self.trouble = None
                if not (self._closed.is_set() or self._woken.wait(IDLE_SECONDS)):
                    self._disconnect()
                    self._woken.wait()
                continue
            try:
                seconds, self.trouble = self._step(callers), None
                self._woken.wait(seconds)
            except (Pending, TransientError) as obstacle:
                self.trouble = str(obstacle)
                self._closed.wait(backoff.after_failure() if isinstance(obstacle, TransientError) else FOLLOW_SECONDS)
            except Exception as error:  # the callers report it, and the next ones try again
                if not isinstance(error, CdcError):
                    log.exception("A wait crashed")
                for caller in callers:
                    caller.finish(error)
        for caller in self.callers():
            caller.finish(FatalError("The pipeline was closed during the wait."))
        self._disconnect()


class ReaderStage(Stage):
    """Follows one connector's checkpoint, and lets each caller go on once its barrier is there."""

    def __init__(self, pipeline: LoadedPipeline, name: str) -> None:
        super().__init__()
        self.connector = pipeline.connectors[name]
        self._stream = pipeline.streams.get(name)
        self.is_own_source = False  # a barrier is a write, and `url` may lead to another's database
        self._checkpoint = Checkpoint(pipeline.kafka, pipeline.internal_topics(name))
        self._schedule = BarrierSchedule()
        self._sender = _BarrierSender(self)
        self._review = Interval(REVIEW_SECONDS)
        self._head: CheckpointHead | None = None
        self._records: dict[str, TopicCheckpoint | None] = {}  # as of the last review

    def add(self, caller: Caller) -> None:
        with self._lock:
            caller.barrier = self._schedule.next_number
            self._callers.append(caller)
        self.wake()
        self._sender.wake()

    def rest_seconds(self) -> float:
        with self._lock:
            return self._schedule.rest_seconds(time.monotonic())

    def take_barrier(self) -> tuple[str, list[str]] | None:
        with self._lock:  # later callers come later in the list, so each topic gets its highest number
            return self._schedule.take({each.topic: each.barrier for each in self._callers}, time.monotonic())

    def close(self) -> None:
        self._sender.close()
        super().close()

    def _step(self, callers: list[Caller]) -> float:
        checkpoint = self._checkpoint
        if self._review.due() or not (checkpoint.exists and self.is_own_source):
            self._look_around({each.topic for each in callers})
        else:
            checkpoint.follow(FOLLOW_SECONDS)
        if checkpoint.barriers:
            self._let_pass()
        return 0

    def _look_around(self, topics: Collection[str]) -> None:
        checkpoint = self._checkpoint
        self._head = head = checkpoint.catch_up(stable=True).head()
        self._records = {topic: checkpoint.source(topic, whole=False) for topic in topics}
        if head is None:
            raise Pending(f"The reader of {self.connector.name} has not started.")
        if not self.is_own_source:
            checkpoint.barriers.clear()  # these are old, and their senders must not count
            require_own_source_or_wait(self.connector, checkpoint)
            self.is_own_source = True
            self._sender.wake()

    def _let_pass(self) -> None:
        checkpoint, now = self._checkpoint, time.monotonic()
        tokens, checkpoint.barriers = checkpoint.barriers, {}
        with self._lock:
            for token in tokens:
                self._schedule.note_passed(token, now)
            passed = [each for each in self._callers if self._schedule.has_passed(each.topic, each.barrier)]
        is_released = passed and (head := checkpoint.head()) and head.definition is None
        if is_released and (problem := other_reader_problem(self.connector, None)):
            raise problem
        self._remove(passed)
        records = {topic: checkpoint.source(topic, whole=False) for topic in {each.topic for each in passed}}
        problems = {topic: self._problem(topic, record) for topic, record in records.items()}
        for caller in passed:
            caller.record = records[caller.topic]
            if problem := problems[caller.topic]:
                caller.finish(problem)
            else:
                caller.go_to(caller.at + 1)

    def _problem(self, topic: str, record: TopicCheckpoint | None) -> FatalError | None:
        """A stream that another file built may have inputs that no barrier of ours went through."""
        if record is None:
            return FatalError(f"No captured table feeds {topic}.", "`cdc check` says why.")
        problem = record.problem or (self._stream and self._stream.difference(bytes(record.state)))
        return FatalError(problem) if problem else None

    def _progress(self, caller: Caller) -> str:
        name, head, record = self.connector.name, self._head, self._records.get(caller.topic)
        if problem := self._sender.server_problem():
            return problem
        if head is None:
            return f"Kafka has yet to deliver the checkpoint of {name}."
        reader = head.reader if head.reader and head.reader.addresses else None  # only such a one has a heartbeat
        if reader and (reader.stopped or now_ms() - reader.heartbeat_ms > SILENCE_SECONDS * 1000):
            return f"The reader of {name} has written nothing for {(now_ms() - reader.heartbeat_ms) / 1000:.0f} s."
        if record and record.problem:
            return record.problem
        if record and record.refresh:
            return f"The reader of {name} is refreshing {record.name} ({progress_text(record.refresh)})."
        return f"The reader of {name} has not caught up."

    def _disconnect(self) -> None:
        self._checkpoint.disconnect()
        self.is_own_source = False


class _BarrierSender(Stage):
    """Writes the barriers that a `ReaderStage`'s callers need, over a connection that it keeps."""

    def __init__(self, reader: ReaderStage) -> None:
        super().__init__()
        self._reader = reader
        self._open = ExitStack()
        self._send: Callable[[str, Sequence[str]], None] | None = None
        self._durations: deque[float] = deque(maxlen=5)

    def callers(self) -> list[Caller]:
        return self._reader.callers()

    def _step(self, callers: list[Caller]) -> float:
        if not self._reader.is_own_source:
            return FOLLOW_SECONDS
        self._send = self._send or self._open.enter_context(self._reader.connector.sending_barriers())
        self._closed.wait(self._reader.rest_seconds())
        if (barrier := self._reader.take_barrier()) is None:
            return 1 / BARRIERS_A_SECOND
        began = time.monotonic()
        try:
            self._send(*barrier)
        except BaseException:
            self._disconnect()
            self._reader.is_own_source = False  # the next connection may lead elsewhere
            raise
        self._durations.append(time.monotonic() - began)
        self._closed.wait(min(self._durations) * (1 / SOURCE_SHARE - 1) if len(self._durations) > 2 else 0)
        return 0

    def _progress(self, caller: Caller) -> str:
        return self._reader.obstacle(caller)

    def _disconnect(self) -> None:
        self._send = None
        with suppress(CdcError):
            self._open.close()
