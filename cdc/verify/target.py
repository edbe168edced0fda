"""The generation that is being verified, and how verify waits for the pipeline to bring it up to date."""

import time
from collections.abc import Callable

from cdc.connector import Connector
from cdc.errors import FatalError, TransientError
from cdc.health.figures import counted
from cdc.health.observer import Observer, ViewProgress
from cdc.kafka import topics
from cdc.kafka.checkpoint import Checkpoint, TopicCheckpoint
from cdc.kafka.groups import lag
from cdc.operations.wait import Deadline, Pending, wait_for_reader
from cdc.pipeline import ViewPlan
from cdc.retry import Interval
from cdc.schema import Schema
from cdc.sink import Generation
from cdc.worker.generations import fillable, origin_of, require_compatible
from cdc.worker.lifecycle import switch_refusal

GRACE_SECONDS = 8  # for a reader that is starting
STALL_SECONDS = 60


class TargetChanged(FatalError):
    """The generation, the topic or the columns have changed, so the comparison must start again."""


class PipelineStalled(FatalError):
    """The pipeline makes no progress, so a difference cannot be told from lag."""


class WouldWait(Exception):
    """A comparison that may not wait for the pipeline would have to."""


def timed_out(doing: str) -> FatalError:
    return FatalError(f"Gave up at the time-out. {doing}", "Allow more with --timeout, or leave it out.")


class ProgressTimeout(Deadline):
    """Ends a wait when the pipeline stops moving, since verify runs from cron. With `expires`, it waits until then."""

    def __init__(self, connector: Connector, expires: float | None, may_wait: bool = True) -> None:
        super().__init__(None)
        self.connector = connector
        self.expires = expires  # on the monotonic clock
        self._may_wait = may_wait
        self._progress: object = None
        self._moved_at = 0.0
        self._reader_check = Interval(1)

    def observe(self, progress: object) -> None:
        """Takes any value that changes while the awaited work progresses."""
        if progress != self._progress:
            self._progress, self._moved_at = progress, time.monotonic()

    def require_time(self, doing: str = "The comparison is unfinished.") -> None:
        if self.expires is not None and time.monotonic() >= self.expires:
            raise timed_out(doing)

    def require_may_wait(self) -> None:
        if not self._may_wait:
            raise WouldWait

    def until(self, attempt: Callable[[], None]) -> None:
        self.require_may_wait()

        def watched() -> None:
            try:
                attempt()
            except (Pending, TransientError) as obstacle:
                self.require_time(str(obstacle))
                self._require_progress(obstacle)
                raise

        self._moved_at = time.monotonic()
        super().until(watched)

    def _require_progress(self, obstacle: Exception) -> None:
        idle, connector = time.monotonic() - self._moved_at, self.connector
        if idle >= STALL_SECONDS and self.expires is None:
            raise PipelineStalled(
                f"The pipeline has made no progress for {STALL_SECONDS:g} s. {obstacle}",
                "`cdc status` and the log of `cdc run` say why. --timeout waits for longer.",
            )
        if idle >= GRACE_SECONDS and self._reader_check.due() and not connector.status().reading:
            raise PipelineStalled(f"The pipeline is not running: {connector.name} has no reader.", "Start `cdc run`.")


