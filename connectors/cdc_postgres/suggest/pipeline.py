"""What `cdc init` writes for a database: its tables and their documents, or of a large one the few that matter.

Tables and embeds are put through `check` itself, so what is suggested and what is accepted cannot differ. An embed
is commented out unless it works as things stand.
"""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from operator import attrgetter

from more_itertools import map_reduce
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from cdc import FatalError, Finding
from cdc.suggestion import SuggestedView, Suggestion, UniqueNames, YamlEntry, as_entries, plain_name
from cdc.topic_names import topic_name
from cdc_postgres.catalog.documents.planner import ForeignKeys, JoinPath, JoinStep, two_hops
from cdc_postgres.catalog.eligibility import CatalogScan
from cdc_postgres.catalog.tables import PgRelation
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.check.documents import missing_indexes
from cdc_postgres.check.source import check
from cdc_postgres.connection import PgConnection, connected
from cdc_postgres.identifiers import display, quote
from cdc_postgres.scope import Scope
from cdc_postgres.settings import PostgresSettings
from cdc_postgres.suggest.ranking import importance, is_log, kinship, most_searched
from cdc_postgres.suggest.tables import CandidateTable, TopicChooser, find_candidates

SHOWN = 10  # of a list on the terminal. The file has all.
MANY_TABLES = 20  # past this, only what --table asks for and the most searched get a view
MAX_EMBEDS = 12  # of a document
MAX_INNER_EMBEDS = 3
MAX_ARRAY = 100  # a document is one Kafka record, so a long array would become a dead letter
MAX_COUNTED = 20_000

_SLOT_EXISTS = "SELECT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = %s)"
# Rows that share all the columns are no more than those that share any one.
_ESTIMATE = """
    SELECT min(reltuples * coalesce(most_common_freqs[1],
                                    1 / nullif(greatest(n_distinct, -n_distinct * reltuples), 0)))
      FROM pg_stats, pg_class c
     WHERE c.oid = %s AND reltuples > 0 AND (schemaname, tablename) = (%s, %s) AND attname = ANY(%s)
       AND inherited = relhassubclass
"""
# libpq has several keys that hold a secret, and gains more.
_NO_SECRETS = {"host", "hostaddr", "port", "dbname", "user", "service", "sslmode", "sslrootcert", "connect_timeout"}

_ScopeWith = Callable[[Mapping[str, object]], Scope]  # the pipeline's, with these settings
_Findings = Mapping[int | JoinPath | None, list[Finding]]  # by a table's oid or an embed's path. None is the server.


def suggest(pipeline: str | None, connector: str, settings: PostgresSettings) -> Suggestion:
    with connected(Scope(pipeline or "init", connector, settings)) as connection:
        connection.execute("SET default_transaction_read_only = on")
        name = pipeline or plain_name(connection.info.dbname) or "pipeline"
        return _Suggester(connection, name, connector, settings).suggestion()


