"""The verdicts that a running pipeline passes through too quickly to be asked, and how keys are read."""

import pytest

from cdc import Column, ConfigError, Item, Progress, Schema, Type
from cdc.kafka.checkpoint import TopicCheckpoint
from cdc.lookup import ReaderPlace, SourceRow
from cdc.operations.keys import topic_key
from cdc.schema import ValueComparison
from cdc.sink import StoredRow
from cdc.view_settings import ShapeSettings
from cdc.why.hidden import last_narrowed, last_rewritten_ms
from cdc.why.verdicts import KeyEvent, RowEffect, RowFacts, judge
from cdc_postgres.tracer.tokens import conditions, tokenize

OLD, NEW = (RowEffect(row, Item("1", row)) for row in (b'{"n":1}', b'{"n":2}'))
STALE = {"stored": StoredRow([OLD.item], 5), "last": KeyEvent(5, OLD), "held": KeyEvent(5, OLD)}
SENT = {"stored": None, "is_stateless": True, "last": KeyEvent(6, NEW)}
FAILING = {"source": SourceRow(problem="Its SQL failed."), "wanted": RowEffect(rejected="Its SQL failed.")}
BEHIND = ReaderPlace(True, 4096)


@pytest.mark.parametrize(
    ("facts", "verdict", "words"),
    [
        ({**STALE, "reader": BEHIND}, "waiting", "the reader is 4,096 bytes behind"),
        ({**STALE, "has_queue": True}, "waiting", "queue of documents"),
        ({**STALE, "has_queue": True, "refresh": Progress(5, 0, queued_ms=1)}, "waiting", "queue of documents"),
        ({**STALE, "is_changing": True}, "waiting", "being written"),
        ({**STALE, "topic_problem": "It was dropped."}, "waiting", "items is stopped"),
        ({**FAILING, "topic_problem": "Its keys cannot be listed."}, "waiting", "items is stopped"),
        ({"refresh": Progress(5, 9)}, "waiting", "a snapshot of items has not reached it (5 of about 9 rows"),
        ({"refresh": Progress(5, 9), "unsearched": 7}, "unknown", "7 older records that the search did not reach"),
        ({"reader": BEHIND, "unsearched": 7}, "unknown", "7 older records"),
        ({"obstacle": ("It is being rebuilt.", ""), "last": KeyEvent(6, NEW, 30)}, "waiting", "rebuilt, and the row"),
        ({**STALE, "unsearched": 9, "unsearched_backlog": 9}, "waiting", "behind at most 9 records"),
        ({**STALE, "unsearched": 9, "unsearched_backlog": 9, "reader": BEHIND}, "waiting", "may be waiting"),
        (
            {"stored": StoredRow([Item("1", OLD.row, 99)], 99), "last": KeyEvent(6, NEW, 3), "newest_version": 6},
            "edited",
            "edited",
        ),
        (STALE, "lost", "never reached the view"),
        ({**STALE, "last": KeyEvent(6, NEW)}, "lost", "still holds an earlier one"),
        ({"last": KeyEvent(6, NEW), "unsearched_letters": 3}, "unknown", "may have rejected it"),
        ({"stored": StoredRow(is_contested=True)}, "rejected", "another row makes the same key"),
        ({"stored": StoredRow(is_contested=True), "view_lags": True}, "waiting", "gives up its key"),
        ({"stored": StoredRow([Item("1", b"{}", expired=True)])}, "left_out", "expired"),
        ({"stored": StoredRow([NEW.item]), "invisible": ("The alias has a filter.", "")}, "edited", "alias"),
        ({"stored": None, "last": KeyEvent(6, NEW)}, "unknown", "cannot show its item"),
        (SENT, "right", "Nothing of this row waits"),
        ({**SENT, "unsearched_letters": 3}, "unknown", "may have rejected it"),
    ],
)
def test_verdict(facts, verdict, words):
    given = {"source": SourceRow(NEW.row), "wanted": NEW, "reader": ReaderPlace(True, 0), **facts}
    conclusion = judge(RowFacts("search.items", '{"id":1}', "items", **given))
    assert (conclusion.verdict, words in conclusion.summary) == (verdict, True), conclusion


