"""How single records of someone else's topic are read."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdc.errors import ConfigError, FatalError
from cdc.kafka.foreign import detect_format
from cdc.kafka.records import Record
from cdc.kafka.topics import Topic
from cdc.view_settings import ForeignTopic
from cdc.worker.foreign import ForeignDecoder, schema_of


def records(*pairs):
    def encoded(part):
        return part if part is None or isinstance(part, bytes) else json.dumps(part, indent=1).encode()

    return [Record(encoded(key), encoded(value), 0, offset, None) for offset, (key, value) in enumerate(pairs)]


def decode(batch, **settings):
    reading = detect_format(ForeignTopic(topic="t", **settings), Topic("t", "id", 1), batch)
    return ForeignDecoder(reading, schema_of("t", reading, None), lambda _: None).decode(batch)


def envelope(op, after=None):
    return {"before": None, "after": after, "op": op, "source": {}}


def wrapped(value, **field):
    return {"schema": {"type": "struct", "fields": [{"field": "v", **field}]}, "payload": {"v": value}}


@pytest.mark.parametrize(
    ("key", "row", "expected"),
    [
        (7, {"id": 7}, b'{"id":7}'),
        ("7", {"id": 7}, b'{"id":"7"}'),
        (b"user 7", {"id": 7}, b'{"key":"user 7"}'),
        ({"schema": {"type": "int32"}, "payload": 7}, {"id": 7}, b'{"id":7}'),
        ({"b": 1, "a": "x"}, {}, b'{"b":1,"a":"x"}'),
    ],
)
def test_key_may_be_an_object_a_scalar_or_text(key, row, expected):
    [change] = decode(records((key, row))).changes
    assert (change.key, change.version, json.loads(change.row)) == (expected, 0, json.loads(expected) | row)


def test_one_key_has_one_spelling():
    [change] = decode(records(({"a": 1, "b": 2}, {}), ({"b": 2, "a": 1}, None))).changes
    assert (change.version, change.row) == (1, None)


def test_majority_decides_the_format_and_the_rest_is_reported():
    good = [({"id": n}, envelope("c", {"id": n})) for n in range(4)]
    odd = [({"id": 7}, {"id": 7}), (b"", envelope("t")), ({"prefix": "p"}, envelope("m")), ({"id": None}, None)]
    decoded = decode(records(*good, *odd))
    assert len(decoded.changes) == 4
    words = ["offset 4 cannot be applied: it is not a Debezium envelope", "truncated", "message", "null"]
    assert all(word in why for word, why in zip(words, decoded.unreadable.values(), strict=True))


def test_topic_of_another_encoding_is_refused_with_the_reason():
    with pytest.raises(FatalError, match="not JSON"):
        decode(records((b"\0\0\0\0\1\2", b"\0\0\0\0\2\xff")))


MAXWELL = {"database": "d", "table": "t", "type": "delete", "ts": 1, "data": {"id": 1}}
MAXWELL_DDL = {"type": "table-create", "database": "d", "table": "t", "def": {}, "ts": 1, "sql": "create table t"}
CANAL = {"database": "d", "table": "t", "type": "DELETE", "isDdl": False, "data": [{"id": "1"}]}
MONGODB_DELETE = envelope("d") | {"source": {"connector": "mongodb"}}


@pytest.mark.parametrize(
    ("values", "settings", "writer"),
    [
        ([MAXWELL_DDL, MAXWELL_DDL, MAXWELL], {}, "Maxwell"),
        ([{"id": 1}, MAXWELL], {}, "Maxwell"),
        ([MAXWELL], {"format": "debezium"}, "Maxwell"),
        ([{"id": 1}, CANAL], {}, "Canal"),
        ([envelope("c", '{"_id": 1}'), MONGODB_DELETE, MONGODB_DELETE], {}, "MongoDB"),
    ],
)
def test_envelope_that_is_not_read_is_refused_by_name(values, settings, writer):
    with pytest.raises(FatalError, match=f"have .*{writer}.*, which is not read"):
        decode(records(*(({"id": 1}, value) for value in values)), **settings)


def test_envelope_among_plain_rows_is_a_row_only_if_the_file_says_so():
    rows = [{"id": 1}, {"op": "c"}, {"database": "d", "table": "t", "type": "audit", "data": {}}]
    batch = records(*enumerate([*rows, MAXWELL, CANAL, envelope("c", {"id": 5}), {}], 1))
    decoded = decode(batch)
    assert [change.offset for change in decoded.changes] == [0, 1, 2, 6]
    writers = ["Maxwell", "Canal", "Debezium"]
    assert all(writer in why for writer, why in zip(writers, decoded.unreadable.values(), strict=True))
    assert len(decode(batch, format="json").changes) == 7


def test_flattened_delete_deletes_the_row():
    flags = [{"__deleted": "true"}, {"__deleted": True}, {"__deleted": "false"}, {"inner": {"__deleted": "true"}}]
    changes = decode(records(*(({"id": n}, {"id": n, **flag}) for n, flag in enumerate(flags)))).changes
    assert [change.row is None for change in changes] == [True, True, False, False]


def test_placeholder_is_refused_and_a_mention_of_it_is_not():
    rows = [{"text": "about __debezium_unavailable_value"}, {"text": "__debezium_unavailable_value"}]
    decoded = decode(records(*((1, row) for row in rows)))
    assert ([each.version for each in decoded.changes], [each.change.version for each in decoded.rejections]) == (
        [0],
        [1],
    )


DECIMAL = {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}}


@pytest.mark.parametrize(
    ("value", "field", "expected"),
    [
        ("/w==", DECIMAL, "-0.01"),
        (12.5, DECIMAL, "12.5"),
        (-719163, {"type": "int32", "name": "org.apache.kafka.connect.data.Date"}, "+0000-12-31"),
        (2932897, {"type": "int32", "name": "io.debezium.time.Date"}, "+10000-01-01"),
        (-1, {"type": "int64", "name": "io.debezium.time.NanoTimestamp"}, "1969-12-31T23:59:59.999999999"),
        (10_000, {"type": "int64", "name": "org.apache.kafka.connect.data.Timestamp"}, "1970-01-01T00:00:10"),
        (-5_400_000_000, {"type": "int64", "name": "io.debezium.time.MicroTime"}, "-01:30:00"),
        (-500, {"type": "int32", "name": "io.debezium.time.Time"}, "-00:00:00.5"),
        (-1_500_000, {"type": "int64", "name": "io.debezium.time.MicroDuration"}, "PT-1.5S"),
    ],
)
def test_connect_types_become_ours(value, field, expected):
    [change] = decode(records((1, wrapped(value, **field)))).changes
    assert json.loads(change.row)["v"] == expected


DATE = {"type": "int32", "name": "io.debezium.time.Date"}


@pytest.mark.parametrize(
    ("key", "value", "settings", "expected"),
    [
        ({"v": 19000}, wrapped(19000, **DATE), {}, "2022-01-08"),
        (19000, wrapped(19000, **DATE), {"key": "v"}, "2022-01-08"),
        ({"v": "2022-01-08"}, wrapped(19000, **DATE), {}, "2022-01-08"),
        ({"v": "/w=="}, wrapped("/w==", **DECIMAL), {}, "-0.01"),
        (wrapped(19000, **DATE), {"v": 19000}, {}, "2022-01-08"),
    ],
)
def test_schema_of_the_key_or_of_the_row_serves_both(key, value, settings, expected):
    [change] = decode(records((key, value)), **settings).changes
    assert json.loads(change.key) == json.loads(change.row) == {"v": expected}
    [delete] = decode(records((key, value), (key, None)), **settings).changes
    assert (delete.key, delete.row) == (change.key, None)


def test_key_that_was_found_without_its_type_still_fits_its_row_and_no_other():
    batch = records(({"v": 19000}, wrapped(19000, **DATE)), ({"v": 19001}, wrapped(19000, **DATE)))
    reading = detect_format(ForeignTopic(topic="t"), Topic("t", "id", 1), records(({"v": 1}, {})))
    decoded = ForeignDecoder(reading, schema_of("t", reading, None), lambda _: None).decode(batch)
    assert ([each.row for each in decoded.changes], len(decoded.unreadable)) == ([b'{"v":"2022-01-08"}'], 1)


def array(element, name=""):
    return {"type": "array", "name": name, "items": {"type": element}}


@pytest.mark.parametrize(
    ("field", "earlier", "is_doubtful"),
    [
        (array("double", "io.debezium.data.DoubleVector"), None, True),
        (array("int16"), None, True),
        ({"type": "struct", "name": "io.debezium.data.geometry.Geometry"}, None, True),
        (array("string"), None, False),
        ({"type": "struct", "name": "io.debezium.data.geometry.Point"}, None, False),
        (None, [0.5, 1.0], True),
        (None, {"wkb": "AQ==", "srid": None}, True),
        (None, "[0.5]", False),
    ],
)
def test_null_that_may_stand_for_an_unchanged_value_is_refused(field, earlier, is_doubtful):
    def event(op, value=None, before=None, connector="postgresql"):
        payload = envelope(op, {"v": value}) | {"before": before, "source": {"connector": connector}}
        row = {"field": "after", **wrapped(None, **field)["schema"]} if field else None
        return {"schema": {"type": "struct", "fields": [row]}, "payload": payload} if field else payload

    whole = [event("c", earlier), event("c"), event("u", before={"v": None}), event("u", connector="mysql")]
    decoded = decode(records(*enumerate([*whole, event("u")], 1)))
    assert [each.change.offset for each in decoded.rejections] == [4] * is_doubtful
    assert len(decoded.changes) == 5 - is_doubtful


JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(st.characters(), max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["id", "v", "scale", "value"]), inner),
    max_leaves=4,
)
NAMES = ["time.Date", "time.MicroTimestamp", "time.Time", "data.Json", "data.VariableScaleDecimal"]
FIELDS = st.sampled_from([DECIMAL, *({"type": "int64", "name": f"io.debezium.{name}"} for name in NAMES)])


@given(
    st.binary(max_size=8) | JSON.filter(bool),
    st.binary(max_size=8) | JSON | st.builds(lambda v, f: wrapped(v, **f), JSON, FIELDS),
)
def test_any_record_is_either_a_change_or_reported(key, value):
    decoded = decode(records((-5, {"id": -5}), (-6, {"id": -6}), (key, value)))
    assert any(change.offset == 2 for change in decoded.changes) or decoded.unreadable
    assert all(change.row is None or isinstance(json.loads(change.row), dict) for change in decoded.changes)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"topik": "a"}, "from.topik: unknown key. Did you mean 'topic'"),
        ({"topic": "a b"}, "from.topic: a topic's name is"),
        ({"topic": "a", "format": "avro"}, "from.format: Input should be 'debezium' or 'json'"),
        (["a"], "from: expected a table's name, or {topic: NAME}"),
    ],
)
def test_mistakes_in_from_are_named(offline_rig, source, message):
    offline_rig.configure(["items"], search={"items": {"from": source}})
    with pytest.raises(ConfigError) as raised:
        offline_rig.pipeline()
    assert message in str(raised.value)
    assert len(str(raised.value).splitlines()) == 1