class _Suggester:
    """Reads a database, and puts together what `cdc init` writes and says."""

    def __init__(self, connection: PgConnection, pipeline: str, connector: str, settings: PostgresSettings) -> None:
        self._connection = connection
        self._pipeline, self._connector, self._settings = pipeline, connector, settings
        self._scope = Scope(pipeline, connector, settings)
        self._topics = TopicChooser(self._scope)
        self._names = UniqueNames()
        self._best: list[int] = []  # of a large schema, the tables that get a view, in order

    def suggestion(self) -> Suggestion:
        candidates = find_candidates(CatalogScan(self._scope, TypeCatalog(self._connection), ()), self._topics)
        obstacles, awaits_rights = _leave_out_refused(candidates, self._scope_with, self._connection)
        names = self._name_tables(candidates)
        documents = self._choose(candidates, names, with_documents=not awaits_rights)
        settings = [YamlEntry("publication", self._settings.publication)] if self._settings.publication else []
        settings += [_tables_section(candidates), *_documents_section([each for _, each in documents])]
        by_table = [
            (each, SuggestedView(names[each.relation.oid], self._source(each), off=not _is_on(each)))
            for each in candidates
            if each.table
        ]
        by_table += [(root, SuggestedView(each.key, each.key, each.off)) for root, each in documents]
        if self._best:
            by_table.sort(key=lambda each: (each[1].off, self._rank(each[0])))
        views = [view for _, view in by_table]
        summary = _summary(candidates, [each for _, each in documents])
        if self._best:
            summary.insert(0, f"Views, the likeliest first: {', '.join(each.name for each in views if not each.off)}.")
        if awaits_rights:
            summary.append("To have documents suggested, run `cdc init --force` once the role has its rights.")
        if self._connection.one_row(_SLOT_EXISTS, self._scope.slot)[0]:
            summary.append("A pipeline of this name has run on this server. For a second one, give --name.")
        secret = not conninfo_to_dict(self._settings.url.get_secret_value()).keys() <= _NO_SECRETS
        return Suggestion(self._pipeline, secret, settings, views, summary, obstacles)

    def _scope_with(self, settings: Mapping[str, object]) -> Scope:
        given = self._settings.model_dump(include={"type", "url", "password", "publication"})
        return Scope(self._pipeline, self._connector, PostgresSettings.model_validate({**given, **settings}))

    def _name_tables(self, candidates: Sequence[CandidateTable]) -> dict[int, str]:
        """A name for each table's view. A table whose own name will do keeps it."""
        ordered = sorted(candidates, key=lambda each: each.spelling != plain_name(each.spelling))
        return {each.relation.oid: self._names.take(each.spelling) for each in ordered if each.table}

    def _source(self, candidate: CandidateTable) -> str:
        """A view's `from`. A schema that is called like the connector would be mistaken for it."""
        misleading = candidate.relation.schema == self._connector
        return f"{self._connector}.{candidate.spelling}" if misleading else candidate.spelling

    def _choose(
        self, candidates: Sequence[CandidateTable], names: Mapping[int, str], with_documents: bool
    ) -> list[tuple[CandidateTable, YamlEntry]]:
        """Returns each document with its root. In a large schema, it unlists all but the few tables for a view."""
        roots = [each for each in candidates if _is_on(each)]
        known = {each.relation.oid: each.relation for each in candidates if not (each.sensitive or each.bookkeeping)}
        scores = importance(self._connection, known)
        if large := len(roots) > MANY_TABLES:
            best = self._best = most_searched([each.relation for each in roots], scores)
            for each in roots:
                each.listed = each.asked or each.relation.oid in best
            roots = sorted(
                (each for each in roots if each.relation.oid in best or self._is_named(each)), key=self._rank
            )
        if not with_documents:
            return []
        documents, suggester = [], _DocumentSuggester(self._connection, candidates, roots, scores)
        for root, embeds in suggester.suggest(self._scope_with):
            documents.append((root, document := self._document(root, embeds, names[root.relation.oid])))
            if large and not (document.off or root.asked):
                root.listed = False  # its document has all of its columns
        for each in candidates:
            each.embedded = each.relation.oid in suggester.embedded
        return documents

    def _rank(self, candidate: CandidateTable) -> int:
        return self._best.index(candidate.relation.oid) if candidate.relation.oid in self._best else len(self._best)

    def _is_named(self, candidate: CandidateTable) -> bool:
        return (candidate.relation.schema, candidate.relation.name) in self._scope.named

    def _document(self, root: CandidateTable, embeds: list[YamlEntry], view: str) -> YamlEntry:
        name = self._names.take(f"{view[:45]}_document")
        topic = self._topics.option(topic_name(self._pipeline, self._connector, name))
        off, embeds = _off_as_one(embeds)
        settings = as_entries({"table": root.spelling, "columns": root.columns, **topic})
        return YamlEntry(name, entries=[*settings, YamlEntry("embed", entries=embeds)], off=off)


