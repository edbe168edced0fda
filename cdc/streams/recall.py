"""What the gate must remember of each key. It is on disk, and is read again from the topic when first needed."""

from contextlib import suppress
from typing import Literal

from cdc.event import Event
from cdc.streams.blueprint import Input
from cdc.streams.input_values import RowFormat, Unreadable
from cdc.streams.keyed_spill import KeyedSpill

RECENT_KEYS = 20_000

Sighting = Literal["new", "same", "changed"]  # of a row, in the columns that a stream uses


class SeenRows:
    """A refresh sends rows again, and a row can first appear as an update."""

    def __init__(self, spec: Input) -> None:
        self._spill = KeyedSpill()
        self._format = RowFormat(spec)
        self._recent: dict[bytes, bytes | None] = {}  # written together, which is several times quicker
        self._inserts_are_new = not spec.from_stream  # a stream may write a result twice

    def note(self, key: bytes, event: Event) -> Sighting:
        """Takes each event in its order."""
        if len(self._recent) >= RECENT_KEYS:
            self._spill.put((each, digest, 0, 0) for each, digest in sorted(self._recent.items()))
            self._recent.clear()
        before = None
        if event.op != "c" or not self._inserts_are_new:
            before = self._recent[key] if key in self._recent else self._spill.get(key)
        digest = self._recent[key] = None if event.op == "d" else self._format.digest(event.after)
        return "same" if before == digest else "new" if before is None else "changed"

    def close(self) -> None:
        self._spill.close()


class VersionTimes:
    """A delete has only its commit time, and a row may be dated back. Still, the later change must hold."""

    def __init__(self, spec: Input) -> None:
        self._spill = KeyedSpill()
        self._format = RowFormat(spec)

    def note(self, key: bytes, event: Event) -> int | None:
        """Takes each event in its order, and returns the latest time that its key has had."""
        before, time_us = self._spill.get(key), event.version
        with suppress(Unreadable):
            if event.op != "d":
                time_us = self._format.own_time(self._format.values(event.after), time_us)
            self._spill.put([(key, b"%d" % time_us, 0, time_us)])
        return None if before is None else int(before)

    def close(self) -> None:
        self._spill.close()


Recall = SeenRows | VersionTimes
