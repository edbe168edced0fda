"""Turns a topic's changes into those that a view is given."""

from collections.abc import Sequence

from cdc.config.views import ShapeSettings
from cdc.finding import Finding
from cdc.schema import Schema
from cdc.sink import Change, Rejection


class Shape:
    """One thread at a time uses one."""

    def __init__(self, settings: ShapeSettings) -> None:
        self._settings = settings

    def check(self, schema: Schema) -> list[Finding]:
        """What is wrong with the settings for such rows."""
        return []

    def schema(self, schema: Schema) -> Schema:
        """Of the shaped rows. The same object comes back for the same object."""
        return schema

    def apply(self, changes: Sequence[Change]) -> tuple[Sequence[Change], list[Rejection]]:
        """The shaped changes, in order, and the rows that cannot be shaped. A row that is left out becomes a delete."""
        return changes, []
