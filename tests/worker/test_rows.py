"""The quick readings of keys and rows give what a full parse gives."""

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from cdc.rows import RowTexts, decode_row, has_columns, key_parts, text_of
from tests.sinks.direct import schema_of

TEXT = st.text('a"\\,:{} é\n') | st.sampled_from(["null", "true", "1"])
VALUE = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT


@given(st.lists(VALUE | st.lists(VALUE, max_size=2), min_size=1, max_size=4), st.sampled_from(["text", "json"]))
def test_row_reads_as_its_values_do(values, kind):
    kinds = {"a": "text", 'b"(': kind, "c": "integer"}
    row = msgspec.json.encode(dict(zip([*kinds, "extra"], values, strict=False)))
    expected = {name: text_of(value, kinds.get(name, "text")) for name, value in decode_row(row).items()}
    assert RowTexts(schema_of(("a",), **kinds))(row) == expected


@given(VALUE, st.sampled_from(["text", "json"]))
def test_key_reads_as_its_value_does(value, kind):
    key = msgspec.json.encode({"id": value})
    text = text_of(decode_row(key)["id"], kind)
    assert key_parts(key, [kind]) == ["null" if text is None else text]
    assert (has_columns(key, ("id",)), has_columns(key, ("di",)), has_columns(key[:-1], ("id",))) == (
        True,
        False,
        False,
    )
