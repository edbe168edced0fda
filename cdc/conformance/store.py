"""What a sink's author tells the suite: how to reach a view, and how its readers see it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from cdc.schema import Schema
from cdc.sink import View

Row = dict[str, Any]


class Store(ABC):
    """The place of one view, empty at the start of each test.

    Every row has its key's columns, `team` (text) and `points` (an integer), and none of them is NULL.
    """

    @abstractmethod
    def view(self, schema: Schema) -> View:
        """A new object each time, as another worker would have, set up for rows that are keyed by `schema.key`."""

    @abstractmethod
    def read(self) -> Iterable[Any]:
        """All that an application would find, as JSON values in any order. Use the store's client, not the sink."""

    def expected(self, rows: list[Row]) -> Iterable[Any]:
        """What `read` gives for a view of just these rows. Override it if the view holds sums, say, and not rows."""
        return rows

    def lose_next_answer(self) -> None:
        """If you can, have the next write reach the store, and its answer never reach the sink."""
        return


def in_order(values: Iterable[Any]) -> list[str]:
    return sorted(json.dumps(value, sort_keys=True, ensure_ascii=False) for value in values)
