"""Today's code reads every record that a release has stored, and loses nothing of it."""

import json

import msgspec
import pytest

from cdc import FatalError, Origin, Schema
from cdc.config.file import PipelineFile
from cdc.kafka.checkpoint import (
    HEAD_KEY,
    CheckpointHead,
    GenerationRecord,
    SinkCheckpoint,
    TopicCheckpoint,
    schema_key,
    topic_key,
)
from cdc.kafka.dead_letters import DeadLetter
from cdc.kafka.records import Record
from cdc.pipeline import LoadedPipeline
from cdc.stored import open_stored
from cdc.topic_names import group_name
from cdc.worker.feed import newest_changes
from cdc_elasticsearch.indexes import IndexMeta
from cdc_elasticsearch.mappings import META_KEY
from cdc_flink.build import StreamBuild, StreamPosition
from cdc_flink.runner.requests import StreamRequest
from cdc_postgres.catalog.documents.planner import definition_of
from cdc_postgres.reader.state import TableState
from cdc_postgres.replication.slot import WalPosition
from cdc_postgres.settings import PostgresSettings
from cdc_redis.bookkeeping import Bookkeeping
from cdc_redis.contributions import RowEntry
from cdc_redis.meta import KeyLayout
from tests.formats.stored import FIXTURES

NOWHERE = {
    "KAFKA_BROKERS": "127.0.0.1:1",
    "DATABASE_URL": "postgresql://127.0.0.1:1/shop",
    "ELASTICSEARCH_URL": "http://127.0.0.1:1",
    "REDIS_URL": "redis://127.0.0.1:1",
}


class Stored:
    def __init__(self, path):
        self.data = json.loads(path.read_text(encoding="utf-8"))
        self.pipeline = LoadedPipeline(PipelineFile("cdc.yaml", json.dumps(self.data["pipeline"]).encode(), NOWHERE))

    def records(self, topic):
        """Those with a value, as (key, value)."""
        records = self.data["topics"].get(topic, {"records": []})["records"]
        return [(each["key"].encode(), each["value"]) for each in records if each["value"]]


def fixtures(kind):
    paths = sorted(FIXTURES.glob(f"{kind}-*.json"))
    assert paths
    return pytest.mark.parametrize("stored", [pytest.param(path, id=path.stem) for path in paths], indirect=True)


@pytest.fixture(scope="module")
def stored(request):
    return Stored(request.param)


def opened(text, shape):
    """A decoder passes over a field that it does not know, so the record is written again and compared."""
    text = text.encode() if isinstance(text, str) else bytes(text)
    numbered = "format" in shape.__struct_fields__
    value = open_stored(text, shape, "It") if numbered else msgspec.json.decode(text, type=shape)
    old = json.loads(text)
    assert without_additions(json.loads(msgspec.json.encode(value)), old) == old
    return value


def without_additions(new, old):
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: without_additions(value, old[key]) for key, value in new.items() if key in old}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(without_additions, new, old))
    return new


@fixtures("*")
def test_checkpoints(stored):
    for name in stored.pipeline.connectors:
        position, state = (
            (StreamPosition, StreamBuild) if name in stored.pipeline.streams else (WalPosition, TableState)
        )
        records = stored.records(stored.pipeline.internal_topics(name).checkpoint)
        positions = [
            opened(opened(value, CheckpointHead).position, position) for key, value in records if key == HEAD_KEY
        ]
        sources = [(key, opened(value, TopicCheckpoint)) for key, value in records if key != HEAD_KEY]
        assert positions and [opened(source.state, state) for _, source in sources]
        assert all(key == topic_key(source.topic.name) for key, source in sources)


@fixtures("*")
def test_schemas_events_and_tombstones(stored):
    for plan in stored.pipeline.views:
        published = stored.records(stored.pipeline.internal_topics(plan.source.connector).schemas)
        schemas = {key: opened(value, Schema) for key, value in published}
        assert all(key == schema_key(schema) for key, schema in schemas.items())
        by_id = {each.id: each for each in schemas.values() if each.topic == plan.source.topic}
        by_id[None] = by_id[max(by_id)]
        records = stored.data["topics"][plan.source.topic]["records"]
        assert records
        for each in records:
            event = json.loads(each["value"]) if each["value"] else {"after": None}
            version = event.get("version") or int(each["headers"]["cdc.version"])
            value = each["value"] and each["value"].encode()
            record = Record(each["key"].encode(), value, 0, 0, None if value else version)
            [change], _, refused = newest_changes([record], 0, by_id.__getitem__)
            assert (change.version, json.loads(change.row or "null"), refused) == (version, event["after"], {})


