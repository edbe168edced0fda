"""What `cdc init` writes for a database."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from cdc import FatalError, Finding
from cdc.suggestion import SuggestedView, Suggestion, UniqueNames, YamlEntry, as_entries, plain_name
from cdc.topic_names import topic_name
from cdc_postgres.catalog.admission import CatalogScan
from cdc_postgres.catalog.documents import ForeignKeys, JoinPath, JoinStep, two_hops
from cdc_postgres.catalog.tables import PgRelation
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.check import JoinSide, missing_indexes
from cdc_postgres.connection import Connection, connect, one_row, postgres_errors
from cdc_postgres.identifiers import display, quote
from cdc_postgres.scope import Scope
from cdc_postgres.settings import PostgresSettings
from cdc_postgres.suggest_tables import (
    CandidateTable,
    ScopeWith,
    TopicChooser,
    as_notes,
    embed_settings,
    find_candidates,
    try_out,
)

# JOINED: The ways from each table to its related rows, and a field's name for each.


class _JoinPaths:
    """One step from table to table, or two across a link table. So no cycle is ever followed."""

    def __init__(self, links: Iterable[JoinStep], relations: Mapping[int, PgRelation], captured: set[int]) -> None:
        self._relations = relations
        self._captured = captured
        self._from: dict[int, list[JoinStep]] = defaultdict(list)
        seen = set()
        for link in sorted(links, key=lambda link: not link.forward):
            if {link.start, link.end} <= relations.keys() and (link.start, link.end, link.pairs) not in seen:
                seen.add((link.start, link.end, link.pairs))
                self._from[link.start].append(link)

    def of(self, oid: int) -> list[JoinPath]:
        """What it refers to comes first. A link table has none."""
        routes: list[JoinPath] = []
        for link in [] if self._only_links(oid) else self._from[oid]:
            across = not link.forward and self._only_links(link.end)
            routes += two_hops([link], self._references(link.end)) if across else [(link,)]
        return [route for route in routes if route[-1].end in self._captured]

    def onward(self, route: JoinPath) -> list[JoinPath]:
        """What an embedded child refers to besides its parent, as an order's line does to its product."""
        if route[-1].forward:
            return []
        return [each for each in self.of(route[-1].end) if each[0].forward and not each[0].reverses(route[-1])]

    def named(self, oid: int, routes: Sequence[JoinPath]) -> list[tuple[str, JoinPath]]:
        names = UniqueNames(each.name for each in self._relations[oid].attributes)
        ends = Counter((route[0].forward, route[-1].end) for route in routes)
        return [(names.take(*self._wishes(each, ends[each[0].forward, each[-1].end] > 1)), each) for each in routes]

    def _wishes(self, route: JoinPath, has_rival: bool) -> list[str]:
        first, last = route[0], route[-1]
        target = self._relations[last.end].name
        if first.forward:
            plain = "" if has_rival or first.start == last.end else target
            return [_role(first.outer), plain, f"{first.outer[-1]}_row"]
        if len(route) > 1:
            exact = f"{self._relations[first.end].name}_{_role(last.outer) or target}"
        else:
            exact = f"{target}_by_{_role(first.inner) or first.inner[-1]}"
        return [exact] if has_rival or first.start == last.end else [target, exact]

    def _references(self, oid: int) -> list[JoinStep]:
        return [link for link in self._from[oid] if link.forward]

    def _only_links(self, oid: int) -> bool:
        """Whether it pairs the rows of two tables, and holds nothing else but an id of its own and times."""
        relation, references = self._relations[oid], self._references(oid)
        if len(references) != 2 or len(self._from[oid]) != 2:
            return False
        joined = {column for link in references for column in link.outer}
        own_id = [index.columns for index in relation.unique if index.primary]
        return all(
            each.name in joined or [each.number] in own_id or each.declared.startswith("timestamp")
            for each in relation.attributes
        )


def _role(columns: Sequence[str]) -> str:
    """`buyer` of `buyer_id` or `buyerId`. In a key of several columns, the last tends to be the telling one."""
    match = re.fullmatch(r"(.+?)(_id|_ID|Id|ID|_code|_key|_ref|_uuid)", columns[-1])
    return match[1] if match else ""


# JOINED: How many rows one document would embed. A document is one Kafka record, so a long array becomes a dead letter

MAX_COUNTED = 20_000

# Rows that share all the columns are no more than those that share any one.
_ESTIMATE = """
    SELECT min(reltuples * coalesce(most_common_freqs[1],
                                    1 / nullif(greatest(n_distinct, -n_distinct * reltuples), 0)))
      FROM pg_stats, pg_class c
     WHERE c.oid = %s AND reltuples > 0 AND (schemaname, tablename) = (%s, %s) AND attname = ANY(%s)
       AND inherited = relhassubclass
"""


