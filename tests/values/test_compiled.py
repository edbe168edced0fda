"""The compiled decoder gives the plain one's bytes or errors, on sound input and on damaged input."""

import os
import random
import struct
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest

from cdc_postgres import compiled
from cdc_postgres.reader.changes import ColumnLayout
from cdc_postgres.reader.tables import CapturedTable, RowEmitter
from cdc_postgres.reader.toast import ToastResolver
from cdc_postgres.replication import pgoutput
from cdc_postgres.rows import RowEncoder, UnsendableRow, split_line
from cdc_postgres.values import PgType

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


def test_copy_lines_give_the_same_key_and_row():
    chance, outputs = random.Random(2), [output for output in SAMPLES if output != "byteaout"]
    plain, fast = formats(outputs, [0])
    taken = 0
    for _ in range(ROUNDS):
        values = [
            chance.choice([*(each for each in SAMPLES[output][:5] if "\\" not in each), "\\N"]) for output in outputs
        ]
        line = memoryview(damaged("\t".join(values).encode() + b"\n", chance))
        if decoded := fast._line_decoder.decode_line(line):
            taken += 1
            with using(False):
                key, row, _ = plain.from_line(line)
            assert decoded == (key, plain.row(row), line)
    assert taken > ROUNDS // 10


def random_frame(chance, outputs):
    def tuple_of(values):
        parts = (each if each in (b"n", b"u") else b"t" + struct.pack("!I", len(each)) + each for each in values)
        return struct.pack("!H", len(values)) + b"".join(parts)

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
