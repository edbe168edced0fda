"""Redis through Sentinel, with TLS and ACL users throughout, and over a Unix socket."""

import json
import re
import signal
import time
from importlib.resources import files

import pytest
from redis.crc import key_slot

from cdc import Batch, Change
from cdc.dev.servers import LOOPBACK
from cdc.errors import TransientError
from cdc_redis import RedisSink
from cdc_redis.client import connect
from cdc_redis.settings import RedisSettings
from tests.redis.driven import ITEMS, ORIGIN
from tests.security import manual
from tests.security.site import MARK, PASSWORD
from tests.support.secured import ADMIN_PASSWORD, Authority, SecuredRedis, SecuredSentinel
from tests.support.waiting import eventually

NAME = "Shop-Cache"
SENTINEL_PASSWORD = f"another {PASSWORD}"
CLUSTER_LINES = ["cluster-enabled yes", "tls-cluster yes"]
VIEWS = {"sum": {"from": "payments", "as": "aggregate", "key": "sum", "count": "n", "sum": {"total": "amount"}}}


class Deployment:
    """A primary, its replica and a Sentinel. The first of `sentinel.hosts` is down."""

    def __init__(self, own_server, authority, pipeline="shop"):
        def start(kind, *lines):
            return own_server(kind, authority=authority, lines=lines)

        self.primary = start(SecuredRedis, "repl-diskless-sync-delay 0")
        place = f"{LOOPBACK} {self.primary.port()}"
        self.replica = start(SecuredRedis, f"replicaof {place}", f"masterauth {ADMIN_PASSWORD}")
        eventually(lambda: self.replica.admin.info()["master_link_status"] == "up")
        settings = (f"monitor {NAME} {place} 1", f"auth-pass {NAME} {ADMIN_PASSWORD}")
        self.sentinel = start(SecuredSentinel, *(f"sentinel {line}" for line in settings))
        eventually(lambda: [each for each in self.sentinel.admin.sentinel_slaves(NAME) if each["flags"] == "slave"])

        for server in (self.primary, self.replica):
            server.admin.execute_command(
                *(word.replace("shop:", f"{pipeline}:") for word in manual.redis_user(PASSWORD))
            )
        self.sentinel.admin.execute_command(*manual.sentinel_user(SENTINEL_PASSWORD))
        down = own_server(SecuredSentinel, start=False, authority=authority)
        self.keys = manual.sentinel_keys()
        self.keys["url"] = self.keys["url"].replace("mymaster", NAME)
        self.keys["sentinel"]["hosts"] = [f"{LOOPBACK}:{each.port()}" for each in (down, self.sentinel)]
        self._ca = str(authority.ca)

    def settings(self, sentinel=(), **keys):
        filled = {
            "password": PASSWORD,
            "tls": {"ca": self._ca},
            "sentinel": self.keys["sentinel"] | {"password": SENTINEL_PASSWORD} | dict(sentinel),
        }
        return RedisSettings.model_validate({"type": "redis", "views": VIEWS, **self.keys, **filled, **keys})


@pytest.fixture
def deployment(rig, own_server, authority):
    """With a pipeline that has summed ten payments of 1."""
    deployment = Deployment(own_server, authority, rig.name)
    rig.sql("CREATE TABLE payments (id serial PRIMARY KEY, amount int)")
    rig.configure(["payments"], cache=VIEWS)
    document = json.loads(rig.file.read_text())
    document["sinks"]["cache"] |= deployment.keys
    rig.file.write_text(json.dumps(document))
    rig.environment |= {"REDIS_PASSWORD": PASSWORD, "SENTINEL_PASSWORD": SENTINEL_PASSWORD}
    running = rig.start()
    pay(rig, 1)
    eventually(lambda: total(rig, deployment.replica) == {"n": "10", "total": "10"})
    yield deployment
    running.stop()


def pay(rig, amount):
    rig.sql(f"INSERT INTO payments (amount) SELECT {amount} FROM generate_series(1, 10)")


def total(rig, server):
    return server.admin.hgetall(f"{rig.name}:sum")


def test_view_goes_on_in_the_replica_when_the_primary_is_killed(rig, deployment):
    deployment.sentinel.admin.sentinel_set(NAME, "down-after-milliseconds", 2000)
    deployment.primary.stop(signal.SIGKILL)
    pay(rig, 10)
    rig.wait(150)
    assert deployment.replica.admin.info()["role"] == "master"
    assert total(rig, deployment.replica) == {"n": "20", "total": "110"}


def test_deposed_primary_that_still_takes_writes_is_left_and_its_lost_writes_are_applied_again(rig, deployment):
    primary, replica = deployment.primary, deployment.replica
    scanning = connect(deployment.settings())
    scanning.scan()
    replica.admin.config_set("masterauth", "wrong")
    replica.admin.client_kill_filter(_type="master")
    primary.admin.execute_command("ACL", "SETUSER", "default", "-slaveof", "-replicaof")  # which Sentinel would send
    pay(rig, 10)
    eventually(lambda: total(rig, primary)["total"] == "110")
    assert total(rig, replica)["total"] == "10"

    deployment.sentinel.admin.sentinel_failover(NAME)
    eventually(lambda: replica.admin.info()["role"] == "master")
    pay(rig, 100)
    eventually(lambda: total(rig, replica) == {"n": "30", "total": "1110"}, 90)
    assert primary.admin.info()["role"] == "master"

    with pytest.raises(TransientError, match="has moved the primary"):  # or a scan would go on with a foreign cursor
        eventually(lambda: not scanning.scan(), 30)
    assert scanning.info()["tcp_port"] == replica.port()


