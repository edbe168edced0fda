"""Plans the SQL of a document: its query, its view or its fields, and the tables that those read."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from cdc import Finding
from cdc.errors import KeyPath
from cdc_postgres.catalog.documents.analysis import SqlAnalyser, SqlLocked, SqlSource, materialized_view_finding
from cdc_postgres.catalog.eligibility import CatalogScan, InvalidSettings, TableNeeds
from cdc_postgres.catalog.tables import AnalysedSql, DocumentPart, PgRelation, SourceTable, unknown_column
from cdc_postgres.identifiers import quote
from cdc_postgres.scope import TableRules
from cdc_postgres.tracer.paths import QueryUse

Admit = Callable[[PgRelation, TableNeeds, KeyPath], SourceTable]


class SqlPlanner:
    """Plans one document's SQL. Each method raises `InvalidSettings` or `SqlLocked`."""

    def __init__(self, scan: CatalogScan, name: str, admit: Admit) -> None:
        self._scan = scan
        self._name = name
        self._admit = admit
        self._settings = scan.scope.settings.documents[name]
        self._at: KeyPath = ("documents", name)
        self._analyser = SqlAnalyser(scan)

    def of_query(self) -> SourceTable:
        settings = self._settings
        at = (*self._at, "sql_file" if settings.sql_file else "sql")
        source = SqlSource(settings.sql or "", at, settings.key, None, settings.depends_on, settings.sql_file)
        return self._result(self._analyse(source), "", self._name, (), at)

    def of_view(self, view: PgRelation) -> SourceTable:
        settings, at = self._settings, (*self._at, "table")
        if view.kind == "m":
            raise InvalidSettings(materialized_view_finding(view, at))
        if not settings.key:
            remedy = "Name the columns that identify a row, as in `key: [id]`."
            raise InvalidSettings(Finding(f"{view.label} is a view, which has no key.", remedy, at))
        if settings.embed:
            remedy = "Build the related rows in one of `fields`, with jsonb_agg."
            raise InvalidSettings(Finding(f"{view.label} is a view, and embeds follow tables.", remedy, at))
        filtered = [each.column for each in settings.where]
        for key, names in (("key", settings.key), ("columns", settings.columns), ("where", filtered)):
            for name in names:
                if all(each.name != name for each in view.attributes):
                    raise InvalidSettings(unknown_column(name, view).finding(view.label, (*self._at, key)))
        listed = dict.fromkeys([*settings.key, *settings.columns]) if settings.columns else {}
        selected = list(map(quote, dict.fromkeys([*listed, *filtered]))) if listed else ["*"]
        for name, text in settings.fields.items():  # each alone first, so that a mistake is found at its line
            field = self._analyser.analyse(self._field(name, text, (view.schema, view.name), self._at))
            selected.append(f"(\n{field.text}\n) AS {quote(name)}")
        text = f"SELECT {', '.join(selected)} FROM {view.sql_name}"
        query = self._analyse(SqlSource(text, at, settings.key, None, settings.depends_on))
        return self._result(query, view.schema, view.name, (*listed, *settings.fields) if listed else (), at)

    def of_fields(
        self, fields: Mapping[str, str], table: SourceTable, at: KeyPath
    ) -> tuple[tuple[AnalysedSql, ...], tuple[SourceTable, ...]]:
        """The fields of a part whose table this is, and the tables that their subqueries read."""
        sources = [self._field(name, text, (table.schema, table.name), at) for name, text in fields.items()]
        analysed = tuple(map(self._analyse, sources))
        tables = self._tables([(use, s.at) for s, each in zip(sources, analysed, strict=True) for use in each.uses[1:]])
        for source, field in zip(sources, analysed, strict=True):
            _require_shown(field, [table, *tables], source.at)
        return analysed, tables

    def _field(self, name: str, text: str, table: tuple[str, str], at: KeyPath) -> SqlSource:
        return SqlSource(text, (*at, "fields", name), table=table, depends_on=self._settings.depends_on)

    def _analyse(self, source: SqlSource) -> AnalysedSql:
        """Adds the tables of `depends_on`. Any column of any of their rows can change any document."""
        analysed, scan, added = self._analyser.analyse(source), self._scan, []
        for number, name in enumerate(source.depends_on or ()):
            scan.load([scan.oids[name]] if name in scan.oids else [])
            if (relation := scan.named(name)) is None:
                raise InvalidSettings(scan.no_table(name, (*self._at, "depends_on", number)))
            added.append(QueryUse(relation.oid, tuple(each.name for each in relation.attributes)))
        return replace(analysed, uses=(*analysed.uses, *added))

    def _result(self, query: AnalysedSql, schema: str, name: str, listed: Sequence[str], at: KeyPath) -> SourceTable:
        tables = self._tables([(use, at) for use in query.uses])
        _require_shown(query, tables, at)
        names = tuple(listed) or tuple(each.name for each in query.columns)
        part = DocumentPart(self._name, names, self._settings.where, (), query=query, sql_tables=tables)
        rules = TableRules(self._scan.scope.documents[self._name])
        key = self._settings.key
        return SourceTable(0, schema, name, rules, query.columns, names, key, {}, None, False, 0, "", document=part)

    def _tables(self, uses: Sequence[tuple[QueryUse, KeyPath]]) -> tuple[SourceTable, ...]:
        self._scan.load(use.oid for use, _ in uses)
        places = {use.oid: at for use, at in reversed(uses)}
        return tuple(
            self._table(oid, (use for use, _ in uses if use.oid == oid), places[oid]) for oid in sorted(places)
        )

    def _table(self, oid: int, uses: Iterable[QueryUse], at: KeyPath) -> SourceTable:
        if (relation := self._scan.relations.get(oid)) is None:
            raise SqlLocked  # it was dropped a moment ago
        leads = tuple(dict.fromkeys(column for use in uses for column in use.leads))
        keyed = any(index.identity or (index.primary and index.immediate) for index in relation.unique)
        if not (leads or keyed):  # it needs some replica identity, or the application's updates would fail
            leads = tuple(each.name for each in relation.attributes if not each.generated)
        table = self._admit(relation, TableNeeds(leads, old_values=True, keyed=keyed), at)
        if table.rules.only and relation.leaves and not relation.partitioned:
            problem = f"`tables` leaves out the child tables of {relation.label}, and this SQL may read them."
            raise InvalidSettings(Finding(problem, "Remove `only` from its entry.", at))
        return table


