"""The publication, and the published tables on which Postgres refuses the application's UPDATE and DELETE."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from psycopg import sql

from cdc import FailingWrites, FatalError
from cdc_postgres.catalog.tables import PUBLISHES_GENERATED, Ineligible, PgRelation
from cdc_postgres.connection import PgConnection
from cdc_postgres.identifiers import display, quote
from cdc_postgres.scope import Scope

PUBLISHES_SCHEMAS = 150000

_ALL_OPERATIONS = "publish = 'insert, update, delete, truncate'"
_READ = """
    SELECT oid, xmin::text, pg_has_role(pubowner, 'USAGE'), obj_description(oid, 'pg_publication'), to_jsonb(p)
      FROM pg_publication p WHERE pubname = %s
"""
_MEMBERS = """
    SELECT prrelid, oid, prrelid::regclass::text,
           jsonb_strip_nulls(to_jsonb(r)) ?| ARRAY['prqual', 'prattrs']
      FROM pg_publication_rel r WHERE prpubid = %s
"""
_SCHEMAS = "SELECT pnnspid, oid FROM pg_publication_namespace WHERE pnpubid = %s"
# Each table that the publication has, with itself or each partition that holds its rows. It takes no lock on them.
_FAILING = """
    WITH RECURSIVE part (root, oid) AS (
        SELECT c.oid, c.oid FROM pg_class c
         WHERE c.oid = ANY(%(members)s::oid[])
            OR (%(all)s OR relnamespace = ANY(%(schemas)s::oid[])) AND relkind IN ('r', 'p') AND NOT relispartition
        UNION
        SELECT root, inhrelid FROM part JOIN pg_inherits ON inhparent = part.oid
          JOIN pg_class c ON c.oid = inhrelid AND relispartition
    )
    SELECT * FROM (
        SELECT root.oid, rn.nspname, root.relname, n.nspname, c.relname, c.relreplident = 'f' AS whole,
               EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisvalid AND indimmediate AND
                       CASE c.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END) AS keyed,
               EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND NOT attisdropped
                          AND attgenerated::text = ANY(%(unsent)s::text[])) AS unsent,
               EXISTS (SELECT FROM pg_publication p WHERE p.oid <> %(publication)s AND (pubupdate OR pubdelete)
                          AND (puballtables OR EXISTS (SELECT FROM pg_publication_rel
                                                        WHERE prpubid = p.oid AND prrelid IN (root.oid, c.oid))))
          FROM part JOIN pg_class c ON c.oid = part.oid JOIN pg_namespace n ON n.oid = c.relnamespace
          JOIN pg_class root ON root.oid = part.root JOIN pg_namespace rn ON rn.oid = root.relnamespace
         WHERE c.relkind = 'r' AND c.relpersistence = 'p' AND n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'
    ) t WHERE CASE WHEN whole THEN unsent ELSE NOT keyed END
    ORDER BY 2, 3, 4, 5
