"""Asks Postgres what a document's SQL returns, and which tables, views and functions it uses, and then traces it.

It needs no more than a read-only transaction. The statement is parsed and described, and the locks that this takes
list its tables, also inside views. Since that needs locks, a result is kept for as long as its fingerprints hold.
"""

import hashlib
import selectors
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import psycopg
from psycopg import errors, pq, sql

from cdc import Finding
from cdc.errors import KeyPath
from cdc.settings import did_you_mean
from cdc_postgres.catalog.documents.functions import (
    CLOCK,
    CalledFunctions,
    OpaqueFunction,
    UnstableSql,
    called_functions,
    possible_moments,
)
from cdc_postgres.catalog.eligibility import CatalogScan, InvalidSettings
from cdc_postgres.catalog.tables import AnalysedSql, PgRelation, TableColumn, describe_relations
from cdc_postgres.catalog.types import FIRST_USER_OID, TypeCatalog
from cdc_postgres.connection import PgConnection
from cdc_postgres.identifiers import display, quote
from cdc_postgres.scope import Scope
from cdc_postgres.tracer.paths import ColumnFacts, RelationFacts
from cdc_postgres.tracer.query import trace_field, trace_query
from cdc_postgres.tracer.tokens import stray_sign, tokenize, with_neighbours, without_final_semicolon

_LOCKED = """
    SELECT DISTINCT relation FROM pg_locks
     WHERE pid = pg_backend_pid() AND locktype = 'relation' AND relation <> 'pg_locks'::regclass
"""
# Takes no lock. A row's xmin changes whenever the row does.
_FINGERPRINTS = f"""
    SELECT schema, name, coalesce(left(md5(CASE WHEN schema = ''
           THEN (SELECT string_agg(concat(oid, '@', xmin), ' ' ORDER BY oid) FROM pg_proc
                  WHERE proname = name::name AND oid >= {FIRST_USER_OID})
           ELSE (SELECT concat_ws(' ', c.oid,
                           (SELECT xmin FROM pg_rewrite WHERE ev_class = c.oid AND rulename = '_RETURN'),
                           (SELECT string_agg(xmin::text, ' ' ORDER BY attnum) FROM pg_attribute
                             WHERE attrelid = c.oid AND attnum > 0))
                   FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                  WHERE nspname = schema::name AND relname = name::name) END), 12), '')
      FROM unnest(%s::text[], %s::text[]) named (schema, name)
"""
_TYPES = """
    SELECT format_type(type, modifier), typcollation <> 0, typtype = 'p'
      FROM unnest(%s::oid[], %s::int4[]) WITH ORDINALITY c (type, modifier, place) JOIN pg_type ON oid = type
     ORDER BY place
"""
_COLLATION = """
    SELECT CASE collprovider WHEN 'd' THEN '' ELSE oid::regcollation::text END, NOT collisdeterministic
      FROM pg_collation WHERE oid = %s::oid
"""
_EXACT = {"boolout", "int2out", "int4out", "int8out", "oidout", "textout", "varcharout", "uuid_out", "enum_out"}
_EXACT |= {"date_out", "time_out", "timestamp_out", "timestamptz_out", "byteaout"}
_READ_ONLY = "Documents are read again at any time, so their SQL must only read."

Fingerprints = tuple[tuple[str, str, str], ...]


class SqlLocked(Exception):
    """A migration holds one of the tables that some SQL names, so it cannot be analysed just now."""


@dataclass(frozen=True)
class SqlSource:
    """Some SQL of the settings, and where it stands."""

    text: str
    at: KeyPath
    key: tuple[str, ...] = ()  # of a query
    table: tuple[str, str] | None = None  # of a field
    depends_on: tuple[tuple[str, str], ...] | None = None
    file: str | None = None

    def refusal(self, problem: str, remedy: str = "", start: int | None = None, fix: str = "") -> InvalidSettings:
        """`start` is the place in the text that is at fault."""
        at = self.at
        if start is not None:
            line = self.text.count("\n", 0, max(0, min(start, len(self.text.rstrip()))))
            at, problem = (at, f"{self.file}:{line + 1}: {problem}") if self.file else ((*at, line), problem)
        return InvalidSettings(Finding(problem, remedy, at, sql=fix))


_analysed: WeakKeyDictionary[Scope, dict[SqlSource, AnalysedSql]] = WeakKeyDictionary()


def fingerprints_of(connection: PgConnection, names: Iterable[Sequence[str]]) -> Fingerprints:
    """Each name comes with its schema, or with "" if it is a function's."""
    listed = sorted({(schema, name) for schema, name, *_ in names})
    found = connection.execute(_FINGERPRINTS, [[schema for schema, _ in listed], [name for _, name in listed]])
    return tuple(sorted(found))


