"""Whole calls of plain changes take a shorter way through the script, and must end as any others do."""

import json
import random
import time
from urllib.parse import urlsplit

import pytest
from msgspec.structs import replace

from cdc import Batch, FatalError, TransientError
from cdc_redis import contributions, writer
from tests.redis.driven import Driven, contents

SHOPS = ["a", "a", "a", "b", None]


def history(rig, settings, seed):
    """Returns all that each batch leaves behind, for one view of changes that come late, twice or after damage."""
    rng, view, seen = random.Random(seed), Driven(rig, settings), []
    for _ in range(25):
        for row in rng.choices(range(30), k=8):
            price = rng.choice(["1.50", None])
            view.delete(id=row) if rng.random() < 0.15 else view.put(id=row, shop=rng.choice(SHOPS), price=price)
        row = rng.randrange(30)
        match rng.randrange(8):
            case 0:
                view.raw.set(view.key(settings["key"].format(id=row, shop="a")), "someone else's")
            case 1:
                view.raw.hset(view.books("rows"), row, rng.choice(["garbled", '{"v":"1"}', '{"v":"x"}']))
            case 2:
                view.raw.hdel(view.books("rows"), row)
        rejections = view.apply(*rng.sample(view.topic[-12:], 8))
        entries = rig.cache.hgetall(view.books("rows"))
        entries = {row: text.replace(view.generation.id, "") for row, text in entries.items()}
        deleted = sorted(rig.cache.zrange(view.books("deleted"), 0, -1))
        seen.append(([each.change for each in rejections], contents(rig), entries, deleted))
    rig._delete_keys()
    return seen


@pytest.mark.parametrize("adopt", [False, True])
@pytest.mark.parametrize(("form", "key"), [("hash", "items:{id}"), ("json", "items:{id}"), ("hash", "i:{shop}:{id}")])
def test_plain_changes_leave_what_others_would(rig, monkeypatch, form, key, adopt):
    settings = {"as": form, "key": key, "adopt": adopt}
    by_the_shortcut = history(rig, settings, seed=len(key) + adopt)
    monkeypatch.setattr(contributions, "_MAX_PLAIN_VALUES", 0)
    assert by_the_shortcut == history(rig, settings, seed=len(key) + adopt)


def test_new_rows_before_a_refused_write_are_not_taken_for_someone_elses(rig):
    view = Driven(rig, {"as": "hash", "key": "items:{id}"})
    rules = ["on", ">secret", "+@all", "~_cdc:*", "%R~*", f"~{rig.name}:items:[12]"]
    rig.cache.execute_command("ACL", "SETUSER", rig.name, *rules)
    try:
        server = urlsplit(rig.addresses["REDIS_URL"])
        rig.environment["REDIS_URL"] = server._replace(netloc=f"{rig.name}:secret@{server.netloc}").geturl()
        view.configure({"as": "hash", "key": "items:{id}"})
        changes = [view.put(id=row, shop="a", price="1") for row in range(1, 5)]
        with pytest.raises(FatalError, match="refused us"):
            view.apply(*changes)
        rig.cache.execute_command("ACL", "SETUSER", rig.name, "~*")
        assert view.apply(*changes) == []
        assert len(contents(rig)) == 4
    finally:
        rig.cache.acl_deluser(rig.name)


def test_backlog_goes_on_when_redis_has_forgotten_the_script(rig):
    view = Driven(rig, {"as": "json", "key": "items:{id}"})
    view.apply(view.put(id=-1, shop="a", price="1"))
    writing = view.view._connected().writer
    writing._script.sha, writing._answered_at = "0" * 40, float("inf")  # as after SCRIPT FLUSH, which others would feel
    assert view.apply(*[view.put(id=row, shop="a", price="1") for row in range(writer.CHANGES_PER_CALL + 1)]) == []
    assert len(contents(rig)) == writer.CHANGES_PER_CALL + 2


def test_backlog_is_not_written_past_its_deadline(rig):
    view = Driven(rig, {"as": "json", "key": "items:{id}"})
    view.apply(view.put(id=-1, shop="a", price="1"))
    view.view._connected().writer._answered_at = float("inf")
    late = [replace(view.put(id=row, shop="a", price="1"), offset=row + 1) for row in range(600)]
    with pytest.raises(TransientError, match="held up"):
        view.view.apply(view.generation, Batch(late, {0: range(1, 601)}, time.monotonic() - 1))
    assert [json.loads(each)["id"] for each in contents(rig).values()] == [-1]