def most_rows_sharing(connection: Connection, relation: PgRelation, columns: Sequence[str]) -> int | None:
    """Counted in a small table, and by the planner's statistics in a large one. None if neither can tell."""
    if relation.is_unique_by(columns):
        return 1
    if not (relation.selectable and relation.schema_usable) or relation.row_security:
        return None
    listed = ", ".join(map(quote, columns))
    sample = f"SELECT {listed} FROM {relation.sql_name} LIMIT {MAX_COUNTED}"
    groups = f"SELECT count(*), num_nulls({listed}) = 0 FROM ({sample}) sample GROUP BY {listed}"
    counts = f"SELECT coalesce(sum(n), 0), coalesce(max(n) FILTER (WHERE joins), 0) FROM ({groups}) groups (n, joins)"
    try:
        rows, most = one_row(connection, counts)
    except (errors.LockNotAvailable, errors.QueryCanceled, errors.ProgrammingError):  # the last: a type has no equality
        return None
    if rows < MAX_COUNTED:
        return int(most)
    (estimate,) = one_row(connection, _ESTIMATE, relation.oid, relation.schema, relation.name, list(columns))
    return None if estimate is None else max(int(most), round(estimate))


# JOINED: Suggests a document for each of the most connected tables. An embed is on only if it works as things stand.

MAX_DOCUMENTS = 25
MAX_EMBEDS = 12  # of a document
MAX_INNER_EMBEDS = 3
MAX_ARRAY = 100


@dataclass(frozen=True)
class _SuggestedDocument:
    root: CandidateTable
    embeds: list[YamlEntry]

    @property
    def off(self) -> bool:
        return all(embed.off for embed in self.embeds)


class _DocumentSuggester:
    def __init__(self, connection: Connection, candidates: Sequence[CandidateTable]) -> None:
        self._connection = connection
        self._lengths: dict[JoinPath, int | None] = {}
        self._known = {each.relation.oid: each for each in candidates if not each.sensitive}
        self._captured = [each for each in candidates if not each.problem]
        relations = {oid: each.relation for oid, each in self._known.items()}
        self._routes = _JoinPaths(
            ForeignKeys(connection, relations), relations, {each.relation.oid for each in self._captured}
        )
        related = {oid: routes for each in self._captured if (routes := self._routes.of(oid := each.relation.oid))}
        chosen = sorted(related, key=lambda oid: -len(related[oid]))[:MAX_DOCUMENTS]
        self._roots = {oid: routes for oid, routes in related.items() if oid in chosen}
        self.passed_over = len(related) - len(chosen)

    def suggest(self, scope_with: ScopeWith) -> list[_SuggestedDocument]:
        outer = [route for routes in self._roots.values() for route in routes[:MAX_EMBEDS]]
        if not outer:
            return []
        tried = list(dict.fromkeys([*outer, *(inner for route in outer for inner in self._onward(route))]))
        findings = try_out(scope_with, self._captured, tried, self._known).embeds
        return [
            self._document(oid, routes, findings)
            for oid, routes in self._roots.items()
            if not all(map(self._is_long, routes[:MAX_EMBEDS]))  # or it is a list to choose from, such as countries
        ]

    def _onward(self, route: JoinPath) -> list[JoinPath]:
        return self._routes.onward(route)[:MAX_INNER_EMBEDS]

    def _document(
        self, oid: int, routes: Sequence[JoinPath], findings: Mapping[JoinPath, list[Finding]]
    ) -> _SuggestedDocument:
        embeds = [self._embed(name, route, findings) for name, route in self._routes.named(oid, routes)[:MAX_EMBEDS]]
        if more := routes[MAX_EMBEDS:]:
            embeds.append(YamlEntry(notes=[f"{len(more)} more could be embedded."], off=True))
        return _SuggestedDocument(self._known[oid], embeds)

    def _embed(self, name: str, route: JoinPath, findings: Mapping[JoinPath, list[Finding]]) -> YamlEntry:
        found = findings.get(route, [])
        if hopeless := [each for each in found if each.level == "error" and not each.sql]:
            return YamlEntry(notes=[f"No `{name}`: {hopeless[0].problem}"], off=True)
        settings = self._settings(route)
        inner = [each for each in self._onward(route) if not findings.get(each)]
        if named := self._routes.named(route[-1].end, inner):
            settings.append(
                YamlEntry("embed", entries=[YamlEntry(key, entries=self._settings(each)) for key, each in named])
            )
        # `check` looks for indexes only once the rest is mended, and the notes should hold all that is needed.
        notes = as_notes([*found, *self._missing_indexes(route)] if found else []) + self._length_notes(route)
        return YamlEntry(name, entries=settings, notes=notes, off=bool(notes))

    def _settings(self, route: JoinPath) -> list[YamlEntry]:
        return as_entries(embed_settings(route, self._known))

    def _missing_indexes(self, route: JoinPath) -> list[Finding]:
        sides = [side for link in route for side in ((link.start, link.outer), (link.end, link.inner))]
        relations = [(self._known[oid].relation, columns) for oid, columns in sides]
        joins = [JoinSide(each.oid, each.schema, each.name, each.partitioned, columns) for each, columns in relations]
        return list(missing_indexes(self._connection, joins, ()))

    def _length(self, route: JoinPath) -> int | None:
        if route not in self._lengths:
            child = self._known[route[0].end].relation
            self._lengths[route] = most_rows_sharing(self._connection, child, route[0].inner)
        return self._lengths[route]

    def _is_long(self, route: JoinPath) -> bool:
        return (self._length(route) or 0) > MAX_ARRAY

    def _length_notes(self, route: JoinPath) -> list[str]:
        if (most := self._length(route)) is None:
            label = self._known[route[0].end].relation.label
            return [f"It may be too long an array: {label} could not be counted, or needs an ANALYZE."]
        return [f"It would hold up to about {most:,} rows. Narrow it with `where`."] if self._is_long(route) else []


