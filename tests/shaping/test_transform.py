"""`transform`."""

import sys
from decimal import Decimal

import pytest

from cdc import Column, FatalError, TransientError, Type
from tests.shaping.shaping import FOREIGN, change, findings, schema_of, shape, shaped

ITEMS = schema_of(name="text")
ROW = '{"id":1,"name":"n"}'
IMPORTS = "import dataclasses, datetime, enum, sys, uuid; from decimal import Decimal"


@pytest.fixture
def returning(module):
    return lambda expression: module(f"{IMPORTS}\ndef tidy(row):\n    return {expression}") + ":tidy"


def test_function_is_given_exact_numbers_at_any_depth_and_can_hand_them_back_unchanged(module):
    name = module("seen = []\ndef tidy(row):\n    seen.append(row)\n    return row")
    line = Type("record", "line", fields=(Column("price", Type("decimal", "numeric")),))
    floats = Type("array", "real[]", Type("float", "real"))
    schema = schema_of(tiny="decimal", floats=floats, lines=Type("array", "line[]", line), extra="json", day="date")
    row = (
        '{"id":9007199254740993,"tiny":"0.00000000010","floats":[[0.1,"NaN"],["-Infinity",null]],'
        f'"lines":[{{"price":"1.10"}}],"extra":[0.1000000000000000000001,{10**30},"1.5"],"day":"infinity"}}'
    )
    assert shaped(schema, row, transform=f"{name}:tidy").row.decode() == row
    [seen] = sys.modules[name].seen
    assert repr(seen) == repr(
        {
            "id": 2**53 + 1,
            "tiny": Decimal("0.00000000010"),
            "floats": [[0.1, float("nan")], [float("-inf"), None]],
            "lines": [{"price": Decimal("1.10")}],
            "extra": [Decimal("0.1000000000000000000001"), 10**30, "1.5"],
            "day": "infinity",
        }
    )


@pytest.mark.parametrize(
    ("expression", "json"),
    [
        ("Decimal('1.10') * 3", "3.30"),
        ("(Decimal('NaN'), float('inf'))", '["NaN","Infinity"]'),
        ("datetime.datetime(2024, 2, 29, 1, 2, 3, tzinfo=datetime.UTC)", '"2024-02-29T01:02:03Z"'),
        ("datetime.date(2024, 2, 29)", '"2024-02-29"'),
        ("uuid.UUID(int=1)", '"00000000-0000-0000-0000-000000000001"'),
        ("b'\\x00\\xff'", '"AP8="'),
        ("enum.Enum('Size', {'BIG': 'big'}).BIG", '"big"'),
        ("dataclasses.make_dataclass('Point', ['x'])(float('nan'))", '{"x":"NaN"}'),
        ("{5: 'a\\nb'}", '{"5":"a\\nb"}'),
    ],
)
def test_usual_python_values_may_be_returned(returning, expression, json):
    assert shaped(ITEMS, ROW, transform=returning(f"{{'v': {expression}}}")).row.decode() == f'{{"v":{json}}}'


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("row['nmae']", "raised KeyError at {module}.py:3: 'nmae'"),
        ("uuid.UUID('x')", "raised ValueError at {module}.py:3: badly formed"),
        ("sys.exit(3)", "raised SystemExit at {module}.py:3: 3"),
        ("tidy(row)", "raised RecursionError"),
        ("[row]", "returned list, and must return a dict or None"),
        ("False", "returned bool"),
        ("{'v': object()}", "JSON cannot hold"),
        ("{'v': {'a', 'b'}}", "sorted"),
        ("{None: 1}", "name must be a string"),
        ("{'v': '\\ud800'}", "JSON cannot hold"),
        ("row.update(me=row) or row", "JSON cannot hold"),
    ],
)
def test_function_that_fails_rejects_its_row_alone(returning, expression, words):
    transform = returning(f"row if row['id'] != 2 else {expression}")
    rows = [change(ITEMS, f'{{"id":{key}}}', key) for key in (1, 2, 3)]
    changes, [rejection] = shape(transform=transform).apply(rows)
    assert ([each.row for each in changes], rejection.change) == ([b'{"id":1}', b'{"id":3}'], rows[1])
    assert words.format(module=transform.partition(":")[0]) in rejection.reason


