"""Decides the settings of our topics: how long old values stay, and how many replicas must acknowledge a write.

An old value is gone after three times `kafka.history`. With segments of a quarter of the history, a replaced record is
compacted away after one history and a quarter. A tombstone, whose key is data too, then stays for one more, and goes
with the next compaction, within two quarters.
"""

import math
from collections.abc import Mapping
from datetime import timedelta
from enum import Enum, auto

from confluent_kafka.admin import ClusterMetadata

from cdc.errors import FatalError

SEGMENT, RETENTION, DELETE_RETENTION = "segment.ms", "retention.ms", "delete.retention.ms"
MIN_LAG, MAX_LAG = "min.compaction.lag.ms", "max.compaction.lag.ms"
MIN_IN_SYNC, UNCLEAN_ELECTION = "min.insync.replicas", "unclean.leader.election.enable"

DEFAULT_REPLICATION = 3
SHORTEST_EXPIRY = timedelta(hours=1)  # Flink must have time to start, and to go back to an earlier checkpoint

_SEGMENTS_A_HISTORY = 4
_TEN_MINUTES_MS = 600_000
_WEEK_MS = 7 * 86_400_000
_MOST_ROLLS = 1000
_SHORTEST_ROLLING_MS = 7_200_000  # markers also wake an idle view, which may forget its deletes only after an hour
_SHORT_BY_MS = 3  # Kafka does not say who set a value, so our segments have a length that no user would choose


class TopicKind(Enum):
    """What a topic is for, which decides its partitions and its retention."""

    EVENTS = auto()  # compacted
    INTERNAL = auto()  # compacted, small, and read from its start
    EXPIRING = auto()  # its records are read once, in one order
    MESSAGES = auto()  # an outbox's, with the brokers' own retention


def new_topic_config(kind: TopicKind, history: timedelta, replicas: int, max_message_bytes: int) -> dict[str, str]:
    policy = "compact" if kind in (TopicKind.EVENTS, TopicKind.INTERNAL) else "delete"
    config = {"cleanup.policy": policy, **retention_settings(kind, history), "max.message.bytes": max_message_bytes}
    if replicas != 2:  # two replicas cannot be both durable and available in a failure, so the brokers decide
        config[MIN_IN_SYNC] = replicas // 2 + 1
    return {key: str(value) for key, value in config.items()}


def require_compacted(name: str, config: Mapping[str, str]) -> None:
    if config["cleanup.policy"] != "compact":
        raise FatalError(
            f"The topic {name} has cleanup.policy={config['cleanup.policy']}, so it would lose rows as they age.",
            "Set cleanup.policy=compact on it, or delete it so that it is recreated.",
        )


def known_brokers(cluster: ClusterMetadata) -> int:
    """Kafka lists only the brokers that are up. Those that are down still hold replicas."""
    partitions = (each for topic in cluster.topics.values() for each in topic.partitions.values())
    return len({*cluster.brokers, *(broker for each in partitions for broker in each.replicas)})


def unsafe_settings(replicas: int, config: Mapping[str, str]) -> dict[str, str]:
    """The settings by which one broker's failure can lose records, each with the value by which it cannot.

    Some servers that speak Kafka's protocol replicate in another way, and have neither setting.
    """
    safe = {}
    if replicas >= DEFAULT_REPLICATION and config.get(MIN_IN_SYNC) == "1":
        safe[MIN_IN_SYNC] = "2"
    if replicas > 1 and config.get(UNCLEAN_ELECTION) == "true":
        safe[UNCLEAN_ELECTION] = "false"
    return safe


def retention_settings(kind: TopicKind, history: timedelta) -> dict[str, int]:
    kept = _milliseconds(max(history, SHORTEST_EXPIRY) if kind is TopicKind.EXPIRING else history)
    segment = kept // _SEGMENTS_A_HISTORY - _SHORT_BY_MS
    match kind:
        case TopicKind.EVENTS:
            return {SEGMENT: segment, MIN_LAG: kept, MAX_LAG: kept, DELETE_RETENTION: kept}
        case TopicKind.INTERNAL:
            segment = min(segment, _TEN_MINUTES_MS - _SHORT_BY_MS)
            return {SEGMENT: segment, MAX_LAG: segment, DELETE_RETENTION: _TEN_MINUTES_MS}
        case TopicKind.EXPIRING:
            return {SEGMENT: segment, RETENTION: kept}
    return {}


