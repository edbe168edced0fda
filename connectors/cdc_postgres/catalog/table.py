"""A table as we capture it. It is kept in the checkpoint, so that changes made while we were down are found."""

from msgspec import Struct

from cdc_postgres.catalog.relations import Attribute
from cdc_postgres.identifiers import display, quote
from cdc_postgres.scope import Rules


class Table(Struct, frozen=True):
    oid: int
    schema: str
    name: str
    rules: Rules
    attributes: tuple[Attribute, ...]
    selected: tuple[str, ...]
    key: tuple[str, ...]
    pins: dict[str, list[int]]  # the columns that each name in `rules` has meant, so that a rename uncovers none
    leaves: dict[int, str] | None  # None unless it is partitioned
    logs_old_rows: bool
    storage: int
    edits: str
    membership: str = ""  # changes if it left the publication, even for a moment
    hashed: bool = False  # it has hash partitions, whose bounds cannot narrow a scan to one of them
    inherited: tuple[int, ...] = ()  # columns that were hidden under an earlier name
    detached: tuple[int, ...] = ()  # former partitions, which keep what it hides hidden

    @property
    def topic(self) -> str:
        return self.rules.topic

    @property
    def label(self) -> str:
        return display(self.schema, self.name)

    @property
    def hidden(self) -> list[Attribute]:
        selected = set(self.selected)
        return [each for each in self.attributes if each.name not in selected]

    @property
    def sql_name(self) -> str:
        """ONLY leaves out tables that inherit from it, and would leave out partitions too."""
        return ("ONLY " if self.leaves is None else "") + quote(self.schema, self.name)

    def reads_differently_from(self, old: "Table") -> bool:
        """Whether rows that were emitted under `old` may now be wrong, with no change in the stream to say so."""
        rewritten = self.storage != old.storage or bool(self.changed_leaves(old) & (old.leaves or {}).keys())
        # A rewrite alone is a VACUUM FULL or a TRUNCATE, and an edit alone is a new default or the like.
        converted = rewritten and self.edits != old.edits
        return converted or self._shape != old._shape

    def changed_leaves(self, old: "Table") -> set[int]:
        return {oid for oid, stamp in (self.leaves or {}).items() if (old.leaves or {}).get(oid) != stamp}

    @property
    def _shape(self) -> object:
        selected = [each for each in self.attributes if each.name in self.selected]
        columns = [(each.number, each.name, each.type_oid, each.type_modifier, each.stamp) for each in selected]
        return self.oid, self.membership, self.key, columns
