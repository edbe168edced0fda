"""The compiled decoder gives the plain one's bytes or errors, on sound input and on damaged input."""

import os
import random
import struct
import time
from collections import deque
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from itertools import product, takewhile
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest

from cdc.reader import writer
from cdc.reader.transaction import RECORD_OVERHEAD_BYTES
from cdc.rows import envelope_template
from cdc_postgres import compiled
from cdc_postgres.reader.changes import ColumnLayout
from cdc_postgres.reader.tables import CapturedTable, RowEmitter
from cdc_postgres.reader.toast import ToastResolver
from cdc_postgres.replication import pgoutput
from cdc_postgres.replication.slot import PositionTracker, WalPosition
from cdc_postgres.rows import RowEncoder, UnsendableRow, split_line
from cdc_postgres.values import _SCALARS, COMPILED_FORMS, PgType

ROUNDS = int(os.environ.get("CDC_TEST_FUZZ", 8000))
ERRORS = (pgoutput.PgoutputError, UnsendableRow, ValueError, msgspec.DecodeError)
SAMPLES = {
    "int8out": ["0", "-9223372036854775808"],
    "boolout": ["t", "f"],
    "float8out": ["1.5e+300", "-0", "NaN", "-Infinity"],
    "numeric_out": ["130.00", "NaN"],
    "textout": ["", "plain", 'a"b\\c/\x7f', "".join(map(chr, range(1, 33))), "é€𝄞\ud7ff\ue000\U0010ffff", "x" * 70_000],
    "date_out": ["2026-01-02", "0044-03-15 BC", "12345-01-01", "infinity", "-infinity"],
    "timestamptz_out": ["2026-01-02 03:04:05.000006+00", "0001-01-01 00:00:00+00 BC", "2026-01-02 03:04:05"],
    "byteaout": ["\\x", "\\x00ff"],
    "jsonb_out": [
        '{"a": [1, 2.50, {"b c": "\\"[ é\\\\"}], "d": null}',
        '[true, false, null, -0.5, 0, 10, {}, [], "", "\\u001f\\n\\t€"]',
        *('{"a": {"b": [[], {}]}}', "-12", '"a"', "[1,2]", '{"a":1}', "[1e5]", '"\\ud800"', '"\\/"', "[01]", "[1, ]"),
        *("[" * depth + "]" * depth for depth in (200, 201)),
        *(f"[{'1' * digits}.{'1' * digits}]" for digits in (300, 500, 501)),
        f'["{"[" * 300}\\\\", "{"9" * 1200}"]',
    ],
}
# Each type that is printed as another is.
ALIKE = {
    **dict.fromkeys(["int2out", "int4out", "oidout"], "int8out"),
    **dict.fromkeys(["varcharout", "bpcharout", "citextout"], "textout"),
    "float4out": "float8out",
    "timestamp_out": "timestamptz_out",
    "enum_out": "textout",
    "uuid_out": "textout",
}
MORE_SAMPLES = {
    "textout": ["\\N", "\\\\N", "N", "\\", "a\\", "\\t", "\\.", "\\101\\x41", "null"],
    "float8out": ["0", "5e-324", "Infinity"],
    "numeric_out": ["-0.000", "Infinity"],
    "date_out": ["0001-01-01", "9999-12-31", "2000-10-10"],
    "timestamptz_out": ["2026-01-02 00:00:00+00", "2026-01-02 00:00:00", "12345-01-02 03:04:05+00", "infinity"],
    "time_out": ["24:00:00", "03:04:05.000006"],
    "timetz_out": ["03:04:05+00", "03:04:05-09:30"],
    "interval_out": ["P-1Y2M3DT4H5M-6.7S", "PT0S"],
    "vector_out": ["[1,-2.5e-07]"],
    "halfvec_out": ["[0.5]"],
}
COPY_ESCAPES = str.maketrans({"\\": "\\\\"} | {chr(8 + at): f"\\{letter}" for at, letter in enumerate("btnvfr")})
ODD_BYTES = b'\0\t\n "+,-.:09BC[\\]nNOKtu{}\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xe0\xed\xf0\xf4\xf5\xff'


