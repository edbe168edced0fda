"""What the gate must remember of each key. It is on disk, and is read again from the topic when first needed."""

from abc import ABC, abstractmethod
from contextlib import suppress

from cdc.event import Event
from cdc.streams.blueprint import Input
from cdc.streams.input_values import RowFormat, Unreadable
from cdc.streams.keyed_spill import KeyedSpill


class Recall(ABC):
    def __init__(self) -> None:
        self._spill = KeyedSpill()

    @abstractmethod
    def note(self, key: bytes, event: Event) -> int | None:
        """Takes each event in its order, and returns what the earlier ones say about it."""

    def close(self) -> None:
        self._spill.close()


class SeenRows(Recall):
    """A refresh sends rows again, and a row can first appear as an update."""

    def __init__(self, inserts_are_new: bool) -> None:
        super().__init__()
        self._inserts_are_new = inserts_are_new

    def note(self, key: bytes, event: Event) -> bool:
        """Whether its row is new."""
        first = event.op != "d" and ((event.op == "c" and self._inserts_are_new) or self._spill.get(key) is None)
        self._spill.put([(key, None if event.op == "d" else b"", 0, 0)])
        return first


class VersionTimes(Recall):
    """A delete has only its commit time, and a row may be dated back. Still, the later change must hold."""

    def __init__(self, spec: Input) -> None:
        super().__init__()
        self._format = RowFormat(spec)

    def note(self, key: bytes, event: Event) -> int | None:
        """The latest time that its key has had."""
        before, time_ms = self._spill.get(key), event.version // 1000
        with suppress(Unreadable):
            if event.op != "d":
                time_ms = self._format.own_time(self._format.values(bytes(event.after)), time_ms)
            self._spill.put([(key, b"%d" % time_ms, 0, time_ms)])
        return None if before is None else int(before)
