"""What is refused in a Redis view's settings, when the file is read or by `check`."""

import pytest

from cdc import ConfigError
from cdc.dev.servers import Redis
from cdc.operations.check import check
from tests.redis.driven import FORMS, Driven, schema_of


@pytest.mark.parametrize(
    ("settings", "key", "words"),
    [
        (FORMS["hash"] | {"member": "{id}"}, "member", "`as: set` or `as: sorted_set`"),
        (FORMS["set"] | {"score": "price"}, "score", "`as: sorted_set`"),
        (FORMS["set"] | {"ttl": "1h"}, "ttl", "`as: hash` or `as: json`"),
        (FORMS["set"] | {"expires_at": "at"}, "expires_at", "`as: hash` or `as: json`"),
        (FORMS["json"] | {"ttl": "60"}, "ttl", "with its unit"),
        (FORMS["set"] | {"member": "{id"}, "member", "no partner"),
        (FORMS["set"] | {"as": "sorted_set"}, "as", "needs `score: COLUMN`"),
        ({"as": "set", "key": "k"}, "as", "needs `member"),
        ({"as": "aggregate", "key": "k"}, "as", "needs `count: FIELD`"),
        (FORMS["aggregate"] | {"count": "total"}, "total", "another name"),
    ],
)
def test_setting_that_does_not_fit_the_form_is_refused_with_its_line(offline_rig, settings, key, words):
    with pytest.raises(ConfigError, match=words) as refusal:
        Driven(offline_rig, settings)
    [line] = [number for number, text in enumerate(offline_rig.file.read_text().splitlines(), 1) if f'"{key}":' in text]
    assert f".yaml:{line}:" in str(refusal.value)


@pytest.mark.parametrize(
    ("settings", "at", "words"),
    [
        (FORMS["set"] | {"member": "{price}"}, ("member",), "whole key (id)"),
        ({"key": "all"}, ("key",), "holds no column"),
        (FORMS["json"] | {"expires_at": "price"}, ("expires_at",), "a date or a timestamp"),
        (FORMS["set"] | {"member": "{idd}"}, ("member",), "Did you mean 'id'"),
        (FORMS["sorted_set"] | {"score": "shop"}, ("score",), "of type text"),
        (FORMS["aggregate"] | {"sum": {"total": "shop"}}, ("sum", "total"), "of type text"),
        (FORMS["json"] | {"key": "{shop.name}:{id}"}, ("key",), "top-level column"),
    ],
)
def test_check_finds_settings_that_do_not_fit_the_rows(rig, settings, at, words):
    items = Driven(rig, settings)
    [finding] = items.view.check(items.schema)
    assert (finding.at, words in str(finding)) == (at, True)


@pytest.mark.parametrize("other", ["product:{id}:reviews", "product:top:{id}"])
def test_check_warns_of_a_template_that_could_make_another_views_keys(rig, other):
    items = Driven(rig, {"key": "product:{id}"}, schema_of(id="text"), beside={"other": {"key": other}})
    [finding] = items.view.check(items.schema)
    assert (finding.level, "A key of the view other" in finding.problem) == ("warning", True)


def test_check_warns_of_a_key_that_no_unique_index_covers(make_rig):
    rig = make_rig()
    rig.sql("CREATE TABLE users (id int PRIMARY KEY, email text UNIQUE, name text)")
    keys = {"id": "a:{id}:{name}", "renamed": "b:{login}", "wider": "c:{name}:{login}", "shared": "d:{name}"}
    views = {name: {"from": "users", "key": key, "rename": {"email": "login"}} for name, key in keys.items()}
    rig.configure(["users"], cache=views)
    [finding] = check(rig.pipeline())
    assert (finding.level, finding.at[-2:]) == ("warning", ("shared", "key"))
    assert "No unique index covers (name)" in finding.problem


def test_shaping_belongs_to_the_definition(rig):
    items = Driven(rig, FORMS["json"])
    items.configure(FORMS["json"] | {"where": {"shop": "a"}})
    assert [each.as_configured for each in items.view.generations()] == [False]


def test_check_warns_that_keys_with_a_ttl_can_be_evicted(make_rig, own_server):
    rig = make_rig(own_server(Redis))
    items = Driven(rig, FORMS["json"] | {"ttl": "1h"}, beside={"lasting": {"key": "other:{id}"}})
    assert items.sink.check() == []
    rig.cache.config_set("maxmemory-policy", "volatile-lru")
    assert [(each.level, each.at) for each in items.sink.check()] == [("warning", ("views", "items", "ttl"))]