def as_entry(name: str, document: _SuggestedDocument, options: Mapping[str, object]) -> YamlEntry:
    """Where all of it is off, one # on each line turns all of it on."""
    embeds = [replace(embed, off=False) for embed in document.embeds] if document.off else document.embeds
    settings = as_entries({"table": document.root.spelling, "columns": document.root.columns, **options})
    return YamlEntry(name, entries=[*settings, YamlEntry("embed", entries=embeds)], off=document.off)


# JOINED: Reads a database, and puts together what `cdc init` writes and says.

SHOWN = 10  # of a list on the terminal. The file has all.

_SLOT_EXISTS = "SELECT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = %s)"
# libpq has several keys that hold a secret, and gains more.
_NO_SECRETS = {"host", "hostaddr", "port", "dbname", "user", "service", "sslmode", "sslrootcert", "connect_timeout"}


def suggest(pipeline: str | None, connector: str, settings: PostgresSettings) -> Suggestion:
    with postgres_errors(), connect(Scope(pipeline or "init", connector, settings)) as connection:
        connection.execute("SET default_transaction_read_only = on")
        name = pipeline or plain_name(connection.info.dbname) or "pipeline"
        return _Suggester(connection, name, connector, settings).suggestion()


class _Suggester:
    def __init__(self, connection: Connection, pipeline: str, connector: str, settings: PostgresSettings) -> None:
        self._connection = connection
        self._pipeline, self._connector, self._settings = pipeline, connector, settings
        self._scope = Scope(pipeline, connector, settings)
        self._topics = TopicChooser(self._scope)
        self._names = UniqueNames()

    def suggestion(self) -> Suggestion:
        candidates = find_candidates(
            CatalogScan(self._connection, self._scope, TypeCatalog(self._connection), ()), self._topics
        )
        obstacles, awaits_rights = _judge(candidates, self._scope_with, self._connection)
        names = self._name_tables(candidates)
        settings = [YamlEntry("publication", self._settings.publication)] if self._settings.publication else []
        notes = ["Only the listed columns are captured. After a migration, add a new one here and in its documents."]
        settings.append(YamlEntry("tables", entries=_table_entries(candidates), notes=notes))
        views = [
            SuggestedView(names[each.relation.oid], self._source(each), off=bool(each.problem))
            for each in candidates
            if each.table
        ]
        summary = _table_summary(candidates)
        if awaits_rights:
            summary.append("To have documents suggested, run `cdc init --force` once the role has its rights.")
        else:
            section, of_documents = self._documents(candidates, names)
            settings, views = settings + section, views + of_documents
            summary[1:1] = _document_summary(of_documents)
        if one_row(self._connection, _SLOT_EXISTS, self._scope.slot)[0]:
            summary.append("A pipeline of this name has run on this server. For a second one, give --name.")
        secret = not conninfo_to_dict(self._settings.url.get_secret_value()).keys() <= _NO_SECRETS
        return Suggestion(self._pipeline, secret, settings, views, summary, obstacles)

    def _scope_with(self, settings: Mapping[str, object]) -> Scope:
        given = self._settings.model_dump(include={"type", "url", "password", "publication"})
        return Scope(self._pipeline, self._connector, PostgresSettings.model_validate({**given, **settings}))

    def _name_tables(self, candidates: Sequence[CandidateTable]) -> dict[int, str]:
        """A table whose own name will do keeps it."""
        ordered = sorted(candidates, key=lambda each: each.spelling != plain_name(each.spelling))
        return {each.relation.oid: self._names.take(each.spelling) for each in ordered if each.table}

    def _source(self, candidate: CandidateTable) -> str:
        """A schema that is called like the connector would be taken for it."""
        misleading = candidate.relation.schema == self._connector
        return f"{self._connector}.{candidate.spelling}" if misleading else candidate.spelling

    def _documents(
        self, candidates: Sequence[CandidateTable], names: Mapping[int, str]
    ) -> tuple[list[YamlEntry], list[SuggestedView]]:
        documents, entries, views = _DocumentSuggester(self._connection, candidates), [], []
        for document in documents.suggest(self._scope_with):
            name = self._names.take(f"{names[document.root.relation.oid][:45]}_document")
            topic = self._topics.option(topic_name(self._pipeline, self._connector, name))
            entries.append(as_entry(name, document, topic))
            views.append(SuggestedView(name, name, document.off))
        notes = [
            "Rows with their related rows nested in them. A change to an embedded row has every document that holds",
            "it read again, so keep only the embeds that you will search by.",
        ]
        if documents.passed_over:
            notes.append(f"{documents.passed_over} less connected tables have none. `cdc init --table` chooses others.")
        return [YamlEntry("documents", entries=entries, notes=notes)] if entries else [], views


