"""Templates, passages and settings, with no server."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from cdc import Column, Schema, Type
from cdc.rows import decode_row
from cdc_elasticsearch.embeddings.settings import VectorSettings
from cdc_elasticsearch.embeddings.text import TextRefused, TextTemplate, passages
from cdc_elasticsearch.vectors import vector_findings
from tests.sinks.direct import compact

SERVICE = {"text": "{name}", "model": "small", "url": "http://127.0.0.1:1/v1"}


@pytest.mark.parametrize(
    ("template", "row", "text"),
    [
        ("{a}. {b}", {"a": "Kettle", "b": "Boils"}, "Kettle. Boils"),
        ("{a}. {b}", {"a": "Kettle", "b": None}, "Kettle."),
        ("Name: {a}. {b}", {"a": " \n", "b": None}, ""),
        ("{a} {b}", {"a": [], "b": {"c": None}}, ""),
        ("{a}", {}, ""),
        ("{a} {b} {{c}}", {"a": 0, "b": "{a}"}, "0 {a} {c}"),
        ("{a.b}", {"a": [{"b": "one"}, {"c": "no"}, {"b": ["two", None]}, "no"]}, "one, two"),
        ("{a}", {"a": {"b": "one", "c": [True]}}, "one, true"),
        ('{"a.b"}', {"a.b": "dotted"}, "dotted"),
    ],
)
def test_template_makes_the_text(template, row, text):
    assert TextTemplate(template).fill(decode_row(compact(row))) == text


@pytest.mark.parametrize("value", [b'"%b"' % (b"x" * 1_000_001), b'"\\ud800"'], ids=["long", "surrogate"])
def test_text_that_cannot_be_embedded_is_refused(value):
    with pytest.raises(TextRefused):
        TextTemplate("{a}").fill({"a": value})


@given(st.text("ab .\n\u3002é", min_size=1).map(str.strip).filter(bool), st.integers(1, 30))
def test_passages_fit_and_lose_nothing(text, limit):
    found = passages(text, lambda each: len(each) <= limit)
    assert all(0 < len(each) <= limit for each in found)
    assert "".join("".join(found).split()) == "".join(text.split())


def test_passages_end_with_sentences():
    text = "One two three four. Five six seven eight nine ten."
    assert passages(text, lambda each: len(each) < 40) == ["One two three four.", "Five six seven eight nine ten."]


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"text": "name", "model": "a/b"}, "name a column in braces"),
        ({"text": "{name", "model": "a/b"}, "no partner"),
        ({"text": "{name!r}", "model": "a/b"}, "Quote an odd one"),
        ({"text": "{a}", "model": "a/b/c"}, "a folder that starts with"),
        ({"text": "{a}", "model": "./a", "revision": "main"}, "no revisions"),
        ({"text": "{a}", "model": "a/b", "api_key": "hush"}, "Give its `url`"),
        (SERVICE | {"url": "https://me:hush@host/v1"}, "no login"),
        (SERVICE | {"url": "https://host/v1?key=hush"}, "no query"),
        (SERVICE | {"api_key": "hush\r\nx: y"}, "one word"),
    ],
)
def test_bad_settings_are_told_without_their_secrets(settings, told):
    with pytest.raises(ValidationError, match=told) as raised:
        VectorSettings(**settings)
    assert "hush" not in str(raised.value)


def test_names_are_checked_against_the_rows():
    text = Type("text", "text")
    reviews = Type("array", "reviews", Type("record", "review", fields=(Column("body", text),)))
    columns = Column("name", text), Column("reviews", reviews), Column("more", Type("json", "jsonb"))
    vectors = {
        "good": VectorSettings(text="{name} {reviews.body} {more.any.thing}", model="a/b"),
        "name": VectorSettings(text="{nmae} {reviews.bdy} {name.first}", model="a/b"),
    }
    remedies = [each.remedy for each in vector_findings(vectors, Schema("items", columns, ("name",)))]
    assert remedies == ["Give it another.", "Did you mean 'name'?", "Did you mean 'body'?", "Leave out .first."]


def test_new_key_is_not_a_new_definition(offline_rig):
    def definition(**more):
        offline_rig.configure(["items"], {"items": {"from": "items", "vectors": {"meaning": SERVICE | more}}})
        return offline_rig.pipeline().views[0].definition

    assert definition(api_key="one") == definition(api_key="two") != definition(api_key="one", revision="2")