"""


class PublishedTable(NamedTuple):
    """A row of pg_publication_rel."""

    entry: int
    sql_name: str
    filtered: bool  # by a row filter or a column list


class Publication:
    """The publication as it is now: ours to keep in step with the tables, or a DBA's. `oid` is 0 if there is none."""

    def __init__(self, connection: PgConnection, scope: Scope) -> None:
        self._connection = connection
        self._scope = scope
        self.sql_name = quote(scope.publication)
        row = connection.execute(_READ, [scope.publication]).fetchone()
        self.oid, self._fingerprint, owned, comment, self._options = row or (0, "", True, None, {})
        self._has_all_tables = bool(self._options.get("puballtables"))
        self.managed = bool(owned and not scope.settings.publication and not self._has_all_tables)
        self.made_by_us = self.managed and comment == scope.owner
        self._members = {oid: PublishedTable(*rest) for oid, *rest in connection.execute(_MEMBERS, [self.oid])}
        has_schemas = connection.info.server_version >= PUBLISHES_SCHEMAS
        self._schemas: dict[int, int] = dict(connection.execute(_SCHEMAS, [self.oid]).fetchall()) if has_schemas else {}
        if self.managed and comment and comment.startswith("Headrace pipeline ") and not self.made_by_us:
            raise FatalError(
                f"The publication and slot {scope.publication} belong to {comment}.",
                "Give this pipeline or its connector another name.",
            )

    def membership(self, relation: PgRelation) -> str:
        """A fingerprint of how a table is published, which is empty if it is not."""
        if member := self._members.get(relation.oid):
            return f"{self._fingerprint} {member.entry}"
        if not self._covers(relation.schema_oid):
            return ""
        # A table can leave and come back with no change to the publication: by SET UNLOGGED, or by SET SCHEMA.
        return f"{self._fingerprint} {self._schemas.get(relation.schema_oid)} {relation.storage} {relation.placement}"

    def publishes_via_root(self, parent: int, schema: int) -> bool:
        """Whether a DBA's publication sends the changes of this table's partitions under its name."""
        published = parent in self._members or self._covers(schema)
        return bool(published and self._options["pubviaroot"] and not self.made_by_us)

    def shortcomings(self, relation: PgRelation) -> Iterator[Ineligible]:
        """Each way in which the table's changes would not arrive whole."""
        if not self.oid:
            return
        if not all(self._options[f"pub{operation}"] for operation in ("insert", "update", "delete", "truncate")):
            yield self._needs("is published without some operations.", _ALL_OPERATIONS)
        if (member := self._members.get(relation.oid)) and member.filtered:
            problem = "is published with a row filter or a column list, and the reader needs whole rows."
            remedy = "Publish all of it, and use `exclude` for columns:"
            yield Ineligible(problem, remedy, f"{self.drop_sql(member)}\n{self.add_sql(relation)}")
        if relation.partitioned and not self._options["pubviaroot"]:
            yield self._needs("is published partition by partition.", "publish_via_partition_root = true")
        if self._options.get("pubgencols") == "n" and any(each.generated == "s" for each in relation.attributes):
            yield self._needs("is published without its generated columns.", "publish_generated_columns = stored")

    def surplus(self, wanted: Iterable[int]) -> list[PublishedTable]:
        """The tables to take out. Only of a publication that we made, since others may read a DBA's."""
        return [self._members[oid] for oid in self._members.keys() - set(wanted)] if self.made_by_us else []

    @cached_property
    def failing_writes(self) -> list[FailingWrites]:
        """The tables on which the application's UPDATE and DELETE fail now, for want of a usable replica identity."""
        if not (self._options.get("pubupdate") or self._options.get("pubdelete")):
            return []
        asked = {
            "publication": self.oid,
            "members": list(self._members),
            "all": self._has_all_tables,
            "schemas": list(self._schemas),
            # From version 18, they also fail if the identity holds a generated column of a kind that is not sent.
            "unsent": {"s": ["v"], "n": ["v", "s"]}.get(self._options.get("pubgencols", ""), []),
        }
        scope, found = self._scope, []
        for oid, *root, schema, name, is_full, _, has_unsent, elsewhere in self._connection.execute(_FAILING, asked):
            member, table = self._members.get(oid), display(*root)
            if not (member or tuple(root) in scope.other_tables or scope.entries(*root)):
                continue  # in a publication of all tables or of a schema, and none of ours
            cause = "a generated column in its replica identity" if is_full else "no replica identity"
            problem = (
                f"Your application's UPDATE and DELETE on {table} are failing now: it is in the publication "
                f"{scope.publication}, and has {cause}."
            )
            # Unpublishing blocks nothing. But others may read a DBA's publication, and a second one would still refuse.
            if member and (has_unsent or (self.made_by_us and not elsewhere)):
                statement = self.drop_sql(member)
            else:
                statement = f"ALTER TABLE {quote(schema, name)} REPLICA IDENTITY {'DEFAULT' if is_full else 'FULL'};"
            found.append(FailingWrites(table, problem, statement))
        return list(dict.fromkeys(found))  # one statement may serve several partitions

    def can_create(self) -> bool:
        return self.managed and may_create_publications(self._connection)

    def create_sql(self) -> str:
        options = [_ALL_OPERATIONS, "publish_via_partition_root = true"]
        if self._connection.info.server_version >= PUBLISHES_GENERATED:
            options.append("publish_generated_columns = stored")
        return f"CREATE PUBLICATION {self.sql_name} WITH ({', '.join(options)});"

    def create_ours_sql(self) -> str:
        return f"{self.create_sql()}\nCOMMENT ON PUBLICATION {self.sql_name} IS {sql.quote(self._scope.owner)};"

    def add_sql(self, relation: PgRelation) -> str:
        return f"ALTER PUBLICATION {self.sql_name} ADD TABLE ONLY {relation.sql_name};"

    def add_by_dba_sql(self, relation: PgRelation) -> str:
        """If we have yet to make the publication, the DBA needs it first, and so makes it for us."""
        if self.oid or not self.can_create():
            return self.add_sql(relation)
        hand_over = f"ALTER PUBLICATION {self.sql_name} OWNER TO {quote(self._connection.info.user)};"
        return "\n".join([self.create_ours_sql(), hand_over, self.add_sql(relation)])

    def drop_sql(self, member: PublishedTable) -> str:
        return f"ALTER PUBLICATION {self.sql_name} DROP TABLE ONLY {member.sql_name};"

    def _covers(self, schema: int) -> bool:
        return self._has_all_tables or schema in self._schemas

    def _needs(self, problem: str, option: str) -> Ineligible:
        return Ineligible(problem, "Change the publication:", f"ALTER PUBLICATION {self.sql_name} SET ({option});")


def may_create_publications(connection: PgConnection) -> bool:
    return bool(connection.one_row("SELECT has_database_privilege(current_database(), 'CREATE')")[0])
