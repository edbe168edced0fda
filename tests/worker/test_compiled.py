"""The worker's compiled code and shortcuts give the plain code's results or errors, on sound and on damaged input."""

import os
import random
from collections import Counter
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest
from msgspec.structs import replace

from cdc import Change
from cdc.kafka.records import Record
from cdc.padding import padded, stand_in
from cdc.rows import envelope_template, field_prefixes
from cdc.schema import NullField
from cdc.worker import feed
from cdc_elasticsearch import documents, mappings
from cdc_redis import contributions
from tests.sinks.direct import schema_of

ROUNDS = int(os.environ.get("CDC_TEST_FUZZ", 8000))
PLAIN = [b"0", b"7", b"-12", b'"a"', b'"b c"']
ODD = [
    *(b"null", b"true", b"false", b"-0", b"1.50", b"1e+400", b"9" * 30, b'""', b'"null"', b'"a:b"', b'"a/b"'),
    *(rb'"a\"b\\c\/\n"', rb'"\u00e9\u0000"', rb'"\ud83d\ude00"', '"é€𝄞\x7f"'.encode(), b'"_cdc:"', b'"sha256:"'),
    *(b"{}", b"[]", b'{"a":[1,{"b":"]}"},null],"\xc3\xa9":-1E-2}', b'{"a": 1}', b"[1,\n2]", b'"infinity"'),
    *(b"[" * depth + b"]" * depth for depth in (63, 64, 65)),
    *(b'"%b"' % (b"x" * size) for size in (31, 32, 255, 256, 512, 513, 65_535, 65_536)),
]
INVALID = [b"01", b"1.", b"1e", b"-", b"nul", b"[1,]", b'{"a"}', rb'"\x"', rb'"\u12g4"', rb'"\ud800"', b'"\t"']
ODD_BYTES = b'\0\n "+,-.:019E[\\]deflntu{}\x80\xc3\xff'
ITEMS = schema_of(id="integer", name="text", body="json")
SCHEMAS = [
    ITEMS,
    schema_of(("name", "id"), id="integer", name="text", **{'é"': "timestamptz"}),
    schema_of(("body",), body="json", id="integer"),
    schema_of(id="text", _id="text", until="timestamptz"),
    schema_of(id="text", until="timestamptz"),
]


def damaged(rng, data):
    at = rng.randrange(len(data))
    byte = bytes([rng.choice(ODD_BYTES)])
    return rng.choice([data[:at], data[:at] + data[at + 1 :], *(data[:at] + byte + data[at + n :] for n in (0, 1))])


def object_of(rng, names, odd=ODD):
    values = (rng.choice(odd if rng.random() < 0.3 else PLAIN) for _ in names)
    return b"".join(prefix + value for prefix, value in zip(field_prefixes(names), values, strict=True)) + b"}"


def change_of(rng, schema):
    """A sink is given valid JSON, though it may not be UTF-8, nor have the schema's columns."""
    names = [each.name for each in schema.columns]
    row = object_of(rng, rng.choice([*[names] * 8, names[:1], names[::-1], [*names, "more"]]), [*ODD, b'"\xff"'])
    version = rng.choice([0, 9, 10, 2**53 - 1])
    return Change(object_of(rng, schema.key), version, row if rng.random() < 0.9 else None, schema, 0, 0)


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (ValueError, msgspec.DecodeError, *contributions.UNUSABLE) as error:
        return repr(error)


def record_of(rng, offset):
    schema_id, version = rng.choice([1, 1, 1, 1, 2, 3, 4]), rng.choice([*range(12), 2**53 - 1, 2**53, 2**64 + 5, -1])
    names = SCHEMAS[1].key if schema_id == 2 else ITEMS.key
    key = object_of(rng, names, ODD[:18] + INVALID)
    if rng.random() < 0.05:
        return Record(key, None, 0, offset, version)
    before, after = (rng.choice([b"null", *[object_of(rng, ["id", "name"], ODD[:-2] + INVALID)] * 9]) for _ in "ab")
    source = rng.choice([*[{"table": "items"}] * 9, {"table": "é"}, {"schema_id": "twice"}])
    op = rng.choice([b"c", b"u", b"r", b"d"])
    value = envelope_template(source, schema_id) % (before, after, op, 1, version, 2, 3, 4)
    key, value = (damaged(rng, each) if rng.random() < 0.15 else each for each in (key, value))
    return Record(key, value, rng.randrange(2), offset, None)


