"""Lists and deletes consumer groups, and reads their committed offsets."""

from collections.abc import Collection

from confluent_kafka import Consumer, ConsumerGroupState, KafkaError, KafkaException, TopicPartition

from cdc.errors import TransientError
from cdc.kafka.clients import REQUEST_SECONDS, Kafka, result_unless
from cdc.kafka.topics import Topic
from cdc.retry import attempts

_KEPT_CLIENTS = 2  # each serves one group, and a switch compares two
_WITH_MEMBERS = frozenset(
    {ConsumerGroupState.STABLE, ConsumerGroupState.PREPARING_REBALANCING, ConsumerGroupState.COMPLETING_REBALANCING}
)
# After a broker's start, and after the first group of a cluster is made.
_LOADING = frozenset({KafkaError.COORDINATOR_LOAD_IN_PROGRESS, KafkaError.COORDINATOR_NOT_AVAILABLE})


def all_groups(kafka: Kafka, states: Collection[ConsumerGroupState] = ()) -> set[str]:
    for _ in attempts(REQUEST_SECONDS):
        with kafka.admin() as admin:
            listed = admin.list_consumer_groups(states=set(states), request_timeout=REQUEST_SECONDS).result()
        if _LOADING.isdisjoint(error.code() for error in listed.errors):
            break
    if listed.errors:  # a group on that broker would be mistaken for empty
        raise TransientError(f"A broker did not list its consumer groups: {listed.errors[0].str()}")
    return {group.group_id for group in listed.valid}


def groups_with_members(kafka: Kafka) -> set[str]:
    return all_groups(kafka, _WITH_MEMBERS)


def delete_groups(kafka: Kafka, groups: Collection[str]) -> None:
    if groups:
        with kafka.admin() as admin:
            for answer in admin.delete_consumer_groups(list(groups), request_timeout=REQUEST_SECONDS).values():
                # A group that still has a member has no offsets left, and expires by itself.
                result_unless(answer, KafkaError.NON_EMPTY_GROUP, KafkaError.GROUP_ID_NOT_FOUND)


class GroupOffsets:
    """Reads the committed offsets of consumer groups, without joining them.

    It does not use the admin client. There librdkafka crashes the process if the group's coordinator has moved, or if
    Kafka comes back after the request has timed out.
    """

    def __init__(self, kafka: Kafka) -> None:
        self._kafka = kafka
        self._clients: dict[str, Consumer] = {}  # the last used comes last
        self._outages = kafka.outages

    def committed(self, group: str, topic: Topic) -> dict[int, int]:
        """Returns each partition's committed offset, or 0 where the group has no offset."""
        if self._outages != self._kafka.outages:
            self.close()
            self._outages = self._kafka.outages
        client = self._clients.pop(group) if group in self._clients else self._kafka.consumer(group)
        try:
            with self._kafka.errors():
                offsets = _committed(client, topic)
        except BaseException:
            client.close()
            raise
        self._clients[group] = client
        if len(self._clients) > _KEPT_CLIENTS:
            self._clients.pop(next(iter(self._clients))).close()
        return offsets

    def close(self) -> None:
        while self._clients:
            self._clients.popitem()[1].close()


def lag(at: dict[int, int], ends: dict[int, int]) -> int:
    """Counts the offsets yet to be read. Transaction markers and tombstones take up offsets too."""
    return sum(max(0, end - at.get(partition, 0)) for partition, end in ends.items())


def _committed(client: Consumer, topic: Topic) -> dict[int, int]:
    try:
        answers = client.committed([TopicPartition(topic.name, n) for n in range(topic.partitions)], REQUEST_SECONDS)
    except KafkaException:
        # A refusal, such as of the group's name, comes as a message, while the request only times out.
        if (message := client.poll(0)) is not None and (refusal := message.error()):
            raise KafkaException(refusal) from None
        raise
    for answer in answers:
        if answer.error and answer.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
            raise KafkaException(answer.error)
    return {answer.partition: max(answer.offset, 0) for answer in answers}
