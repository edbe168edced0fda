"""Reads the facts of one row from its source, Kafka and the store, and has them judged."""

from contextlib import ExitStack, closing, suppress
from copy import copy
from dataclasses import replace
from functools import cache

from msgspec import Raw

from cdc.connector import Connector
from cdc.errors import CdcError, ConfigError, FatalError, TransientError
from cdc.health.figures import Health
from cdc.health.model import BROKEN, assess
from cdc.health.observer import Observer, no_topic_problem, pending_edit
from cdc.health.status import StatusTracker
from cdc.kafka import topics
from cdc.kafka.checkpoint import SchemaTopic, TopicCheckpoint
from cdc.kafka.dead_letters import DeadLetter, listed_key
from cdc.kafka.groups import lag
from cdc.kafka.search import PartitionSearch
from cdc.lookup import ReaderPlace, RowLookup, SourceRow
from cdc.operations.keys import topic_key
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.reader.loop import other_reader_problem
from cdc.reader.ownership import require_own_checkpoint
from cdc.retry import attempts
from cdc.rows import NULL, VERSION_LIMIT
from cdc.schema import Schema
from cdc.sink import Change, Inspector, StoredRow
from cdc.verify import why_unverifiable
from cdc.verify.differences import as_shown
from cdc.why.effects import RowEffects
from cdc.why.events import MOST_EDITS, KeyEvents, SeenEvent, find_letter
from cdc.why.hidden import HIDDEN_FAILURE, HIDDEN_REASON, HiddenValues, hidden_values
from cdc.why.report import EventStep, Explanation, LetterStep, SourceStep, WorkerStep, describe_items
from cdc.why.verdicts import WAIT, Conclusion, KeyEvent, RowEffect, RowFacts, RowLetter, drift_from, judge
from cdc.worker.generations import fillable, is_edited, live_generation, require_compatible
from cdc.worker.shaping import RowShaper

SEARCH_SECONDS = 0.25
READER_SECONDS = 0.4  # for a reader that is only a moment behind
HEALTH_SECONDS = 0.8


def explain(pipeline: LoadedPipeline, plan: ViewPlan, key: str) -> Explanation:
    """Raises `ConfigError` if `key` is none of the view's. Any other failure gives the verdict "unknown"."""
    found, pipeline = Explanation(view=plan.label), copy(pipeline)
    pipeline.views = [plan]  # so that no other view is measured
    with ExitStack() as clients:
        try:
            conclusion = _RowInquiry(pipeline, plan, clients, found).conclude(key)
        except ConfigError:
            raise
        except CdcError as error:
            conclusion = Conclusion("unknown", error.problem, error.remedy or "`cdc status` shows each part's state.")
    found.verdict, found.ok = conclusion.verdict, conclusion.verdict == "right"
    found.summary, found.remedy = (" ".join(map(str.strip, each.splitlines())) for each in conclusion[1:3])
    return found


