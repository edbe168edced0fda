import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def in_background(work):
    """Runs `work(stop)` in a thread during the block, and yields its future. Its error is raised at the end."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(work, stop)
        try:
            yield running
        finally:
            stop.set()
            running.result()
