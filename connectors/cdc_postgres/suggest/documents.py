"""Chooses the embeds of the documents that `cdc init` suggests, by following foreign keys, and has `check` try them."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache

from psycopg import errors

from cdc import FatalError, Finding
from cdc.suggestion import UniqueNames, YamlEntry, as_entries
from cdc_postgres.catalog.documents.planner import ForeignKeys, JoinPath, JoinStep, two_hops
from cdc_postgres.catalog.tables import PgRelation
from cdc_postgres.check.documents import missing_indexes
from cdc_postgres.check.source import check
from cdc_postgres.connection import PgConnection
from cdc_postgres.identifiers import quote
from cdc_postgres.scope import Scope
from cdc_postgres.suggest.ranking import is_log, name_similarity
from cdc_postgres.suggest.tables import CandidateTable

MAX_EMBEDS = 12  # of a document
MAX_INNER_EMBEDS = 3
MAX_ARRAY = 100  # a document is one Kafka record, so a long array would become a dead letter
MAX_COUNTED = 20_000

# Rows that share all the columns are no more than those that share any one.
_ESTIMATE = """
    SELECT min(reltuples * coalesce(most_common_freqs[1],
                                    1 / nullif(greatest(n_distinct, -n_distinct * reltuples), 0)))
      FROM pg_stats, pg_class c
     WHERE c.oid = %s AND reltuples > 0 AND (schemaname, tablename) = (%s, %s) AND attname = ANY(%s)
       AND inherited = relhassubclass
"""

ScopeWith = Callable[[Mapping[str, object]], Scope]  # the pipeline's, with these settings
_Findings = Mapping[int | JoinPath | None, list[Finding]]  # by a table's oid or an embed's path. None is the server.


class DocumentSuggester:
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

    def suggest(self, scope_with: ScopeWith) -> list[tuple[CandidateTable, list[YamlEntry]]]:
        """Each root table with its embeds, any of which may be commented out."""
        outer = [path for paths in self._roots.values() for path in paths[:MAX_EMBEDS]]
        if not outer:
            return []
        tried = list(dict.fromkeys([*outer, *(inner for path in outer for inner in self._onward(path))]))
        self.embedded = {step.end for path in tried for step in path}
        findings = try_out(scope_with, self._captured, tried, self._known)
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
        if unfixable := [each for each in found if each.level == "error" and not each.sql]:
            return YamlEntry(notes=[f"No `{name}`: {unfixable[0].problem}"], off=True)
        settings = self._settings(path)
        inner = [each for each in self._onward(path) if not findings.get(each)]
        if named := self._paths.named(path[-1].end, inner):
            embeds = [YamlEntry(key, entries=self._settings(each)) for key, each in named]
            settings.append(YamlEntry("embed", entries=embeds))
        # `check` looks for indexes only once the rest is fixed, and the notes should hold all that is needed.
        notes = as_notes([*found, *self._missing_indexes(path)] if found else []) + self._length_notes(path)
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
        return self._scores[path[-1].end] / len(path) + 3 * belongs + name_similarity(parent, child)

    def onward(self, path: JoinPath) -> list[JoinPath]:
        """What an embedded child refers to besides its parent, as an order's line does to its product."""
        if path[-1].forward:
            return []
        return [each for each in self.of(path[-1].end) if each[0].forward and not each[0].reverses(path[-1])]

    def named(self, oid: int, paths: Sequence[JoinPath]) -> list[tuple[str, JoinPath]]:
        names = UniqueNames(each.name for each in self._relations[oid].attributes)
        ends = Counter((path[0].forward, path[-1].end) for path in paths)
        return [(names.take(*self._names_for(each, ends[each[0].forward, each[-1].end] > 1)), each) for each in paths]

    def _names_for(self, path: JoinPath, is_ambiguous: bool) -> list[str]:
        first, last = path[0], path[-1]
        target = self._relations[last.end].name
        if first.forward:
            plain = "" if is_ambiguous or first.start == last.end else target
            return [_role(first.outer), plain, f"{first.outer[-1]}_row"]
        if len(path) > 1:
            exact = f"{self._relations[first.end].name}_{_role(last.outer) or target}"
        else:
            exact = f"{target}_by_{_role(first.inner) or first.inner[-1]}"
        return [exact] if is_ambiguous or first.start == last.end else [target, exact]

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


def try_out(
    scope_with: ScopeWith,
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


def as_notes(findings: Iterable[Finding]) -> list[str]:
    """Each problem, and then its SQL, or else its remedy."""
    notes = []
    for finding in findings:
        notes += [finding.problem, *re.split(r"(?<=[;.])\n", finding.sql or finding.remedy)]
    return [note for note in dict.fromkeys(notes) if note]