class _RowInquiry:
    """Asks the source, Kafka and the store about one row, and writes each step into an `Explanation`."""

    def __init__(self, pipeline: LoadedPipeline, plan: ViewPlan, clients: ExitStack, found: Explanation) -> None:
        self._pipeline, self._plan, self._clients, self._found = pipeline, plan, clients, found
        self._observer = clients.enter_context(Observer(pipeline))
        self._context = self._observer.contexts[plan]
        self._search = clients.enter_context(closing(PartitionSearch(pipeline.kafka)))
        self._shaper = RowShaper(plan.shape, pipeline.folder)
        self._tracker: StatusTracker | None = None
        self._schemas: SchemaTopic | None = None
        self._lookup: RowLookup | None = None
        self._hidden = HiddenValues()
        if name := plan.source.connector:
            self._open_source(pipeline.connectors[name])

        if (topic := self._observer.topic(plan)) is None:
            raise FatalError(no_topic_problem(plan), "Check the spelling, or start its writer.")
        self._topic, self._generations = topic, self._context.view.generations()
        if (feed := self._observer.feed(plan, topic, self._generations)) is None:
            raise FatalError(f"The topic {topic.name} has no rows yet.", "Start its writer.")
        require_compatible(self._context.view, feed.schema, plan)
        self._feed = feed
        # Readers see one generation, and workers may be filling another.
        self._followed = next(iter(fillable(self._generations, feed.origin)), None)
        self._served = live_generation(self._generations) or self._followed
        is_of_another_topic = self._served and self._served.origin.topic != topic.name  # its `from` was edited
        if is_of_another_topic and any(each.hidden() for each in pipeline.connectors.values()):
            self._hidden = HiddenValues(is_everywhere=True)
        self._is_opaque = bool(self._context.view.stateless or (name and why_unverifiable(pipeline, plan)))
        self._inspector = cache(self._inspect)
        self._effects = RowEffects(plan.shape, self._shaper, self._hidden, self._inspector)

    def conclude(self, text: str) -> Conclusion:
        key, source = self._row_meant(text)
        self._found.key = Raw(key)
        events = KeyEvents(self._search, self._topic, self._feed, self._schemas, key)
        conclusion = judge(facts := self._look(key, source, events))
        if conclusion.verdict in ("waiting", "unknown") or facts.origin == "stream":
            self._measure_health()
        if conclusion.rests_on_reader and self._lookup:
            may_catch_up = facts.reader and facts.reader.reading and not (facts.refresh or facts.topic_problem)
            for _ in attempts(READER_SECONDS if may_catch_up else 0, longest=0.05):
                if self._lookup.reader_place(key).behind_bytes == 0:
                    break
            again = self._look(key, self._lookup.read(key), events)
            facts = replace(again, is_changing=(again.source, again.last) != (facts.source, facts.last))
            conclusion = judge(facts)
        if self._lookup and facts.source and (facts.source.row or facts.source.problem):
            try:
                self._found.made_of = [] if self._hidden.is_everywhere else self._lookup.parts(key)
            except TransientError as error:
                self._found.note(f"Its rows are not listed. {error.problem}")
        return self._with_health(conclusion, facts)

    def _measure_health(self) -> None:
        """It goes on in the background."""
        if self._tracker is None:
            self._tracker = self._clients.enter_context(closing(StatusTracker(self._pipeline, [self._plan.sink])))
            self._tracker.start_from(self._observer.checkpoints)
            self._tracker.measure(timeout=0)

    def _open_source(self, connector: Connector) -> None:
        plan, checkpoint = self._plan, self._observer.checkpoints[connector.name]
        require_own_checkpoint(connector, checkpoint)
        if (record := self._observer.read_checkpoint(plan)) is None or record.schema is None:
            remedy = "Start `cdc run`. If it is running, `cdc check` says why."
            raise FatalError(f"Nothing has been written to {plan.source.topic} yet.", remedy)
        self._lookup = connector.look_up(plan.source.topic, bytes(record.state))
        if self._lookup is None and type(connector).rows is not Connector.rows:
            self._lookup = _LookupByRows(connector, record)
        if self._lookup:
            self._clients.callback(self._lookup.close)
        if (head := checkpoint.head()) and (other := other_reader_problem(connector, head.definition)):
            self._found.note(other.problem)
        names = self._pipeline.internal_topics(connector.name)
        self._schemas = self._clients.enter_context(SchemaTopic(self._pipeline.kafka, names))
        self._hidden = hidden_values(self._pipeline, plan, checkpoint, self._schemas, self._lookup)

    def _inspect(self, schema: Schema) -> Inspector | None:
        if self._is_opaque or self._served is None:
            return None
        with suppress(FatalError):  # the sink of a foreign topic may have no inspector either
            return self._context.view.inspect(self._served, self._shaper.schema(schema))
        return None

    def _row_meant(self, text: str) -> tuple[bytes, SourceRow | None]:
        """The text may also be an item's id, such as a Redis key."""

        def read(spelling: str) -> tuple[bytes, SourceRow | None]:
            key = topic_key(spelling, self._feed.schema, self._lookup)
            return key, self._lookup.read(key) if self._lookup else None

        inspector = self._inspector(self._feed.schema)
        if inspector is None or (owner := inspector.owner_of(text)) in (None, text):
            return read(text)
        with suppress(ConfigError):
            if (meant := read(text))[1] not in (None, SourceRow()):
                return meant
        return read(str(owner))

    def _look(self, key: bytes, source: SourceRow | None, events: KeyEvents) -> RowFacts:
        """Reads the rest of the facts, in the order that verdicts.py relies on."""
        plan, followed = self._plan, self._followed
        reader = self._lookup.reader_place(key) if self._lookup else None
        # A commit can take a moment to show. Only a second look waits for that, and only for a reader that runs.
        stable = not (events.ends and reader and reader.reading and reader.behind_bytes == 0)
        record, has_queue = self._topic_state(stable)
        positions = self._context.positions(self._topic, followed) if followed else None
        wanted = self._effects.of_source(key, source, self._feed.schema) if source else None
        stored = self._stored(key, wanted)
        letter, unsearched_letters = self._letter(key)
        ends = topics.end_offsets(self._pipeline.kafka, self._topic, stable)

        agrees = bool(wanted and stored and not drift_from(wanted, stored))
        if not agrees and positions and lag(positions, ends):
            self._measure_health()  # during the search, since the row probably waits
        version = stored.version if stored else None
        if version is not None and plan.source.foreign:
            events.at_version(version, ends)  # which tells the key's partition
        events.search(ends, SEARCH_SECONDS / 4 if agrees else SEARCH_SECONDS)
        held = None if version is None else events.at_version(version, ends)
        if stored and stored.by_ids_only and not (wanted and wanted.item):
            upsert = events.last_upsert(SEARCH_SECONDS)
            stored = self._stored(key, self._effects.of_event(upsert)) if upsert or not events.unsearched() else None
            held = events.at_version(stored.version, ends) if stored and stored.version is not None else None
        refused = events.at_version(letter.version, ends) if letter and letter.version is not None else None
        refused, last = refused if refused and letter and refused.version == letter.version else None, events.last

        def judged(event: SeenEvent | None) -> KeyEvent | None:
            if event is None:
                return None
            behind = event.record.offset - positions[event.record.partition] if positions else -1
            return KeyEvent(event.version, self._effects.of_event(event), behind if behind >= 0 else None)

        facts = RowFacts(
            plan.label,
            key.decode(),
            reads=given if isinstance(given := getattr(plan.shape, "source", None), str) else plan.source.topic,
            origin="foreign" if plan.source.foreign else "source" if self._lookup else "stream",
            has_transform=bool(plan.shape.transform),
            is_stateless=bool(self._context.view.stateless),
            source=source,
            wanted=wanted if source else self._effects.of_event(last) if last else RowEffect(),
            reader=reader,
            topic_problem=self._observer.source_problem(record, self._topic) if record else None,
            refresh=record.refresh if record else None,
            has_queue=has_queue,
            last=judged(last),
            held=judged(held),
            unsearched=events.unsearched(),
            unsearched_backlog=events.unsearched(positions) if positions else 0,
            view_lags=bool(positions and lag(positions, ends)),
            obstacle=self._obstacle(),
            letter=RowLetter(*self._place_and_reason(letter, refused), judged(refused)) if letter else None,
            unsearched_letters=unsearched_letters,
            stored=stored,
            newest_version=self._newest_version(last),
            invisible=self._invisible() if stored and stored.items else None,
        )
        is_written_from_held = held is not None and version is not None and version - held.version < MOST_EDITS
        self._describe_way(facts, events, positions)
        uses_only_key = set(plan.shape.used_fields) <= set(self._shaper.schema(self._feed.schema).key)
        has_plain_ids = uses_only_key and bool(self._served and self._served.as_configured)
        describe_items(self._found, facts, self._hidden, held if is_written_from_held else None, last, has_plain_ids)
        return facts

    def _topic_state(self, stable: bool) -> tuple[TopicCheckpoint | None, bool]:
        """What the reader has saved of the topic, and whether it has documents in its queue."""
        if (name := self._plan.source.connector) is None:
            return None, False
        checkpoint = self._observer.checkpoints[name].catch_up(stable)
        if (record := checkpoint.source(self._topic.name)) is None:
            raise FatalError(f"No captured table feeds the view {self._plan.label}.", "`cdc check` says why.")
        return record, bool(checkpoint.jobs().get(self._topic.name))

    def _newest_version(self, last: SeenEvent | None) -> int:
        """An event may show before the checkpoint that committed with it."""
        name = self._plan.source.connector
        head = self._observer.checkpoints[name].catch_up(stable=True).head() if name else None
        return max(head.version, last.version if last else 0) if head else VERSION_LIMIT

    def _stored(self, key: bytes, wanted: RowEffect | None) -> StoredRow | None:
        if (inspector := self._inspector(self._feed.schema)) is None:
            return None
        delete = Change(key, 0, None, self._shaper.schema(self._feed.schema), 0, 0)
        return inspector.look_up(delete, [wanted.item.id] if wanted and wanted.item else [])

    def _invisible(self) -> tuple[str, str] | None:
        try:
            if (inspector := self._inspector(self._feed.schema)) and self._served and self._served.live:
                inspector.require_visible()
        except FatalError as error:
            return error.problem, error.remedy
        return None

    def _obstacle(self) -> tuple[str, str] | None:
        label = self._plan.label
        if self._followed:
            return None if self._followed.live else (f"The rebuild of {label} has not finished.", WAIT)
        if is_edited(self._generations, self._plan):
            problem, _, remedy = pending_edit(self._context).partition("\n")
            return problem, remedy
        if self._generations:
            return f"The view {label} has yet to be filled again from its topic.", WAIT
        return f"No worker has set up the view {label}.", "Start `cdc run`."

    def _letter(self, key: bytes) -> tuple[DeadLetter | None, int]:
        """The reader's comes first, since it is about a later change than any that reached the view."""
        plan, topic, places, unsearched = self._plan, self._topic.name, [], 0
        if plan.source.connector:
            places.append((plan.source.connector, DeadLetter(topic, key.decode(), "")))
        if self._followed:
            places.append((plan.sink, DeadLetter(topic, listed_key(key), "", plan.name, self._followed.id)))
        for component, like in places:
            letter, rest = find_letter(self._pipeline, self._search, component, like)
            if letter:
                return letter, 0
            unsearched += rest
        return None, unsearched

    def _place_and_reason(self, letter: DeadLetter, refused: SeenEvent | None) -> tuple[str, str]:
        hidden = self._hidden
        if letter.view is None:
            is_safe = not hidden.is_everywhere and letter.ts_ms >= hidden.since_ms
            return letter.topic, letter.reason if is_safe else HIDDEN_REASON
        return self._plan.label, letter.reason if hidden.are_absent_from(refused) else HIDDEN_REASON

    def _describe_way(self, facts: RowFacts, events: KeyEvents, positions: dict[int, int] | None) -> None:
        found, partitions = self._found, events.partitions
        if source := facts.source:
            row = found.withhold() if source.row and self._hidden.is_everywhere else as_shown(source.row or NULL)
            found.source = SourceStep(source != SourceRow(), row)
        found.left_out_by, found.unsearched = facts.wanted.left_out if facts.wanted else None, facts.unsearched
        if last := events.last:
            found.event = EventStep(last.op, last.record.ts_ms, last.version, last.record.partition, last.record.offset)
        if self._followed and positions:
            at, end = (sum(offsets[each] for each in partitions) for offsets in (positions, events.ends))
            found.worker = WorkerStep(self._followed.name, None if partitions[1:] else partitions[0], at, end)
        found.dead_letter = facts.letter and LetterStep(facts.letter.place, facts.letter.reason)
        if facts.unsearched_letters:
            found.note("The search did not reach the oldest dead letters. `cdc dlq list` shows them all.")

    def _with_health(self, conclusion: Conclusion, facts: RowFacts) -> Conclusion:
        """The model of health knows why a wait may last, and whether a stream's results are current."""
        is_open = conclusion.verdict in ("waiting", "unknown")
        if self._tracker is None or not (is_open or facts.origin == "stream"):
            return conclusion
        health = assess(self._tracker.measure(HEALTH_SECONDS, most_age=60)).status.views[0].health
        if health.state in ("current", "unknown", "incomplete") or not health.problem:
            return conclusion
        if self._hidden.may_be_stored and health.problem.startswith("The transform "):
            health = Health(health.state, health.step, health.at, HIDDEN_FAILURE)
        self._found.health, problem = health, str(health.problem)
        if conclusion.verdict in ("right", "no_row", "left_out") and health.step not in ("view", "store"):
            summary = "The view has the stream's last result for this key, but the stream is not current."
            return Conclusion("waiting", summary, problem)
        if health.state in (*BROKEN, "waiting") and conclusion.remedy.startswith(WAIT):
            return conclusion._replace(remedy=problem)
        return conclusion


class _LookupByRows(RowLookup):
    """Serves for a connector that offers only the rows that `cdc verify` reads."""

    def __init__(self, connector: Connector, record: TopicCheckpoint) -> None:
        self._connector = connector
        self._rows = connector.rows(record.topic.name, bytes(record.state))

    def read(self, key: bytes) -> SourceRow:
        for page in self._rows.fetch([key]):
            if key in page:
                return SourceRow(page[key], None if page[key] else "It can become no event.")
        return SourceRow()

    def reader_place(self, key: bytes) -> ReaderPlace:
        status = self._connector.status()
        return ReaderPlace(status.reading, status.behind_bytes)

    def close(self) -> None:
        self._rows.close()
