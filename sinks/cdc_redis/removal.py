"""Removes all that a view wrote. That takes only its bookkeeping, so it needs no settings."""

from collections.abc import Iterable

from cdc_redis.bookkeeping import CLEARING, Bookkeeping, sharers_of
from cdc_redis.client import redis_errors
from cdc_redis.keyspace import pages

_DESTROYED = "destroyed"


def remove_view(books: Bookkeeping, adopted: Iterable[bytes] = ()) -> None:
    """The meta goes last, so that a removal which was cut short can be run again."""
    sharers = sharers_of(books, books.meta().layouts)
    books.run("retire", [_DESTROYED])
    books.run_pages("sweep", _DESTROYED, CLEARING, *sharers)
    books.sweep_former(_DESTROYED, CLEARING)
    for keys in pages(adopted):
        books.run("discard", [_DESTROYED, *keys])
    with redis_errors(books.client):
        books.client.unlink(*books.keys)
