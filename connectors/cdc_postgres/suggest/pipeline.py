"""Puts together what `cdc init` writes: all tables and their documents, or of a large database the few that matter.

Tables and embeds are put through `check` itself, so what is suggested and what is accepted cannot differ. An embed
is commented out unless it works as things stand.
"""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

from more_itertools import map_reduce
from psycopg.conninfo import conninfo_to_dict

from cdc import FatalError, Finding
from cdc.suggestion import SuggestedView, Suggestion, UniqueNames, YamlEntry, as_entries, plain_name
from cdc.topic_names import topic_name
from cdc_postgres.catalog.eligibility import CatalogScan
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.connection import PgConnection, connected
from cdc_postgres.identifiers import display
from cdc_postgres.scope import Scope
from cdc_postgres.settings import PostgresSettings
from cdc_postgres.suggest.documents import DocumentSuggester, ScopeWith, as_notes, try_out
from cdc_postgres.suggest.ranking import importance, most_searched
from cdc_postgres.suggest.tables import CandidateTable, TopicChooser, find_candidates

SHOWN = 10  # of a list on the terminal. The file has all.
MANY_TABLES = 20  # past this, only what --table asks for and the most searched get a view

_SLOT_EXISTS = "SELECT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = %s)"
# libpq has several keys that hold a secret, and gains more.
_NO_SECRETS = {"host", "hostaddr", "port", "dbname", "user", "service", "sslmode", "sslrootcert", "connect_timeout"}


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
                each.listed = each.selected or each.relation.oid in best
            roots = sorted(
                (each for each in roots if each.relation.oid in best or self._is_named(each)), key=self._rank
            )
        if not with_documents:
            return []
        documents, suggester = [], DocumentSuggester(self._connection, candidates, roots, scores)
        for root, embeds in suggester.suggest(self._scope_with):
            documents.append((root, document := self._document(root, embeds, names[root.relation.oid])))
            if large and not (document.off or root.selected):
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
    candidates: Sequence[CandidateTable], scope_with: ScopeWith, connection: PgConnection
) -> tuple[list[Finding], bool]:
    """Leaves out what `check` refuses. If that is all, those stay that a DBA has only to grant and publish."""
    possible = [each for each in candidates if each.table]
    refused = try_out(scope_with, possible, [], {}) if possible else {}
    awaits_rights = all(each.relation.oid in refused for each in possible if not each.embed_only)
    for each in possible:
        if (findings := refused.get(each.relation.oid)) and not (awaits_rights and each.lacks_only_rights):
            each.problem, *each.notes = [*as_notes(findings), *each.notes]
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
    unlisted = sum(not each.listed and not each.embed_only for each in captured)
    related = [each.relation.label for each in captured if each.embed_only and each.embedded]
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