def retention_changes(
    kind: TopicKind, history: timedelta, config: Mapping[str, str], own: Mapping[str, str]
) -> dict[str, int]:
    """What an existing topic needs. `own` is the part of its `config` that was set on the topic, by us or by a user."""
    wanted = retention_settings(kind, history)
    now, ours = {key: int(config[key]) for key in (*wanted, MIN_LAG)}, _set_by_us(kind, history, own)
    free = {key: value for key, value in wanted.items() if key not in own or now[key] == ours.get(key)}
    if DELETE_RETENTION in free:  # never lowered: a view that lags may need those tombstones
        free[DELETE_RETENTION] = max(free[DELETE_RETENTION], now[DELETE_RETENTION])
    # Kafka refuses a minimum above the maximum.
    if MAX_LAG in free:
        free[MAX_LAG] = max(free[MAX_LAG], free.get(MIN_LAG, now[MIN_LAG]))
    elif MIN_LAG in free:
        free[MIN_LAG] = min(free[MIN_LAG], now[MAX_LAG])
    return {key: value for key, value in free.items() if value != now[key]}


def _set_by_us(kind: TopicKind, history: timedelta, own: Mapping[str, str]) -> dict[str, int]:
    """The settings that we gave the topic, for whichever history the file had then."""
    former_ms = (int(own.get(SEGMENT, 0)) + _SHORT_BY_MS) * _SEGMENTS_A_HISTORY
    if former_ms % 1000 == 0:
        return retention_settings(kind, timedelta(milliseconds=former_ms))
    # As release 0.1.0 made it. If a table's topic has another history than the file, a user may have chosen that.
    if kind is TopicKind.EXPIRING:
        return {RETENTION: max(_milliseconds(history), _WEEK_MS)}
    return {SEGMENT: _TEN_MINUTES_MS} if kind is TopicKind.INTERNAL else {}


def overlong_retention(kind: TopicKind, history: timedelta, config: Mapping[str, str]) -> dict[str, int]:
    """The settings by which a topic keeps old values past the bound, each with the value that would not."""
    return {key: most for key, most in retention_settings(kind, history).items() if not 0 <= int(config[key]) <= most}


def tombstone_retention_ms(config: Mapping[str, str]) -> float:
    """For how long a consumer can still find a delete, at the least."""
    lasts = {"compact": int(config[DELETE_RETENTION]), "delete": int(config[RETENTION])}
    return min((ms for policy, ms in lasts.items() if policy in config["cleanup.policy"] and ms >= 0), default=math.inf)


def roll_period_ms(history: timedelta, config: Mapping[str, str]) -> int:
    """For how long a compacted partition is idle before we roll its segment."""
    return max(min(int(config[SEGMENT]), int(config[MAX_LAG])), _milliseconds(history) // _SEGMENTS_A_HISTORY)


def rolls_needed(history: timedelta, config: Mapping[str, str]) -> int:
    """The rolls after a partition's last record. They last twice its tombstones' life: a cleaner can be late."""
    lasting_ms = max(2 * (int(config[MIN_LAG]) + int(config[DELETE_RETENTION])), _SHORTEST_ROLLING_MS)
    return min(2 + math.ceil(lasting_ms / roll_period_ms(history, config)), _MOST_ROLLS)


def most_rolls(history: timedelta, config: Mapping[str, str], idle_ms: float) -> int:
    """The rolls that a partition can have had while it was idle for so long. Each takes up one offset."""
    return min(int(max(0, idle_ms) // roll_period_ms(history, config)), rolls_needed(history, config))


def _milliseconds(length: timedelta) -> int:
    return length // timedelta(milliseconds=1)
