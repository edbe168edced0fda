"""Waits until some named views show all that was committed before the request. Any number of callers share the work.

`GET /wait`, `cdc wait VIEW` and the Python API all use it. A caller passes a barrier at the reader of each topic that
leads to its view. It then takes that topic's end, and waits for the generation that readers see to reach it.
"""

import math
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import wait as wait_for_futures
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import msgspec

from cdc.errors import CdcError, ConfigError, FatalError, TransientError
from cdc.health.figures import counted
from cdc.health.observer import no_topic_problem, topic_problem
from cdc.kafka import topics
from cdc.kafka.dead_letters import DeadLetter, DeadLetterTopic
from cdc.kafka.groups import lag
from cdc.kafka.records import Record
from cdc.kafka.topics import Topic
from cdc.operations.barriers import Caller, ReaderStage, Stage, WaitRequest
from cdc.operations.dlq import DeadLetterEntry
from cdc.operations.keys import topic_key
from cdc.operations.wait import Deadline, Pending, stopped_views, wait
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.retry import Interval
from cdc.sink import Generation
from cdc.worker.context import ViewContext
from cdc.worker.deletes import missed_deletes_problem
from cdc.worker.generations import live_generation

POLL_SECONDS, LONGEST_POLL_SECONDS = 0.003, 0.25
REVIEW_SECONDS = 0.2
STANDSTILL_SECONDS = 1  # after this long with no progress, it looks for a worker's own reason
READABLE_SHARE, LONGEST_READABLE_REST_SECONDS = 0.25, 0.25  # of the time, for making a view readable


class UnfitKey(ConfigError):
    """No row of the named views can have such a key, so no dead letter would ever match it."""


class ViewWaiter:
    """Serves the waits of any number of threads. It touches no server before the first."""

    def __init__(self, pipeline: LoadedPipeline) -> None:
        self._pipeline = pipeline
        self._lock = threading.Lock()
        self._readers: dict[str, ReaderStage] = {}
        self._routes: dict[ViewPlan, list[tuple[Stage, str]]] = {}

    def begin(self, plans: Collection[ViewPlan], keys: Collection[str] = ()) -> WaitRequest:
        """A dead letter fails it only if its row has one of these keys, each an id or the key's JSON."""
        request = WaitRequest(set(plans), keys)
        request.callers += [Caller(request, self._route(plan)) for plan in dict.fromkeys(plans)]
        for caller in list(request.callers):
            caller.go_to(0)
        return request

    def wait(
        self,
        views: Sequence[str],
        keys: Collection[str] = (),
        timeout: float | None = None,
        watch: Callable[[], None] = lambda: None,
        tell: Callable[[str], None] | None = None,
    ) -> None:
        """Works like `cdc.operations.wait.wait`, which is what it does if no view is named."""
        if not views:
            if keys:
                raise ConfigError("A key needs a view.", "A wait for every view fails on any dead letter.")
            return wait(self._pipeline, timeout, watch, tell)
        request = self.begin([self._pipeline.view(name) for name in views], keys)

        def attempt() -> None:
            watch()
            if not request.outcome.done():
                raise Pending(request.obstacle())
            request.outcome.result()

        try:  # with no diagnosis, which would measure the whole pipeline and outlast the time-out
            Deadline(timeout, tell, pause=partial(wait_for_futures, [request.outcome])).until(attempt)
        finally:
            request.outcome.cancel()

    def close(self) -> None:
        """Closes its connections. A later wait opens them again."""
        with self._lock:
            stages = {stage for route in self._routes.values() for stage, _ in route}
            self._readers, self._routes = {}, {}
        for stage in stages:
            stage.close()

    def _route(self, plan: ViewPlan) -> list[tuple[Stage, str]]:
        with self._lock:
            if plan not in self._routes:
                route: list[tuple[Stage, str]] = []
                for name, topic in dict.fromkeys(_writers(self._pipeline, plan.source.connector, plan.source.topic)):
                    if name not in self._readers:
                        self._readers[name] = ReaderStage(self._pipeline, name)
                    route.append((self._readers[name], topic))
                self._routes[plan] = [*route, (_ViewStage(self._pipeline, plan), plan.source.topic)]
            return self._routes[plan]


def _writers(pipeline: LoadedPipeline, connector: str | None, topic: str) -> Iterator[tuple[str, str]]:
    """The connectors and streams on the way to a topic, each with what it writes, and after all that it reads."""
    if connector:
        for upstream in pipeline.streams[connector].upstreams.values() if connector in pipeline.streams else ():
            yield from _writers(pipeline, upstream.connector.name, upstream.topic)
        yield connector, topic