def _leave_out_refused(
    candidates: Sequence[CandidateTable], scope_with: _ScopeWith, connection: PgConnection
) -> tuple[list[Finding], bool]:
    """Leaves out what `check` refuses. If that is all, those stay that a DBA has only to grant and publish."""
    possible = [each for each in candidates if each.table]
    refused = _try_out(scope_with, possible, [], {}) if possible else {}
    awaits_rights = all(each.relation.oid in refused for each in possible if not each.related)
    for each in possible:
        if (findings := refused.get(each.relation.oid)) and not (awaits_rights and each.lacks_only_rights):
            each.problem, *each.notes = [*_as_notes(findings), *each.notes]
    database = display(connection.info.dbname)
    if not candidates:
        raise FatalError(f"The database {database} has no tables.", "Create them, or check its name in the URL.")
    if not any(map(_is_on, candidates)):
        reasons = [line for each in candidates for line in (each.problem, *(f"  {note}" for note in each.notes))]
        shown = (line.encode("unicode_escape").decode() if not line.isprintable() else line for line in reasons)
        raise FatalError(f"No table of the database {database} can be captured.", "\n".join(shown))
    problem = f"The role {display(connection.info.user)} may not both read and publish any of the tables."
    remedy = "A DBA can grant that. If one has made a publication for this pipeline, name it with --publication."
    return refused.get(None, []) + ([Finding(problem, remedy)] if awaits_rights else []), awaits_rights


def _is_on(candidate: CandidateTable) -> bool:
    return candidate.listed and not candidate.problem


def _off_as_one(entries: list[YamlEntry]) -> tuple[bool, list[YamlEntry]]:
    """A key with nothing under it is commented out itself. Then one # on each line turns all of it on."""
    off = all(each.off for each in entries)
    return off, [replace(each, off=False) for each in entries] if off else entries


def _documents_section(documents: list[YamlEntry]) -> list[YamlEntry]:
    notes = [
        "Rows with their related rows nested in them. A change to an embedded row has every document that holds",
        "it read again, so keep only the embeds that you will search by.",
    ]
    return [YamlEntry("documents", entries=documents, notes=notes)] if documents else []


def _tables_section(candidates: Sequence[CandidateTable]) -> YamlEntry:
    possible = sorted((each for each in candidates if not each.problem), key=lambda each: not each.listed)
    entries = [YamlEntry(entries=as_entries(each.entry), notes=each.notes, off=not each.listed) for each in possible]
    for each in (each for each in candidates if each.problem):
        notes = [f"Left out: {each.problem}", *each.notes]
        entries.append(YamlEntry(entries=as_entries(each.entry if each.table else {}), notes=notes, off=True))
    notes = ["Only the listed columns are captured. After a migration, add a new one here and in its documents."]
    off, entries = _off_as_one(entries)
    return YamlEntry("tables", entries=entries, notes=notes, off=off)


def _summary(candidates: Sequence[CandidateTable], documents: Sequence[YamlEntry]) -> list[str]:
    captured = [each for each in candidates if not each.problem]
    on = [each.key for each in documents if not each.off]
    unlisted = sum(not each.listed and not each.related for each in captured)
    related = [each.relation.label for each in captured if each.related and each.embedded]
    kinds = map_reduce(
        (each for each in candidates if each.bookkeeping), attrgetter("bookkeeping"), attrgetter("spelling")
    )
    frameworks = [line for kind, names in kinds.items() for line in _wrapped(f"{kind}: {', '.join(names)}")]
    waiting = sum(each.off and bool(each.key) for document in documents for each in document.entries[-1].entries)
    secrets = [f"{each.relation.label}: {', '.join(each.secrets)}" for each in captured if each.secrets]
    unfit = [each.problem for each in candidates if each.problem and not (each.sensitive or each.bookkeeping)]
    sensitive = [each.problem for each in candidates if each.sensitive]
    return [
        f"Tables: {sum(each.listed for each in captured)}, each with a search view.",
        *([f"Nested documents: {len(on)}, and {len(documents) - len(on)} more commented out."] if documents else []),
        *([f"Embeds that are commented out, each under what it needs: {waiting}."] if waiting else []),
        *([f"Other tables, commented out: {unlisted}. To choose what is searched, use --table."] if unlisted else []),
        *_listed("Related tables, which documents may embed:", _wrapped(", ".join(related))),
        *_listed("Left out as bookkeeping, unless --table names them:", frameworks, most=3 * SHOWN),
        *_listed("Left out, with a note in the file:", unfit),
        *_listed("Left out as sensitive, unless --table names them:", sensitive),
        *_listed("Columns excluded, since they sound like secrets. Look for others:", secrets),
    ]


