"""The demo: the same price changes, with dual writes and then through a pipeline."""

import json
import multiprocessing
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal, NamedTuple, Self

import psutil
import psycopg
import redis
from elasticsearch import Elasticsearch
from psycopg.conninfo import make_conninfo
from rich.console import Console

from cdc.dev.stack import Stack
from cdc.errors import FatalError

# JOINED: The shop's three stores, as its application writes and reads them.

PRODUCT = 999


class Prices(NamedTuple):
    postgres: int
    search: int
    cache: int


class Shop:
    """`copy` names the index and the cache keys."""

    def __init__(self, addresses: Mapping[str, str], copy: str) -> None:
        self._database = addresses["DATABASE_URL"]
        self._search = Elasticsearch(addresses["ELASTICSEARCH_URL"], request_timeout=60)
        self._cache = redis.Redis.from_url(addresses["REDIS_URL"])
        self._index = copy
        self._key = f"{copy}:{PRODUCT}"

    def create_table(self) -> None:
        with psycopg.connect(self._database) as database:
            database.execute("CREATE TABLE products (id int PRIMARY KEY, name text NOT NULL, price int NOT NULL)")
            database.execute("INSERT INTO products VALUES (%s, 'Kettle', 0)", [PRODUCT])

    def write_postgres(self, price: int) -> None:
        with psycopg.connect(self._database) as database:
            database.execute("UPDATE products SET price = %s WHERE id = %s", [price, PRODUCT])

    def write_search(self, price: int) -> None:
        self._search.index(index=self._index, id=str(PRODUCT), document={"price": price})

    def write_cache(self, price: int) -> None:
        self._cache.hset(self._key, "price", str(price))

    def prices(self) -> Prices:
        with psycopg.connect(self._database) as database:
            [(stored,)] = database.execute("SELECT price FROM products WHERE id = %s", [PRODUCT])
        found = self._search.get(index=self._index, id=str(PRODUCT))["_source"]["price"]
        return Prices(stored, found, int(self._cache.hget(self._key, "price")))  # type: ignore[arg-type]

    def delete_copies(self) -> None:
        self._search.indices.delete(index=self._index, ignore_unavailable=True)
        self._cache.delete(self._key)


# JOINED: What the demo needs around it: servers, a database of its own, and the pipeline as a process.

PIPELINE_FILE = Path(__file__).with_name("pipeline.yaml")


@contextmanager
def stage(directory: Path | None) -> Iterator[dict[str, str]]:
    """Gives the environment that the pipeline file needs. Whatever it starts or makes is gone afterwards."""
    with ExitStack() as undo:
        stack = Stack(directory or Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="headrace-demo-"))))
        if directory is None:
            undo.callback(stack.delete_data)
        if not any(server.process() for server in stack.servers):
            undo.callback(stack.down)
        stack.up()
        name = f"demo{secrets.token_hex(3)}"
        admin = undo.enter_context(psycopg.connect(stack.postgres.address, autocommit=True))
        admin.execute(f"CREATE DATABASE {name}".encode())
        undo.callback(admin.execute, f"DROP DATABASE {name} WITH (FORCE)".encode())
        yield {
            **stack.addresses(),
            "DATABASE_URL": make_conninfo(stack.postgres.address, dbname=name),
            "DEMO_NAME": name,
        }


class RunningPipeline:
    def __init__(self, addresses: Mapping[str, str]) -> None:
        self._environment = {**os.environ, **addresses}
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115  (closed by `destroy`)
        self._supervisor: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self._supervisor = subprocess.Popen(_cdc("run"), env=self._environment, stdout=self._log, stderr=self._log)

    def page_address(self) -> str | None:
        """Of the status page, as the newest `cdc run` logged it."""
        log = os.pread(self._log.fileno(), 1 << 24, 0)  # without moving the place at which the pipeline writes
        addresses = [json.loads(line)["url"] for line in log.splitlines() if b'"Serving the status page"' in line]
        return addresses[-1] if addresses else None

    def wait(self) -> None:
        self._command("wait", "--timeout", "120")

    def kill(self) -> int:
        """SIGKILL to every process of the pipeline. Returns how many there were."""
        assert self._supervisor
        supervisor = psutil.Process(self._supervisor.pid)
        supervisor.suspend()  # so that it restarts none
        processes = [*supervisor.children(), supervisor]
        for process in processes:
            process.kill()
        self._supervisor.wait()
        return len(processes)

    def destroy(self) -> None:
        with self._log:
            if self._supervisor:
                self._supervisor.terminate()
                self._supervisor.wait()
            self._command("destroy", "--yes", "--topics", "--views")

    def _command(self, *arguments: str) -> None:
        done = subprocess.run(_cdc(*arguments), env=self._environment, capture_output=True, text=True)
        if done.returncode:
            self._log.seek(0)
            raise FatalError(f"`cdc {arguments[0]}` failed: {done.stderr}", f"The pipeline's log:\n{self._log.read()}")


def _cdc(*arguments: str) -> list[str]:
    return [sys.executable, "-m", "cdc", *arguments, "-c", str(PIPELINE_FILE)]