def schema(**kinds):
    return Schema("t", tuple(Column(name, Type(kind, kind)) for name, kind in kinds.items()), tuple(kinds))


PAIR = schema(id="integer", lang="text")


@pytest.mark.parametrize("text", ["7:en", "+07:en", "7, en", '{"lang": "en", "id": "7"}'])
def test_spellings_of_one_key(text):
    assert topic_key(text, PAIR) == b'{"id":7,"lang":"en"}'


@pytest.mark.parametrize("text", ["7", "x:en", '{"id": 7}', '{"id": 7, "lang"', "7:\udcff", "", "7.5:en"])
def test_text_that_is_no_key_is_refused_with_the_keys_columns(text):
    with pytest.raises(ConfigError, match=r"The key is id \(integer\), lang \(text\)"):
        topic_key(text, PAIR)


@pytest.mark.parametrize("text", ["7:a:b", r"7:a\:b"])
def test_colon_within_a_value(text):
    assert topic_key(text, PAIR) == b'{"id":7,"lang":"a:b"}'


def test_null_is_not_the_text_null():
    assert topic_key('{"id": 7, "lang": null}', PAIR) == b'{"id":7,"lang":null}'


def test_id_may_be_in_braces():
    assert topic_key("{a}", schema(slug="text")) == b'{"slug":"{a}"}'
    with pytest.raises(ConfigError, match="not a JSON object"):
        topic_key("{slug:a}", schema(slug="text"))  # as a shell leaves it


@pytest.mark.parametrize(
    ("before", "found", "after"),
    [
        ("SELECT count(*) FILTER (WHERE x) AS where FROM t WHERE", ["a", "(b OR c)", "t.order = ' AND '"], "LIMIT 1"),
        ("SELECT 1 WHERE", ["a BETWEEN 1 AND 2", "CASE WHEN b AND c THEN d END", "e"], "GROUP BY 1"),
        ("SELECT 1 WHERE", ["a AND b OR c AND d"], "UNION SELECT a AND b"),
        ("SELECT 1 HAVING", ["mode() WITHIN GROUP (ORDER BY a) > 1", "EXISTS (SELECT WHERE a AND b)"], "-- AND c"),
    ],
)
def test_conditions_of_a_query(before, found, after):
    text = f"{before} {' AND '.join(found)} {after}"
    assert [text[each[0].start : each[-1].end] for each in conditions(tokenize(text))] == found


def test_values_under_an_earlier_mask_are_hidden():
    masked = [Column("a", Type("label", "text"), ValueComparison(masked=True, mask=mask)) for mask in "xyy"]
    assert last_narrowed([Schema("t", (column,), (), number) for number, column in enumerate(masked, 1)]).id == 2


@pytest.mark.parametrize(
    ("hidden_ms", "refresh", "since_ms"),
    [([], None, 0), ([5], None, 10), ([15, 25], None, 15), ([15, 25], Progress(1, 2), 25)],
)
def test_what_a_refresh_read_before_a_column_was_hidden_may_hold_it(hidden_ms, refresh, since_ms):
    record = TopicCheckpoint("t", None, refresh=refresh, refresh_began_ms=10, refreshed_version=20_000)
    assert last_rewritten_ms(record, hidden_ms) == since_ms


def test_condition_is_written_as_in_the_file():
    where = {"a": None, "b": {"ne": "x y"}, "c": [1, "null"], "d": {"not_in": [1, 2], "lte": "2026-01-01"}}
    assert list(map(str, ShapeSettings(where=where).where)) == [
        "{a: null}",
        '{b: {ne: "x y"}}',
        '{c: [1, "null"]}',
        "{d: {lte: 2026-01-01}}",
        "{d: {not_in: [1, 2]}}",
    ]
