"""A view on a sharded Redis: the conformance suite, crashes between steps, and shards that lose writes."""

import os
import random
import socket
import time
from contextlib import suppress
from functools import partial

import pytest
from msgspec.structs import replace
from redis.crc import key_slot

from cdc import Batch, Orphan, TransientError
from cdc.conformance import Conformance
from cdc.dev.servers import LOOPBACK
from cdc.retry import attempts
from cdc_redis import deployment
from cdc_redis.bookkeeping import PARTS
from cdc_redis.deployment import RedisDeployment
from cdc_redis.sharded import bookkeeping, writer
from chaos.redis_cluster import SLOTS
from tests.redis.driven import FORMS, ITEMS, Driven, contents
from tests.redis.test_histories import ALL_FORMS, assert_as_the_model, driven, history
from tests.security import manual
from tests.sinks import test_contract as stores

FIRST_SEED = int(os.environ.get("CDC_TEST_FIRST_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("CDC_TEST_SEEDS", 1)))


@pytest.mark.extended
class TestCluster(Conformance):
    @pytest.fixture(params=[stores.Hashes, stores.Strings, stores.Sets, stores.SortedSets, stores.Sums])
    def store(self, cluster_rig, request, monkeypatch):
        exchange = RedisDeployment._exchange

        def lose_answer(self, by_client):
            answers = exchange(self, by_client)
            if any(len(words) > 20 and words[2] == len(PARTS) for each in by_client.values() for _, words in each):
                monkeypatch.undo()
                raise TransientError("No answer.")
            return answers

        store = request.param(cluster_rig.cluster.address, cluster_rig.cluster)
        store.client, cluster_rig.cluster.url = cluster_rig.cache, cluster_rig.cluster.address
        store.lose_next_answer = lambda: monkeypatch.setattr(RedisDeployment, "_exchange", lose_answer)
        return store


class Worker:
    """Follows a topic of two partitions as `ViewConsumer` does, with a group's offsets beside the store's."""

    def __init__(self, items):
        self.items, self.generation, self.committed = items, None, {}

    def restart(self):
        self.items.view = self.items.sink.view("items")

    def step(self, most):
        """Returns whether there was nothing left to do."""
        items, view = self.items, self.items.view
        if not (generations := view.generations()) or not generations[0].as_configured:
            view.create(items.origin, items.schema, generations)
            return False
        [items.generation] = generations
        if items.generation.id != self.generation:
            self.generation, self.committed = items.generation.id, {0: 0, 1: 0}
        stored, changes, spans = view.offsets(items.generation), {}, {}
        for partition, committed in self.committed.items():
            topic = [each for each in items.topic if sum(each.key) % 2 == partition]
            start = min(committed, stored.get(partition, 0))
            if span := range(start, min(start + most, len(topic))):
                spans[partition] = span
                for offset in span:
                    changes[topic[offset].key] = replace(topic[offset], partition=partition, offset=offset)
        if spans:
            assert view.apply(items.generation, Batch(list(changes.values()), spans, time.monotonic() + 60)) == []
            self.committed |= {partition: span.stop for partition, span in spans.items()}
        elif not items.generation.live:
            view.activate(items.generation)
        return not spans and items.generation.live

    def catch_up(self):
        for _ in range(30):
            with suppress(TransientError):
                if self.step(1000):
                    return
        raise AssertionError("The view does not catch up.")


@pytest.mark.parametrize("form", ["json", "sorted_set", "aggregate", "unique_expiring"])
@pytest.mark.parametrize("seed", SEEDS)
def test_crashes_between_any_steps_and_shards_that_go_back_in_time_end_as_the_model(
    proxied_rig, monkeypatch, form, seed
):
    rig, cluster, chance, execute = (
        proxied_rig,
        proxied_rig.cluster,
        random.Random(f"{seed} {form}"),
        RedisDeployment.execute,
    )
    items = driven(rig, form)
    worker, replicated, is_chaotic = Worker(items), [cluster.snapshot()], False

    def execute_or_crash(self, commands, *rest, **options):
        if is_chaotic and chance.random() < 0.04:
            replicated.append(cluster.snapshot())
        if is_chaotic and chance.random() < 0.015:
            execute(self, commands[: chance.randint(0, len(commands))], *rest, **options)
            worker.restart()
            raise TransientError("The worker has died.")
        return execute(self, commands, *rest, **options)

    monkeypatch.setattr(RedisDeployment, "execute", execute_or_crash)
    monkeypatch.setattr(writer, "attempts", partial(attempts, longest=0))  # there is nobody to wait for
    for _ in range(8):
        is_chaotic = True
        for _ in range(4):
            list(history(items, chance, 10))
            with suppress(TransientError):
                if chance.random() < 0.1:
                    items.view.create(items.origin, items.schema, items.view.generations())
                for _ in range(2):
                    worker.step(chance.choice([3, 1000]))
        is_chaotic = False
        if chance.random() < 0.5:
            worker.catch_up()
        home = key_slot(b"cache:items")
        shard = chance.choice([range(home - 2000, home + 2000), range(home), range(home + 1, SLOTS)])
        cluster.roll_back(chance.choice(replicated), shard)
        list(history(items, chance, chance.choice([0, 10])))
        worker.restart()
        worker.catch_up()
        assert_as_the_model(rig, form, items)
        replicated = [cluster.snapshot()]


def test_running_worker_notices_a_hidden_shard_that_lost_writes_and_replays_only_from_there(proxied_rig):
    items, chance, cluster = driven(proxied_rig, "json"), random.Random(1), proxied_rig.cluster
    worker, observer = Worker(items), items.sink.view("items")
    list(history(items, chance, 100))
    worker.catch_up()
    replicated, offsets = cluster.snapshot(), observer.offsets(items.generation)
    for row in range(100, 120):
        items.put(id=row, shop="a", price="1")
    worker.catch_up()
    cluster.roll_back(replicated, set(range(SLOTS)) - {key_slot(b"cache:items")})
    assert observer.offsets(items.generation) == offsets
    worker.catch_up()
    assert_as_the_model(proxied_rig, "json", items)


def test_wait_finds_a_lost_write_that_no_sample_shows_and_the_worker_then_does_too(proxied_rig):
    items, cluster = driven(proxied_rig, "json"), proxied_rig.cluster
    worker, waiting = Worker(items), items.sink.view("items")
    worker.catch_up()
    replicated = cluster.snapshot()
    waiting.offsets(items.generation)
    for rows in ([0], range(1, 50)):
        for row in rows:
            items.put(id=row, shop="a", price="1")
        worker.catch_up()
    offsets = waiting.offsets(items.generation)
    cluster.roll_back(replicated, {key_slot(items.key("items:0").encode())})
    assert waiting.offsets(items.generation) == offsets
    with pytest.raises(TransientError, match="lost writes"):
        waiting.confirm(items.generation)
    worker.catch_up()
    assert_as_the_model(proxied_rig, "json", items)
    waiting.offsets(items.generation)
    waiting.confirm(items.generation)


@pytest.mark.parametrize(("lost_from", "lost_until"), [("route", "record"), ("apply_in_slot", "record")])
def test_shard_that_loses_a_step_of_a_batch_under_a_running_worker_is_noticed(
    proxied_rig, monkeypatch, lost_from, lost_until
):
    items, cluster, execute = Driven(proxied_rig, FORMS["set"]), proxied_rig.cluster, RedisDeployment.execute
    home, replicated = {key_slot(b"cache:items")}, []
    items.apply(items.put(id=1, shop="a"))

    def fail_over(self, commands, script="", **options):
        if f"return scripts.{lost_from}(" in script and not replicated:
            replicated.append(cluster.snapshot())
        if f"return scripts.{lost_until}(" in script:
            monkeypatch.undo()
            cluster.roll_back(replicated[0], home if lost_from == "route" else set(range(SLOTS)) - home)
        return execute(self, commands, script, **options)

    monkeypatch.setattr(RedisDeployment, "execute", fail_over)
    items.apply(items.put(id=1, shop="b"))
    later = items.put(id=1, shop="c") if lost_from == "route" else items.put(id=2, shop="b")
    try:
        items.apply(later)
    except TransientError:
        items.offset = items.view.offsets(items.generation)[0]
        items.apply(*items.topic[items.offset :])
    assert_as_the_model(proxied_rig, "set", items)


def test_slots_that_lost_a_rebuild_are_rebuilt_and_home_that_lost_one_starts_another(proxied_rig):
    items, chance, cluster = driven(proxied_rig, "hash"), random.Random(1), proxied_rig.cluster
    worker, home = Worker(items), {key_slot(b"cache:items")}
    for form, shard in [("set", set(range(SLOTS)) - home), ("aggregate", home)]:
        list(history(items, chance, 40))
        worker.catch_up()
        replicated = cluster.snapshot()
        items.configure(FORMS[form])
        worker.catch_up()
        cluster.roll_back(replicated, shard)
        worker.catch_up()
        assert_as_the_model(proxied_rig, form, items)


def test_scan_of_a_set_misses_no_member_when_its_slot_moves(cluster_rig):
    items = Driven(cluster_rig, FORMS["set"])
    items.apply(*(items.put(id=row, shop="a") for row in range(2000)))
    pages = items.inspector().scan()
    first = next(pages)
    cluster_rig.cluster.move(key_slot(items.key("items:a").encode()))
    assert len({item.id for page in (first, *pages) for item in page}) == 2000


def test_row_is_in_its_new_key_before_it_leaves_its_old_one_also_during_a_rebuild(cluster_rig, monkeypatch):
    items, execute, seen = Driven(cluster_rig, FORMS["set"]), RedisDeployment.execute, []
    items.apply(items.put(id=1, shop="a"))

    def execute_and_look(*given, **options):
        answers = execute(*given, **options)
        seen.append(sorted(contents(cluster_rig)))
        return answers

    monkeypatch.setattr(RedisDeployment, "execute", execute_and_look)
    items.apply(items.put(id=1, shop="b"))
    items.replay()
    items.apply(items.put(id=1, shop="c"))
    items.view.activate(items.generation)
    assert (all(seen), seen[-1]) == (True, ["items:c"])


@pytest.mark.parametrize("successor", ["worker", "rebuild", "destroy"])
@pytest.mark.parametrize("frozen_before", ["open", "apply_in_slot", "record"])
def test_worker_that_froze_within_a_batch_leaves_nothing_wrong(cluster_rig, monkeypatch, successor, frozen_before):
    items, other = Driven(cluster_rig, FORMS["set"]), Driven(cluster_rig, FORMS["set"], create=False)
    other.topic, other.table, execute = items.topic, items.table, RedisDeployment.execute
    stale = items.put(id=1, shop="a")
    items.put(id=1, shop="b")

    def freeze(self, commands, script="", **options):
        if f"return scripts.{frozen_before}(" in script:
            monkeypatch.undo()
            if successor == "rebuild":
                other.create()
            Worker(other).catch_up()
            if successor == "destroy":
                other.view.destroy()
        return execute(self, commands, script, **options)

    monkeypatch.setattr(RedisDeployment, "execute", freeze)
    with suppress(TransientError):
        items.apply(stale)
    assert contents(cluster_rig) == ({} if successor == "destroy" else {"items:b": {"1"}})


def test_slot_that_is_being_moved_holds_a_batch_up_and_takes_it_afterwards(cluster_rig, monkeypatch):
    items, cluster = Driven(cluster_rig, FORMS["aggregate"]), cluster_rig.cluster
    items.apply(items.put(id=1, shop="a", price="1"))
    key = items.key("items:a").encode()
    monkeypatch.setattr(deployment, "MIGRATION_SECONDS", 0)

    def halfway():
        with pytest.raises(TransientError, match="still moving the hash slot"):
            items.apply(items.put(id=2, shop="a", price="2"))
        assert items.sink._deployment.execute([(key_slot(key), ("HGET", key, "n"))]) == [b"1"]

    for slot in (key_slot(key), key_slot(b"cache:items")):
        cluster.move(slot, halfway)
    items.apply(items.topic[-1])
    assert contents(cluster_rig) == {"items:a": {"n": "2", "total": "3"}}


def test_orphan_is_found_and_removed_in_a_cluster_too_large_to_scan_for_slots(cluster_rig, monkeypatch):
    items = Driven(cluster_rig, FORMS["hash"])
    monkeypatch.setattr(bookkeeping, "_SMALL_REDIS_PAGES", 0)
    items.apply(*history(items, random.Random(1), 30))
    cluster_rig.cache.set(items.key("items:theirs:1"), "theirs")
    cluster_rig.configure(["items"], cache={"renamed": {"from": "items", **FORMS["hash"]}})
    sink = cluster_rig.pipeline().sinks["cache"]
    assert "destroy --orphans" in sink.view("renamed").check(ITEMS)[0].remedy
    assert sink.orphans() == [Orphan("items", items.key(FORMS["hash"]["key"]), (items.origin.topic_id,))]
    sink.remove(sink.orphans()[0])
    assert list(cluster_rig.cache.scan_iter()) == [items.key("items:theirs:1")]


def test_check_looks_at_every_primary_and_refuses_another_database(cluster_rig):
    items, last = Driven(cluster_rig, FORMS["json"]), cluster_rig.cluster.primaries[-1]
    assert items.sink.check() == []
    last.command("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    try:
        assert ["allkeys-lru" in each.problem for each in items.sink.check()] == [True]
    finally:
        last.command("CONFIG", "SET", "maxmemory-policy", "noeviction")
    cluster_rig.environment["REDIS_URL"] = cluster_rig.cluster.address.replace("/0", "/1")
    assert ["no such database" in each.problem for each in cluster_rig.pipeline().sinks["cache"].check()] == [True]


def test_node_that_cannot_be_reached_is_not_put_down_to_the_url(proxied_rig):
    [node] = proxied_rig.cluster.primaries
    proxied_rig.environment["REDIS_URL"] = node.address
    with socket.socket() as closed:
        closed.bind((LOOPBACK, 0))
        node.command("CONFIG", "SET", "cluster-announce-port", closed.getsockname()[1])
        try:
            [finding] = Driven(proxied_rig, FORMS["json"], create=False).sink.check()
        finally:
            node.command("CONFIG", "SET", "cluster-announce-port", 0)
    assert "which the Cluster announces" in finding.remedy


def test_privileges_of_the_manual_serve_a_cluster(cluster_rig):
    for node in cluster_rig.cluster.nodes:
        node.command(*manual.redis_user("secret"))
    cluster_rig.environment["REDIS_URL"] = cluster_rig.cluster.address.replace("//", "//headrace:secret@")
    items = Driven(cluster_rig, ALL_FORMS["unique"] | {"key": "shop:{shop}"}, prefixed=False, pipeline="shop")
    items.apply(*(items.put(id=row, shop=shop) for row, shop in enumerate("aab")), items.delete(id=0))
    items.rebuild()
    assert (items.sink.check(), items.drift(), items.view.count_visible()) == ([], {}, 2)
    items.view.destroy()
    assert list(cluster_rig.cache.scan_iter()) == []