class VerifyTarget:
    """A view's live generation, with its topic and schema. Making one waits for any refresh or rebuild to end."""

    def __init__(self, observer: Observer, plan: ViewPlan, timeout: ProgressTimeout, await_reader: bool) -> None:
        self.plan = plan
        self.generation: Generation
        self.topic: topics.Topic
        self.schema: Schema
        self.state: bytes  # what the connector has saved for the topic
        self.pipeline = observer.pipeline
        self.view = observer.views[plan]
        self.connector = timeout.connector
        self.timeout = timeout
        # It is told how many rows were read from the source, and may pause. No snapshot is held when it is called.
        self.pace: Callable[[int], None] = lambda rows: None
        self._observer = observer
        self._checkpoint = observer.checkpoints[self.connector.name]
        self._rebuild_goal: dict[int, int] | None = None

        await_reader |= bool(observer.awaits_own_reader(self.connector.name))
        if not await_reader and self._find_settled_generation():
            return
        observer.require_deployed(plan)
        record = self._checkpoint.source(plan.source.topic)
        if await_reader or record is None or record.refresh or record.problem:
            self.pass_barrier()
        timeout.until(self._find_live_generation)

    def pass_barrier(self, connector: str | None = None) -> None:
        """Returns once Kafka has all that was committed before the call, to the view's source or to the one named."""
        self.timeout.require_may_wait()
        timeout = ProgressTimeout(self.pipeline.connectors[connector or self.connector.name], self.timeout.expires)

        def watch(checkpoint: Checkpoint) -> None:
            head = checkpoint.head()
            timeout.observe(head and head.ts_ms)  # a heartbeat is not progress

        wait_for_reader(self._observer, timeout.connector.name, timeout, watch)

    def end_offsets(self, stable: bool = False) -> dict[int, int]:
        return topics.end_offsets(self.pipeline.kafka, self.topic, stable)

    def positions(self) -> dict[int, int]:
        """The generation has been given every record before these offsets."""
        return self._observer.contexts[self.plan].positions(self.topic, self.generation)

    def wait_for_view(self, offsets: dict[int, int]) -> None:
        """Returns once the generation has been given every record before these offsets."""

        def attempt() -> None:
            positions = self.require_unchanged().positions
            self.timeout.observe(positions)
            if behind := lag(positions, offsets):
                raise Pending(f"The view {self.plan.label} is {counted(behind, 'offset')} behind.")

        self.timeout.until(attempt)

    def require_unchanged(self, reached: dict[int, int] | None = None) -> ViewProgress:
        progress, record = self._view_progress(), self._checkpoint.source(self.topic.name)
        if progress is None or progress.generation.id != self.generation.id:
            raise TargetChanged(f"The view {self.plan.label} is being refilled.")
        if record is None or (progress.topic, record.schema) != (self.topic, self.schema):
            raise TargetChanged(f"The topic {self.topic.name} or its columns have changed.")
        if reached and lag(progress.positions, reached):
            raise TargetChanged(f"The store of {self.plan.label} has lost writes.")
        return progress

    def require_same_generation(self) -> None:
        """Works like `require_unchanged`, and saves asking for the offsets where it can."""
        self._checkpoint.catch_up(stable=True)
        if settled := self._settled_generation():
            generation, record = settled
            if (generation.id, record.topic, record.schema) == (self.generation.id, self.topic, self.schema):
                return
        self.require_unchanged()

    def newest_version(self, stable: bool = False) -> int:
        """The reader's last version. Unless `stable`, no event that a worker has seen so far is newer."""
        if (head := self._checkpoint.catch_up(stable).head()) is None:
            raise TransientError(f"The checkpoint of {self.connector.name} was lost.")
        return head.version

    def version_to_judge(self, held: int) -> int:
        """A version of the reader's that is above or at `held`, or else its last."""
        head = self._checkpoint.head()
        return head.version if head and head.version >= held else self.newest_version(stable=True)

    def _find_settled_generation(self) -> bool:
        if settled := self._settled_generation():
            self.generation, record = settled
            assert record.schema
            self.topic, self.schema, self.state = record.topic, record.schema, bytes(record.state)
        return bool(settled)

    def _settled_generation(self) -> tuple[Generation, TopicCheckpoint] | None:
        """The view's only generation, if nothing is under way. A view's progress costs more than a small comparison."""
        record, context = self._checkpoint.source(self.plan.source.topic), self._observer.contexts[self.plan]
        if record is None or record.schema is None or record.refresh:
            return None
        topic = topics.find(self.pipeline.kafka, record.topic.name)
        if topic != record.topic or self._observer.source_problem(record, topic):
            return None
        generations = self.view.generations()
        if not generations or generations != fillable(generations[:1], origin_of(topic, record.schema)):
            return None
        require_compatible(self.view, record.schema, self.plan)
        context.transform_guard.require_compatible(generations, record.schema)
        return (generations[0], record) if generations[0].live else None

    def _find_live_generation(self) -> None:
        progress = self._view_progress()
        if (record := self._checkpoint.source(self.plan.source.topic)) is None:
            raise FatalError(f"No captured table feeds the view {self.plan.label}.", "`cdc check` says why.")
        if progress is None or record.schema is None or progress.topic.id != record.topic.id:
            raise Pending(f"No worker has set up the view {self.plan.label}.")
        if not progress.generation.live:
            self._require_switchable(progress)
            self.timeout.observe(progress.positions)
            raise Pending(f"The view {self.plan.label} is being rebuilt.")
        self.generation, self.topic = progress.generation, progress.topic
        self.schema, self.state = record.schema, bytes(record.state)

    def _require_switchable(self, progress: ViewProgress) -> None:
        if progress.missed_deletes and progress.needs_rebuild and not self.pipeline.rebuilds_itself:
            raise FatalError(progress.needs_rebuild)
        self._rebuild_goal = self._rebuild_goal or topics.end_offsets(self.pipeline.kafka, progress.topic)
        context, has_caught_up = self._observer.contexts[self.plan], not lag(progress.positions, self._rebuild_goal)
        if has_caught_up and (refusal := switch_refusal(context, progress.topic, progress.generation)):
            raise refusal

    def _view_progress(self) -> ViewProgress | None:
        record = self._checkpoint.catch_up(stable=True).source(self.plan.source.topic)
        progress = self._observer.progress(self.plan)
        if record and (problem := self._observer.source_problem(record, progress.topic if progress else None)):
            raise FatalError(problem)
        return progress