# JOINED: A writer of the shop's application: a process of its own, which makes each write when told to.

Store = Literal["postgres", "search", "cache"]


class ShopWriter:
    def __init__(self, addresses: Mapping[str, str], copy: str, price: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._orders, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, dict(addresses), copy, price), daemon=True)
        self._process.start()
        theirs.close()

    def write(self, *stores: Store) -> None:
        for store in stores:
            self._orders.send(store)
            self._orders.recv()

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


def _serve(orders: Connection, addresses: Mapping[str, str], copy: str, price: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the demo, which then ends us
    shop = Shop(addresses, copy)
    writes = {"postgres": shop.write_postgres, "search": shop.write_search, "cache": shop.write_cache}
    while True:
        writes[orders.recv()](price)
        orders.send("done")


# JOINED: The same two price changes, made with dual writes and then through the log. Every price shown is read back.

START, FIRST, SECOND = 100, 120, 130

console = Console(highlight=False, soft_wrap=True)


def run_demo(directory: Path | None) -> bool:
    """True if dual writes went wrong both times, and the log never did."""
    with stage(directory) as addresses:
        console.print(
            f"\nTwo writers change the price of product {PRODUCT} from {START}: A to {FIRST}, then B to {SECOND}."
        )
        Shop(addresses, "").create_table()
        dual = _with_dual_writes(addresses)
        logged = _through_the_log(addresses)
    drifted = sum(not _agree(prices) for prices in dual)
    wrong = sum(not _agree(prices) for prices in logged)
    console.print(
        f"\n[bold]Left wrong: {drifted} of {len(dual)} with dual writes, {wrong} of {len(logged)} through the log."
    )
    return drifted == len(dual) and not wrong


def _with_dual_writes(addresses: Mapping[str, str]) -> list[Prices]:
    copy = f"{addresses['DEMO_NAME']}-dual"
    shop = Shop(addresses, copy)

    def begin(title: str) -> None:
        for write in (shop.write_postgres, shop.write_search, shop.write_cache):
            write(START)
        _begin(title, shop)

    try:
        with ShopWriter(addresses, copy, FIRST) as a, ShopWriter(addresses, copy, SECOND) as b:
            begin("1. Dual writes, in an unlucky order")
            a.write("postgres", "cache")
            _show("A writes Postgres and the cache, and is slow", shop)
            b.write("postgres", "cache", "search")
            _show("B writes all three", shop)
            a.write("search")
            raced = _end("A's write to search arrives last", shop)

            begin("2. Dual writes, and a writer dies")
            a.write("postgres", "search", "cache")
            _show("A writes all three", shop)
            b.write("postgres", "search")
            b.kill()
            return [raced, _end("B gets SIGKILL before its write to the cache", shop)]
    finally:
        shop.delete_copies()


def _through_the_log(addresses: Mapping[str, str]) -> list[Prices]:
    copy = f"{addresses['DEMO_NAME']}-log"
    shop = Shop(addresses, copy)
    pipeline = RunningPipeline(addresses)

    def begin(title: str) -> None:
        shop.write_postgres(START)
        pipeline.wait()
        _begin(title, shop)

    try:
        pipeline.start()
        pipeline.wait()
        console.print(f"\nThe pipeline runs. Until the demo ends, its status page is at {pipeline.page_address()}")
        with ShopWriter(addresses, copy, FIRST) as a, ShopWriter(addresses, copy, SECOND) as b:
            begin("3. Through the log: the writers touch only Postgres")
            a.write("postgres")
            b.write("postgres")
            pipeline.wait()
            raced = _end("A and B commit; `cdc wait`", shop)

            begin("4. Through the log, and everything dies")
            a.write("postgres")
            _show(f"A commits, and the pipeline's {pipeline.kill()} processes get SIGKILL", shop)
            b.write("postgres")
            b.kill()
            _show("B commits, and gets SIGKILL too", shop)
            pipeline.start()
            pipeline.wait()
            return [raced, _end("`cdc run` again; `cdc wait`", shop)]
    finally:
        pipeline.destroy()


def _begin(title: str, shop: Shop) -> None:
    console.print(f"\n[bold]{title:57}{'Postgres':>8}{'search':>8}{'cache':>7}")
    _show("At first", shop)


def _show(step: str, shop: Shop) -> Prices:
    prices = shop.prices()
    search, cache = ("green" if price == prices.postgres else "red" for price in prices[1:])
    console.print(f"   {step:54}{prices.postgres:8}[{search}]{prices.search:8}[/][{cache}]{prices.cache:7}")
    return prices


def _end(step: str, shop: Shop) -> Prices:
    prices = _show(step, shop)
    stale = [f"{store} is left at {price}" for store, price in prices._asdict().items() if price != prices.postgres]
    if stale:
        console.print(f"   [red]Wrong: {', '.join(stale)}, and no write is still to come.")
    else:
        console.print(f"   [green]Right: all three hold {prices.postgres}.")
    return prices


def _agree(prices: Prices) -> bool:
    return prices.postgres == prices.search == prices.cache
