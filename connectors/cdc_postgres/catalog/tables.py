"""A table as the catalog describes it now (`PgRelation`), and as it is captured and checkpointed (`SourceTable`).

A fingerprint is a text, made of the catalog's oids and transaction ids, that changes with certain DDL.
"""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cdc import Finding
from cdc.errors import KeyPath
from cdc.settings import did_you_mean
from cdc.view_settings import Condition
from cdc_postgres.connection import PgConnection
from cdc_postgres.identifiers import display, quote
from cdc_postgres.replication.pgoutput import RelationColumn
from cdc_postgres.scope import ColumnMask, TableRules
from cdc_postgres.tracer.paths import QueryUse
from cdc_postgres.values import EnumLabel

PUBLISHES_GENERATED = 180000  # the first version of Postgres that can send stored generated columns

_DESCRIBE = files(__package__).joinpath("describe.sql").read_bytes()
_LIST = """
    SELECT c.oid, nspname, relname, relkind IN ('r', 'p') AND NOT relispartition
      FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
     WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND nspname !~ '^pg_' AND nspname <> 'information_schema'
"""

# For each column name in the settings, the numbers of the columns that it has meant, the present one last. So no
# rename uncovers a hidden column. A hidden name that only an earlier table of this name had has no numbers.
Pins = dict[str, list[int]]


class TableColumn(Struct, frozen=True, array_like=True):
    """A row of pg_attribute."""

    number: int
    name: str
    type_oid: int
    type_modifier: int
    declared: str
    not_null: bool
    generated: str  # "s" for stored, "v" for virtual, or empty
    fingerprint: str  # changes when its values can have changed with no write
    collation: str = ""  # as SQL, unless it is the database's
    inexact: bool = False  # its collation is nondeterministic


class ColumnVersion(Struct, frozen=True, array_like=True):
    """What tells DDL that alters a column's values from DDL that does not."""

    xmin: int  # of its row in pg_attribute
    default: int  # the oid of its default or expression, if it has one. ALTER TYPE makes that anew.
    defaulted: bool = False  # rows from before it was added have its default, and not NULL
    structure: str = ""  # its `fingerprint`, less what enums' labels and the key's constraint add to that
    labels: tuple[EnumLabel, ...] = ()


class UniqueIndex(Struct, frozen=True):
    """A valid unique index on plain columns, with no condition."""

    primary: bool
    identity: bool
    immediate: bool
    fingerprint: str  # changes if the columns were not unique for a moment, or are now in another order
    columns: list[int]
    file: str = ""  # stays when ALTER TYPE makes the constraint anew, and keeps its index


class ReplicaIdentity(Struct, frozen=True):
    """Which columns of the old row an update or delete writes to the WAL."""

    setting: str
    columns: list[str]

    @property
    def full(self) -> bool:
        return self.setting == "f"

    def covers(self, key: tuple[str, ...]) -> bool:
        return self.full or set(key) <= set(self.columns)


class LeafTable(Struct, frozen=True):
    """A partition that holds rows, or a child table at any depth."""

    oid: int
    name: str
    logged: bool
    identity: ReplicaIdentity
    fingerprint: str  # changes when it is attached again, and when a partition is truncated or rewritten


class PgRelation(Struct, frozen=True):
    """A table or view as describe.sql finds it."""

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
    identity: ReplicaIdentity
    owned: bool
    schema_usable: bool
    selectable: bool
    row_security: bool
    attributes: list[TableColumn]
    computed_from: list[tuple[int, int]]  # the number of a generated column, with that of each column that it uses
    unique: list[UniqueIndex]
    leaves: list[LeafTable]
    width: int = 0  # the number of its columns, with the dropped ones
    versions: dict[int, ColumnVersion] = {}  # by number, with only `xmin` and `default`
    defaulted: list[str] = []

    @property
    def label(self) -> str:
        return display(self.schema, self.name)

    @property
    def sql_name(self) -> str:
        return quote(self.schema, self.name)

    @property
    def is_table(self) -> bool:
        """Whether it is neither a view nor a foreign table."""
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