@dataclass(frozen=True, eq=False)
class _Goal:
    """Where the topic ended after some callers' barrier had passed."""

    topic: Topic
    key_since: int | None  # None for a topic that someone else writes
    ends: dict[int, int]
    taken_at: float

    def fits(self, generation: Generation) -> bool:
        """Its settings do not matter. Those of the generation that serves are the ones that readers get."""
        is_keyed_alike = self.key_since in (None, generation.origin.key_since)
        return generation.origin.topic_id == self.topic.id and is_keyed_alike and not generation.restored

    def precedes(self, generation: Generation) -> bool:
        """Whether the rows have had another key since."""
        has_later_key = self.key_since is not None and generation.origin.key_since > self.key_since
        return generation.origin.topic_id == self.topic.id and has_later_key


class _LettersByKey(DeadLetterTopic):
    """Finds dead letters by each form of their keys."""

    _found: dict[str, list[DeadLetter]] | None = None

    def apply(self, record: Record) -> None:
        super().apply(record)
        self._found = None

    def clear(self) -> None:
        super().clear()
        self._found = None

    def of(self, key: str) -> list[DeadLetter]:
        if self._found is None:
            self._found = {}
            for letter in self.unresolved():
                for form in DeadLetterEntry(letter, None, None).key_forms:
                    self._found.setdefault(form, []).append(letter)
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            key = msgspec.json.format(key, indent=-1) if key.startswith("{") and key not in self._found else key
        return self._found.get(key, [])


