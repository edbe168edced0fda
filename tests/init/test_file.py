from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from cdc import ConfigError
from cdc.config.file import PipelineFile
from cdc.operations.init import as_yaml
from cdc.suggestion import YamlEntry
from tests.init.written import assert_passes_check, connector

_PIECES = ["on", "null", "~", "007", "1e3", "<<", "${x}", "$", "{", ": ", " #", "'", '"', "\\", "\n", "\x85", "\ufeff"]
names = st.lists(st.sampled_from(_PIECES) | st.characters(codec="utf-8"), min_size=1, max_size=4).map("".join)


@settings(max_examples=150)
@given(names)
def test_any_name_reads_back_as_a_key_and_as_a_value_and_stays_inside_a_comment(name):
    entries = [YamlEntry(value=name, notes=[name]), YamlEntry(value={name: [name]}), YamlEntry(value=name, off=True)]
    entries += [
        YamlEntry(entries=[YamlEntry("first", 1), YamlEntry(name, [name, "x" * 90, name])], off=off)
        for off in (False, True)
    ]
    text = as_yaml([YamlEntry(name, entries=entries)])
    assert PipelineFile("cdc.yaml", text.encode(), {}).data == {
        name: [name, {name: [name]}, {"first": 1, name: [name, "x" * 90, name]}]
    }


def test_no_secret_reaches_the_file_or_the_terminal_wherever_the_url_has_it(rig, init, role, monkeypatch):
    rig.sql(f"ALTER ROLE {role} SUPERUSER; CREATE TABLE items (id int PRIMARY KEY)")
    parts = conninfo_to_dict(rig.url)
    place = f"{parts['host']}:{parts['port']}/{rig.name}"
    monkeypatch.setenv("PGPASSWORD", "hunter2")
    for url in (
        f"postgresql://{role}:hunter2@{place}",
        f"postgresql://{role}@{place}?pass%77ord={quote('hunter2')}",
        f"postgresql://{role}@{place}?sslpassword=hunter2",
        make_conninfo(rig.url, user=role, password="hunter2", connect_timeout=9),
    ):
        output = init(url, force=True)
        assert "hunter2" not in output + rig.file.read_text()
        assert "url: ${CDC_DATABASE_URL}" in rig.file.read_text()  # DATABASE_URL is another
        assert "export CDC_DATABASE_URL=" in output

    assert "export" not in init(force=True)
    assert "url: ${DATABASE_URL}" in rig.file.read_text()

    init(plain := f"postgresql://{role}@{place}", force=True)
    assert connector(rig)["url"] == plain
    assert_passes_check(rig)


def test_existing_file_is_kept_and_bad_options_are_named(rig, init):
    rig.sql("CREATE TABLE items (id int PRIMARY KEY)")
    for options, message in [
        ({"url": "jdbc:mysql://u:hunter2@h/db"}, "--url: expected postgresql://"),
        ({"name": "my shop"}, "--name: a name is"),
        ({"table": ["a.b.c"]}, "--table: 'a.b.c' is not"),
    ]:
        with pytest.raises(ConfigError, match=message) as error:
            init(**options)
        assert "hunter2" not in str(error.value)

    rig.file.write_text("mine")
    with pytest.raises(ConfigError, match="already exists"):
        init()
    assert rig.file.read_text() == "mine"

    rig.file = rig.file.parent / "missing" / "cdc.yaml"
    with pytest.raises(ConfigError, match="Cannot write"):
        init()
