"""The generation that is being verified, and how verify waits for the pipeline to bring it up to date."""

import time
from collections.abc import Callable
from copy import copy
from typing import Self

from cdc.connector import Connector
from cdc.errors import FatalError, TransientError
from cdc.health.observer import Observer, ViewProgress
from cdc.kafka import topics
from cdc.kafka.checkpoint import Checkpoint
from cdc.kafka.groups import lag
from cdc.operations.wait import Deadline, Pending, wait_for_reader
from cdc.pipeline import ViewPlan
from cdc.retry import Interval
from cdc.worker.switch import switch_refusal

# JOINED: How long verify waits. It runs from cron, so it goes on only while the pipeline moves.

GRACE_SECONDS = 8  # for a reader that is starting
STALL_SECONDS = 60


class PipelineStalled(FatalError):
    """The pipeline does not move, so a difference cannot be told from lag."""


class ProgressTimeout(Deadline):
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
            raise PipelineStalled(
                f"The pipeline has made no progress for {STALL_SECONDS:g} s. {obstacle}",
                "`cdc status` and the log of `cdc run` say why. --timeout waits for longer.",
            )
        if still >= GRACE_SECONDS and self._look.due() and not self._connector.status().reading:
            raise PipelineStalled(
                f"The pipeline is not running: {self._connector.name} has no reader.", "Start `cdc run`."
            )


# JOINED: What one comparison is about: a generation of a view, and the topic and schema that fill it.


class TargetChanged(FatalError):
    """The subject has changed, so nothing seen of it so far counts. No wait can help."""


class VerifyTarget:
    """Making one waits out any refresh or refill. If the log may be `behind`, it waits for the reader in any case."""

    def __init__(
        self, observer: Observer, plan: ViewPlan, connector: str, patience: ProgressTimeout, behind: bool
    ) -> None:
        self.plan = plan
        self.pipeline = observer.pipeline
        self.view = observer.views[plan]
        self.connector = observer.pipeline.connectors[connector]
        self.patience = patience
        self._observer = observer
        self._checkpoint = observer.checkpoints[connector]

        self._rebuild_goal: dict[int, int] | None = None

        behind = bool(observer.awaits_own_reader(connector)) or behind
        observer.require_deployed(plan)
        record = self._checkpoint.source(plan.source.topic)
        if behind or record is None or record.refresh or record.problem:
            self.pass_barrier()
        patience.until(self._settle)

    def pass_barrier(self, connector: str | None = None) -> None:
        """Returns once the log holds all that was committed before the call: to the view's source, or to another."""
        reader = self.pipeline.connectors[connector] if connector else self.connector
        patience = self.patience.with_reader(reader)

        def watch(checkpoint: Checkpoint) -> None:
            head = checkpoint.head()
            patience.note(head and head.ts_ms)  # a heartbeat is no progress

        wait_for_reader(self._observer, reader.name, patience, watch)

    def ends(self, settled: bool = False) -> dict[int, int]:
        return topics.end_offsets(self.pipeline.kafka, self.topic, settled)

    def reach(self, ends: dict[int, int]) -> None:
        """Returns once the generation has been given all before these offsets."""

        def attempt() -> None:
            positions = self.require_unchanged().positions
            self.patience.note(positions)
            if behind := lag(positions, ends):
                raise Pending(f"The view {self.plan.label} is {behind:,} offset(s) behind.")

        self.patience.until(attempt)

    def require_unchanged(self, reached: dict[int, int] | None = None) -> ViewProgress:
        standing = self._standing()
        record = self._checkpoint.source(self.topic.name)
        if standing is None or standing.generation.id != self.generation.id:
            raise TargetChanged(f"The view {self.plan.label} is being filled anew.")
        if record is None or (standing.topic, record.schema) != (self.topic, self.schema):
            raise TargetChanged(f"The topic {self.topic.name} or its columns have changed.")
        if reached and lag(standing.positions, reached):
            raise TargetChanged(f"The store of {self.plan.label} has lost writes.")
        return standing

    def newest_version(self, settled: bool = False) -> int:
        """Unless `settled`, no event that a worker has seen so far is newer."""
        if (head := self._checkpoint.catch_up(settled).head()) is None:
            raise TransientError(f"The checkpoint of {self.connector.name} was lost.")
        return head.version

    def _settle(self) -> None:
        standing = self._standing()
        if (record := self._checkpoint.source(self.plan.source.topic)) is None:
            raise FatalError(f"No captured table feeds the view {self.plan.label}.", "`cdc check` says why.")
        if standing is None or record.schema is None or standing.topic.id != record.topic.id:
            raise Pending(f"No worker has set up the view {self.plan.label}.")
        if not standing.generation.live:
            self._require_switchable(standing)
            self.patience.note(standing.positions)
            raise Pending(f"The view {self.plan.label} is being rebuilt.")
        self.generation, self.topic = standing.generation, standing.topic
        self.schema, self.state = record.schema, bytes(record.state)

    def _require_switchable(self, standing: ViewProgress) -> None:
        if standing.missed_deletes and standing.needs_rebuild and not self.pipeline.rebuilds_itself:
            raise FatalError(standing.needs_rebuild)
        goal = self._rebuild_goal = self._rebuild_goal or topics.end_offsets(self.pipeline.kafka, standing.topic)
        context = self._observer.contexts[self.plan]
        if not lag(standing.positions, goal) and (
            refusal := switch_refusal(context, standing.topic, standing.generation)
        ):
            raise refusal

    def _standing(self) -> ViewProgress | None:
        record = self._checkpoint.catch_up(stable=True).source(self.plan.source.topic)
        standing = self._observer.standing(self.plan)
        if record and (problem := self._observer.source_problem(record, standing.topic if standing else None)):
            raise FatalError(problem)
        return standing
