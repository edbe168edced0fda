"""Edits a rig's file, and watches what readers of its views see meanwhile."""

from contextlib import contextmanager

from cdc.kafka.definitions import DefinitionTopic
from tests.support.background import in_background


def current_number(rig):
    return DefinitionTopic(rig.pipeline().kafka, rig.name).read().current().number


def indexes(rig):
    return sorted(name.removeprefix(f"{rig.name}-") for name in rig.search.indices.get_alias(index=f"{rig.name}-*"))


@contextmanager
def never_fewer_than(rows, rig, view):
    def fewest(stop):
        counts = [rows]
        while not stop.wait(0.05):
            counts.append(rig.search.count(index=f"{rig.name}-{view}")["count"])
        return min(counts)

    with in_background(fewest) as seen:
        yield
    assert seen.result() == rows
