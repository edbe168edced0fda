"""Gives a stateless view the generation that workers and commands expect, and keeps that in the sink's checkpoint."""

from collections.abc import Collection, Mapping, Sequence

import structlog
from msgspec.structs import replace

from cdc.errors import FatalError, Finding, TransientError
from cdc.kafka import topics
from cdc.kafka.checkpoint import SinkCheckpoint, StatelessStart, now_ms
from cdc.kafka.dead_letters import DeadLetter, DeadLetterTopic
from cdc.kafka.definitions import DefinitionTopic
from cdc.kafka.groups import all_groups, delete_groups
from cdc.kafka.topics import Topic
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.schema import Schema
from cdc.settings import digest
from cdc.sink import Batch, Generation, Origin, Rejection, View
from cdc.stateless import StatelessView, StatelessViewSettings
from cdc.topic_names import group_name

log = structlog.get_logger()

CHANGES = "(changes)"  # stands for the name of the generation
MISSED_CHANGES = "(missed changes)"  # the key of the dead letter that says so
UNSAVED_MS = 3_600_000  # how much a restarted server may have lost: by default, Redis saves at least this often
UNREAD_OLD_ROW = "it could not read a row's old values, because of a renamed column or a failed transform"
UNFILLED_GAP = "the reader lost changes during the first snapshot, which the view does not send"
OVERTAKEN = "it fell behind its topic by more than kafka.history, after which Kafka keeps only each row's last change"


def event_id_of(generation_id: str, version: int) -> str:
    return f"{generation_id}-{version}"


def open_store(pipeline: LoadedPipeline, plan: ViewPlan) -> View:
    """A view of either kind, as the larger contract has it. The caller closes it."""
    view = pipeline.sinks[plan.sink].view(plan.name)
    return StatelessStore(pipeline, plan, view) if isinstance(view, StatelessView) else view