def test_compiled_code_finds_the_same_changes():
    compiled, rng, left = import_module("cdc.worker._events"), random.Random(1), []
    newest = replace(
        schema_of(id="integer", name="text", stock="integer"), id=9, null_fields=(NullField(("stock",), 0),)
    )
    schemas = {None: ITEMS, 1: ITEMS, 2: SCHEMAS[1], 3: padded(ITEMS, newest)}

    def take_ordinary(*arguments):
        return (left.append(record) or record for record in compiled.take_ordinary(*arguments))

    for _ in range(ROUNDS // 4):
        arguments = [record_of(rng, offset) for offset in range(12)], rng.choice([0, 3]), schemas.get
        with mock.patch.object(feed, "_compiled", None):
            expected = feed.newest_changes(*arguments)
        with mock.patch.object(feed, "_compiled", SimpleNamespace(take_ordinary=take_ordinary)):
            assert feed.newest_changes(*arguments) == expected
    assert len(left) < 0.9 * 3 * ROUNDS


@pytest.mark.parametrize("form", ["hash", "json"])
def test_compiled_code_packs_the_same_calls_to_redis(form):
    compiled, rng, packed = import_module("cdc_redis._packer"), random.Random(2), Counter()
    templates = ["item:{id}", "{id}", "é{id}/{name}!", "{id}-{id}", 'a"{id}', "item:{body}", "item:{name}"]
    for template, schema in ((template, schema) for template in templates for schema in SCHEMAS):
        plain, fast = (contributions.ContributionBuilder(form, template, None, None, False, {}, None) for _ in "ab")
        for builder, module in ((plain, None), (fast, compiled)):
            with mock.patch.object(contributions, "_compiled", module):
                builder._prepare(schema)
        for _ in range(ROUNDS // 10 if fast._packer else 0):
            change = change_of(rng, schema)
            assert outcome(fast.packed, change, "g1") == outcome(plain.packed, change, "g1"), (template, change)
            packed[fast._packer.pack(change, "g1") is not None] += 1
            if change.row:  # what is not JSON may be declined or not, but must do no harm
                fast._packer.pack(replace(change, key=damaged(rng, change.key)), "g1")
                fast._packer.pack(replace(change, row=damaged(rng, change.row)), "g1")
    assert min(packed[True], packed[False]) > ROUNDS / 10


@pytest.mark.parametrize("routing", [None, "id"])
@pytest.mark.parametrize("schema", SCHEMAS)
def test_shortcut_to_a_bulk_request_gives_the_same_lines(schema, routing):
    builder, rng = documents.DocumentBuilder(None, "items", routing), random.Random(3)
    fields = mappings.default_fields(schema.columns, "Elasticsearch")
    builder._read_mapping = lambda: SimpleNamespace(fields_for=lambda _: fields)
    for _ in range(ROUNDS // 10):
        change = change_of(rng, schema)
        assert outcome(builder.lines, change) == outcome(lambda each: builder.action(each).lines(), change), change


def test_rows_of_a_schema_and_of_its_stand_in_take_turns_without_a_request_each():
    newest = replace(ITEMS, null_fields=(NullField(("name",), 0),))
    builder = documents.DocumentBuilder(None, "items", None)
    builder._read_mapping = mock.Mock(return_value=SimpleNamespace(fields_for=lambda _: {}))
    for schema in [newest, stand_in(newest)] * 5:
        builder.lines(Change(b'{"id":1}', 1, b'{"id":1}', schema, 0, 0))
    assert builder._read_mapping.call_count == 2