def set_search_path(schemas: Iterable[str]) -> str:
    return f"SET LOCAL search_path = {', '.join(map(sql.quote, schemas)) or 'pg_catalog'}"


class SqlAnalyser:
    """Analyses SQL within one scan of the catalog."""

    def __init__(self, scan: CatalogScan) -> None:
        self._scan = scan
        self._connection = scan.connection
        self._known = _analysed.setdefault(scan.scope, {})

    def analyse(self, source: SqlSource) -> AnalysedSql:
        """Raises `InvalidSettings` or `SqlLocked`."""
        known, path = self._known.get(source), self._search_path
        now = known and fingerprints_of(self._connection, known.fingerprints)
        if known and (known.search_path, known.fingerprints) == (path, now):
            return known
        text = _one_statement(source)
        try:
            self._connection.execute("BEGIN READ ONLY; SET LOCAL lock_timeout = '1ms'")  # or it could deadlock one
            analysed, is_final = self._analyse(source, text)
        except errors.LockNotAvailable:
            raise SqlLocked from None
        finally:
            if not self._connection.broken:
                self._connection.rollback()
        if is_final:
            self._known[source] = analysed
        return analysed

    @cached_property
    def _search_path(self) -> tuple[str, ...]:
        """The role's own, so that names mean what they do in psql."""
        with self._connection.transaction(force_rollback=True):
            self._connection.execute("SET LOCAL search_path TO DEFAULT")
            return tuple(self._connection.one_row("SELECT pg_catalog.current_schemas(false)")[0])

    def _analyse(self, source: SqlSource, text: str) -> tuple[AnalysedSql, bool]:
        """The result is not final while the role lacks a grant, which admitting the tables reports."""
        connection, path = self._connection, self._search_path
        before, after = ("SELECT (\n", f"\n) FROM {quote(*source.table)}") if source.table else ("", "")
        described = self._describe(source, before, text, after)
        relations = self._locked_relations(source)
        if source.table:  # where Postgres refuses aggregates, windows and functions that return sets
            self._describe(source, f"SELECT FROM {quote(*source.table)} WHERE (\n", text, "\n) IS NULL")
        else:
            self._describe(source, "SELECT FROM (\n", text, "\n) t")
        views = {each.label: self._definition(each.oid) for each in relations if each.kind == "v"}
        self._require_no_moments(source, before, text, after)
        functions = self._functions(source, text, views)
        names = [(schema, each.name) for each in relations for schema in (each.schema, *path)]
        names += functions.named
        fingerprints = fingerprints_of(connection, [*names, *(("", name) for name in functions.names)])

        is_final = all(each.selectable for each in relations if each.kind != "v")
        columns = self._columns(source, described, before + text + after, relations, is_final)
        facts = [self._facts(each, views.get(each.label)) for each in relations]
        if source.table:
            own = next(each for each in facts if (each.schema, each.name) == source.table)
            traced = trace_field(text, own, facts, path)
        else:
            traced = trace_query(text, facts, path, [each.name for each in columns], source.key)
        if not traced.uses and not source.depends_on:
            raise source.refusal("The query reads no table, so there is nothing to follow.")
        meaning = hashlib.sha256(ascii([sorted(views.items()), sorted(functions.own.items())]).encode())
        analysed = AnalysedSql(
            text,
            columns,
            traced.uses,
            meaning.hexdigest()[:16],
            path,
            fingerprints,
            views=tuple(each.sql_name for each in relations if each.kind == "v" and _may_lock(each)),
            key_sources=traced.key_sources,
            calls_own_functions=bool(functions.own),
            not_understood=traced.not_understood,
        )
        return analysed, is_final

    @contextmanager
    def _as_the_user_would(self) -> Iterator[None]:
        self._connection.execute(set_search_path(self._search_path).encode())
        yield
        self._connection.execute(set_search_path(()).encode())

    def _describe(self, source: SqlSource, before: str, text: str, after: str) -> pq.abc.PGresult:
        try:
            with self._as_the_user_would():
                return _describe_statement(self._connection, before + text + after)
        except psycopg.Error as error:
            raise _refusal(source, error, len(before)) from None

    def _locked_relations(self, source: SqlSource) -> list[PgRelation]:
        oids = [oid for (oid,) in self._connection.execute(_LOCKED)]
        relations = describe_relations(self._connection, oids) if oids else []
        for each in relations:
            if each.kind == "m":
                raise InvalidSettings(materialized_view_finding(each, source.at))
            if each.oid < FIRST_USER_OID or each.kind not in ("r", "p", "v"):
                problem = f"It reads {each.label}, whose changes are not in the WAL."
                raise source.refusal(problem, "Read only your own tables and views.")
        self._scan.types.load(column.type_oid for each in relations for column in each.attributes)
        return relations

    def _definition(self, view: int) -> str:
        with self._as_the_user_would():
            (text,) = self._connection.one_row(f"SELECT pg_catalog.pg_get_viewdef({view}::pg_catalog.oid)")
        return without_final_semicolon(text)

    def _require_no_moments(self, source: SqlSource, before: str, text: str, after: str) -> None:
        """'today' may be a label. It is a date if Postgres takes no other word in its place."""
        for word in possible_moments(text):
            self._connection.execute("SAVEPOINT tried")
            try:
                with self._as_the_user_would():
                    _describe_statement(self._connection, f"{before}{text[: word.start()]}x{text[word.end() :]}{after}")
            except errors.InvalidDatetimeFormat:
                raise _unstable(source, UnstableSql(f"'{word[0]}'", CLOCK, word.start())) from None
            except (psycopg.DataError, psycopg.ProgrammingError):
                self._connection.execute("ROLLBACK TO tried")

    def _functions(self, source: SqlSource, text: str, views: dict[str, str]) -> CalledFunctions:
        try:
            found = called_functions(self._connection, {"": text, **views}, self._search_path)
        except UnstableSql as error:
            raise _unstable(source, error) from None
        except OpaqueFunction as error:
            remedy = "Write it in SQL or PL/pgSQL, and name each table in its text. CASE can choose among them."
            raise source.refusal(f"{error}, so Headrace cannot tell which tables it reads.", remedy) from None
        if found.own and source.depends_on is None:
            remedy = "List the tables that it reads, as in `depends_on: [prices]`, or write `depends_on: []` for none."
            raise source.refusal(f"It calls {min(found.own)}, which Headrace cannot see into.", remedy)
        for function, schema, name, is_in_wal in found.reads:
            if not is_in_wal:
                problem = f"{function} reads {display(schema, name)}, whose changes are not in the WAL."
                raise source.refusal(problem, "Read only your own tables and views.")
            if (schema, name) not in (source.depends_on or ()):
                raise source.refusal(*unlisted_table(display(schema, name), function))
        return found

    def _columns(
        self, source: SqlSource, described: pq.abc.PGresult, query: str, relations: list[PgRelation], may_run: bool
    ) -> tuple[TableColumn, ...]:
        places = range(described.nfields)
        names = [str(source.at[-1])] if source.table else [(described.fname(n) or b"").decode() for n in places]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise source.refusal(f"The query has two columns called {quote(repeated)}.", "Name each with AS.")
        if "?column?" in names:
            raise source.refusal(f"Column {names.index('?column?') + 1} of the query has no name.", "Name it with AS.")
        if missing := next((name for name in source.key if name not in names), None):
            at = (*source.at[:-1], "key")
            raise InvalidSettings(Finding(f"The query has no column '{missing}'.", did_you_mean(missing, names), at))
        oids, modifiers = [described.ftype(n) for n in places], [described.fmod(n) for n in places]
        types = self._connection.execute(_TYPES, [oids, modifiers]).fetchall()
        for name, (declared, _, is_pseudo) in zip(names, types, strict=True):
            if is_pseudo:
                problem = f"{quote(name)} is of the type {declared}, whose parts have no known names or types."
                raise source.refusal(problem, "Build it with jsonb_build_object, to_jsonb or jsonb_agg.")
        texts = [n for n in places if types[n][1]]
        collations = self._collations(source, query, len(names), texts, relations) if may_run else {}
        return tuple(
            TableColumn(n + 1, names[n], oids[n], modifiers[n], types[n][0], False, "", "", *collations.get(n, ()))
            for n in places
        )

    def _collations(
        self, source: SqlSource, query: str, width: int, places: Sequence[int], relations: list[PgRelation]
    ) -> dict[int, tuple[str, bool]]:
        """Runs the query for no row, which also makes Postgres refuse a write or a missing grant."""
        asked = ", ".join(
            f"pg_catalog.pg_collation_for(t.c{n})::pg_catalog.regcollation::pg_catalog.oid" for n in places
        )
        rows = f"(SELECT * FROM (\n{query}\n) t LIMIT 0) t ({', '.join(f'c{n}' for n in range(width))})"
        try:
            with self._as_the_user_would():
                statement = f"SELECT {asked} FROM (SELECT) one LEFT JOIN {rows} ON true"
                [found] = self._connection.execute(statement.encode(), prepare=False, binary=True).fetchall() or [()]
        except errors.InsufficientPrivilege as error:
            role, views = quote(self._connection.info.user), [each for each in relations if each.kind == "v"]
            grants = (f"GRANT SELECT ON {each.sql_name} TO {role};" for each in views if not each.selectable)
            problem = f"Postgres refuses the query: {error.diag.message_primary}."
            raise source.refusal(problem, "Grant it.", fix="\n".join(grants)) from None
        except psycopg.Error as error:
            raise _refusal(source, error, None) from None
        return {n: self._connection.one_row(_COLLATION, oid) for n, oid in zip(places, found, strict=True) if oid}

    def _facts(self, relation: PgRelation, definition: str | None) -> RelationFacts:
        names = {each.number: each.name for each in relation.attributes}
        unique = tuple(tuple(names[number] for number in index.columns) for index in relation.unique)
        columns = column_facts(relation.attributes, self._scan.types)
        return RelationFacts(relation.oid, relation.schema, relation.name, columns, unique, definition)


