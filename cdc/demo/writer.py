"""A writer of the shop's application: a process of its own, which makes each write when told to."""

import multiprocessing
import signal
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Literal, Self

from cdc.demo.shop import Shop

Store = Literal["postgres", "search", "cache"]


class Writer:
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
