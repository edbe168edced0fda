"""The smaller contract of a sink, for a destination that holds no state, such as a webhook, a queue or a log.

`Sink.view` returns a `StatelessView`, whose one required method is `send`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Raw, Struct, json
from pydantic import Field

from cdc.errors import CdcError, Finding
from cdc.rows import NULL
from cdc.schema import Schema
from cdc.settings import AnyCase
from cdc.view_settings import ViewSettings


class StatelessViewSettings(ViewSettings):
    """A view that sends changes. It is the base of its sink's own settings, if users may choose where it starts."""

    start: Annotated[Literal["now", "beginning"], AnyCase] = Field(
        "now", description="Where a new view starts in its topic. `beginning` sends every row that exists."
    )


class ChangeEvent(Struct, frozen=True, gc=False):
    """One change of one row, after the view's shaping. `key`, `before`, `after` and `source` are JSON objects."""

    id: str  # the same each time that this event is sent, and different in every other event and view
    view: str
    op: Literal["c", "u", "d", "r"]  # an insert, an update, a delete, or a row that a snapshot read
    key: bytes
    before: bytes | None  # the old row, if it is known. Otherwise a delete has the key's columns here.
    after: bytes | None  # None in a delete
    version: int  # it grows with each change of a key
    ts_ms: int
    source: bytes
    schema: Schema

    def to_json(self) -> bytes:
        """The topic's own envelope on one line, with `id`, `view` and `key` added."""
        own = {"id": self.id, "view": self.view, "key": Raw(self.key)}
        rows = {"before": Raw(self.before or NULL), "after": Raw(self.after or NULL)}
        rest = {"op": self.op, "ts_ms": self.ts_ms, "version": self.version, "source": Raw(self.source)}
        return json.encode(own | rows | rest)


class ContentRefused(CdcError):
    """The destination will never take these events together, because of what one of them holds, or of their size."""


class StatelessView(ABC):
    """A view that is told of changes. Headrace keeps its position, and nothing in it is ever compared or rebuilt.

    Every event is sent at least once. A key's events first arrive in their order, and may come again after a failure.
    Making a view must not touch the network, and one thread at a time uses it.
    """

    batch_size = 100  # the most events in one `send`

    @abstractmethod
    def send(self, events: Sequence[ChangeEvent]) -> None:
        """Return once the destination has all of them.

        After `TransientError` or `OSError` they are sent again, with back-off. `FatalError` stops this view. After
        `ContentRefused` they are sent in smaller parts, until the one at fault is found and dead-lettered.
        """

    def check(self, schema: Schema) -> list[Finding]:
        """What is wrong with this view's settings for such rows. It is called often, and must be quick."""
        return []

    def needs_before(self, schema: Schema) -> bool:
        """Whether it cannot work without old rows. `cdc check` then requires the source to log them."""
        return False

    def server_id(self) -> str | None:
        """For a destination that can forget what it took: a text that changes when it may have, as by a restart.

        The last hour's events are then sent again, with new ids. It is asked every few seconds.
        """
        return None

    def close(self) -> None:
        """Release what this object holds. It is not used again."""
        return
