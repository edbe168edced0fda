"""The definitions that a pipeline has been started with. The one that was written last is the current one."""

from collections.abc import Mapping
from typing import Literal

import msgspec
from msgspec import Struct

from cdc.config.digests import digest
from cdc.log.clients import Kafka
from cdc.log.compacted import CompactedTopic
from cdc.log.internal_writer import InternalWriter
from cdc.log.names import definitions_topic
from cdc.stored import FORMAT, open_stored

REMEMBERED = 100

Age = Literal["current", "earlier", "unknown"]


class Definition(Struct, frozen=True):
    """All that a file asks of topics and views, as digests."""

    parts: Mapping[str, str]  # by a connector's or stream's name, or a view's label
    hidden: Mapping[str, list[str]] = {}  # what each connector excludes or masks
    number: int = 0  # in the order of their first start
    has_run: bool = True  # False while only a `cdc rebuild` has made it current
    carried: Mapping[str, str] = {}  # former parts that stay in force, since no instance of this one runs them yet
    format: int = FORMAT

    def in_force(self, part: str) -> str | None:
        return self.carried.get(part) or self.parts.get(part)

    @property
    def id(self) -> str:
        return digest(self.parts)

    def is_later_than(self, other: "Definition") -> bool:
        """Two that first start at the same moment can get one number."""
        return (self.number, self.id) > (other.number, other.id)


class Definitions(CompactedTopic):
    def __init__(self, kafka: Kafka, pipeline: str) -> None:
        super().__init__(kafka, definitions_topic(pipeline))

    def read(self) -> "Definitions":
        """Keeps no consumer, since the topic seldom changes."""
        self.catch_up().disconnect()
        return self

    def current(self) -> Definition | None:
        return self._open(next(reversed(self.latest.values()))) if self.latest else None

    def get(self, definition_id: str) -> Definition | None:
        data = self.latest.get(definition_id.encode())
        return self._open(data) if data else None

    def all(self) -> list[Definition]:
        return [self._open(data) for data in self.latest.values()]

    def age_of(self, part: str, part_digest: str) -> Age:
        """A part that two definitions share is current in both. Until one is recorded, any is."""
        if (current := self.current()) is None or current.in_force(part) == part_digest:
            return "current"
        return "earlier" if self.knows(part, part_digest) else "unknown"

    def knows(self, part: str, part_digest: str) -> bool:
        return any(each.parts.get(part) == part_digest for each in self.all())

    def next_number(self) -> int:
        return max((each.number for each in self.all()), default=0) + 1

    def make_current(self, definition: Definition) -> None:
        records: dict[bytes, bytes | None] = dict.fromkeys(list(self.latest)[:-REMEMBERED])
        records[definition.id.encode()] = msgspec.json.encode(definition)
        InternalWriter(self._kafka, self.name, once=True).send(records)

    def _open(self, data: bytes) -> Definition:
        return open_stored(data, Definition, f"A record in {self.name}")
