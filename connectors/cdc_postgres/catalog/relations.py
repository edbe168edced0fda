"""Tables as the catalog describes them now."""

from collections.abc import Collection
from importlib.resources import files

import msgspec
from msgspec import Struct

from cdc_postgres.connection import Connection
from cdc_postgres.identifiers import display, quote

_DESCRIBE = files(__package__).joinpath("describe.sql").read_bytes()
_LIST = """
    SELECT c.oid, nspname, relname, relkind IN ('r', 'p') AND NOT relispartition
      FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
     WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND nspname !~ '^pg_' AND nspname <> 'information_schema'
"""


class Attribute(Struct, frozen=True, array_like=True):
    number: int
    name: str
    type_oid: int
    type_modifier: int
    declared: str
    not_null: bool
    generated: str  # "s" for stored, "v" for virtual, or empty
    stamp: str  # changes when its values can have changed with no write
    collation: str = ""  # as SQL, unless it is the database's
    inexact: bool = False  # its collation takes different texts for equal


class UniqueIndex(Struct, frozen=True):
    primary: bool
    identity: bool
    immediate: bool
    stamp: str  # changes if the columns were not unique for a moment, or are now in another order
    columns: list[int]


class Identity(Struct, frozen=True):
    """Which columns of the old row an update or delete writes to the log."""

    setting: str
    columns: list[str]

    @property
    def full(self) -> bool:
        return self.setting == "f"

    def covers(self, key: tuple[str, ...]) -> bool:
        return self.full or set(key) <= set(self.columns)


class Leaf(Struct, frozen=True):
    """A partition that holds rows, or a child table at any depth."""

    oid: int
    name: str
    logged: bool
    identity: Identity
    stamp: str  # changes when it is attached again, and when a partition is truncated or rewritten


class Relation(Struct, frozen=True):
    oid: int
    schema: str
    schema_oid: int
    name: str
    kind: str
    logged: bool
    storage: int
    edits: str
    ancestors: list[tuple[int, int]]  # of a partition: each one's oid, and its schema's
    hashed: bool
    placement: str  # changes when it moves to another schema
    identity: Identity
    owned: bool
    schema_usable: bool
    selectable: bool
    row_security: bool
    attributes: list[Attribute]
    computed_from: list[tuple[int, int]]  # the number of a generated column, with that of each column that it uses
    unique: list[UniqueIndex]
    leaves: list[Leaf]

    @property
    def label(self) -> str:
        return display(self.schema, self.name)

    @property
    def sql_name(self) -> str:
        return quote(self.schema, self.name)

    @property
    def is_table(self) -> bool:
        """Rather than a view or a foreign table."""
        return self.kind in ("r", "p")

    @property
    def partitioned(self) -> bool:
        return self.kind == "p"

    @property
    def leaf_kind(self) -> str:
        return "partition" if self.partitioned else "child table"

    def is_unique_by(self, columns: Collection[str]) -> bool:
        numbers = {each.number for each in self.attributes if each.name in columns}
        return any(set(index.columns) <= numbers for index in self.unique)


def list_names(connection: Connection) -> list[tuple[int, str, str, bool]]:
    """The oid, schema and name of all that a user could mean, and whether a wildcard means it."""
    return connection.execute(_LIST).fetchall()


def describe(connection: Connection, oids: list[int]) -> list[Relation]:
    # Planning takes ten times as long as running. With a parameter, Postgres would plan anew for each look.
    query = _DESCRIBE % {b"oids": b"'{%s}'" % b",".join(b"%d" % oid for oid in sorted(oids))}
    return [msgspec.json.decode(text, type=Relation) for (text,) in connection.execute(query, prepare=True)]
