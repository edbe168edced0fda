"""Has the broker really compact a topic. Its cleaner wakes every 15 s, and takes two passes to remove a tombstone."""

from itertools import count

from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from tests.support.waiting import eventually


def configure_topic(rig, topic, **settings):
    entries = [
        ConfigEntry(name.replace("_", "."), str(value), incremental_operation=AlterConfigOpType.SET)
        for name, value in settings.items()
    ]
    for answer in rig.kafka.incremental_alter_configs(
        [ConfigResource("topic", topic, incremental_configs=entries)]
    ).values():
        answer.result()


def compact_eagerly(rig, table, tombstones_ms):
    eager = {"segment_ms": 100, "min_cleanable_dirty_ratio": 0, "min_compaction_lag_ms": 0}
    configure_topic(rig, rig.topic(table), delete_retention_ms=tombstones_ms, **eager)


def wait_until_compacted(rig, deleted):
    """Until no record is left of the ids that were `deleted` from each table, and no other id has two.

    Adds rows with ids below 0. Only a write closes a segment, and only a closed one brings the cleaner back.
    """
    firsts = count(-8, -8)

    def compacted(table, first):
        rig.sql(
            f"INSERT INTO {table} SELECT n, 'more' FROM generate_series({first}, {first + 7}) n; SELECT pg_sleep(0.5)"
        )
        keys = [record.key for record in rig.records(rig.topic(table), settled=True)]
        return len(keys) == len(set(keys)) and not {b'{"id":%d}' % each for each in deleted[table]} & set(keys)

    eventually(lambda: sum(compacted(table, next(firsts)) for table in deleted) == len(deleted), 150)
