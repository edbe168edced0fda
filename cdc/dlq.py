"""Lists the dead letters that stand, and has their rows sent again."""

from collections import defaultdict
from dataclasses import dataclass

from cdc.config.pipeline import Pipeline
from cdc.log.dead_letters import DeadLetter, DeadLetterWriter
from cdc.monitor.observer import Observer
from cdc.worker.changes import is_key


@dataclass(frozen=True)
class Entry:
    letter: DeadLetter
    connector: str  # whose row it is
    sink: str | None  # None if the row never reached its topic

    @property
    def view(self) -> str | None:
        return self.sink and f"{self.sink}.{self.letter.view}"

    @property
    def foreign(self) -> bool:
        """It is about a record that the reader did not write, which no later event need ever replace."""
        return self.sink is not None and self.letter.version is None


def standing(pipeline: Pipeline) -> list[Entry]:
    """Oldest first, without those of tables, views and generations that are gone."""
    with Observer(pipeline) as observer:
        return _standing(observer)


def retry(pipeline: Pipeline) -> list[Entry]:
    """Ask for each letter's row to be read again, and dismiss the foreign ones. Returns them all."""
    with Observer(pipeline) as observer:
        entries = _standing(observer)
        # Foreign keys go apart from the rest, so that one of an absurd size cannot spoil their request.
        keys: dict[tuple[str, str, bool], set[bytes]] = defaultdict(set)
        for entry in entries:
            key, topic = entry.letter.key.encode(), entry.letter.topic
            record = observer.checkpoints[entry.connector].source(topic)
            # Compaction would keep a foreign record in place of the row that has its key.
            if not entry.foreign or (record and record.schema and is_key(key, record.schema)):
                keys[entry.connector, topic, entry.foreign].add(key)
    for (connector, topic, _), listed in keys.items():
        pipeline.connectors[connector].request_refresh(topic, sorted(listed))
    for sink in pipeline.sinks:
        dismissed = {entry.letter.record_key: None for entry in entries if entry.foreign and entry.sink == sink}
        DeadLetterWriter(pipeline.kafka, pipeline.internal_topics(sink)).send(dismissed)
    return entries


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
