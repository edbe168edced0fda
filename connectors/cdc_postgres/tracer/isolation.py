"""Rewrites a query so that a row that fails does not take others with it. The wanted keys' rows stay as they are.

A condition on the key does not reach into a CTE that is used twice, or under a window or a LIMIT, so Postgres computes
every row there. So each CTE is inlined, and each value that only passes on to its own key's row is put under a CASE
that computes it for the wanted keys alone. Whatever is filtered, joined, ordered or windowed by is left as it is.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from sqlglot import exp

from cdc_postgres.identifiers import quote
from cdc_postgres.tracer import syntax
from cdc_postgres.tracer.paths import BoundTerm, Lineage, RelationFacts, Term, implied_roots
from cdc_postgres.tracer.resolver import QueryResolver
from cdc_postgres.tracer.scopes import Columns, NameScope, NotUnderstood, whole_row
from cdc_postgres.tracer.tokens import SqlToken, tokenize, with_neighbours

MAX_CHARACTERS = 1 << 20  # with its views

_Span = tuple[int, int]
_Edit = tuple[int, int, str]  # replaces a span


def with_views_inlined(text: str, definition_of: Callable[[str | None, str], str | None]) -> str:
    """`definition_of` takes a schema and a name. A definition must qualify its names, so that no CTE captures one."""
    try:
        tree, _ = syntax.parse(text)
    except NotUnderstood:
        return text
    ctes = {syntax.alias_of(each)[0] for each in tree.find_all(exp.CTE)}
    edits: list[_Edit] = []
    for table in (each for each in tree.find_all(exp.Table) if isinstance(each.this, exp.Identifier)):
        schema, name = syntax.name_of(table.args["db"]) if table.db else None, syntax.name_of(table.this)
        if (schema or name not in ctes) and (definition := definition_of(schema, name)):
            inlined = f"(\n{with_views_inlined(definition, definition_of)}\n) {'' if table.alias else quote(name)}"
            edits.append((table.parts[0].meta["start"], table.this.meta["end"] + 1, inlined))
            if sum(len(each[2]) for each in edits) > MAX_CHARACTERS:
                return text
    return _edited(text, edits)


def with_ctes_inlined(text: str) -> str:
    """Postgres still materializes one that is recursive, or that calls a volatile function."""
    tokens, edits = tokenize(text), []
    for index, (before, token, after) in enumerate(with_neighbours(tokens)):
        if before.is_word("as") and token.is_word("materialized") and after.is_sign("("):
            edits.append((token.start, token.start, " NOT "))
        elif before.is_word("as") and token.is_sign("(") and _starts_query(tokens[index:]):
            edits.append((token.start, token.start, " NOT MATERIALIZED "))
    return _edited(text, edits)


def with_guards(
    text: str,
    tables: Sequence[RelationFacts],
    search_path: Sequence[str],
    key: Sequence[int],
    filtered: Collection[int],
    is_wanted: Callable[[Sequence[str]], str],
) -> str:
    """`key` and `filtered` are places among the query's columns. `is_wanted` makes a condition of a key's expressions.

    Postgres refuses the result if a set-returning function comes under a CASE, where it would change the rows.
    """
    resolver = _ItemResolver(text, map(_with_one_integer, tables), search_path)
    try:
        columns = resolver.columns()
    except NotUnderstood:
        return text
    if any(name is None for name, _ in columns):
        return text
    read = resolver.graph.reads.union(*(columns[place][1].reads for place in (*key, *filtered)))
    roots = implied_roots(resolver.graph, [columns[place][1] for place in key])
    edits: list[_Edit] = []
    for (start, end), uses in resolver.items.items():
        if any((use, str(start)) in read for use in uses):
            continue
        keys = {tuple(term.sql.format(*term.columns) for term in roots.get(use, ())) for use in uses}
        wanted = " OR ".join(map(is_wanted, sorted(keys))) if all(keys) else "true"
        # A CASE is named after its ELSE.
        edits += [(start, start, f" CASE WHEN ({wanted}) IS NOT TRUE THEN NULL ELSE "), (end, end, " END ")]
    return _edited(text, edits)


class _ItemResolver(QueryResolver):
    """Takes each SELECT's result for a table, to find those whose own columns give the key.

    An item counts as read only once something other than the query's result needs its value.
    """

    keeps_rows = True

    def __init__(self, text: str, relations: Iterable[RelationFacts], search_path: Sequence[str]) -> None:
        super().__init__(relations, search_path)
        self.items: dict[_Span, list[int]] = defaultdict(list)  # with the uses of its SELECT. A CTE may have several.
        self._text = text
        self._open: list[tuple[int, list[str]]] = []  # each SELECT's use, and the SQL of its columns so far

    def columns(self) -> Columns:
        try:
            return self._statement(self._text)
        except RecursionError:
            raise NotUnderstood("too deep a nesting") from None

    def _select(self, node: exp.Select, outer: NameScope, filtered: Collection[int]) -> Columns:
        use, texts = len(self.graph.tables), list[str]()
        self._open.append((use, texts))
        self.graph.tables.append(RelationFacts(0, "", "", ()))
        columns = super()._select(node, outer, filtered)
        self._open.pop()

        def with_own_sink(value: Lineage, sql: str) -> Lineage:
            type_name = next((each.type_name for each in (*value.origins, *value.sinks)), "")
            return replace(value, sinks=(*value.sinks, BoundTerm(use, Term((sql,)), type_name))) if sql else value

        return [(name, with_own_sink(value, sql)) for (name, value), sql in zip(columns, texts, strict=True)]

    def _output(self, node: exp.Expr, scope: NameScope) -> Columns:
        (use, texts), inner = self._open[-1], syntax.bare(node)
        is_star = isinstance(inner, exp.Star | exp.Column) and inner.is_star
        if is_star or (isinstance(inner, exp.Dot) and inner.is_star) or "span" not in node.meta:
            columns = super()._output(node, scope)
            table = f"{quote(syntax.name_of(inner.args['table']))}." if inner.args.get("table") else ""
            texts += [f"{table}{quote(name)}" if name and is_star else "" for name, _ in columns]
            return columns
        start, end = self._span_of(node)
        texts.append(f"({self._text[start:end]})")
        name, value = self._unread(node, scope)
        if node.find(exp.Column):  # a constant must keep its unknown type
            self.items[start, end].append(use)
            value = replace(value, reads=value.reads | {(use, str(start))})
        if name in self._loose_words:
            self._read(value)
        return [(name, value)]

    def _unread(self, node: exp.Expr, scope: NameScope) -> tuple[str | None, Lineage]:
        """An item's name and lineage. A window takes other keys' values, so its inputs are read at once."""
        inner = syntax.bare(node)
        if isinstance(inner, syntax.QUERIES):
            return syntax.output_name(node), whole_row(self._query(inner, scope))
        if inner.find(exp.Window, *syntax.QUERIES):
            return super()._output(node, scope)[0]
        before, self.graph.reads = self.graph.reads, set()
        [(name, value)] = super()._output(node, scope)
        inputs, self.graph.reads = self.graph.reads, before
        return name, replace(value, reads=value.reads | inputs)

    def _span_of(self, node: exp.Expr) -> _Span:
        """Where an item's expression stands, without its alias."""
        start, end = node.meta["span"]
        tokens = tokenize(self._text[start:end])
        if isinstance(node, exp.Alias):
            del tokens[-2 if tokens[-2].is_word("as") else -1 :]
        return start, start + tokens[-1].end


def _with_one_integer(table: RelationFacts) -> RelationFacts:
    """A key may be joined to an integer of another size."""
    sizes = dict.fromkeys(("smallint", "integer"), "bigint")
    columns = (replace(each, type_name=sizes.get(each.type_name, each.type_name)) for each in table.columns)
    return replace(table, columns=tuple(columns))


def _starts_query(tokens: Iterable[SqlToken]) -> bool:
    return next(token for token in tokens if not token.is_sign("(")).is_word("select", "with")


def _edited(text: str, edits: Iterable[_Edit]) -> str:
    pieces, done = [], 0
    for start, end, new in sorted(edits, key=lambda each: each[:2]):
        pieces += [text[done:start], new]
        done = end
    return "".join([*pieces, text[done:]])
