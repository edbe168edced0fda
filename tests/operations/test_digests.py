"""Which edits of a file, or of a transform's code, make another definition."""

import json

import pytest

from cdc.pipeline import load
from cdc.view_settings import ShapeSettings, code_of
from cdc.worker.lifecycle import is_too_many

RULES = "import json\nfrom shop_rules.prices import net\n\ndef tidy(row):\n    return net(row)\n"
FILES = {
    "shop_rules/__init__.py": "",
    "shop_rules/search.py": RULES,
    "shop_rules/prices.py": "from . import rates\nimport shop_words\n\ndef net(row):\n    return row\n",
    "shop_rules/rates.py": "VAT = 19\n",
    "shop_rules/unused.py": "X = 1\n",
    "shop_words.py": "STOP = ['a']\n",
}


@pytest.mark.parametrize(
    ("name", "text", "counts"),
    [
        ("shop_rules/search.py", RULES.replace("net(row)", "row"), True),
        ("shop_rules/__init__.py", "SETUP = 1\n", True),
        ("shop_rules/rates.py", "VAT = 20\n", True),
        ("shop_words.py", "STOP = []\n", True),
        ("shop_rules/unused.py", "X = 2\n", False),
        ("shop_rules/search.py", "\ufeff# A comment\r\n\r\n" + RULES.replace("\n", "\r\n"), False),
    ],
)
def test_code_that_a_transform_runs_is_part_of_its_view(tmp_path, name, text, counts):
    (tmp_path / "shop_rules").mkdir()
    for path, source in FILES.items():
        (tmp_path / path).write_text(source)
    before = code_of("shop_rules.search:tidy", tmp_path).digest
    (tmp_path / name).write_bytes(text.encode())
    assert before
    assert (code_of("shop_rules.search:tidy", tmp_path).digest != before) == counts


@pytest.mark.parametrize("reference", ["absent:f", "json:loads", "broken:f", ":", "broken.py:f", "a..b:f"])
def test_transform_with_no_source_to_read_has_no_digest(tmp_path, reference):
    (tmp_path / "broken.py").write_text("def f(:\n")
    assert code_of(reference, tmp_path) is None


def test_shaping_comes_back_from_what_a_generation_stores():
    given = {"where": {"a": {"gt": 1}, "b": [None, "x"]}, "columns": ["a"], "rename": {"a": "c"}}
    settings = ShapeSettings.model_validate(given)
    assert ShapeSettings.from_shaping(settings.shaping) == settings


def test_only_what_decides_topics_and_views_is_in_the_definition(offline_rig):
    def changed_parts(edit):
        document = json.loads(text)
        edit(document)
        offline_rig.file.write_text(json.dumps(document, sort_keys=True))
        parts = load(offline_rig.file, offline_rig.environment).definition.parts
        return sorted(name for name in parts | before if parts.get(name) != before.get(name))

    def table(document):
        return document["connectors"]["store"]["tables"][0]

    masked = {"name": "users", "mask": {"email": {"hash": "a" * 16}}}
    offline_rig.configure([masked], {"users": {"from": "users"}}, {"users": {"from": "users", "key": "u:{id}"}})
    text, before = offline_rig.file.read_text(), offline_rig.pipeline().definition.parts
    assert changed_parts(lambda d: d["connectors"]["store"].update(url="postgresql://elsewhere/db", tls={})) == []
    assert changed_parts(lambda d: d["sinks"]["search"].update(url="http://elsewhere:9200")) == []
    assert changed_parts(lambda d: d["kafka"].update(history="1d")) == []
    assert changed_parts(lambda d: d["sinks"]["cache"]["views"]["users"].update({"as": "hash"})) == []
    assert changed_parts(lambda d: table(d).update(exclude=["ssn"])) == ["store"]
    assert changed_parts(lambda d: table(d)["mask"]["email"].update(hash="b" * 16)) == ["store"]
    assert changed_parts(lambda d: d["sinks"]["search"]["views"]["users"].update(columns=["id"])) == ["search.users"]


@pytest.mark.parametrize(
    ("lost", "served", "refused"),
    [(0, 0, False), (3, 3, True), (10, 11, False), (11, 1099, True), (11, 1100, False), (5000, 10**6, False)],
)
def test_guard_refuses_the_loss_of_all_rows_or_of_over_ten_and_over_one_percent(lost, served, refused):
    assert is_too_many(lost, served) == refused