def _listed(title: str, lines: Sequence[str], most: int = SHOWN) -> list[str]:
    more = [f"and {len(lines) - most} more, which the file lists"] if len(lines) > most else []
    return [title, *(f"  {line}" for line in (*lines[:most], *more))] if lines else []


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, 110, break_long_words=False, break_on_hyphens=False)


class _DocumentSuggester:
    """Chooses the embeds of each root table's document."""

    def __init__(
        self,
        connection: PgConnection,
        candidates: Sequence[CandidateTable],
        roots: Sequence[CandidateTable],
        scores: Mapping[int, float],
    ) -> None:
        self.embedded: set[int] = set()  # the tables that its embeds name
        self._connection = connection
        self._length = cache(self._count_rows)
        self._known = {each.relation.oid: each for each in candidates if not (each.sensitive or each.bookkeeping)}
        self._captured = [each for each in candidates if not each.problem]
        relations = {oid: each.relation for oid, each in self._known.items()}
        self._paths = _JoinPaths(connection, relations, {each.relation.oid for each in self._captured}, scores)
        self._roots = {oid: paths for each in roots if (paths := self._paths.of(oid := each.relation.oid))}

    def suggest(self, scope_with: _ScopeWith) -> list[tuple[CandidateTable, list[YamlEntry]]]:
        """Each root table with its embeds, any of which may be commented out."""
        outer = [path for paths in self._roots.values() for path in paths[:MAX_EMBEDS]]
        if not outer:
            return []
        tried = list(dict.fromkeys([*outer, *(inner for path in outer for inner in self._onward(path))]))
        self.embedded = {step.end for path in tried for step in path}
        findings = _try_out(scope_with, self._captured, tried, self._known)
        return [
            (self._known[oid], self._embeds(oid, paths, findings))
            for oid, paths in self._roots.items()
            if not all(map(self._is_long, paths[:MAX_EMBEDS]))  # or it is a list to choose from, such as countries
        ]

    def _onward(self, path: JoinPath) -> list[JoinPath]:
        return self._paths.onward(path)[:MAX_INNER_EMBEDS]

    def _embeds(self, oid: int, paths: Sequence[JoinPath], findings: _Findings) -> list[YamlEntry]:
        embeds = [self._embed(name, path, findings) for name, path in self._paths.named(oid, paths)[:MAX_EMBEDS]]
        if more := paths[MAX_EMBEDS:]:
            embeds.append(YamlEntry(notes=[f"{len(more)} more could be embedded."], off=True))
        return embeds

    def _embed(self, name: str, path: JoinPath, findings: _Findings) -> YamlEntry:
        found = findings.get(path, [])
        if hopeless := [each for each in found if each.level == "error" and not each.sql]:
            return YamlEntry(notes=[f"No `{name}`: {hopeless[0].problem}"], off=True)
        settings = self._settings(path)
        inner = [each for each in self._onward(path) if not findings.get(each)]
        if named := self._paths.named(path[-1].end, inner):
            embeds = [YamlEntry(key, entries=self._settings(each)) for key, each in named]
            settings.append(YamlEntry("embed", entries=embeds))
        # `check` looks for indexes only once the rest is fixed, and the notes should hold all that is needed.
        notes = _as_notes([*found, *self._missing_indexes(path)] if found else []) + self._length_notes(path)
        return YamlEntry(name, entries=settings, notes=notes, off=bool(notes))

    def _settings(self, path: JoinPath) -> list[YamlEntry]:
        return as_entries(_embed_settings(path, self._known))

    def _missing_indexes(self, path: JoinPath) -> list[Finding]:
        sides = [side for step in path for side in ((step.start, step.outer), (step.end, step.inner))]
        return list(missing_indexes(self._connection, [(self._known[oid].relation, by) for oid, by in sides], ()))

    def _count_rows(self, path: JoinPath) -> int | None:
        return _most_rows_sharing(self._connection, self._known[path[0].end].relation, path[0].inner)

    def _is_long(self, path: JoinPath) -> bool:
        return (self._length(path) or 0) > MAX_ARRAY

    def _length_notes(self, path: JoinPath) -> list[str]:
        if (most := self._length(path)) is None:
            label = self._known[path[0].end].relation.label
            return [f"It may be too long an array: {label} could not be counted, or needs an ANALYZE."]
        return [f"It would hold up to about {most:,} rows. Narrow it with `where`."] if self._is_long(path) else []


