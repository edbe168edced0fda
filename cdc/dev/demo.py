"""`cdc demo` makes the same two price changes with dual writes, and then through a pipeline.

It uses the stores and the `cdc` command as any application would, and reads back every price that it shows.
"""

import json
import multiprocessing
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Literal
from urllib.parse import urlsplit

import psutil
import psycopg
import redis
from elasticsearch import Elasticsearch
from psycopg.conninfo import make_conninfo
from rich.console import Console

from cdc.dev.stack import Stack
from cdc.errors import FatalError

_PRODUCT = 999
_START, _FIRST, _SECOND = 100, 120, 130
_WAIT = "/wait?view=products&view=product"

StoreName = Literal["postgres", "search", "cache"]

console = Console(highlight=False, soft_wrap=True)


def run_demo(directory: Path | None) -> bool:
    """True if dual writes went wrong both times, and the pipeline never did."""
    with _servers_and_database(directory) as addresses:
        changes = f"from {_START}: A to {_FIRST}, then B to {_SECOND}"
        console.print(f"\nTwo writers change the price of product {_PRODUCT} {changes}.")
        dual, piped = _with_dual_writes(addresses), _through_kafka(addresses)
    score = f"{dual.count(False)} of {len(dual)} with dual writes, {piped.count(False)} of {len(piped)} through Kafka"
    console.print(f"\n[bold]Left wrong: {score}.")
    return not any(dual) and all(piped)


def _with_dual_writes(addresses: Mapping[str, str]) -> list[bool]:
    with closing(_Shop(addresses, "dual")) as shop, shop.writer(_FIRST) as a, shop.writer(_SECOND) as b:
        shop.write(_START, "postgres", "search", "cache")
        _begin("1. Dual writes, in an unlucky order", shop)
        a.write("postgres", "cache")
        _show("A writes Postgres and the cache, and is slow", shop)
        b.write("postgres", "cache", "search")
        _show("B writes all three", shop)
        a.write("search")
        raced = _end("A's write to search arrives last", shop)

        shop.write(_START, "postgres", "search", "cache")
        _begin("2. Dual writes, and a writer dies", shop)
        a.write("postgres", "search", "cache")
        _show("A writes all three", shop)
        b.write("postgres", "search")
        b.close()
        return [raced, _end("B gets SIGKILL before its write to the cache", shop)]


def _through_kafka(addresses: Mapping[str, str]) -> list[bool]:
    shop = _Shop(addresses, "views")
    with tempfile.TemporaryFile("w+") as log, closing(_PipelineProcess(addresses, log)) as pipeline:
        pipeline.start()
        console.print(f"\nThe pipeline runs. Until the demo ends, its status page is at {pipeline.page_address()}")
        with shop.writer(_FIRST) as a, shop.writer(_SECOND) as b:
            shop.write(_START, "postgres")
            pipeline.wait()
            _begin("3. Through Kafka: the writers touch only Postgres", shop)
            a.write("postgres")
            b.write("postgres")
            pipeline.wait()
            raced = _end("A and B commit; `cdc wait`", shop)

            shop.write(_START, "postgres")
            pipeline.wait()
            _begin("4. Through Kafka, and everything dies", shop)
            a.write("postgres")
            _show(f"A commits, and the pipeline's {pipeline.kill()} processes get SIGKILL", shop)
            b.write("postgres")
            b.close()
            _show("B commits, and gets SIGKILL too", shop)
            pipeline.start()
            crashed = _end("`cdc run` again; `cdc wait`", shop)

            shop.write(_START, "postgres")
            pipeline.get(_WAIT)
            _begin("5. Through Kafka, and A reads its own write", shop)
            a.write("postgres")
            console.print(f"   A commits, and asks GET {_WAIT}")
            return [raced, crashed, _end(f"200 after {pipeline.get(_WAIT) * 1000:.0f} ms, and A reads at once", shop)]


def _begin(title: str, shop: "_Shop") -> None:
    console.print(f"\n[bold]{title:57}{'Postgres':>8}{'search':>8}{'cache':>7}")
    _show("At first", shop)


def _show(step: str, shop: "_Shop") -> tuple[int, int, int]:
    price, search, cache = shop.prices()
    colours = ["green" if each == price else "red" for each in (search, cache)]
    console.print(f"   {step:54}{price:8}[{colours[0]}]{search:8}[/][{colours[1]}]{cache:7}")
    return price, search, cache


def _end(step: str, shop: "_Shop") -> bool:
    """Whether all three stores agree."""
    price, search, cache = _show(step, shop)
    if stale := [f"{name} is left at {held}" for name, held in (("search", search), ("cache", cache)) if held != price]:
        console.print(f"   [red]Wrong: {', '.join(stale)}, and no write is still to come.")
    else:
        console.print(f"   [green]Right: all three hold {price}.")
    return not stale


@contextmanager
def _servers_and_database(directory: Path | None) -> Iterator[dict[str, str]]:
    """Gives the environment that demo.yaml needs. Whatever it starts or makes is gone afterwards."""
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
        url = make_conninfo(stack.postgres.address, dbname=name)
        with psycopg.connect(url) as database:
            database.execute("CREATE TABLE products (id int PRIMARY KEY, name text NOT NULL, price int NOT NULL)")
            database.execute("INSERT INTO products VALUES (%s, 'Kettle', 0)", [_PRODUCT])
        yield stack.addresses() | {"DATABASE_URL": url, "DEMO_NAME": name}