def column_facts(columns: Iterable[TableColumn], types: TypeCatalog) -> tuple[ColumnFacts, ...]:
    def of(column: TableColumn) -> ColumnFacts:
        pg_type = types.get(column.type_oid)
        exact = pg_type.output in _EXACT or (pg_type.output == "numeric_out" and column.type_modifier >= 0)
        is_array = pg_type.output == "array_out" and not (pg_type.element and pg_type.element.fields)
        return ColumnFacts(column.name, pg_type.name, exact and not column.inexact, is_array)

    return tuple(map(of, columns))


def materialized_view_finding(view: PgRelation, at: KeyPath) -> Finding:
    problem = f"{view.label} is a materialized view, whose refreshes are not in the WAL."
    shows = f"SELECT pg_get_viewdef({sql.quote(view.label)});"
    return Finding(problem, f"Use its query instead, in `sql` or as a plain view. This prints it: {shows}", at)


def unlisted_table(label: str, reader: str) -> tuple[str, str]:
    """The problem and its remedy."""
    return (
        f"{reader} reads {label}, whose changes would be missed.",
        f"Add it to the document: `depends_on: [{label}]`.",
    )


def _one_statement(source: SqlSource) -> str:
    text = without_final_semicolon(source.text)
    if not (tokens := tokenize(text)):
        raise source.refusal("This holds no SQL.")
    if tokens[0].is_word("insert", "update", "delete", "merge") and not source.table:
        raise source.refusal("This is not a SELECT.", _READ_ONLY, tokens[0].start)
    if stray := stray_sign(tokens):
        problem = "This holds more than one statement." if stray.text == ";" else "This `)` closes nothing."
        raise source.refusal(problem, "", stray.start)
    for _, token, after in with_neighbours(tokens):
        if token.is_sign("$") and after.text.isdecimal():  # Postgres would describe it, and fail only to run it
            raise source.refusal("A document's SQL takes no parameters.", "Write the value itself.", token.start)
    return text