class _JoinPaths:
    """The paths from each table to its related rows: one step, or two across a link table, so never a cycle."""

    def __init__(
        self,
        connection: PgConnection,
        relations: Mapping[int, PgRelation],
        captured: set[int],
        scores: Mapping[int, float],
    ) -> None:
        self._scores = scores
        self._relations = relations
        self._captured = captured
        self._from: dict[int, list[JoinStep]] = defaultdict(list)
        seen = set()
        for step in sorted(ForeignKeys(connection, relations).steps, key=lambda step: not step.forward):
            if {step.start, step.end} <= relations.keys() and (step.start, step.end, step.pairs) not in seen:
                seen.add((step.start, step.end, step.pairs))
                self._from[step.start].append(step)

    def of(self, oid: int) -> list[JoinPath]:
        """The paths from a table, first to what it refers to. A link table has none, and none leads to a log."""
        paths: list[JoinPath] = []
        for step in [] if self._only_links(oid) else self._from[oid]:
            across = not step.forward and self._only_links(step.end)
            paths += two_hops([step], self._references(step.end)) if across else [(step,)]
        kept = (path for path in paths if path[-1].end in self._captured)
        useful = (each for each in kept if each[0].forward or not any(is_log(self._relations[s.end]) for s in each))
        return sorted(useful, key=lambda path: (not path[0].forward, -self._worth(path)))

    def _worth(self, path: JoinPath) -> float:
        """Of the rows that refer to a row, those come first that cannot exist without it, or are named after it."""
        step = path[0]
        if step.forward:
            return 0
        parent, child = self._relations[step.start], self._relations[step.end]
        belongs = len(path) == 1 and all(each.not_null for each in child.attributes if each.name in step.inner)
        return self._scores[path[-1].end] / len(path) + 3 * belongs + kinship(parent, child)

    def onward(self, path: JoinPath) -> list[JoinPath]:
        """What an embedded child refers to besides its parent, as an order's line does to its product."""
        if path[-1].forward:
            return []
        return [each for each in self.of(path[-1].end) if each[0].forward and not each[0].reverses(path[-1])]

    def named(self, oid: int, paths: Sequence[JoinPath]) -> list[tuple[str, JoinPath]]:
        names = UniqueNames(each.name for each in self._relations[oid].attributes)
        ends = Counter((path[0].forward, path[-1].end) for path in paths)
        return [(names.take(*self._names_for(each, ends[each[0].forward, each[-1].end] > 1)), each) for each in paths]

    def _names_for(self, path: JoinPath, has_rival: bool) -> list[str]:
        first, last = path[0], path[-1]
        target = self._relations[last.end].name
        if first.forward:
            plain = "" if has_rival or first.start == last.end else target
            return [_role(first.outer), plain, f"{first.outer[-1]}_row"]
        if len(path) > 1:
            exact = f"{self._relations[first.end].name}_{_role(last.outer) or target}"
        else:
            exact = f"{target}_by_{_role(first.inner) or first.inner[-1]}"
        return [exact] if has_rival or first.start == last.end else [target, exact]

    def _references(self, oid: int) -> list[JoinStep]:
        return [step for step in self._from[oid] if step.forward]

    def _only_links(self, oid: int) -> bool:
        """Whether it pairs the rows of two tables, and holds nothing else but an id of its own and times."""
        relation, references = self._relations[oid], self._references(oid)
        if len(references) != 2 or len(self._from[oid]) != 2:
            return False
        joined = {column for step in references for column in step.outer}
        own_id = [index.columns for index in relation.unique if index.primary]
        return all(
            each.name in joined or [each.number] in own_id or each.declared.startswith("timestamp")
            for each in relation.attributes
        )