class StatelessStore(View):
    """Stands in for the store that a `StatelessView` lacks. `StatelessDelivery` sends its events.

    There is one generation, which is always live. It outlasts an edit of the view, so that nothing is sent again. Only
    a new topic, a restarted server and `start_over` replace it.
    """

    def __init__(self, pipeline: LoadedPipeline, plan: ViewPlan, destination: StatelessView) -> None:
        self.destination = destination
        self._pipeline = pipeline
        self._plan = plan
        self._kafka = pipeline.kafka
        self._names = pipeline.internal_topics(plan.sink)
        self._checkpoint = SinkCheckpoint(self._kafka, self._names, plan.name)
        self._definitions = DefinitionTopic(self._kafka, pipeline.name)

    @property
    def starts_at_beginning(self) -> bool:
        return isinstance(self._plan.shape, StatelessViewSettings) and self._plan.shape.start == "beginning"

    def check(self, schema: Schema) -> list[Finding]:
        if self._plan.source.foreign:
            problem = "This kind of view cannot read a topic that someone else writes."
            return [Finding(problem, "Capture the table with a connector, and name it in `from`.", ("from",))]
        return self.destination.check(schema)

    def generations(self) -> list[Generation]:
        known = dict(self._checkpoint.latest)
        if self._checkpoint.catch_up().latest == known:  # while changes flow, there is news at each call
            self._checkpoint.disconnect()
        if (start := self._start) is None:
            return []
        # An instance with an earlier file must step back, or it would send what the current file leaves out.
        is_earlier = self._definitions.read().age_of(self._plan.label, self._plan.definition) == "earlier"
        restored = self.destination.server_id() != start.server_id
        return [Generation(self._id(start), CHANGES, start.origin, start.created_ms, True, not is_earlier, restored)]

    def create(self, origin: Origin, schema: Schema, known: Collection[Generation]) -> None:
        if any(each not in known for each in self.generations()):
            return
        if (former := self._start) is None:
            self._checkpoint.write_start(self._first_start(origin, self.starts_at_beginning))
        elif former.origin.topic_id != origin.topic_id:
            start = StatelessStart(origin, now_ms(), former.number, server_id=self.destination.server_id())
            self._resume_after_loss(start, f"its topic {origin.topic} was created again")
        elif former.origin != origin:
            start = replace(former, origin=origin, sends_first_snapshot=False)
            self._resume_after_loss(start, "its rows have another key now, and were read again under that")
        elif (server_id := self.destination.server_id()) != former.server_id:
            self._send_last_hour_again(former, server_id)

    def start_of(self, generation: Generation) -> StatelessStart | None:
        """Where it began, unless `generations` has since found it replaced."""
        return start if (start := self._start) and self._id(start) == generation.id else None

    def start_over(self, origin: Origin) -> None:
        """Has all that the topic holds sent again, as new events."""
        former = self._start if self.generations() else None
        number = former.number + 1 if former else 0
        self._checkpoint.write_start(replace(self._first_start(origin, at_beginning=True), number=number))

    def positions(self, generation: Generation, committed: Mapping[int, int]) -> dict[int, int]:
        """Where the group has no offset, because it is new or Kafka has expired it, the checkpoint has one."""

        def saved(partition: int) -> int:
            start, progress = self.start_of(generation), self._checkpoint.progress(generation.id, partition)
            first = start.offsets.get(partition, 0) if start else 0
            return max(first, progress.offset if progress else 0)

        return {partition: offset or saved(partition) for partition, offset in committed.items()}

    def report_missed_changes(self, generation_id: str, why: str) -> None:
        """The view goes on sending, and is unhealthy until a person has decided what to do."""
        self._write_letters([self._missed_changes(generation_id, why)])

    def report_skipped_events(self, letters: Sequence[DeadLetter]) -> None:
        """Keeps each under its event's id, where no later change of its row resolves it."""
        skipped = []
        for letter in letters:
            reason = (
                f"This event of the row {letter.key} was never delivered, and a later one has passed it. "
                f"`cdc dlq dismiss` accepts the loss. {letter.reason}"
            )
            event_id = event_id_of(letter.generation or "", letter.version or 0)
            skipped.append(replace(letter, key=event_id, reason=reason, version=None, partition=None))
        self._write_letters(skipped)

    def apply(self, generation: Generation, batch: Batch) -> list[Rejection]:
        raise FatalError(f"The view {self._plan.label} holds no rows.")

    def activate(self, generation: Generation) -> None:
        return

    def destroy(self) -> None:
        """Forgets the position, so that the view is new at its next start."""
        prefix = group_name(self._pipeline.name, self._plan.label, "")
        delete_groups(self._kafka, [group for group in all_groups(self._kafka) if group.startswith(prefix)])
        self._checkpoint.catch_up().clear_view()

    def disconnect(self) -> None:
        self._checkpoint.disconnect()

    def close(self) -> None:
        self._checkpoint.close()
        self.destination.close()

    @property
    def _start(self) -> StatelessStart | None:
        return self._checkpoint.start(self._plan.source.topic)

    def _id(self, start: StatelessStart) -> str:
        """Two workers that create it at once choose the same, and so does one that finds the checkpoint lost."""
        return f"{digest(self._pipeline.name, self._plan.label, start.origin.topic_id)}-{start.number}"

    def _first_start(self, origin: Origin, at_beginning: bool) -> StatelessStart:
        topic, start = self._topic(origin), StatelessStart(origin, now_ms(), server_id=self.destination.server_id())
        if at_beginning:
            ends = topics.end_offsets(self._kafka, topic, stable=True)
            return replace(start, history_ends=ends, sends_first_snapshot=True)
        # From when the file was read, since the reader may have begun before this view could.
        return replace(start, offsets=topics.offsets_since(self._kafka, topic, self._pipeline.loaded_ms))

    def _send_last_hour_again(self, former: StatelessStart, server_id: str | None) -> None:
        """The hour ends where the view had come to, since the server may have been away for long."""
        topic, former_id = self._topic(former.origin), self._id(former)
        saved = {partition: self._checkpoint.progress(former_id, partition) for partition in range(topic.partitions)}
        reached_ms = min(each.read_to_ms if each else former.created_ms for each in saved.values())
        uncompacted_ms = int(self._kafka.settings.history.total_seconds() * 1000) // 2
        since = topics.offsets_since(self._kafka, topic, reached_ms - min(UNSAVED_MS, uncompacted_ms))
        offsets = {p: min(since[p], each.offset if each else former.offsets.get(p, 0)) for p, each in saved.items()}
        start = replace(former, created_ms=now_ms(), number=former.number + 1, offsets=offsets, server_id=server_id)
        with DeadLetterTopic(self._kafka, self._names) as topic_of_letters:
            unresolved = topic_of_letters.catch_up().unresolved()
        log.info("The server has restarted. Sending the last hour's changes again", view=self._plan.label)
        self._begin(start, [letter for letter in unresolved if letter.generation == former_id])

    def _resume_after_loss(self, start: StatelessStart, why: str) -> None:
        self._begin(start, [self._missed_changes(self._id(start), why)])

    def _begin(self, start: StatelessStart, letters: Sequence[DeadLetter]) -> None:
        # The letters come first, in case of a crash. Until their generation exists, another worker may remove them.
        letters = [replace(letter, generation=self._id(start)) for letter in letters]
        self._write_letters(letters)
        self._checkpoint.write_start(start)
        self._write_letters(letters)

    def _missed_changes(self, generation_id: str, why: str) -> DeadLetter:
        label = self._plan.label
        reason = (
            f"The view may have missed changes: {why}. `cdc rebuild {label} --force` sends every row again, though "
            f"no delete that was missed. `cdc dlq dismiss --of {label} '{MISSED_CHANGES}'` accepts the loss."
        )
        log.error(reason, view=label, action="still sending changes")
        return DeadLetter(self._plan.source.topic, MISSED_CHANGES, reason, self._plan.name, generation_id)

    def _write_letters(self, letters: Sequence[DeadLetter]) -> None:
        records = {letter.record_key: letter.record_value for letter in letters}
        DeadLetterTopic(self._kafka, self._names).send(records, once=True)

    def _topic(self, origin: Origin) -> Topic:
        if (topic := topics.find(self._kafka, origin.topic)) is None or topic.id != origin.topic_id:
            raise TransientError(f"The topic {origin.topic} was deleted.", "The reader creates it again.")
        return topic