def test_none_leaves_the_row_out_and_deletes_and_filtered_rows_never_reach_the_function(returning):
    assert shaped(ITEMS, ROW, transform=returning("None")).row is None
    assert shaped(ITEMS, None, transform=returning("1 / 0")).row is None
    assert shaped(ITEMS, ROW, where={"name": "other"}, transform=returning("1 / 0")).row is None


@pytest.mark.parametrize("schema", [ITEMS, FOREIGN])
def test_function_comes_last_and_cannot_change_a_rows_identity(returning, schema):
    result = shaped(schema, ROW, rename={"id": "sku"}, transform=returning("{'sku': row['sku'] + 98}"))
    assert (result.row, result.unstored) == (b'{"sku":99}', b'{"sku":1}')
    assert result.schema.open
    assert [column.name for column in result.schema.unstored] == ["sku"]


@pytest.mark.parametrize(
    ("source", "reference", "words"),
    [
        ("", "{}.tidy", "not of the form module:function"),
        ("", "{}.py:tidy", "write rules:tidy"),
        ("", "{}_x:tidy", "There is no module"),
        ("import not_installed_here", "{}:tidy", "ModuleNotFoundError at {}.py:1: No module named 'not_installed"),
        ("def tidy(row:", "{}:tidy", "SyntaxError"),
        ("raise SystemExit", "{}:tidy", "raised SystemExit"),
        ("def tidy(row): ...", "{}:tidi", "Did you mean 'tidy'?"),
        ("tidy = 3", "{}:tidy", "not a plain function of one argument"),
        ("def tidy(key, row): ...", "{}:tidy", "not a plain function of one argument"),
        ("async def tidy(row): ...", "{}:tidy", "not a plain function of one argument"),
    ],
)
def test_function_that_cannot_be_had_is_a_finding_and_stops_the_view(module, source, reference, words):
    name = module(source)
    [(at, text)] = findings(ITEMS, transform=reference.format(name))
    assert at == ("transform",)
    assert words.format(name) in text
    with pytest.raises(FatalError):
        shaped(ITEMS, ROW, transform=reference.format(name))


def test_module_may_lie_beside_the_pipeline_file_but_hides_no_installed_one(module, tmp_path, monkeypatch):
    folder = tmp_path / "deploy"
    name = module("import colorsys\ndef tidy(row): return {'third': colorsys.ONE_THIRD > 0}", folder)
    (folder / "colorsys.py").write_text("raise RuntimeError('this is not the standard library')")
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    assert shaped(ITEMS, ROW, folder=folder, transform=f"{name}:tidy").row == b'{"third":true}'


def test_function_that_raises_transient_error_is_called_again_with_the_row_as_it_was(module):
    source = """
        from cdc import TransientError
        seen = []
        def tidy(row):
            seen.append(row.pop("name"))
            if len(seen) < 3:
                raise TransientError("Not yet.")
            return row
    """
    name = module(source)
    assert shaped(ITEMS, ROW, transform=f"{name}:tidy").row == b'{"id":1}'
    assert sys.modules[name].seen == ["n"] * 3


def test_module_that_raises_transient_error_is_only_a_warning_and_is_imported_again(module, tmp_path):
    source = """
        import os, cdc
        if not os.path.exists("up"):
            raise cdc.TransientError("The rates are away.")
        def tidy(row): return row
    """
    shaper = shape(transform=f"{module(source)}:tidy")
    [finding] = shaper.check(ITEMS)
    assert (finding.level, "The rates are away." in finding.problem) == ("warning", True)
    with pytest.raises(TransientError, match="The rates are away"):
        shaper.apply([change(ITEMS, ROW)])
    (tmp_path / "up").touch()
    assert shaper.check(ITEMS) == []
