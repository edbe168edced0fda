"""Has a server work on the next page of a scan while the caller works on this one."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def read_ahead(pages: Iterator[T]) -> Generator[T, None, None]:
    """Yields the same pages, none of which may be None. One other thread reads them all, at most one page ahead."""
    with ThreadPoolExecutor(1, "read-ahead") as thread:
        reading = thread.submit(next, pages, None)
        try:
            while (page := reading.result()) is not None:
                reading = thread.submit(next, pages, None)
                yield page
        finally:
            if isinstance(pages, Generator):
                thread.submit(pages.close)