class _Shop:
    """The shop's three stores, as its application writes and reads them. The suffix names its index and its keys."""

    def __init__(self, addresses: Mapping[str, str], suffix: str) -> None:
        self._addresses, self._suffix = addresses, suffix
        self._search = Elasticsearch(addresses["ELASTICSEARCH_URL"], request_timeout=60)
        self._cache = redis.Redis.from_url(addresses["REDIS_URL"])
        self._index = f"{addresses['DEMO_NAME']}-{suffix}"
        self._key = f"{self._index}:{_PRODUCT}"

    def writer(self, price: int) -> "closing[_WriterProcess]":
        return closing(_WriterProcess(self._addresses, self._suffix, price))

    def write(self, price: int, *stores: StoreName) -> None:
        for store in stores:
            if store == "search":
                self._search.index(index=self._index, id=str(_PRODUCT), document={"price": price})
            elif store == "cache":
                self._cache.hset(self._key, "price", str(price))
            else:
                with psycopg.connect(self._addresses["DATABASE_URL"]) as database:
                    database.execute("UPDATE products SET price = %s WHERE id = %s", [price, _PRODUCT])

    def prices(self) -> tuple[int, int, int]:
        with psycopg.connect(self._addresses["DATABASE_URL"]) as database:
            [(stored,)] = database.execute("SELECT price FROM products WHERE id = %s", [_PRODUCT])
        found = self._search.get(index=self._index, id=str(_PRODUCT))["_source"]["price"]
        return stored, found, int(self._cache.hget(self._key, "price"))  # type: ignore[arg-type]

    def close(self) -> None:
        self._search.indices.delete(index=self._index, ignore_unavailable=True)
        self._cache.delete(self._key)


class _WriterProcess:
    """A process of the shop's application, which writes its price when told to. Closing it sends SIGKILL."""

    def __init__(self, addresses: Mapping[str, str], suffix: str, price: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._orders, theirs = context.Pipe()
        self._process = context.Process(target=_take_orders, args=(theirs, addresses, suffix, price), daemon=True)
        self._process.start()
        theirs.close()

    def write(self, *stores: StoreName) -> None:
        self._orders.send(stores)
        self._orders.recv()

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _take_orders(orders: Connection, addresses: Mapping[str, str], suffix: str, price: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the demo, which then ends this process
    shop = _Shop(addresses, suffix)
    while True:
        shop.write(price, *orders.recv())
        orders.send("done")


class _PipelineProcess:
    """`cdc run` on demo.yaml. Closing it destroys the pipeline."""

    def __init__(self, addresses: Mapping[str, str], log: IO[str]) -> None:
        self._environment = {**os.environ, **addresses, "CDC_CONFIG": str(Path(__file__).with_name("demo.yaml"))}
        for name in ("CDC_LISTEN", "CDC_WAIT_TOKEN"):  # these would be meant for another pipeline
            self._environment.pop(name, None)
        self._log = log
        self._supervisor: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        command = [sys.executable, "-m", "cdc", "run"]
        self._supervisor = subprocess.Popen(command, env=self._environment, stdout=self._log, stderr=self._log)
        self.wait()

    def page_address(self) -> str | None:
        log = os.pread(self._log.fileno(), 1 << 24, 0)  # without moving the position at which the pipeline writes
        addresses = [json.loads(line)["url"] for line in log.splitlines() if b'"Serving the status page"' in line]
        return addresses[-1] if addresses else None

    def wait(self) -> None:
        self._cdc("wait", "--timeout", "120")

    def get(self, path: str) -> float:
        """Returns how many seconds its server took to answer with 200."""
        with closing(HTTPConnection(urlsplit(self.page_address() or "").netloc, timeout=60)) as connection:
            began = time.monotonic()
            connection.request("GET", f"{path}&timeout=50")
            if (answer := connection.getresponse()).status != 200:
                raise FatalError(f"GET {path} failed: {answer.read().decode()}")
            return time.monotonic() - began

    def kill(self) -> int:
        """Sends SIGKILL to every process of the pipeline, and returns how many there were."""
        assert self._supervisor
        supervisor = psutil.Process(self._supervisor.pid)
        supervisor.suspend()  # so that it restarts none
        processes = [*supervisor.children(), supervisor]
        for process in processes:
            process.kill()
        self._supervisor.wait()
        return len(processes)

    def close(self) -> None:
        if self._supervisor:
            self._supervisor.terminate()
            self._supervisor.wait()
        self._cdc("destroy", "--yes", "--topics", "--views")

    def _cdc(self, *arguments: str) -> None:
        command = [sys.executable, "-m", "cdc", *arguments]
        if (done := subprocess.run(command, env=self._environment, capture_output=True, text=True)).returncode:
            self._log.seek(0)
            raise FatalError(f"`cdc {arguments[0]}` failed: {done.stderr}", f"The pipeline's log:\n{self._log.read()}")