def _judge(
    candidates: Sequence[CandidateTable], scope_with: ScopeWith, connection: Connection
) -> tuple[list[Finding], bool]:
    """Leaves out what `check` refuses. If that is all, those stay that a DBA has only to grant and publish."""
    possible = [each for each in candidates if each.table]
    verdicts = try_out(scope_with, possible, [], {}) if possible else None
    refused = verdicts.tables if verdicts else {}
    awaits_rights = all(each.relation.oid in refused for each in possible)
    for each in possible:
        if (findings := refused.get(each.relation.oid)) and not (awaits_rights and each.lacks_only_rights):
            each.problem, *each.notes = [*as_notes(findings), *each.notes]
    database = display(connection.info.dbname)
    if not candidates:
        raise FatalError(f"The database {database} has no tables.", "Create them, or check its name in the URL.")
    if not verdicts or all(each.problem for each in candidates):
        reasons = [line for each in candidates for line in (each.problem, *(f"  {note}" for note in each.notes))]
        shown = (line.encode("unicode_escape").decode() if not line.isprintable() else line for line in reasons)
        raise FatalError(f"No table of the database {database} can be captured.", "\n".join(shown))
    problem = f"The role {display(connection.info.user)} may not both read and publish any of the tables."
    remedy = "A DBA can grant that. If one has made a publication for this pipeline, name it with --publication."
    return verdicts.server + ([Finding(problem, remedy)] if awaits_rights else []), awaits_rights


def _table_entries(candidates: Sequence[CandidateTable]) -> list[YamlEntry]:
    captured = [YamlEntry(entries=as_entries(each.entry), notes=each.notes) for each in candidates if not each.problem]
    return captured + [
        YamlEntry(
            entries=as_entries(each.entry if each.table else {}),
            notes=[f"Left out: {each.problem}", *each.notes],
            off=True,
        )
        for each in candidates
        if each.problem
    ]


def _table_summary(candidates: Sequence[CandidateTable]) -> list[str]:
    captured = [each for each in candidates if not each.problem]
    secrets = [f"{each.relation.label}: {', '.join(each.secrets)}" for each in captured if each.secrets]
    unfit = [each.problem for each in candidates if each.problem and not each.sensitive]
    return [
        f"Tables: {len(captured)}, each with a search view.",
        *_listed("Left out, with a note in the file:", unfit),
        *_listed(
            "Left out as sensitive, unless --table names them:", [each.problem for each in candidates if each.sensitive]
        ),
        *_listed("Columns excluded, since they sound like secrets. Look for others:", secrets),
    ]


def _document_summary(views: Sequence[SuggestedView]) -> list[str]:
    off = sum(view.off for view in views)
    return [f"Nested documents: {len(views) - off}, and {off} more commented out."] if views else []


def _listed(title: str, lines: Sequence[str]) -> list[str]:
    more = [f"and {len(lines) - SHOWN} more, which the file lists"] if len(lines) > SHOWN else []
    return [title, *(f"  {line}" for line in (*lines[:SHOWN], *more))] if lines else []
