"""Different keys never meet in one topic key, document id or Redis key."""

import hashlib
from itertools import product

import pytest

from cdc_redis.contributions import KeyTemplate
from tests.values.cases import literal

# Every string of up to two of the characters that separate or escape.
SHORT = ["".join(letters) for length in range(3) for letters in product(':\\"a', repeat=length)]


def assert_each_row_has_its_own(rig, columns, rows, template):
    key = ", ".join(column.split()[0] for column in columns)
    rig.sql(f"CREATE TABLE items ({', '.join(columns)}, n serial, PRIMARY KEY ({key}))")
    rig.sql(f"INSERT INTO items VALUES {', '.join(f'({row})' for row in rows)}")
    rig.configure(["items"], search={"items": {"from": "items"}}, cache={"items": {"from": "items", "key": template}})
    rig.start()
    for statement in ("SELECT", "DELETE FROM items WHERE n % 2 = 0"):
        rig.sql(statement)
        rig.wait(30)
        expected = sorted(n for (n,) in rig.sql("SELECT n FROM items"))
        for held in (rig.topic_rows("items"), rig.documents("items").values(), rig.keys().values()):
            assert sorted(int(row["n"]) for row in held) == expected


def test_composite_keys_of_separators_stay_apart(rig):
    rows = [f"{literal(a, 'text')}, {literal(b, 'text')}" for a, b in product(SHORT, repeat=2)]
    assert_each_row_has_its_own(rig, ["a text", "b text"], rows, "{a}:{b}")
    for document_id, row in rig.documents("items").items():
        a, b = (row[name].replace("\\", "\\\\").replace(":", "\\:") for name in "ab")
        assert document_id == f"{a}:{b}"


def test_empty_long_and_hash_like_keys_stay_apart(rig):
    long = "é" * 257
    hashed = [f"sha256:{hashlib.sha256(text.encode()).hexdigest()}" for text in ("", long)]
    texts = ["", long, *hashed, long + "a", "é" * 256, " ", "null", "a", "a ", "A", "\n", "é", "e\u0301"]
    assert_each_row_has_its_own(rig, ["id text"], [literal(text, "text") for text in texts], "{id}")


def test_json_keys_that_read_alike_stay_apart(rig):
    deep, long = "[" * 201 + "]" * 201, "9" * 1001
    texts = [form % text for text in ("1", "null", "true", "[]", deep, long) for form in ("%s", '"%s"', '"\\"%s\\""')]
    assert_each_row_has_its_own(rig, ["id jsonb"], [literal(text, "jsonb") for text in texts], "{id}")


@pytest.mark.parametrize("text", ["{a}:{b}:{c}", "{a}::{b}:a{c}:", '{a}a{b}"{c}\\', "{a}:\\{b}}}{c}"])
def test_template_never_gives_two_rows_one_key(text):
    template = KeyTemplate(text)
    rows = [dict(zip("abc", values, strict=True)) for values in product([*SHORT, "}", "\\}"], repeat=3)]
    assert len({template.fill(row) for row in rows}) == len(rows)


@pytest.mark.parametrize("text", ["{a}{b}", "{a}\\{b}", "{a", "a}", "{}", "{a:.2f}", "{a!r}"])
def test_template_that_is_unclear_is_refused(text):
    with pytest.raises(ValueError, match=r"separator|brace"):
        KeyTemplate(text)


def test_doubled_braces_are_literal():
    assert KeyTemplate('{{{a}}}:{{b}}:{"c""}"}').fill({"a": "1", 'c"}': "2"}) == "{1}:{b}:2"
