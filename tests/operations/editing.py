"""Edits a rig's file, and watches what readers of its views see meanwhile."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from cdc.kafka.definitions import DefinitionTopic


def current_number(rig):
    return DefinitionTopic(rig.pipeline().kafka, rig.name).read().current().number


def indexes(rig):
    return sorted(name.removeprefix(f"{rig.name}-") for name in rig.search.indices.get_alias(index=f"{rig.name}-*"))


@contextmanager
def never_fewer_than(rows, rig, view):
    stop = threading.Event()

    def fewest():
        counts = [rows]
        while not stop.wait(0.05):
            counts.append(rig.search.count(index=f"{rig.name}-{view}")["count"])
        return min(counts)

    with ThreadPoolExecutor(1) as thread:
        seen = thread.submit(fewest)
        try:
            yield
        finally:
            stop.set()
    assert seen.result() == rows