def list_relations(connection: PgConnection) -> list[tuple[int, str, str, bool]]:
    """The oid, schema and name of all that a user could mean, and whether a wildcard means it."""
    return connection.execute(_LIST).fetchall()


def describe_relations(connection: PgConnection, oids: list[int]) -> list[PgRelation]:
    # Planning takes ten times as long as running. With a parameter, Postgres would plan again for each scan.
    query = _DESCRIBE % {b"oids": b"'{%s}'" % b",".join(b"%d" % oid for oid in sorted(oids))}
    return [msgspec.json.decode(text, type=PgRelation) for (text,) in connection.execute(query, prepare=True)]


class JoinHop(Struct, frozen=True):
    """A join from `outer` columns of the table before to `inner` columns of this one."""

    table: "SourceTable"
    outer: tuple[str, ...]
    inner: tuple[str, ...]
    referenced: bool  # by a foreign key of the table before, whose rows therefore change when these values do


class AnalysedSql(Struct, frozen=True, omit_defaults=True):
    """A document's query, or a field's expression, with what Postgres and the tracer say of it."""

    text: str
    columns: tuple[TableColumn, ...]  # of its result. A field has one.
    uses: tuple[QueryUse, ...]  # a field's first is its own row
    meaning: str  # a digest of the views and functions that it uses
    search_path: tuple[str, ...]
    fingerprints: tuple[tuple[str, str, str], ...]  # for each name in it: a schema, or "" for a function; it; its own
    views: tuple[str, ...] = ()  # to lock
    key_sources: tuple[int, ...] = ()  # uses whose rows have every key. If there are none, only the query can tell.
    calls_own_functions: bool = False
    not_understood: str = ""

    @property
    def outline(self) -> object:
        """All that decides its values and paths, apart from the descriptions of its tables."""
        return self.text, [(each.name, each.type_oid, each.collation) for each in self.columns], self.uses, self.meaning


class DocumentPart(Struct, frozen=True):
    """A document, or an embed within one. An embed has one hop, or two if it is many-to-many."""

    name: str
    columns: tuple[str, ...]
    where: tuple[Condition, ...]
    embeds: "tuple[DocumentPart, ...]"
    hops: tuple[JoinHop, ...] = ()
    many: bool = False
    order: tuple[tuple[str, bool], ...] = ()  # each column, and whether it descends
    fields: tuple[AnalysedSql, ...] = ()
    query: AnalysedSql | None = None  # if the document is a query's rows, and has no root table
    sql_tables: "tuple[SourceTable, ...]" = ()  # those that its fields or its query read

    @property
    def sql(self) -> tuple[AnalysedSql, ...]:
        return (self.query,) if self.query else self.fields

    def parts(self) -> "Iterator[DocumentPart]":
        """Yields this part, and its embeds at any depth."""
        yield self
        for embed in self.embeds:
            yield from embed.parts()

    def used_columns(self, table: "SourceTable", hop: JoinHop | None = None) -> frozenset[str]:
        """What this part uses of the root table, or of the table at one of its hops, but for its fields' subqueries."""
        named = [*table.key, *(each.column for each in self.where), *(column for column, _ in self.order)]
        named += hop.inner if hop else ()
        if hop and hop is not self.hops[-1]:
            named += self.hops[-1].outer
        else:
            named += [*self.columns, *(column for embed in self.embeds for column in embed.hops[0].outer)]
            named += [column for field in self.fields for column in field.uses[0].columns]
        return frozenset(filter(table.attribute, named))

    def paths(self, before: tuple[JoinHop, ...] = ()) -> "Iterator[tuple[tuple[JoinHop, ...], DocumentPart]]":
        """The hops that lead to each table within it, with the embed that the last one belongs to."""
        for embed in self.embeds:
            for count in range(len(embed.hops)):
                yield (*before, *embed.hops[: count + 1]), embed
            yield from embed.paths((*before, *embed.hops))

    @property
    def outline(self) -> object:
        """Its columns, filters and joins, without the descriptions of its tables."""
        joins = [(hop.outer, hop.inner) for hop in self.hops]
        own = replace(self, hops=(), embeds=(), fields=(), query=None, sql_tables=())
        return own, joins, [each.outline for each in self.embeds], [each.outline for each in self.sql]


