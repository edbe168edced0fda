"""`columns` and `rename`."""

import pytest

from cdc.rows import KeyText
from tests.shaping.shaping import FOREIGN, change, findings, schema_of, shape, shaped

ITEMS = schema_of(name="text", title="label", extra="json")
EXTRA = "[0.1000000000000000000001,1e400]"
ROW = f'{{"id":1,"name":"n","title":"t","extra":{EXTRA}}}'


def kinds(columns):
    return {column.name: column.type.kind for column in columns}


def test_exactly_the_listed_columns_are_stored_with_every_digit_and_the_rest_stay_at_hand():
    result = shaped(ITEMS, ROW, columns=["extra", "name"])
    assert result.row.decode() == f'{{"extra":{EXTRA},"name":"n"}}'
    assert result.unstored == b'{"id":1,"title":"t"}'
    assert kinds(result.schema.columns) == {"extra": "json", "name": "text"}
    assert kinds(result.schema.unstored) == {"id": "integer", "title": "label"}
    assert not result.schema.open


def test_where_and_columns_use_the_tables_names_and_the_key_gets_the_new_one():
    result = shaped(ITEMS, ROW, where={"title": "t"}, columns=["name"], rename={"name": "label", "id": "sku"})
    assert (result.row, result.schema.key) == (b'{"label":"n"}', ("sku",))
    assert result.unstored.startswith(b'{"sku":1,')
    assert (result.key, KeyText(result.schema)(result.key)) == (change(ITEMS, ROW).key, "1")


def test_two_columns_may_swap_names():
    settings = {"columns": ["name", "title"], "rename": {"name": "title", "title": "name"}}
    result = shaped(ITEMS, ROW, **settings)
    assert findings(ITEMS, **settings) == []
    assert result.row == b'{"title":"n","name":"t"}'
    assert kinds(result.schema.columns) == {"title": "text", "name": "label"}


def test_column_that_is_not_stored_gives_way_to_a_renamed_one():
    settings = {"columns": ["title"], "rename": {"title": "name"}}
    result = shaped(ITEMS, ROW, **settings)
    assert findings(ITEMS, **settings) == []
    assert (result.row, result.schema.type_of("name").kind) == (b'{"name":"t"}', "label")
    assert b'"name"' not in result.unstored


@pytest.mark.parametrize(
    ("settings", "at", "words"),
    [
        ({"columns": ["id", "nmae"]}, ("columns", 1), "Did you mean 'name'?"),
        ({"rename": {"titel": "x"}}, ("rename", "titel"), "Did you mean 'title'?"),
        ({"rename": {"title": "name"}}, ("rename", "title"), "would both be called name"),
        ({"rename": {"name": "x", "title": "x"}}, ("rename", "title"), "would both be called x"),
        ({"columns": ["name"], "rename": {"name": "id"}}, ("rename", "name"), "rename id too"),
    ],
)
def test_check_names_an_unknown_column_or_a_clash(settings, at, words):
    [(place, text)] = findings(ITEMS, **settings)
    assert place == at
    assert words in text


def test_each_change_of_a_batch_gets_its_own_schema_and_a_delete_gets_one_too():
    older = schema_of(title="label")
    view = shape(columns=["name", "title"], rename={"id": "sku"})
    changes, _ = view.apply([change(older, '{"id":1,"title":"t"}'), change(ITEMS, ROW), change(older, None)])
    assert [each.row for each in changes] == [b'{"title":"t"}', b'{"name":"n","title":"t"}', None]
    assert all(each.schema is view.schema(of) for each, of in zip(changes, [older, ITEMS, older], strict=True))


def test_row_of_others_topic_may_lack_a_listed_field_and_is_rejected_if_its_fields_clash():
    settings = {"columns": ["a", "b", "c"], "rename": {"a": "x"}}
    assert findings(FOREIGN, **settings) == []
    result = shaped(FOREIGN, '{"b":2,"a":1,"z":3}', **settings)
    assert (result.row, result.unstored, result.schema.open) == (b'{"x":1,"b":2}', b'{"z":3,"id":1}', True)

    changes, [rejection] = shape(rename={"a": "b"}).apply([change(FOREIGN, '{"a":1,"b":2}')])
    assert not changes
    assert "would both be called b" in rejection.reason
