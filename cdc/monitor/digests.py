"""What a gauge needs of our quiet topics: dead letters and notes. It keeps a digest, and no consumer."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from cdc.log import topics
from cdc.log.clients import Kafka
from cdc.log.dead_letters import DeadLetter, DeadLetters
from cdc.log.names import InternalTopics
from cdc.log.notes import Notes
from cdc.monitor.figures import Letter

SHOWN_LETTERS = 20

Value = TypeVar("Value")
Owner = str | tuple[str, str | None]  # a topic, or a view and its generation


class Digest(Generic[Value]):
    """Reads a topic again only if it has changed."""

    def __init__(self, kafka: Kafka, topic: str, read: Callable[[], Value]) -> None:
        self._kafka = kafka
        self._topic = topic
        self._read = read
        self._known: tuple[object, Value] | None = None

    def current(self) -> Value:
        topic = topics.find(self._kafka, self._topic)
        extent = topic and (topic, topics.end_offsets(self._kafka, topic, settled=True))
        if self._known is None or self._known[0] != extent:
            self._known = extent, self._read()
        return self._known[1]


class Letters(NamedTuple):
    counts: Counter[Owner]
    newest: dict[Owner, deque[DeadLetter]]

    def shown(self, owner: Owner, place: str) -> list[Letter]:
        return [Letter(place, each.key, each.reason, each.ts_ms) for each in self.newest.get(owner, ())]


def letters_digest(kafka: Kafka, names: InternalTopics) -> Digest[Letters]:
    def read() -> Letters:
        letters = Letters(Counter(), defaultdict(lambda: deque(maxlen=SHOWN_LETTERS)))
        with DeadLetters(kafka, names) as topic:
            for letter in topic.catch_up(settled=True).standing():
                owner = letter.topic if letter.view is None else (letter.view, letter.generation)
                letters.counts[owner] += 1
                letters.newest[owner].append(letter)
        return letters

    return Digest(kafka, names.dead_letters, read)


def missed_deletes_digest(kafka: Kafka, names: InternalTopics) -> Digest[set[tuple[str, str]]]:
    def read() -> set[tuple[str, str]]:
        with Notes(kafka, names, view="") as notes:
            return notes.catch_up().all_that_missed_deletes()

    return Digest(kafka, names.checkpoint, read)