class ChildTable(Struct, frozen=True, array_like=True):
    """A table that inherits from the captured one. Its changes arrive under its own oid, with its own columns."""

    sql_name: str
    fingerprint: str
    membership: str
    columns: str  # a digest of those that pgoutput sends


def columns_digest(columns: Iterable[TableColumn | RelationColumn]) -> str:
    described = [(each.name, each.type_oid, each.type_modifier) for each in columns]
    return hashlib.sha256(ascii(described).encode()).hexdigest()[:16]


class SourceTable(Struct, frozen=True):
    """A table as it is captured. The checkpoint holds it, so DDL that ran while the reader was down is found."""

    oid: int
    schema: str
    name: str
    rules: TableRules
    attributes: tuple[TableColumn, ...]
    selected: tuple[str, ...]
    key: tuple[str, ...]
    pins: Pins
    leaves: dict[int, str] | None  # the fingerprint of each partition, or None unless it is partitioned
    logs_old_rows: bool
    storage: int  # its relfilenode
    edits: str  # changes with any DDL on its columns
    membership: str = ""  # changes if it left the publication, even for a moment
    hashed: bool = False  # it has hash partitions, whose bounds cannot narrow a scan to one of them
    inherited: tuple[int, ...] = ()  # columns that were hidden under an earlier name
    detached: tuple[int, ...] = ()  # former partitions, which keep what it hides hidden
    masks: dict[str, ColumnMask] = {}
    document: DocumentPart | None = None  # if the topic holds documents. This is their root, or their query's result.
    definition: str = ""  # a digest of the document's settings
    outbox: bool = False
    held_back: tuple[str, ...] = ()  # columns that came while it hid others, and that the settings have yet to list
    derived: dict[str, tuple[str, ...]] = {}  # columns that are hidden for being computed from these hidden ones
    children: dict[int, ChildTable] = {}
    deferrable: bool = False  # its key is a deferrable constraint
    width: int = 0  # the number of its columns, with the dropped ones
    versions: dict[int, ColumnVersion] = {}  # by number. Release 0.1.0 kept none.
    key_index: tuple[str, str] = ("", "")  # the `fingerprint` and `file` of the index that keeps its key unique

    @property
    def topic(self) -> str:
        return self.rules.topic

    @property
    def label(self) -> str:
        return display(self.schema, self.name) if self.schema else self.title

    @property
    def partitioned(self) -> bool:
        return self.leaves is not None

    @property
    def is_plain(self) -> bool:
        """Whether its changes are its topic's events."""
        return not (self.document or self.outbox)

    @property
    def title(self) -> str:
        return f"the document {self.document.name}" if self.document else self.label

    @property
    def shown(self) -> set[str]:
        """The names of the columns whose true values reach Kafka."""
        return set(self.selected) - self.masks.keys()

    @property
    def hidden(self) -> list[TableColumn]:
        """The columns whose true values never reach Kafka."""
        shown = self.shown
        return [each for each in self.attributes if each.name not in shown]

    @property
    def has_secrets(self) -> bool:
        """Whether it excludes or masks a column, or did so until that was dropped or the table renamed."""
        return bool(self.pins.keys() & self.rules.hidden or (self.inherited and not self.rules.columns))

    @property
    def members(self) -> "list[SourceTable]":
        """This table, unless it is a query's result, and each table that its documents embed or their SQL reads."""
        if not (document := self.document):
            return [self]
        embedded = [] if document.query else [self, *(hops[-1].table for hops, _ in document.paths())]
        return [*embedded, *(table for part in document.parts() for table in part.sql_tables)]

    @property
    def used_columns(self) -> dict[int, frozenset[str]]:
        """By the oid of each member, the columns whose values can change its documents."""
        document = self.document
        assert document
        found = [] if document.query else [(self.oid, document.used_columns(self))]
        found += [
            (hops[-1].table.oid, embed.used_columns(hops[-1].table, hops[-1])) for hops, embed in document.paths()
        ]
        found += [
            (use.oid, frozenset(use.columns)) for part in document.parts() for sql in part.sql for use in sql.uses
        ]
        used: dict[int, frozenset[str]] = {member.oid: frozenset() for member in self.members}
        for oid, columns in found:
            used[oid] = used.get(oid, frozenset()) | columns
        return used

    @property
    def join_sides(self) -> "Iterator[tuple[SourceTable, tuple[str, ...]]]":
        """The table and columns at each end of each join of its documents."""
        for hops, _ in self.document.paths() if self.document else ():
            yield hops[-2].table if len(hops) > 1 else self, hops[-1].outer
            yield hops[-1].table, hops[-1].inner

    @property
    def oids(self) -> list[int]:
        """The oid of each table, partition and child whose changes can reach its topic."""
        return [oid for member in self.members for oid in (member.oid, *member.parts)]

    @property
    def parts(self) -> dict[int, str]:
        """The fingerprint of each partition or child."""
        return self.leaves or {oid: child.fingerprint for oid, child in self.children.items()}

    @property
    def memberships(self) -> dict[int, str]:
        """The fingerprint of each table that the publication must have. A partition is published through its root."""
        found = {oid: child.membership for member in self.members for oid, child in member.children.items()}
        return found | {member.oid: member.membership for member in self.members}

    @property
    def rows_can_share_keys(self) -> bool:
        """Whether two rows can have one key, if only briefly. A key may then keep a row after another has left."""
        return self.deferrable or bool(self.children)

    def without_oids(self) -> "SourceTable":
        """Returns this table for use in another database, where only names mean anything."""

        def stripped(part: DocumentPart) -> DocumentPart:
            hops = tuple(replace(hop, table=hop.table.without_oids()) for hop in part.hops)
            tables = tuple(table.without_oids() for table in part.sql_tables)
            return replace(part, hops=hops, embeds=tuple(map(stripped, part.embeds)), sql_tables=tables)

        return replace(self, oid=0, document=self.document and stripped(self.document))

    def attribute(self, name: str) -> TableColumn | None:
        return next((each for each in self.attributes if each.name == name), None)

    @property
    def sql_name(self) -> str:
        """Its name in a LOCK. ONLY leaves out tables that inherit from it, and would leave out partitions too."""
        return ("ONLY " if self.leaves is None and not self.children else "") + quote(self.schema, self.name)

    @property
    def sql_rows(self) -> str:
        """Its rows in a FROM, without those of an unknown child, which could go again unseen and leave them behind."""
        if not self.children:
            return self.sql_name
        return f"(SELECT * FROM {self.sql_name} WHERE tableoid IN ({', '.join(map(str, [self.oid, *self.children]))}))"

    def changed_parts(self, old: "SourceTable") -> set[int]:
        return {oid for oid, _ in self.parts.items() - old.parts.items()}


@dataclass(eq=False)
class Ineligible(Exception):
    """Why a table cannot be captured, and what would fix that. `problem` follows the table's name."""

    problem: str
    remedy: str
    sql: str = ""

    def finding(self, subject: str, at: KeyPath) -> Finding:
        return Finding(f"{subject} {self.problem}", self.remedy, at, sql=self.sql)

    def of_child(self, child: PgRelation) -> "Ineligible":
        """Restates a child's problem as its parent's."""
        return Ineligible(f"has the child table {child.label}, which {self.problem}", self.remedy, self.sql)

    @staticmethod
    def first_of(found: "Sequence[Ineligible]") -> "Ineligible":
        """Returns the first problem, with the SQL that fixes them all."""
        return Ineligible(found[0].problem, found[0].remedy, "\n".join(dict.fromkeys(each.sql for each in found)))


def unknown_column(name: str, relation: PgRelation) -> Ineligible:
    return Ineligible(f"has no column '{name}'.", did_you_mean(name, [each.name for each in relation.attributes]))