def require_nothing_inherited_is_hidden(scan: CatalogScan, planned: SourceTable) -> None:
    """A child's rows are its parent's too, so a document must not uncover a column by naming the child."""
    assert planned.document
    for parent in (each for each in scan.relations.values() if each.leaves and not each.partitioned):
        rules = scan.scope.rules(parent.schema, parent.name)
        if rules is None or rules.only:
            continue
        earlier, children = scan.exclusions.previous(parent), {leaf.oid for leaf in parent.leaves}
        hidden = {each.name for each in parent.attributes if not rules.shows(each.name)}
        hidden |= {each.name for each in earlier.hidden if each.name not in rules.columns} if earlier else set()
        for child in (each for each in planned.members if each.oid in children):
            if uncovered := hidden & child.shown & planned.used_columns[child.oid]:
                column = quote(min(uncovered))
                problem = f"`tables` hides the column {column} of {parent.label}, and {child.label} inherits it."
                remedy = "Leave that column out of the document, or stop hiding it."
                raise InvalidSettings(Finding(problem, remedy, ("documents", planned.document.name)))


def _require_shown(analysed: AnalysedSql, tables: Sequence[SourceTable], at: KeyPath) -> None:
    """Even a filter or a join could spell a hidden value out, so the SQL may not touch one at all."""
    for use in analysed.uses:
        table = next((each for each in tables if each.oid == use.oid), None)
        if table is None or not all(map(table.attribute, use.columns)):
            raise SqlLocked  # a migration came between the scan and the analysis
        if not (hidden := [name for name in use.columns if name not in table.shown]):
            continue
        problem = f"`tables` hides the column {quote(hidden[0])} of {table.label}, and this SQL reads it."
        remedy = "Name only the other columns, with no `*` or whole row, or stop hiding it."
        if analysed.not_understood or not (use.key or use.links or use is analysed.uses[0]):
            problem = problem.replace("reads it", "may read it")
        if analysed.not_understood:
            remedy = (
                f"Headrace cannot tell which columns it reads, since it has {analysed.not_understood}. Reword that."
            )
        raise InvalidSettings(Finding(problem, remedy, at))
