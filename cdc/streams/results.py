"""A stream's results as its topic holds them. They are to its views what a table is to others."""

from collections.abc import Iterator, Mapping, Sequence

from cdc.batching import batched
from cdc.errors import TransientError
from cdc.log import topics
from cdc.log.clients import Kafka
from cdc.log.records import read_spans
from cdc.schema import Schema
from cdc.streams.keyed_spill import KeyedSpill
from cdc.streams.source import open_event

PAGE_ROWS = 500


class Results:
    """Implements `cdc.Rows`."""

    def __init__(self, kafka: Kafka, schema: Schema) -> None:
        self.schema = schema
        self._kafka = kafka
        self._topic = self._describe()
        self._at = dict.fromkeys(range(self._topic.partitions), 0)
        self._spill = KeyedSpill()

    def catching_up(self) -> Iterator[None]:
        if self._describe() != self._topic:
            raise TransientError(f"The topic {self._topic.name} was replaced.")
        ends = topics.end_offsets(self._kafka, self._topic)
        for records, _ in read_spans(
            self._kafka, self._topic.name, {p: range(self._at[p], e) for p, e in ends.items()}
        ):
            events = ((each.key, event) for each in records if (event := open_event(each)))
            self._spill.put((key, None if event.op == "d" else bytes(event.after), 0, 0) for key, event in events)
            yield
        self._at = ends

    def known(self, keys: Sequence[bytes] | None = None) -> Iterator[tuple[bytes, bytes | None]]:
        """All the rows, or these keys with or without theirs."""
        if keys is None:
            return ((key, row) for key, row, _ in self._spill.entries() if row is not None)
        return ((key, self._spill.get(key)) for key in keys)

    def estimate(self) -> int:
        return 0

    def scan(self) -> Iterator[Mapping[bytes, bytes | None]]:
        return self._pages(None)

    def fetch(self, keys: Sequence[bytes]) -> Iterator[Mapping[bytes, bytes | None]]:
        return self._pages(keys)

    def close(self) -> None:
        self._spill.close()

    def _pages(self, keys: Sequence[bytes] | None) -> Iterator[Mapping[bytes, bytes | None]]:
        for _ in self.catching_up():
            pass
        yield from map(dict, batched((each for each in self.known(keys) if each[1] is not None), PAGE_ROWS))

    def _describe(self) -> topics.Topic:
        if topic := topics.find(self._kafka, self.schema.topic):
            return topic
        raise TransientError(f"The topic {self.schema.topic} is gone.")
