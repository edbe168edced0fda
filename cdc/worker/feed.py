"""What a worker must know of a topic, whoever writes it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple

from cdc.log.records import Record
from cdc.log.topics import Topic
from cdc.schema import Schema
from cdc.sink import Change, Generation, Origin, Rejection, View

RequireFit = Callable[[Schema], None]  # stops the view if its settings do not fit such rows


class Supply(NamedTuple):
    """What a generation made now would be filled from."""

    origin: Origin
    schema: Schema


class Decoded(NamedTuple):
    changes: Sequence[Change]  # each key's newest
    rejections: Sequence[Rejection]  # changes that no store may be given
    unreadable: Mapping[bytes, str]  # why a record is no change, by its key


class Decoder(ABC):
    """Turns records into changes for one generation, which it has `follow` each schema first.

    A new schema's rows can come between two reviews, and a renamed column would read as NULL in them. So it stops the
    view if the topic's newest schema does not fit. An older one need not: it may be from before a column was added.
    """

    @abstractmethod
    def decode(self, records: Sequence[Record]) -> Decoded: ...


class Feed(ABC):
    offsets_of_a_delete: ClassVar[int]

    @abstractmethod
    def supply(self, topic: Topic, generations: Sequence[Generation]) -> Supply | None:
        """None until the topic's writer has shown what its rows look like."""

    @abstractmethod
    def decoder(self, view: View, generation: Generation) -> Decoder: ...

    def is_whole(self, origin: Origin) -> bool:
        """Whether the topic has every row. Until then, a switch to it could lose some."""
        return True

    def close(self) -> None:
        return