class _ViewStage(Stage):
    """Gives each caller a goal, and answers those whose goal the view has reached."""

    def __init__(self, pipeline: LoadedPipeline, plan: ViewPlan) -> None:
        super().__init__()
        self._pipeline = pipeline
        self._plan = plan
        self._open_context: ViewContext | None = None
        owners = filter(None, [plan.source.connector, plan.sink])
        self._letters = [_LettersByKey(pipeline.kafka, pipeline.internal_topics(name)) for name in owners]
        self._goals: dict[Caller, _Goal] = {}
        self._serving: list[Generation] = []  # the live one, and any that is about to replace it
        self._positions: list[dict[int, int]] = []  # of each of those
        self._readable: dict[str, dict[int, int]] = {}  # by generation, what it had applied when it was made readable
        self._readable_again_at = self._complete_at = -math.inf
        self._review, self._standstill = Interval(REVIEW_SECONDS), Interval(STANDSTILL_SECONDS)

    @property
    def _context(self) -> ViewContext:
        self._open_context = self._open_context or ViewContext(self._pipeline, self._plan)
        return self._open_context

    def _step(self, callers: list[Caller]) -> float:
        if not (known := {each: self._goals[each] for each in callers if each in self._goals}):
            self._standstill.restart()
        self._goals = known
        if new := [each for each in callers if each not in known]:
            self._review.expire()  # what it finds holds only for barriers that had passed by then
            self._goals = known | dict.fromkeys(new, self._take_goal(new[-1]))
        if self._standstill.due():
            self._fail_if_stopped(callers)
        if self._review.due():
            try:
                self._serving = self._find_serving()
            except BaseException:
                self._review.expire()
                raise
        if not self._goals:
            return 0

        topic, former = next(iter(self._goals.values())).topic, self._positions
        self._positions = [self._context.positions(topic, each) for each in self._serving]
        if self._positions != former:
            self._standstill.restart()
        self._answer_those_reached()
        waited = max((time.monotonic() - goal.taken_at for goal in self._goals.values()), default=0)
        return min(POLL_SECONDS + waited / 10, LONGEST_POLL_SECONDS)

    def _take_goal(self, caller: Caller) -> _Goal:
        """The high watermarks, since the last stable offsets can lag a commit that the checkpoint already shows."""
        kafka, record = self._pipeline.kafka, caller.record
        if (topic := record.topic if record else topics.find(kafka, caller.topic)) is None:
            raise FatalError(no_topic_problem(self._plan), "Check the spelling, or start its writer.")
        key_since = record.schema.key_since if record and record.schema else None
        try:
            return _Goal(topic, key_since, topics.end_offsets(kafka, topic), time.monotonic())
        except TransientError:
            if topics.find(kafka, topic.name) != topic:
                self._start_over(self.callers())
            raise

    def _find_serving(self) -> list[Generation]:
        """The generations that must reach the goals. It sends back the callers whose topic or key was replaced."""
        context, label = self._context, self._plan.label
        caller, goal = next(reversed(self._goals.items()))
        found = topics.find(self._pipeline.kafka, goal.topic.name)
        if caller.record and (problem := topic_problem(caller.record, found)):
            raise FatalError(problem)
        generations = context.view.generations()
        live = live_generation(generations)
        wanted = None if live and goal.precedes(live) else (found, goal.key_since)
        self._start_over([each for each, its in self._goals.items() if (its.topic, its.key_since) != wanted])
        if not self._goals:
            return []
        if not generations:
            if self._plan.source.foreign and context.feed.describe(goal.topic, generations) is None:
                return []  # no worker sets a view up before its topic has a row
            raise Pending(f"No worker has set up the view {label}.")
        if not (live and goal.fits(live)):
            raise Pending(f"The view {label} is being rebuilt.")
        # A switch asks for a pause, and then reads to the topic's end. If it has yet to ask, it will pass our goals.
        successors = [each for each in generations if not each.live and goal.fits(each)]
        pauses = context.checkpoint.catch_up() if successors else context.checkpoint
        return [live, *(each for each in successors if pauses.pause_requested_ms(each.id) > live.created_ms)]

    def _answer_those_reached(self) -> None:
        """One call of `make_readable` serves all who have reached their goals, and later ones with no newer goal."""

        def reached_by(positions: Sequence[dict[int, int]]) -> list[Caller]:
            goals = {goal for goal in set(self._goals.values()) if not any(lag(at, goal.ends) for at in positions)}
            return [caller for caller, goal in self._goals.items() if goal in goals]

        if not (applied := reached_by(self._positions)):
            return
        self._require_nothing_lost()
        readable = reached_by([*self._positions, *(self._readable.get(each.id, {}) for each in self._serving)])
        if len(readable) < len(applied) and (began := time.monotonic()) >= self._readable_again_at:
            for generation in self._serving:
                self._context.view.make_readable(generation)
            rest = min((time.monotonic() - began) * (1 / READABLE_SHARE - 1), LONGEST_READABLE_REST_SECONDS)
            self._readable_again_at = time.monotonic() + rest
            self._readable = {each.id: at for each, at in zip(self._serving, self._positions, strict=True)}
            readable = applied
        if any(each.request.keys for each in readable):
            for letters in self._letters:
                letters.catch_up()
        self._leave(readable)
        for caller in readable:
            caller.finish(self._rejection(caller))

    def _require_nothing_lost(self) -> None:
        """Asks once a second. Only a long lag misses deletes, and a store may drop rows just after any answer."""
        if self._serving and time.monotonic() - self._complete_at > STANDSTILL_SECONDS:
            if loss := self._pipeline.sinks[self._plan.sink].data_loss():
                raise loss
            if self._context.checkpoint.catch_up().missed_deletes(self._serving[0].id):
                if self._pipeline.rebuilds_itself:
                    raise Pending(missed_deletes_problem(self._plan))
                raise FatalError(missed_deletes_problem(self._plan), f"Run `cdc rebuild {self._plan.label}`.")
            self._complete_at = time.monotonic()

    def _rejection(self, caller: Caller) -> CdcError | None:
        """A worker writes its dead letters before it commits its offsets."""
        request, keys = caller.request, set(caller.request.keys)
        if schema := caller.record and caller.record.schema:
            for key, unfit in request.keys.items():
                try:
                    keys.add(topic_key(key, schema).decode())
                except ConfigError as error:
                    unfit.add(self._plan)
                    if unfit == request.views:
                        return UnfitKey(error.problem, error.remedy)
        ours = {(None, None), *((self._plan.name, each.id) for each in self._serving)}
        for letter in (each for key in keys for letters in self._letters for each in letters.of(key)):
            if letter.topic == self._plan.source.topic and (letter.view, letter.generation) in ours:
                return FatalError(
                    f"The row {letter.key} could not be written to {self._plan.label}: {letter.reason}",
                    "Correct the row or the cause, then run `cdc dlq retry`.",
                )
        return None

    def _fail_if_stopped(self, callers: list[Caller]) -> None:
        if stopped := stopped_views(self._pipeline).get(self._plan.label):
            for caller in callers:
                if stopped.failed_ms > caller.request.began_ms:
                    caller.finish(stopped.error)

    def _start_over(self, callers: list[Caller]) -> None:
        self._leave(callers)
        for caller in callers:
            caller.go_to(0)

    def _leave(self, callers: list[Caller]) -> None:
        gone = set(callers)
        self._remove(gone)
        self._goals = {caller: goal for caller, goal in self._goals.items() if caller not in gone}

    def _progress(self, caller: Caller) -> str:
        goal, positions = self._goals.get(caller), self._positions
        if behind := goal and max((lag(at, goal.ends) for at in positions), default=0):
            return f"The view {self._plan.label} is {counted(behind, 'offset')} behind."
        return f"Kafka or the store of {self._plan.label} has yet to answer."

    def _disconnect(self) -> None:
        context, self._open_context = self._open_context, None
        for letters in self._letters:
            letters.disconnect()
        if context:
            context.close()
