"""One scan of a topic's keys for many sweeps, each of some ranges of them. A later sweep reads only what is new."""

import time
from collections.abc import Collection, Iterator, Sequence

from cdc.kafka.clients import Kafka
from cdc.kafka.records import LiveKeys
from cdc.kafka.topics import Topic
from cdc.rows import VERSION_LIMIT

KEPT_SECONDS = 60

KeyRanges = Sequence[tuple[bytes, bytes]]


class SharedKeys:
    """The keys of one topic, kept for a while after their last use."""

    def __init__(self, kafka: Kafka, topic: Topic) -> None:
        self.live = LiveKeys(kafka, topic, VERSION_LIMIT, also=())
        self.users = 0
        self.used_at = time.monotonic()

    @property
    def has_expired(self) -> bool:
        return not self.users and time.monotonic() - self.used_at > KEPT_SECONDS


class KeysInRanges:
    """Implements `cdc.KeyScan`, for the keys from each range's start up to its end. Those in `also` count as live."""

    def __init__(self, shared: SharedKeys, ranges: KeyRanges, up_to_version: int, also: Collection[bytes]) -> None:
        self._shared = shared
        self._ranges = ranges
        self._up_to_version = up_to_version
        self._also = {key for key in also if any(start <= key < end for start, end in ranges)}
        shared.live.extend()
        shared.users += 1

    def advance(self) -> bool:
        return self._shared.live.advance()

    def keys(self) -> Iterator[bytes]:
        yield from self._also
        for start, end in self._ranges:
            found = self._shared.live.keys_between(start, end, self._up_to_version)
            yield from (key for key in found if key not in self._also)

    def close(self) -> None:
        self._shared.users -= 1
        self._shared.used_at = time.monotonic()
