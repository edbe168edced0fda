"""Walks a query, through its views and CTEs, and finds each use of a table, what it reads, and what restricts it.

Only an equality under top-level ANDs restricts. A SELECT's own conditions restrict its own tables, and an outer join's
only its nullable side. A condition from outside passes a LIMIT never, and a window or DISTINCT ON only by a column that
partitions it. Whatever is not known here restricts nothing, or raises `NotUnderstood`.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import count

from more_itertools import split_before
from sqlglot import exp

from cdc_postgres.tracer import lineage, syntax
from cdc_postgres.tracer.lineage import UNKNOWN
from cdc_postgres.tracer.paths import Lineage, QueryGraph, RelationFacts, Restriction
from cdc_postgres.tracer.scopes import ANY_COLUMNS, Columns, FromItems, NameScope, NotUnderstood, by_position, renamed
from cdc_postgres.tracer.syntax import QUERIES, alias_of, bare, is_call, name_of, require_only
from cdc_postgres.tracer.tokens import fold

# A CTE or a view counts each time that it is named.
MAX_USES = 500
MAX_SELECTS = 2000

_MODIFIERS = ("with_", "order", "limit", "offset")
_CLAUSES = ("expressions", "distinct", "from_", "joins", "where", "group", "having", "windows", *_MODIFIERS)
_TEXTS = ("text", "character varying")
_INTEGERS = ("smallint", "integer", "bigint")


class QueryResolver:
    """Builds the graph of one query. `relations` are those that Postgres found in it."""

    keeps_rows = False  # a condition from outside removes no row, and so passes a LIMIT or a window too

    def __init__(self, relations: Iterable[RelationFacts], search_path: Sequence[str]) -> None:
        self.graph = QueryGraph()
        self._relations = {(each.schema, each.name): each for each in relations}
        self._search_path = search_path
        self._selects = count()
        self._loose_words: set[str] = set()

    def resolve(self, text: str) -> Columns:
        """The columns of the result. Raises `NotUnderstood`."""
        try:
            columns = self._read_all(self._statement(text))
        except RecursionError:
            raise NotUnderstood("too deep a nesting") from None
        for use, table in enumerate(self.graph.tables):
            self.graph.reads |= {(use, each.name) for each in table.columns if each.name in self._loose_words}
        return columns

    def _statement(self, text: str) -> Columns:
        tree, words = syntax.parse(text)
        self._loose_words |= words
        return self._query(tree, NameScope())

    # A query's columns count as read only once something uses them, so `*` in a view reads no more than is selected.

    def _query(self, node: exp.Expr, outer: NameScope, filtered: Collection[int] = ()) -> Columns:
        """`filtered` are outer uses whose rows count only if this query returns any."""
        outer = self._with(node.args.get("with_"), outer)
        if isinstance(node, exp.Select):
            columns = self._select(node, outer, filtered)
        else:
            columns = self._compound(node, outer)
            if node.args.get("order"):
                self._read_all(columns)
                self._value(node.args["order"], NameScope(outer, FromItems([*columns, *ANY_COLUMNS])))
        limits = [node.args[name] for name in ("limit", "offset") if node.args.get(name)]
        for limit in limits:
            self._value(limit, outer)
        return (
            [(name, lineage.within(value, ())) for name, value in columns]
            if limits and not self.keeps_rows
            else columns
        )

    def _compound(self, node: exp.Expr, outer: NameScope) -> Columns:
        if isinstance(node, exp.Subquery):
            require_only(node, "this", "alias", "joins", *_MODIFIERS)
            return self._query(node.this, outer)
        if isinstance(node, exp.Values):
            require_only(node, "expressions", "alias", "joins", *_MODIFIERS)
            for row in node.expressions:
                self._value(row, outer)
            return [(f"column{number}", UNKNOWN) for number in range(1, len(node.expressions[0].expressions) + 1)]
        if not isinstance(node, exp.SetOperation):
            raise NotUnderstood("a kind of query that it does not know")
        require_only(node, "this", "expression", "distinct", *_MODIFIERS)
        last = node.expression
        if isinstance(last, exp.Select) and any(map(last.args.get, _MODIFIERS)):  # they would be the whole union's
            raise NotUnderstood("syntax that it cannot parse")
        left, right = self._query(node.this, outer), self._query(last, outer)
        if len(by_position(left)) != len(by_position(right)):
            raise NotUnderstood("a union whose columns it cannot count")
        columns = [(name, lineage.of_either([one, other])) for (name, one), (_, other) in zip(left, right, strict=True)]
        if isinstance(node, exp.Union) and not node.args.get("distinct"):
            return columns
        return [(name, lineage.after_grouping(value)) for name, value in self._read_all(columns)]

    def _with(self, clause: exp.Expr | None, outer: NameScope) -> NameScope:
        if clause is None:
            return outer
        require_only(clause, "expressions", "recursive", "search")
        ctes: dict[str, Callable[[], Columns]] = {}
        whole = NameScope(outer, ctes=ctes)
        for cte in clause.expressions:
            require_only(cte, "this", "alias", "materialized")
            seen = whole if clause.args.get("recursive") else NameScope(outer, ctes=dict(ctes))
            ctes[name_of(cte.args["alias"].this)] = self._cte(cte, seen)
        return whole

    def _cte(self, node: exp.Expr, scope: NameScope) -> Callable[[], Columns]:
        """Each reference to a CTE makes uses of its own."""
        names, entries = alias_of(node)[1], 0

        def expand() -> Columns:
            nonlocal entries
            if (entries := entries + 1) > 1:  # it refers to itself
                return [*((name, UNKNOWN) for name in names), *ANY_COLUMNS]
            columns = renamed(self._query(node.this, scope), names)
            is_recursive, entries = entries > 1, 0
            if not is_recursive:
                return columns
            added = ANY_COLUMNS if node.parent and node.parent.args.get("search") else ()  # by SEARCH or CYCLE
            return [*((name, UNKNOWN) for name, _ in self._read_all(columns)), *added]

        return expand

    def _select(self, node: exp.Select, outer: NameScope, filtered: Collection[int]) -> Columns:
        require_only(node, *_CLAUSES)
        if (select := next(self._selects)) > MAX_SELECTS:
            raise NotUnderstood(f"over {MAX_SELECTS} SELECTs")
        items = self._from(node, outer, select)
        scope = NameScope(outer, items)
        where, group, distinct = (node.args.get(name) for name in ("where", "group", "distinct"))
        # An aggregate would return a row from none, and any call could be one.
        is_plain = not any(map(node.args.get, ("group", "having", "order"))) and all(
            isinstance(bare(each), exp.Column | exp.Star | exp.Literal | exp.Null) for each in node.expressions
        )
        self._condition(where and where.this, scope, {*items.uses, *(filtered if is_plain else ())}, select)
        outputs = [(each, column) for each in node.expressions for column in self._output(each, scope)]
        columns = [column for _, column in outputs]
        constants = [value for each, (_, value) in outputs if syntax.constant(each)]

        order = [each.this for each in node.args["order"].expressions] if node.args.get("order") else []
        for each in (*order, *(group.iter_expressions() if group else ())):
            self._sort_key(each, columns, scope)
        for each in filter(None, (node.args.get("having"), *(node.args.get("windows") or ()))):
            self._value(each, scope)
        partitions = [self._partition(each, node, scope) for each in _windows([*node.expressions, *order, distinct])]
        if distinct and distinct.args.get("on"):
            keys = distinct.args["on"]
            listed = keys.expressions if isinstance(keys, exp.Tuple) else [keys]
            partitions.append([self._sort_key(each, columns, scope) for each in listed])
        elif distinct:
            self._read_all(columns)
        has_totals = group and group.find(exp.Rollup, exp.Cube, exp.GroupingSets)

        def outward(value: Lineage) -> Lineage:
            is_free = self.keeps_rows or value in constants
            passes = not has_totals and (is_free or all(value in each for each in partitions))
            value = lineage.within(value, items.uses if passes else ())
            return lineage.after_grouping(value) if group or distinct or partitions else value

        return [(name, outward(value)) for name, value in columns]

    def _output(self, node: exp.Expr, scope: NameScope) -> Columns:
        inner = bare(node)
        if isinstance(inner, exp.Star):
            require_only(inner)
            return scope.items.columns
        if isinstance(inner, exp.Column) and isinstance(inner.this, exp.Star):
            return self._table_named(inner, scope)
        if isinstance(inner, exp.Column):
            return [(syntax.output_name(node), self._column(inner, scope))]
        if (sql := syntax.constant(inner)) is not None:
            return [(syntax.output_name(node), lineage.of_constant(sql, scope.items.uses))]
        is_expansion = isinstance(inner, exp.Dot) and isinstance(inner.expression, exp.Star)
        return [(None if is_expansion else syntax.output_name(node), self._value(inner, scope))]

    def _sort_key(self, node: exp.Expr, columns: Columns, scope: NameScope) -> Lineage:
        """An item of ORDER BY, GROUP BY or DISTINCT ON, which may give an output column's number or name."""
        node = bare(node)
        if isinstance(node, exp.Tuple | exp.Rollup | exp.Cube | exp.GroupingSets):
            for each in node.iter_expressions():
                self._sort_key(each, columns, scope)
            return UNKNOWN
        if isinstance(node, exp.Literal) and node.is_int:
            return self._read(by_position(columns[: int(node.name)])[-1])
        if not (isinstance(node, exp.Column) and isinstance(node.this, exp.Identifier)) or node.args.get("table"):
            return self._value(node, scope)
        # GROUP BY prefers a table's column, and the others an output column. Both count as read.
        meanings = [each.column(None, name_of(node.this)) for each in (NameScope(None, FromItems(columns)), scope)]
        if not (found := [self._read(each) for each in meanings if each]):
            raise NotUnderstood(f"the name {node.name}")
        return found[0]

    def _partition(self, window: exp.Expr, select: exp.Select, scope: NameScope) -> list[Lineage]:
        named = {name_of(each.this): each for each in select.args.get("windows") or ()}
        base = named.get(name_of(window.args["alias"])) if window.args.get("alias") else window
        keys = map(bare, (base and base.args.get("partition_by")) or ())
        return [self._value(each, scope) for each in keys if isinstance(each, exp.Column)]

    def _from(self, node: exp.Select, outer: NameScope, select: int) -> FromItems:
        found = FromItems()
        if not (clause := node.args.get("from_")):
            return found
        # A comma binds less tightly than JOIN.
        for first, *joins in split_before([clause, *(node.args.get("joins") or ())], _is_comma):
            item = self._item(first.this, outer, found, select)
            found = found.beside(self._joined(item, joins, outer, found, select))
        return found

    def _item(self, node: exp.Expr, outer: NameScope, before: FromItems, select: int) -> FromItems:
        """`before` are the items to its left, which LATERAL and functions can see."""
        first_use, (alias, names) = len(self.graph.tables), alias_of(node)
        if isinstance(node, exp.Subquery) and not syntax.is_query(node.this):
            require_only(node, "this", "alias", "joins")
            item = self._item(node.this, outer, before, select)
            if alias:
                item = FromItems(columns := renamed(item.columns, names), {alias: columns}, item.uses)
        else:
            name, columns = self._source(node, outer, NameScope(outer, before), alias, names)
            uses = frozenset(range(first_use, len(self.graph.tables)))
            item = FromItems(columns, {name: columns} if name else {}, uses)
        return self._joined(item, node.args.get("joins") or (), outer, before, select)

    def _source(
        self, node: exp.Expr, outer: NameScope, lateral: NameScope, alias: str | None, names: Sequence[str]
    ) -> tuple[str | None, Columns]:
        if isinstance(node, QUERIES):
            return alias, renamed(self._query(node, outer), names)
        if isinstance(node, exp.Lateral):
            require_only(node, "this", "alias", "joins", "ordinality")
            if not isinstance(node.this, QUERIES):
                return self._function(node.this, lateral, alias, names)
            return self._source(node.this, lateral, lateral, *((alias, names) if alias else alias_of(node.this)))
        if isinstance(node, exp.Unnest):
            return self._function(node, lateral, alias, names)
        require_only(node, "this", "db", "catalog", "alias", "joins", "only", "ordinality")
        if not isinstance(node, exp.Table):
            raise NotUnderstood("an item of FROM that it does not know")
        if isinstance(node.this, (*QUERIES, exp.Lateral, exp.Unnest)):  # as the first item of a join in parentheses
            return self._source(node.this, outer, lateral, *((alias, names) if alias else alias_of(node.this)))
        if not isinstance(node.this, exp.Identifier):
            return self._function(node.this, lateral, alias, names)
        name, schema = name_of(node.this), name_of(node.args["db"]) if node.args.get("db") else None
        cte = None if schema else outer.cte(name)
        return alias or name, renamed(cte() if cte else self._relation(schema, name), names)

    def _relation(self, schema: str | None, name: str) -> Columns:
        found = (self._relations.get((each, name)) for each in ([schema] if schema else self._search_path))
        if (relation := next(filter(None, found), None)) is None:
            raise NotUnderstood(f"the name {name}")
        names = [each.name for each in relation.columns]
        if relation.definition is not None:
            return renamed(self._statement(relation.definition), names)
        if (use := len(self.graph.tables)) >= MAX_USES:
            raise NotUnderstood(f"over {MAX_USES} uses of tables")
        self.graph.tables.append(relation)
        return [(each, lineage.of_column(use, relation, each)) for each in names]

    def _function(
        self, node: exp.Expr, scope: NameScope, alias: str | None, names: Sequence[str]
    ) -> tuple[str | None, Columns]:
        first = UNKNOWN
        if isinstance(node, exp.Unnest):
            arrays = [self._value(each, scope) for each in node.expressions]
            first = lineage.within(lineage.of_elements(arrays[0]), ())
            alias, names = (alias, names) if alias else alias_of(node)
            if isinstance(ordinal := node.args.get("offset"), exp.Identifier) and names:  # sqlglot moves it there
                names = [*names, name_of(ordinal)]
            if not names and first.origins and len(arrays) == 1:
                names = [alias or "unnest"]
        else:
            self._value(node, scope)
        columns = [(name, UNKNOWN if number else first) for number, name in enumerate(names)]
        if not (alias := alias or (fold(node.name) if isinstance(node, exp.Anonymous) else None)):
            alias = "unnest" if isinstance(node, exp.Unnest) else None
        return alias, [*columns, *ANY_COLUMNS]

    def _joined(
        self, left: FromItems, joins: Sequence[exp.Expr], outer: NameScope, before: FromItems, select: int
    ) -> FromItems:
        for join in joins:
            require_only(join, "this", "on", "using", "side", "kind", "method")
            side, kind, method = (join.text(name).upper() for name in ("side", "kind", "method"))
            if _is_comma(join) or kind not in ("", "INNER", "OUTER", "CROSS") or method not in ("", "NATURAL"):
                raise NotUnderstood("a kind of join that it does not know")
            right = self._item(join.this, outer, before.beside(left), select)
            both = left.beside(right)
            uses = {"": both.uses, "LEFT": right.uses, "RIGHT": left.uses, "FULL": frozenset[int]()}[side]
            self._condition(join.args.get("on"), NameScope(outer, both), uses, select)
            shared = _common_names(left, right) if method else list(map(_using_name, join.args.get("using") or ()))
            merged = []
            for name in shared:
                one, other = (self._lookup(NameScope(None, each), None, name) for each in (left, right))
                self._equal(self._read(one), self._read(other), uses, select)
                either = lineage.after_grouping(lineage.of_either([one, other]))
                merged.append((name, {"RIGHT": other, "FULL": either}.get(side, one)))
            left = replace(both, columns=[*merged, *(each for each in both.columns if each[0] not in shared)])
        return left

    def _condition(self, node: exp.Expr | None, scope: NameScope, uses: Collection[int], select: int) -> None:
        """`uses` are those that it may restrict."""
        for each in syntax.conjuncts(node):
            if isinstance(each, exp.Exists):
                self._query(each.this, scope, uses)
            elif isinstance(each, exp.In) and each.args.get("query"):
                self._member(each.this, each.args["query"], scope, uses, select)
            elif isinstance(each, exp.EQ) and isinstance(each.expression, exp.Any):
                self._member(each.this, each.expression.this, scope, uses, select)
            elif isinstance(each, exp.ArrayContainsAll) and (only := _only_element(each.expression)):
                elements = lineage.of_elements(self._value(each.this, scope))
                self._equal(self._value(only, scope), elements, uses, select)
            elif isinstance(each, exp.EQ):
                ones, others = self._row(each.this, scope), self._row(each.expression, scope)
                for one, other in zip(ones, others, strict=True) if len(ones) == len(others) else ():
                    self._equal(one, other, uses, select)
            else:
                self._value(each, scope)

    def _member(self, node: exp.Expr, among: exp.Expr, scope: NameScope, uses: Collection[int], select: int) -> None:
        """A condition that a value is among the rows of a query, or the elements of an array."""
        ones, first_use = self._row(node, scope), len(self.graph.tables)
        if isinstance(among, QUERIES):
            others = by_position(self._read_all(self._query(among, scope)))
        else:
            others = [lineage.of_elements(self._value(among, scope))]
        for one, other in zip(ones, others, strict=True) if len(ones) == len(others) else ():
            self._equal(one, other, {*uses, *range(first_use, len(self.graph.tables))}, select)

    def _equal(self, one: Lineage, other: Lineage, uses: Collection[int], select: int) -> None:
        for sinks, origins in ((one.sinks, other.origins), (other.sinks, one.origins)):
            for sink in (each for each in sinks if each.use in uses and each.term.columns):
                if origins and not (sink.term.elements and any(each.term.elements for each in origins)):
                    self.graph.restrictions.append(Restriction(sink, origins, select))

    def _row(self, node: exp.Expr, scope: NameScope) -> list[Lineage]:
        parts = inner.expressions if isinstance(inner := bare(node), exp.Tuple) else [inner]
        values = [self._value(each, scope) for each in parts]
        return [UNKNOWN for _ in values] if any(each.is_star for each in parts) else values

    def _value(self, node: exp.Expr, scope: NameScope) -> Lineage:
        """The lineage of an expression, all of whose columns now count as read."""
        node = bare(node)
        if isinstance(node, exp.Column) and isinstance(node.this, exp.Star):
            self._read_all(self._table_named(node, scope))
        elif isinstance(node, exp.Column):
            return self._read(self._column(node, scope))
        elif isinstance(node, exp.Exists):
            self._query(node.this, scope)
        elif isinstance(node, QUERIES):
            columns = self._read_all(self._query(node, scope))
            return lineage.within(columns[0][1], ()) if len(columns) == 1 else UNKNOWN
        elif isinstance(node, exp.Table | exp.Lateral | exp.From | exp.Join | exp.With | exp.Lambda | exp.Command):
            raise NotUnderstood("syntax that it cannot parse")
        else:
            return self._operation(node, scope)
        return UNKNOWN

    def _operation(self, node: exp.Expr, scope: NameScope) -> Lineage:
        if isinstance(node, exp.DPipe):
            operands = [syntax.constant(each) or self._value(each, scope) for each in (node.this, node.expression)]
            if all(isinstance(each, str) or lineage.has_type(each, *_TEXTS, *_INTEGERS, "uuid") for each in operands):
                return lineage.of_operation("({}::text || {}::text)", "text", operands)
        elif isinstance(node, exp.Cast) and not node.to.expressions:
            value = self._value(node.this, scope)
            if node.to.is_type("text", "varchar") and lineage.has_type(value, *_TEXTS):
                return value
            if node.to.is_type("text", "varchar") and lineage.has_type(value, *_INTEGERS, "uuid"):
                return lineage.of_operation("{}::text", "text", [value])
            if node.to.is_type("bigint") and lineage.has_type(value, *_INTEGERS):
                return value
        elif is_call(node, "lower", "min", "max", "unnest"):
            value = self._value(node.expressions[0], scope)
            if is_call(node, "min", "max"):
                return lineage.of_extreme(value)
            if is_call(node, "unnest"):
                return lineage.within(lineage.of_elements(value), ())
            if lineage.has_type(value, *_TEXTS):
                return lineage.of_operation("lower({})", "text", [value])
        else:
            for each in node.iter_expressions():
                self._value(each, scope)
        return UNKNOWN

    def _column(self, node: exp.Column, scope: NameScope) -> Lineage:
        return self._lookup(scope, _qualifier(node), name_of(node.this))

    def _lookup(self, scope: NameScope, alias: str | None, name: str) -> Lineage:
        if (found := scope.column(alias, name)) is None:
            raise NotUnderstood(f"the name {name}")
        return found

    def _table_named(self, star: exp.Column, scope: NameScope) -> Columns:
        if (columns := scope.table(_qualifier(star) or "")) is None:
            raise NotUnderstood(f"the name {star.table}")
        return columns

    def _read(self, value: Lineage) -> Lineage:
        self.graph.reads |= value.reads
        return value

    def _read_all(self, columns: Columns) -> Columns:
        return [(name, self._read(value)) for name, value in columns]