def _role(columns: Sequence[str]) -> str:
    """`buyer` of `buyer_id` or `buyerId`. In a key of several columns, the last tends to be the telling one."""
    match = re.fullmatch(r"(.+?)(_id|_ID|Id|ID|_code|_key|_ref|_uuid)", columns[-1])
    return match[1] if match else ""


def _most_rows_sharing(connection: PgConnection, relation: PgRelation, columns: Sequence[str]) -> int | None:
    """How many rows one document would embed: counted in a small table, estimated in a large one, or None."""
    if relation.is_unique_by(columns):
        return 1
    if not (relation.selectable and relation.schema_usable) or relation.row_security:
        return None
    listed = ", ".join(map(quote, columns))
    sample = f"SELECT {listed} FROM {relation.sql_name} LIMIT {MAX_COUNTED}"
    groups = f"SELECT count(*), num_nulls({listed}) = 0 FROM ({sample}) sample GROUP BY {listed}"
    counts = f"SELECT coalesce(sum(n), 0), coalesce(max(n) FILTER (WHERE joins), 0) FROM ({groups}) groups (n, joins)"
    try:
        rows, most = connection.one_row(counts)
    except (errors.LockNotAvailable, errors.QueryCanceled, errors.ProgrammingError):  # the last: a type has no equality
        return None
    if rows < MAX_COUNTED:
        return int(most)
    (estimate,) = connection.one_row(_ESTIMATE, relation.oid, relation.schema, relation.name, list(columns))
    return None if estimate is None else max(int(most), round(estimate))


def _try_out(
    scope_with: _ScopeWith,
    tables: Sequence[CandidateTable],
    paths: Sequence[JoinPath],
    known: Mapping[int, CandidateTable],
) -> _Findings:
    """Runs `check` on these tables, with each path as a document of its own."""
    documents = {
        str(number): {
            "table": known[path[0].start].spelling,
            "embed": {"x" * 64: _embed_settings(path, known)},  # longer than any column's name
        }
        for number, path in enumerate(paths)
    }
    survey = check(scope_with({"tables": [each.entry for each in tables], "documents": documents}), (), ())
    found: dict[int | JoinPath | None, list[Finding]] = defaultdict(list)
    for finding in survey.findings:
        match finding.at:
            case ("tables", int(index), *_):
                found[tables[index].relation.oid].append(finding)
            case ("documents", number, *_):
                found[paths[int(number)]].append(finding)
            case _ if finding.level == "error":
                found[None].append(finding)
    if not (survey.schemas or any(isinstance(key, int) for key in found)):  # it got to no table
        raise FatalError(survey.findings[0].problem, survey.findings[0].remedy)
    return found


def _embed_settings(path: JoinPath, known: Mapping[int, CandidateTable]) -> dict[str, object]:
    """An embed with its join spelt out, so that a later foreign key cannot make it ambiguous."""

    def join(step: JoinStep) -> dict[str, object]:
        return {"table": known[step.end].spelling, "join": dict(zip(step.outer, step.inner, strict=True))}

    through = {"through": join(path[0])} if len(path) > 1 else {}
    return join(path[-1]) | through | {"columns": known[path[-1].end].columns}


def _as_notes(findings: Iterable[Finding]) -> list[str]:
    """Each problem, and then its SQL, or else its remedy."""
    notes = []
    for finding in findings:
        notes += [finding.problem, *re.split(r"(?<=[;.])\n", finding.sql or finding.remedy)]
    return [note for note in dict.fromkeys(notes) if note]
