import json

import msgspec
import pytest

from cdc.verify.differences import MAX_VALUE_BYTES, differences


def listed(expected, found):
    fields = differences(expected.encode(), found.encode())
    return [(each.path, bytes(each.expected).decode(), bytes(each.found).decode()) for each in fields]


@pytest.mark.parametrize(
    ("expected", "found"),
    [
        ('{"a":1,"b":2}', ' { "b": 2,\n "a": 1 } '),
        ('{"a":1.50,"b":[100]}', '{"a":1.5,"b":[1e2]}'),
        ('{"a":"é/"}', r'{"a":"\u00e9\/"}'),
    ],
)
def test_spelling_is_no_difference(expected, found):
    assert listed(expected, found) == []


@pytest.mark.parametrize(
    ("expected", "found"),
    [
        ("9007199254740993", "9007199254740992"),
        ("0.1000000000000000000000000000000000001", "0.1"),
        ("1", "true"),
        ("1", '"1"'),
        ("null", "false"),
        ("{}", "[]"),
    ],
)
def test_values_are_compared_exactly(expected, found):
    assert listed(f'{{"a":{expected}}}', f'{{"a":{found}}}') == [("a", expected, found)]


def test_innermost_fields_are_named_and_absent_is_not_null():
    expected = '{"meta":{"tags":[{"n":1},{"n":2}],"a.b":1},"gone":null}'
    found = '{"meta":{"tags":[{"n":1},{"n":3},{ "n": 4 }],"a.b":2},"new":1}'
    assert listed(expected, found) == [
        ("meta.tags[1].n", "2", "3"),
        ("meta.tags[2]", "", '{"n":4}'),
        ('meta["a.b"]', "1", "2"),
        ("gone", "null", ""),
        ("new", "", "1"),
    ]


@pytest.mark.parametrize(
    "found",
    [
        b"not json",
        b'{"a":"\xff"}',
        b'{"a":"\\ud800"}',
        b'{"a":' + b"[" * 5000 + b"]" * 5000 + b"}",
        b'{"a":1e99999999999999999999}',
    ],
    ids=["text", "bytes", "surrogate", "deep", "exponent"],
)
def test_whatever_a_store_holds_makes_a_report_that_can_be_read(found):
    [field] = json.loads(msgspec.json.encode(differences(b'{"a":1}', found)))
    assert field["found"]


def test_long_value_is_cut_and_says_so():
    [(_, _, found)] = listed('{"a":""}', json.dumps({"a": "x" * 100_000}))
    assert len(found) < MAX_VALUE_BYTES + 100
    assert found.endswith('[... 100002 bytes]"')