def _qualifier(node: exp.Column) -> str | None:
    if node.args.get("db"):  # it could skip a nearer table of the same name
        raise NotUnderstood("a column with its schema's name")
    return name_of(node.args["table"]) if node.args.get("table") else None


def _is_comma(join: exp.Expr) -> bool:
    return isinstance(join, exp.Join) and not any(map(join.args.get, ("on", "using", "side", "kind", "method")))


def _using_name(node: exp.Expr) -> str:
    return name_of(node.this if isinstance(node, exp.Column) else node)


def _common_names(left: FromItems, right: FromItems) -> list[str]:
    ones, others = ([name or "" for name, _ in each.columns] for each in (left, right))
    if not all(ones + others):
        raise NotUnderstood("a NATURAL JOIN to columns whose names it does not know")
    return [name for name in ones if name in others]


def _only_element(node: exp.Expr) -> exp.Expr | None:
    """The `x` of `ARRAY[x]`."""
    listed = node.expressions if isinstance(node, exp.Array) else []
    return listed[0] if len(listed) == 1 and isinstance(listed[0], exp.Column) else None


def _windows(nodes: Iterable[exp.Expr | None]) -> list[exp.Expr]:
    return [each for node in nodes if node for each in syntax.own_nodes(node) if isinstance(each, exp.Window)]
