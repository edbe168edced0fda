"""Lists the dead letters that stand, and has their rows sent again."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from cdc.foreign.retry import apply_again
from cdc.log.dead_letters import DeadLetter, DeadLetterWriter
from cdc.monitor.observer import Observer
from cdc.pipeline import Pipeline
from cdc.rows import has_columns
from cdc.worker.generations import is_as_configured


@dataclass(frozen=True)
class Entry:
    letter: DeadLetter
    connector: str | None  # whose row it is, unless someone else writes its topic
    sink: str | None  # None if the row never reached its topic
    late_for: str | None = None  # the stream that it came too late for

    @property
    def view(self) -> str | None:
        return self.sink and f"{self.sink}.{self.letter.view}"

    @property
    def holds_no_row(self) -> bool:
        """It is about a record that is no change of a row, which no later event need ever replace."""
        return self.sink is not None and self.letter.version is None


@dataclass(frozen=True)
class Retried:
    dismissed: list[Entry]
    asked: int  # rows that a reader will read again
    applied: int  # records of other people's topics that were given to their views again


def standing(pipeline: Pipeline) -> list[Entry]:
    """Oldest first, without those of tables, views and generations that are gone."""
    with Observer(pipeline) as observer:
        return _standing(observer)


def late(pipeline: Pipeline) -> Iterator[Entry]:
    """The events that streams have listed as late. They hold nothing up, and no retry can help them."""
    for name, stream in pipeline.streams.items():
        yield from (Entry(letter, name, None, name) for letter in stream.late_letters())


def retry(pipeline: Pipeline) -> Retried:
    with Observer(pipeline) as observer:
        entries = _standing(observer)
        _request_refreshes(observer, entries)
        dismissed = [entry for entry in entries if entry.holds_no_row] + _apply_again(observer, entries)
        for sink in pipeline.sinks:
            tombstones = {entry.letter.record_key: None for entry in dismissed if entry.sink == sink}
            DeadLetterWriter(pipeline.kafka, pipeline.internal_topics(sink)).send(tombstones)
    rest = set(entries) - set(dismissed)
    asked = {(entry.letter.topic, entry.letter.key) for entry in rest if entry.connector}
    return Retried(dismissed, len(asked), sum(entry.connector is None for entry in rest))


def _request_refreshes(observer: Observer, entries: list[Entry]) -> None:
    # The keys of records that hold no row go apart, so that one of an absurd size cannot spoil the others' request.
    keys: dict[tuple[str, str, bool], set[bytes]] = defaultdict(set)
    for entry in entries:
        if entry.connector is None:
            continue
        key, topic = entry.letter.key.encode(), entry.letter.topic
        record = observer.checkpoints[entry.connector].source(topic)
        # Compaction would keep such a record in place of the row that has its key.
        if not entry.holds_no_row or (record and record.schema and has_columns(key, record.schema.key)):
            keys[entry.connector, topic, entry.holds_no_row].add(key)
    for (connector, topic, _), listed in keys.items():
        observer.pipeline.connectors[connector].request_refresh(topic, sorted(listed))


def _apply_again(observer: Observer, entries: list[Entry]) -> list[Entry]:
    """The rows of topics that someone else writes. Returns those whose record is gone."""
    gone: set[DeadLetter] = set()
    for plan, context in observer.contexts.items():
        of_view = (each for each in entries if each.view == plan.label)
        letters = [each.letter for each in of_view if not (each.connector or each.holds_no_row)]
        for generation in context.view.generations() if letters else ():
            own = [letter for letter in letters if letter.generation == generation.id]
            if own and is_as_configured(generation, plan):
                gone.update(apply_again(context, generation, own))
    return [entry for entry in entries if entry.letter in gone]


def _standing(observer: Observer) -> list[Entry]:
    entries = []
    for name, checkpoint in observer.checkpoints.items():
        captured = checkpoint.catch_up(settled=True).sources()
        letters = observer.dead_letters(name, settled=True)
        entries += [Entry(letter, name, None) for letter in letters if letter.topic in captured]
    by_sink = {sink: observer.dead_letters(sink) for sink in observer.pipeline.sinks}
    for plan, view in observer.views.items():
        if letters := [letter for letter in by_sink[plan.sink] if letter.view == plan.name]:
            existing = {generation.id for generation in view.generations()}
            entries += [
                Entry(each, plan.source.connector, plan.sink) for each in letters if each.generation in existing
            ]
    return sorted(entries, key=lambda entry: entry.letter.ts_ms)
