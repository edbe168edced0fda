"""The same two price changes, made with dual writes and then through the log. Every price shown is read back."""

from collections.abc import Mapping
from pathlib import Path

from rich.console import Console

from cdc.demo.shop import PRODUCT, Prices, Shop
from cdc.demo.stage import RunningPipeline, stage
from cdc.demo.writer import Writer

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
        with Writer(addresses, copy, FIRST) as a, Writer(addresses, copy, SECOND) as b:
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
        with Writer(addresses, copy, FIRST) as a, Writer(addresses, copy, SECOND) as b:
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
