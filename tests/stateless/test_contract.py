"""What the framework does for any stateless view."""

import time
from contextlib import closing

import pytest

from cdc import Batch, Column, Schema, Sink, SinkSettings, StatelessView, TransientError, Type
from cdc.schema import ValueComparison
from cdc.worker.shaping import ShapedView
from cdc.worker.stateless.delivery import EventSender, PlacedEvent
from cdc.worker.stateless.rows import TopicRow, has_same_values, hidden_since
from cdc_redis.sink import RedisSink
from cdc_redis.view import RedisView
from cdc_webhook.sink import WebhookSink, WebhookView
from tests.manual.pages import blocks, page
from tests.stateless.hooks import configure
from tests.stateless.test_webhook import SCHEMA, event

TEXT, NUMBER = Type("text", "text"), Type("integer", "integer")


def schema(**columns):
    listed = (each if isinstance(each, Column) else Column(name, each) for name, each in columns.items())
    return Schema("t", (Column("id", NUMBER), *listed), ("id",))


def embed(**fields):
    return Type("array", "t[]", Type("record", "t", fields=tuple(Column(*each) for each in fields.items())))


def test_guide_opens_with_a_sink_of_30_lines():
    first = blocks(page("plugins"), r"\w+")[0]
    assert "StatelessView" in first and len(first.splitlines()) <= 30


@pytest.mark.parametrize(
    ("old", "new", "of_a_change", "of_an_old_row"),
    [
        (schema(a=TEXT, b=TEXT), schema(b=TEXT), {"a"}, {"a"}),
        (schema(a=TEXT), schema(a=Column("a", TEXT, ValueComparison(masked=True))), {"a"}, {"a"}),
        (schema(a=TEXT), schema(b=TEXT), set(), {"a"}),
        (schema(a=TEXT), schema(b=NUMBER), {"a"}, {"a"}),
        (schema(a=TEXT), schema(a=NUMBER, b=TEXT), set(), set()),
        (schema(a=embed(x=TEXT, y=TEXT)), schema(a=embed(x=TEXT)), {"a"}, {"a"}),
        (schema(a=embed(x=TEXT)), schema(a=embed(x=Type("label", "text"))), {"a"}, {"a"}),
        (schema(a=embed(x=TEXT)), schema(a=embed(x=TEXT, y=TEXT)), set(), set()),
    ],
)
def test_what_the_newest_schema_hides_is_taken_out_of_older_rows(old, new, of_a_change, of_an_old_row):
    assert hidden_since(old, new, keeps_renamed=True) == of_a_change
    assert hidden_since(old, new, keeps_renamed=False) == of_an_old_row


@pytest.mark.parametrize(
    ("now", "is_same"),
    [(b'[{"x":"a","y":"new"}]', True), (b'[{"x":"b","y":"new"}]', False), (b"[]", False), (b"null", False)],
)
def test_change_within_an_embed_counts_though_the_embed_has_gained_a_field(now, is_same):
    old = TopicRow(b'{"id":1,"a":[{"x":"a"}]}', schema(a=embed(x=TEXT)))
    new = TopicRow(b'{"id":1,"a":%b}' % now, schema(a=embed(x=TEXT, y=TEXT)))
    assert has_same_values(old, new, ()) == is_same


def test_error_of_the_system_is_retried_and_its_path_is_not_shown(tmp_path):
    class Unwritable(StatelessView):
        def send(self, events):
            (tmp_path / "secret" / "file").write_text("")

    change = type("Placed", (), {"partition": 0})
    with pytest.raises(TransientError, match=r"^The view all cannot send: No such file or directory\.$"):
        EventSender(Unwritable()).send([PlacedEvent(event(1), change, (0, 0))], Batch([], {}, time.monotonic() + 60))


def test_sink_may_keep_a_property_called_settings():
    class Older(Sink):
        settings = property(lambda self: "its own")
        view = None

    assert Older("p", "s", SinkSettings(type="t", views={"v": {"from": "t"}})).settings == "its own"


def test_topic_that_someone_else_writes_is_refused(offline_rig, receiver):
    configure(offline_rig, receiver, ["t"], {"v": {"from": {"topic": "theirs"}}})
    pipeline = offline_rig.pipeline()
    [finding] = ShapedView(pipeline, pipeline.view("v")).check(SCHEMA)
    assert "someone else writes" in finding.problem


def test_worker_closes_views_of_both_kinds_and_then_their_sinks(rig, receiver, monkeypatch):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    configure(rig, receiver, ["t"], {"v": {"from": "t"}}, cache={"row": {"from": "t", "key": "t:{id}"}})
    closed = []
    for kind in (WebhookView, WebhookSink, RedisView, RedisSink):
        monkeypatch.setattr(kind, "close", lambda self: closed.append(type(self)))
    with closing(rig.start()):
        rig.wait()
        closed.clear()
    assert closed.index(WebhookView) < closed.index(WebhookSink)
    assert closed.index(RedisView) < closed.index(RedisSink)