def test_each_mistake_about_sentinel_is_told(own_server, authority, tmp_path):
    deployment = Deployment(own_server, authority)

    def told(**changes):
        text = "\n".join(map(str, RedisSink("shop", "cache", deployment.settings(**changes)).check()))
        assert MARK not in text
        return text

    sentinel, primary = (f"{LOOPBACK}:{each.port()}" for each in (deployment.sentinel, deployment.primary))
    assert told() == ""
    assert f"Sentinel at {sentinel} refused the user or password" in told(sentinel={"password": MARK})
    assert f"Redis at {primary} refused the user or password" in told(password=MARK)
    assert "knows no primary called 'shop-cache'" in told(url="rediss://headrace@shop-cache/0")
    assert "cannot be verified" in told(tls={"ca": str(Authority(tmp_path, "stranger").ca)})
    assert "another host name" in told(sentinel={"hosts": sentinel.replace(LOOPBACK, "localhost")})
    assert "is a Redis, not a Sentinel" in told(sentinel={"hosts": primary, "password": PASSWORD})
    deployment.sentinel.stop()
    assert "Cannot reach Sentinel at" in told()


def test_open_connection_outlasts_the_sentinels(own_server, authority, monkeypatch):
    monkeypatch.setattr("cdc_redis.client.ASK_AGAIN_SECONDS", 0)
    deployment = Deployment(own_server, authority)
    client = connect(deployment.settings())
    client.set("shop:a", 1)
    deployment.sentinel.stop()
    assert client.get("shop:a") == b"1"


@pytest.mark.extended
def test_cluster_takes_tls_and_the_manuals_user_on_every_node(own_server, authority):
    nodes = [own_server(SecuredRedis, start=False, authority=authority, lines=CLUSTER_LINES) for _ in range(2)]
    for node, slots in zip(nodes, [(0, 8191), (8192, 16_383)], strict=True):
        node.options = ["--cluster-port", str(node.port("bus"))]
        node.start()
        node.admin.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
        node.admin.execute_command(*manual.redis_user(PASSWORD))
    nodes[0].admin.execute_command("CLUSTER", "MEET", LOOPBACK, nodes[1].port(), nodes[1].port("bus"))
    eventually(lambda: all("cluster_state:ok" in node.admin.execute_command("CLUSTER", "INFO") for node in nodes))

    def sink(ca):
        url, views = nodes[0].address.replace("//", "//headrace@"), {"items": {"from": "items", "key": "shop:{id}"}}
        views["unique"] = {"from": "items", "key": "shop:of:{shop}"}
        settings = RedisSettings(type="redis", url=url, password=PASSWORD, tls={"ca": str(ca)}, views=views)
        return RedisSink("shop", "cache", settings)

    view = sink(authority.ca).view("items")
    view.create(ORIGIN, ITEMS, [])
    [generation] = view.generations()
    changes = [Change(b'{"id":%d}' % row, 1, b'{"id":%d}' % row, ITEMS, 0, row) for row in range(20)]
    assert view.apply(generation, Batch(changes, {0: range(20)}, time.monotonic() + 60)) == []
    held = [len(node.admin.keys("shop:*")) for node in nodes]
    assert (sum(held), all(held), view.offsets(generation), sink(authority.ca).check()) == (20, True, {0: 20}, [])
    assert "cannot be verified" in str(sink(Authority(authority.ca.parent, "stranger").ca).check()[0])
    view.destroy()
    assert [node.admin.dbsize() for node in nodes] == [0, 0]

    for node in nodes:
        node.admin.config_resetstat()
    unique = sink(authority.ca).view("unique")
    unique.create(ORIGIN, ITEMS, [])
    [generation] = unique.generations()
    rivals = [Change(b'{"id":%d}' % row, 1, b'{"id":%d,"shop":"a"}' % row, ITEMS, 0, row) for row in range(2)]
    assert unique.apply(generation, Batch(rivals, {0: range(2)}, time.monotonic() + 60)) == []
    with pytest.raises(TransientError, match="Several rows make the same key"):
        unique.confirm(generation)
    slot = key_slot(b"shop:moving")
    source, target = nodes if slot < 8192 else reversed(nodes)
    for node, state, other in [(target, "IMPORTING", source), (source, "MIGRATING", target)]:
        node.admin.execute_command("CLUSTER", "SETSLOT", slot, state, other.admin.execute_command("CLUSTER", "MYID"))
    assert unique._deployment.execute([(slot, ("GET", "shop:moving"))]) == [None]
    used = {name.removeprefix("cmdstat_") for node in nodes for name in node.admin.info("commandstats")}
    assert used >= manual.REDIS_COMMANDS_OF_RARE_CASES


def test_unix_socket_takes_a_password(own_server, authority):
    server = own_server(SecuredRedis, authority=authority, lines=["unixsocket redis.sock"])
    keys = {"url": f"unix://{server.directory}/redis.sock", "password": ADMIN_PASSWORD}
    assert RedisSink("shop", "cache", RedisSettings(type="redis", views=VIEWS, **keys)).check() == []


def test_manual_grants_every_command_of_the_scripts():
    scripts = "".join(each.read_text() for each in (files("cdc_redis") / "scripts").iterdir())
    commands = {name.lower() for name in re.findall(r"redis\.p?call\('(\w+)'", scripts)}
    assert "hset" in commands
    assert commands <= manual.redis_commands()
