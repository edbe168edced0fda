"""Has a server work on the next page of a scan while the caller works on this one."""

import threading
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")

CLOSE_SECONDS = 0.5  # for the page under way. Finding the next of a view's keys may take a walk through all of Redis.


def read_ahead(pages: Iterator[T]) -> Generator[T, None, None]:
    """Yields the same pages, none of which may be None. One other thread reads them all, at most one page ahead."""
    asked: SimpleQueue[Future[T | None] | None] = SimpleQueue()

    def read() -> None:
        while answer := asked.get():
            try:
                answer.set_result(next(pages, None))
            except BaseException as error:  # noqa: BLE001 - the caller raises it
                answer.set_exception(error)
        if isinstance(pages, Generator):
            pages.close()

    thread = threading.Thread(target=read, name="read-ahead", daemon=True)  # so Ctrl-C waits for no silent server
    thread.start()
    try:
        reading: Future[T | None] = Future()
        asked.put(reading)
        while (page := reading.result()) is not None:
            asked.put(reading := Future())
            yield page
    except GeneratorExit:
        asked.put(None)
        thread.join(CLOSE_SECONDS)
        raise
    finally:
        asked.put(None)