@contextmanager
def using(in_use):
    assert compiled.BUILT, "these tests need a C compiler, and `make install`"
    with mock.patch.object(compiled, "IN_USE", in_use):
        yield


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except ERRORS as error:
        return type(error)


def damaged(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([0, 0, 1, 1, 3])):
        at = chance.randint(0, min(len(data), 400))
        data[at : at + chance.choice([0, 1, 1, 10**6])] = bytes(
            chance.choices(ODD_BYTES, k=chance.choice([0, 1, 1, 4]))
        )
    return bytes(data)


def formats(outputs, key):
    """The plain one, and the compiled one."""
    columns = [(f'"c%{n}é', PgType(output, output), output) for n, output in enumerate(outputs)]
    for in_use in (False, True):
        with using(in_use):
            yield RowEncoder("topic", columns, [columns[index][0] for index in key])


@pytest.mark.parametrize("output", SAMPLES)
def test_each_value_gives_the_same_row_and_key(output):
    chance = random.Random(output)
    plain, fast = formats([output, output], [0])
    for _ in range(ROUNDS // 10):
        values = [damaged(chance.choice(SAMPLES[output]).encode(), chance) for _ in range(2)]
        assert outcome(fast.row, values) == outcome(plain.row, values)
        assert outcome(fast.key, values) == outcome(plain.key, values)


def test_every_short_sequence_is_taken_for_utf_8_exactly_when_python_takes_it():
    plain, fast = formats(["textout"], [])
    edges = [0x41, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0]
    for text in (
        bytes([a, b, c, 0x80][:n]) for a in range(0x80, 256) for b in edges for c in edges for n in (1, 2, 3, 4)
    ):
        assert outcome(fast.row, [text]) == outcome(plain.row, [text])


def test_copy_lines_split_the_same():
    chance = random.Random(1)
    for _ in range(ROUNDS):
        line = bytes(chance.choices(b"\t\t\\\\Nnta\xff", k=chance.randrange(9)))
        with using(False):
            expected = split_line(line)
        with using(True):
            assert split_line(memoryview(line)) == expected


@pytest.mark.parametrize("output", ["textout", "jsonb_out"])
def test_every_byte_at_every_place_of_a_string_gives_the_same_row(output):
    plain, fast = formats([output], [])
    for text in (b'"%b%c%b"' % (b"!" * at, code, b"#]"[at % 2 :] * 5) for at in range(18) for code in range(256)):
        assert outcome(fast.row, [text]) == outcome(plain.row, [text])


def test_every_escape_in_jsonb_gives_the_same_row():
    plain, fast = formats(["jsonb_out"], [])
    escapes = [b"\\%c" % code for code in range(256)]
    escapes += [form % code for code in (*range(0x100), 0x100, 0x1000) for form in (b"\\u%04x", b"\\u%04X")]
    for text in (form % each for each in escapes for form in (b'"%b"', b'{"1234567%b": "12345678"}')):
        assert outcome(fast.row, [text]) == outcome(plain.row, [text])


def chunk_of(encoder, lines):
    encoder.add_lines(lines, chunk := {})
    return chunk


def test_every_escape_of_copy_gives_the_same_key_and_row():
    plain, fast = formats(["textout", "textout"], [0])
    for field in (form % code for code in range(128) if code not in b"\t\n" for form in (b"\\%c.", b"a\\%c")):
        with using(False):
            values = split_line(line := field + b"\t" + field + b"\n")
        assert chunk_of(fast, [line]) == {plain.key(values): plain.row(values)}


@pytest.mark.parametrize("is_key", [False, True])
def test_each_type_with_a_compiled_form_is_taken_from_copy_and_from_the_wal_as_python_takes_it(is_key):
    """`cdc verify` reads the source with the same compiled code, so it could not find a fault there."""
    outputs = [output for output, (_, decoder) in _SCALARS.items() if decoder in COMPILED_FORMS]
    for output in dict.fromkeys([*outputs, *ALIKE, *MORE_SAMPLES, "byteaout"]):
        kind = ALIKE.get(output, output)
        texts = [*SAMPLES.get(kind, ()), *MORE_SAMPLES.get(kind, ())]
        assert texts, f"{output} has no samples"
        plain, fast = formats(["int8out", output], [int(is_key)])
        decoder = compiled.decoder.ChangeDecoder(*fast.writers([0, 1], 2))
        for text in texts:
            values = [b"7", text.encode()]
            if not isinstance(row := outcome(plain.row, values), bytes):
                continue  # Postgres prints no such jsonb
            key = plain.key(values)
            assert chunk_of(fast, [f"7\t{text.translate(COPY_ESCAPES)}\n".encode()]) == {key: row}
            frame = b"w" + bytes(24) + b"I\0\0\0\1N" + tuple_of(values)
            assert decoder.decode(frame) == (b"c", key, b"null", row, 0)


def test_copy_lines_give_the_same_keys_and_rows():
    chance, outputs = random.Random(2), [output for output in SAMPLES if output != "byteaout"]
    plain, fast = formats(outputs, [0])
    taken = 0
    for _ in range(ROUNDS // 4):
        rows = [[chance.choice([*SAMPLES[output][:5], None]) for output in outputs] for _ in range(2)]
        texts = ("\t".join("\\N" if each is None else each.translate(COPY_ESCAPES) for each in row) for row in rows)
        lines = [damaged(text.encode() + b"\n", chance) for text in texts]
        with using(False):
            expected = outcome(chunk_of, plain, lines)
        found = outcome(chunk_of, fast, lines)
        if isinstance(found, dict):
            assert list(found) == list(expected)
            taken += len(encoded := [key for key, row in found.items() if isinstance(row, bytes)])
            expected |= {key: plain.row(expected[key]) for key in encoded}
        assert found == expected
    assert taken > ROUNDS // 10


def tuple_of(values):
    parts = (each if each in (b"n", b"u") else b"t" + struct.pack("!I", len(each)) + each for each in values)
    return struct.pack("!H", len(values)) + b"".join(parts)


def random_frame(chance, outputs):
    def row(key):
        values = [chance.choice(SAMPLES[output][:5]).encode() for output in outputs]
        return [b"%d" % key, *(chance.choices([each, b"n", b"u"], [30, 5, 1])[0] for each in values[1:])]

    kind, marker = chance.choice([b"IN", b"UN", b"UO", b"UK", b"DO", b"DK"]).decode()
    old = b"" if marker == "N" else marker.encode() + tuple_of(row(1))
    new = b"" if kind == "D" else b"N" + tuple_of(row(chance.choice([1, 1, 1, 2])))
    header = b"w" + chance.randbytes(24) + kind.encode() + b"\0\0\0\1"
    return header[:25] + damaged(header[25:] + old + new, chance)


def plain_events(frame, row_format, picks):
    events = []
    emitter = SimpleNamespace(emit=lambda *event: events.append(event[:5]))
    table = SimpleNamespace(children={}, rows_can_share_keys=False)
    captured = SimpleNamespace(table=table, chunk=None, state=SimpleNamespace(postponed=[]))
    captured.needs_lookup = partial(CapturedTable.needs_lookup, captured)
    layout = ColumnLayout(captured, RowEmitter(row_format, emitter), picks=picks, current=True)
    layout.emit(pgoutput.parse(frame, 25), (int.from_bytes(frame[1:9]), 0, 0), ToastResolver(tables=None))
    return events


def test_frames_parse_the_same_and_the_fast_path_gives_the_same_event():
    chance, outputs, picks = random.Random(1), list(SAMPLES), [0, 1, 2, 4, 6, 7, 8]
    plain, fast = formats([outputs[at] for at in picks], [0])
    decoder = compiled.decoder.ChangeDecoder(*fast.writers(picks, len(outputs)))
    taken = 0
    for _ in range(ROUNDS):
        frame = random_frame(chance, outputs)
        with using(True):
            parsed, event = outcome(pgoutput.parse, frame, 25), decoder.decode(frame)
        with using(False):
            assert parsed == outcome(pgoutput.parse, frame, 25)
            if event:
                taken += 1
                assert [event] == plain_events(frame, plain, picks)
    assert taken > ROUNDS // 5


def test_a_run_of_changes_ends_at_another_table_an_unusual_change_or_an_unknown_label():
    chance, outputs = random.Random(3), ["int8out", "textout"]
    _, fast = formats(outputs, [0])
    decoder, longest = compiled.decoder.ChangeDecoder(*fast.writers([0, 1], 2)), 0
    for _ in range(ROUNDS // 10):
        frames = [random_frame(chance, outputs) for _ in range(6)]
        at = chance.randrange(6)
        frames[at] = frames[at][:29] + b"\2" + frames[at][30:]
        events = (decoder.decode(frame) if frame[26:30] == frames[0][26:30] else None for frame in frames)
        expected, left = list(takewhile(bool, events)), deque(frames)
        assert (decoder.take_changes(left, {"label"}), list(left)) == ([], frames)
        assert (decoder.take_changes(left, set()), list(left)) == (expected, frames[len(expected) :])
        longest = max(longest, len(expected))
    assert longest > 2


def written(events, xid, commit_us, version, limit, rejected, source, envelopes):
    """The records that these events make, and the writer's state afterwards."""
    records = []
    transaction = SimpleNamespace(
        limits={"topic": limit + RECORD_OVERHEAD_BYTES}, write=lambda *record: records.append(record)
    )

    def write_many(topic, many, size):
        assert size == sum(len(each["value"]) for each in many)
        records.extend((topic, each["key"], each["value"]) for each in many)

    transaction.write_many = write_many
    names, rejected = SimpleNamespace(dead_letters="letters"), {"topic": set(rejected)}
    batch = SimpleNamespace(transaction=transaction, version=version, rejected=rejected, names=names)
    with mock.patch.object(writer, "_envelopes", envelopes):
        writer.EventWriter(batch, "topic", envelope_template(source, 7)).emit_many(events, xid, commit_us)
    return records, batch.version, rejected


def test_many_events_make_the_records_that_each_makes_alone(monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: 1_800_000_000_123_456_789)
    monkeypatch.setattr(writer, "log", mock.Mock())
    chance, envelopes = random.Random(4), import_module("cdc.reader._envelopes")
    keys, numbers = [b'{"id":%d}' % n for n in range(8)], [0, 9, 10, 2**32 - 1, 1_800_000_000_000_000]

    def row():
        return chance.choice([b"null", b'{"a":"%d%b"}' + b" " * chance.randrange(40)])

    for _ in range(ROUNDS // 10):
        ops = chance.choices([b"c", b"u", b"r", b"d"], k=chance.randrange(8))
        events = [(op, chance.choice(keys), row(), row(), chance.choice([*numbers, 2**64 - 1])) for op in ops]
        source = {"table": chance.choice(["items", "%d", "%%b%", '\0"é'])}
        given = events, *chance.choices(numbers, k=3), chance.choice([210, 240, 9999]), chance.sample(keys, 1), source
        assert written(*given, envelopes) == written(*given, None)


def test_skipping_many_changes_at_once_skips_what_each_would_alone():
    begin = pgoutput.Begin(100, 0, 1)
    for done, first, second in product([None, 1, 3, 9], range(1, 5), range(1, 5)):
        tracker = PositionTracker(position := WalPosition(None, 1, 1, 50, begin, done), 50)
        tracker.begin(begin)
        skipped, known = [tracker.advance_by(first), tracker.advance_by(second)], done or 99
        assert skipped == [min(first, known), min(second, max(0, known - first))]
        assert position.changes_done == (done and max(done, first + second))
