"""When a child looks for cycles. Python goes by the count of objects, which says little here.

A batch is thousands of objects with no cycle, while one error's traceback can hold a whole batch in a cycle of few.
"""

import gc
import threading
import time

COLLECT_SECONDS = 10


def collect_by_the_clock(seconds: float = COLLECT_SECONDS) -> None:
    def collect() -> None:
        while True:
            time.sleep(seconds)
            gc.collect()

    gc.freeze()  # a pass over all that was imported would hold up a commit
    gc.set_threshold(20_000)
    threading.Thread(target=collect, daemon=True).start()