@fixtures("*")
def test_dead_letters_and_late_events(stored):
    topics = [name for name in stored.data["topics"] if name.endswith(("._dead-letters", ".late"))]
    letters = [(key, opened(value, DeadLetter)) for topic in topics for key, value in stored.records(topic)]
    assert letters
    assert all(key == letter.record_key for key, letter in letters), "a letter under another key is never cleared"


@fixtures("shop")
def test_notes_of_a_sink(stored):
    names, subjects = stored.pipeline.internal_topics("search"), set()
    for key, value in stored.records(names.checkpoint):
        note, (view, generation, subject) = opened(value, GenerationRecord), json.loads(key)
        notes = SinkCheckpoint(stored.pipeline.kafka, names, view)
        notes.apply(Record(key, value.encode(), 0, 0, None))
        subjects.add("stamp" if note.progress else subject)
        assert note.progress is None or notes.progress(generation, subject) == note.progress
        assert subject != "hold" or notes.pause_requested_ms(generation) == note.ts_ms
        assert subject != "missed-deletes" or notes.missed_deletes(generation)
    assert subjects == {"stamp", "hold", "missed-deletes"}


@fixtures("*")
def test_indexes_and_their_groups(stored):
    plans = {f"{stored.pipeline.name}.{plan.label}": plan for plan in stored.pipeline.views}
    assert stored.data["indexes"]
    for index in stored.data["indexes"].values():
        meta = opened(json.dumps(index["mappings"]["_meta"][META_KEY]), IndexMeta)
        assert meta.definition == plans[meta.owner].shape.definition
        assert group_name(stored.pipeline.name, plans[meta.owner].label, meta.uuid) in stored.data["groups"]


@fixtures("shop")
def test_bookkeeping_in_redis(stored):
    plans = [plan for plan in stored.pipeline.views if plan.sink == "cache"]
    assert len({plan.shape.form for plan in plans}) == 5
    for plan in plans:
        keys = Bookkeeping(None, f"{stored.pipeline.name}:cache:{plan.name}").keys
        meta, rows = (stored.data["keys"][key]["value"] for key in keys[:2])
        assert meta["definition"].encode() == plan.shape.definition
        assert opened(meta["origin"], Origin).topic == plan.source.topic
        assert opened(meta["layout"], KeyLayout) == KeyLayout.stored(meta["layout"].encode())
        assert {opened(entry, RowEntry).generation for entry in rows.values()} == {meta["generation"]}


@fixtures("shop")
def test_unchanged_document_has_its_stored_definition(stored):
    settings = PostgresSettings.model_validate(stored.pipeline.file.data["connectors"]["store"])
    checkpoint = dict(stored.records(stored.pipeline.internal_topics("store").checkpoint))
    record = opened(checkpoint[topic_key(stored.pipeline.source("product").topic)], TopicCheckpoint)
    assert opened(record.state, TableState).table.definition == definition_of(settings.documents["product"])


@fixtures("stream")
def test_requests_to_a_stream_and_its_definition(stored):
    context = stored.pipeline.streams["spend"].context
    requests = {key: opened(value, StreamRequest) for key, value in stored.records(context.names.requests)}
    assert all(key == request.record_key for key, request in requests.items())
    assert [each.keys for each in requests.values() if each.resend] == [[b'{"user_id":1}']]
    assert [each.rebuild.definition for each in requests.values() if each.rebuild] == [context.settings.definition]


def test_each_stored_struct_has_a_format_number_of_its_own():
    later = msgspec.defstruct("Later", [("format", int, 2)])
    assert open_stored(b'{"format":2}', later, "It") == later()
    with pytest.raises(FatalError, match="has format 1, and this release reads format 2"):
        open_stored(b'{"format":1}', later, "It")
    with pytest.raises(FatalError, match="has format 2, and this release reads format 1"):
        open_stored(b'{"format":2}', GenerationRecord, "It")
