"""Decides which values `cdc why` may show.

The source is read with its hidden columns left out. An event, an item or a dead letter may be older than the settings
that hide a column, and a rename or a transform may have put that column anywhere in it. So its values are shown only
if it is known to be younger than the last change that could have hidden one.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from cdc.kafka.checkpoint import Checkpoint, SchemaTopic, TopicCheckpoint
from cdc.kafka.definitions import Definition
from cdc.kafka.records import read_topic
from cdc.lookup import RowLookup
from cdc.padding import fields_of
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.schema import Column, Schema
from cdc.stored import open_stored
from cdc.topic_names import definitions_topic
from cdc.why.events import SeenEvent

HIDDEN_REASON = "Its reason is not shown, since it may quote a column that is hidden now."
HIDDEN_FAILURE = f"The transform fails. {HIDDEN_REASON}"
HIDDEN_CONDITION = "a condition of the document, which is not shown since it may be about a column that is hidden now"


@dataclass(frozen=True)
class HiddenValues:
    """What is known of the hidden columns behind one view."""

    names: frozenset[str] = frozenset()  # also as the view renames them
    since_ms: int = 0  # what was written earlier may hold a value that is hidden now
    schema_id: int = 0  # and so may the rows of earlier schemas
    is_everywhere: bool = False  # even the source's row may

    @property
    def may_be_stored(self) -> bool:
        return bool(self.is_everywhere or self.since_ms or self.schema_id)

    def are_absent_from(self, event: SeenEvent | None) -> bool:
        """Whether the event is free of them, and so is all that was made of it. None stands for an unknown one."""
        if not self.may_be_stored:
            return True
        if self.is_everywhere or event is None or event.change is None:
            return False
        return event.change.schema.id >= self.schema_id and event.record.ts_ms >= self.since_ms

    def are_named_in(self, text: str) -> bool:
        """Someone may have put a hidden column's true value into the store."""
        return any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text) for name in self.names)


def hidden_values(
    pipeline: LoadedPipeline, plan: ViewPlan, checkpoint: Checkpoint, schemas: SchemaTopic, lookup: RowLookup | None
) -> HiddenValues:
    assert plan.source.connector
    if plan.source.connector in pipeline.streams:  # no result says which rows it was computed from
        return HiddenValues(is_everywhere=_may_be_in_inputs(pipeline, plan.source.connector))
    names = lookup.hidden if lookup else frozenset()
    if lookup and lookup.shows_hidden:
        return HiddenValues(is_everywhere=True)
    if not (names or pipeline.connectors[plan.source.connector].hidden()):
        return HiddenValues()
    found = _of_topic(pipeline, plan.source.connector, plan.source.topic, checkpoint, schemas)
    names |= {new for old, new in plan.shape.rename.items() if old in names}
    return HiddenValues(names, found.since_ms, found.schema_id, found.is_everywhere and lookup is None)


def last_narrowed(schemas: Sequence[Schema]) -> Schema | None:
    """The last schema in which a field went, or took another type or mask, as when it is excluded or masked."""
    narrowed = [new for old, new in pairwise(schemas) if not set(_fields(old.columns)) <= set(_fields(new.columns))]
    return narrowed[-1] if narrowed else schemas[0] if schemas and schemas[0].id > 1 else None  # earlier ones are lost


def last_rewritten_ms(record: TopicCheckpoint, hidden_ms: Sequence[int]) -> int:
    """From when on its events are free of what was hidden at these times. A refresh that was under way starts over."""
    if not hidden_ms:
        return 0
    within = (each for each in hidden_ms if record.refresh or each <= record.refreshed_version // 1000)
    return max([record.refresh_began_ms, *within])


def _times_of_hiding(pipeline: LoadedPipeline, name: str) -> list[int]:
    """When each version of the file was deployed that may hide more of this connector than the one before."""
    topic = definitions_topic(pipeline.name)
    deployed = [
        (each.ts_ms, set(open_stored(each.value, Definition, f"A record in {topic}").hidden.get(name, ())))
        for each in read_topic(pipeline.kafka, topic)
        if each.value
    ]
    return [ts_ms for (_, before), (ts_ms, after) in pairwise(deployed) if after - before]


def _of_topic(
    pipeline: LoadedPipeline, name: str, topic: str, checkpoint: Checkpoint, schemas: SchemaTopic
) -> HiddenValues:
    connector, head, record = pipeline.connectors[name], checkpoint.head(), checkpoint.source(topic)
    narrowed = last_narrowed(schemas.read().all(topic))
    since_ms = narrowed.declared_ms if narrowed else 0
    # The field may still be there: a document's SQL fills it from elsewhere, or another merged table has that column.
    if record and (connector.is_document(topic) or len(connector.tables_of(topic, bytes(record.state))) > 1):
        since_ms = max(since_ms, last_rewritten_ms(record, _times_of_hiding(pipeline, name)))
    is_undeployed = head is None or head.definition != connector.definition
    return HiddenValues(frozenset(), since_ms, narrowed.id if narrowed else 0, is_undeployed)


def _may_be_in_inputs(pipeline: LoadedPipeline, stream: str) -> bool:
    for connector, topic in pipeline.streams[stream].upstreams.values():
        names = pipeline.internal_topics(connector.name)
        if connector.name in pipeline.streams:
            if _may_be_in_inputs(pipeline, connector.name):
                return True
        elif connector.hidden():
            with Checkpoint(pipeline.kafka, names) as checkpoint, SchemaTopic(pipeline.kafka, names) as schemas:
                if _of_topic(pipeline, connector.name, topic, checkpoint.catch_up(stable=True), schemas).may_be_stored:
                    return True
    return False


def _fields(columns: Sequence[Column], before: tuple[str, ...] = ()) -> Iterator[object]:
    for column in columns:
        mask = column.comparison.mask if column.comparison else ""
        yield *before, column.name, column.type.kind, column.type.name, mask
        yield from _fields(fields_of(column.type), (*before, column.name))