def _describe_statement(connection: PgConnection, statement: str) -> pq.abc.PGresult:
    """Has Postgres parse a statement, and neither plan nor run it."""
    pgconn = connection.pgconn
    with selectors.DefaultSelector() as readable:
        readable.register(pgconn.socket, selectors.EVENT_READ)

        def answer() -> list[pq.abc.PGresult]:
            while pgconn.flush():
                pass
            return connection.await_end(readable)

        pgconn.send_prepare(b"", statement.encode())
        answer()
        pgconn.send_describe_prepared(b"")
        return answer()[0]


def _refusal(source: SqlSource, error: psycopg.Error, offset: int | None) -> Exception:
    """Postgres's own words. It has read no row, so they can quote only the SQL."""
    is_of_server = isinstance(error, psycopg.OperationalError) and not (error.sqlstate or "").startswith("54")
    if is_of_server or not error.sqlstate:
        return error
    position, message = error.diag.statement_position, error.diag.message_primary or ""
    start = int(position) - 1 - offset if position and offset is not None else None
    writes = isinstance(error, errors.ReadOnlySqlTransaction) or "data-modifying" in message
    remedy = _READ_ONLY if writes else error.diag.message_hint or ""
    if source.table and "not allowed in WHERE" in message:
        message, remedy = message.replace("in WHERE", "at the top of a field"), "Put it into a subquery, or ARRAY(...)."
    return source.refusal(f"Postgres refuses this SQL: {message}.", remedy, start)


def _unstable(source: SqlSource, error: UnstableSql) -> InvalidSettings:
    problem = f"{error.what} {error.why}, so a document would go stale with no change to any row."
    remedy = "Keep the dates in the document, and compare them when you search." if error.why == CLOCK else "Remove it."
    return source.refusal(problem, remedy, error.start)


def _may_lock(view: PgRelation) -> bool:
    """The lock on a view reaches those within it, which the role may have no grant on."""
    return view.selectable and view.schema_usable
