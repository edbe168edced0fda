"""Notices each row of `items` as it becomes readable in Redis, Kafka or Elasticsearch."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import redis
from confluent_kafka import KafkaException

from benchmarks.bench.indexes import Indexes
from benchmarks.bench.topics import Topics, decode_event
from tests.support.rig import Rig
from tests.support.waiting import eventually

Poll = Callable[[], list[int]]  # waits a little for rows, and returns their ids

_WAIT_SECONDS = 0.1
_SEARCH_EVERY_SECONDS = 0.025


@contextmanager
def in_redis(rig: Rig) -> Iterator[Poll]:
    """Redis itself tells of each key that is written. Tracking is the connection's own, and needs no setting."""
    with redis.Redis.from_url(rig.addresses["REDIS_URL"], protocol=2) as client:
        connection = client.connection_pool.get_connection()

        def call(*command: object) -> object:
            connection.send_command(*command)
            return connection.read_response()

        def poll() -> list[int]:
            keys = connection.read_response()[2] if connection.can_read(_WAIT_SECONDS) else None
            return [int(key.rpartition(b":")[2]) for key in keys or ()]

        call("CLIENT", "TRACKING", "ON", "REDIRECT", call("CLIENT", "ID"), "BCAST", "PREFIX", f"{rig.name}:item:")
        call("SUBSCRIBE", "__redis__:invalidate")
        yield poll


@contextmanager
def in_kafka(rig: Rig, topic: str) -> Iterator[Poll]:
    topics = Topics(rig, [topic])
    eventually(topics.ends)
    with closing(topics.consumer()) as consumer:

        def poll() -> list[int]:
            if (message := consumer.poll(_WAIT_SECONDS)) is None:
                return []
            if message.error():
                raise KafkaException(message.error())
            return [decode_event(message.value()).after["id"]]

        yield poll


@contextmanager
def in_search(rig: Rig) -> Iterator[Poll]:
    indexes, lowest_unseen = Indexes(rig), 1
    seen: set[int] = set()

    def poll() -> list[int]:
        nonlocal lowest_unseen
        time.sleep(_SEARCH_EVERY_SECONDS)
        seen.update(ids := indexes.searchable_ids(lowest_unseen))
        while lowest_unseen in seen:
            lowest_unseen += 1
        return ids

    yield poll
