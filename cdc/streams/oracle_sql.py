"""Turns a window's `compute`, which is Flink SQL, into Postgres's SQL.

Only listed kinds of node pass, and the text is written anew from those. So no subquery, statement or other function
can reach the source.
"""

from collections.abc import Iterator

import sqlglot
from sqlglot import exp, tokens
from sqlglot.dialects.dialect import Dialect
from sqlglot.errors import ErrorLevel, SqlglotError
from sqlglot.optimizer.annotate_types import annotate_types

from cdc.connector import Uncomputable
from cdc.schema import Column, Schema

DOUBLE_EPSILON, REAL_EPSILON = 2.0**-52, 2.0**-23

_VARIANCES = (exp.Variance, exp.VariancePop)
_SUMMING = (exp.Sum, exp.Avg, exp.Stddev, exp.StddevPop, exp.StddevSamp, *_VARIANCES)
_KNOWN = {
    *_SUMMING,
    *(exp.Count, exp.Min, exp.Max, exp.Distinct, exp.Filter, exp.Where, exp.Star),
    *(exp.Column, exp.Identifier, exp.Literal, exp.Boolean, exp.Null, exp.Paren),
    *(exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Mod, exp.Neg, exp.Abs, exp.Sign, exp.Round, exp.Floor, exp.Ceil),
    *(exp.Trunc, exp.Pow, exp.Sqrt, exp.Exp, exp.Ln, exp.Log),
    *(exp.EQ, exp.NEQ, exp.GT, exp.GTE, exp.LT, exp.LTE, exp.NullSafeEQ, exp.NullSafeNEQ, exp.Is, exp.In, exp.Between),
    *(exp.And, exp.Or, exp.Not, exp.Case, exp.If, exp.Coalesce, exp.Nullif, exp.Greatest, exp.Least),
    *(exp.Like, exp.Lower, exp.Upper, exp.Length, exp.Trim, exp.Substring, exp.DPipe),
    *(exp.Cast, exp.DataType, exp.DataTypeParam, exp.Extract, exp.Interval, exp.Var),
}
_BY_ORDER = ("FIRST_VALUE", "LAST_VALUE", "LISTAGG", "GROUP_CONCAT", "ARRAY_AGG", "JSON_ARRAYAGG")
_UNITS = ("YEAR", "QUARTER", "MONTH", "DAY", "HOUR", "MINUTE")
_CASTS = ("boolean", "smallint", "int", "bigint", "decimal", "float", "double", "date", "timestamp")
_TYPES = {"float": "double", "integer": "bigint", "decimal": "decimal"}


class _Flink(Dialect):
    TYPED_DIVISION = True

    class Tokenizer(tokens.Tokenizer):
        IDENTIFIERS = ["`"]  # noqa: RUF012


class Aggregate:
    """One entry of `compute`. Making one may raise `Uncomputable`."""

    def __init__(self, name: str, text: str, schema: Schema) -> None:
        known = {each.name: each for each in schema.columns}
        try:
            tree = sqlglot.parse_one(text, dialect=_Flink)
            for node in tree.walk():
                _require_known(name, node, known)
            self.columns = [known[each.name] for each in tree.find_all(exp.Column)]
            self.epsilon = _epsilon(tree, known)
            self.sql = _postgres(tree)
            # What it comes to where a sum of floats is as far off as another order of summing can put it.
            self.extremes = [_postgres(each) for each in _extremes(tree, known)]
        except (SqlglotError, RecursionError):
            raise Uncomputable(f"{name} cannot be translated to Postgres's SQL") from None


def _require_known(name: str, node: exp.Expr, columns: dict[str, Column]) -> None:
    word = (node.name if isinstance(node, exp.Anonymous) else node.sql(_Flink).partition("(")[0]).upper()
    if isinstance(node, exp.Func) and word in _BY_ORDER:
        raise Uncomputable(f"{name} depends on the order of the rows")
    match node:
        case exp.Column():
            known = not node.table and node.name in columns
            # Our sessions lack an extension's operators, so Postgres would compare a citext as text.
            comparison = columns[node.name].comparison if known else None
            if comparison and comparison.lowercasing and not isinstance(node.parent, exp.Count | exp.Distinct):
                known = False
        case exp.Var():
            known = node.name.upper() in _UNITS
        case exp.Interval():  # sqlglot writes its text unescaped
            known = isinstance(node.this, exp.Literal) and node.this.name.removeprefix("-").isdecimal()
        case exp.DataType():
            known = node.is_type(*_CASTS)
        case _:
            known = type(node) in _KNOWN
    if not known:
        raise Uncomputable(f"{node.sql(_Flink, comments=False)} in {name} cannot be translated to Postgres's SQL")


def _postgres(tree: exp.Expr) -> str:
    tree = exp.paren(tree)
    for call in list(tree.find_all(exp.Div, exp.Mod)):
        # In a stream, a division by zero gives NULL. The brackets are for MOD(), which is written as an operator.
        call.set("expression", exp.Nullif(this=call.expression, expression=exp.convert(0)))
        call.replace(brackets := exp.Paren())
        brackets.set("this", call)
    for rounding in tree.find_all(exp.Round, exp.Trunc):
        if rounding.args.get("decimals"):  # which Postgres takes only for a numeric
            rounding.set("this", exp.cast(rounding.this, "decimal"))
    for kind in tree.find_all(exp.DataType):
        if kind.is_type("float"):  # which sqlglot would write as `real`
            kind.set("this", exp.DataType.Type.DOUBLE)
    return tree.sql("postgres", identify=True, comments=False, unsupported_level=ErrorLevel.RAISE)


def _extremes(tree: exp.Expr, columns: dict[str, Column]) -> Iterator[exp.Expr]:
    for number, call in enumerate(tree.find_all(*_SUMMING)):
        term = call.this.expressions[0] if isinstance(call.this, exp.Distinct) else call.this
        if not _is_float(term, columns):
            continue
        for sign in (1, -1):
            changed = exp.paren(tree)
            own = list(changed.find_all(*_SUMMING))[number]
            whole = own.parent if isinstance(own.parent, exp.Filter) else own
            whole.replace(_moved(whole, term, sign * _epsilon(term, columns)))
            yield changed


def _moved(whole: exp.Expr, term: exp.Expr, epsilon: float) -> exp.Expr:
    """By the classic bound: an epsilon for each term, times the size of the terms."""
    call = whole.this if isinstance(whole, exp.Filter) else whole

    def over(aggregate: exp.Expr) -> exp.Expr:
        return exp.Filter(this=aggregate, expression=whole.expression.copy()) if whole is not call else aggregate

    kind = type(call) if isinstance(call, exp.Sum | exp.Avg) else exp.Max
    size = over(kind(this=exp.Abs(this=exp.cast(term, "double"))))
    error = over(exp.Count(this=term.copy())) * exp.convert(epsilon) * size
    if isinstance(call, _VARIANCES):
        return exp.Pow(this=exp.Sqrt(this=whole.copy()) + error, expression=exp.convert(2))
    return exp.Abs(this=whole + error) if kind is exp.Max else exp.paren(whole + error)


def _is_float(term: exp.Expr, columns: dict[str, Column]) -> bool:
    term = term.copy()
    for each in term.find_all(exp.Column):
        each.type = exp.DataType.build(_TYPES.get(columns[each.name].type.kind, "text"))
    return annotate_types(term, dialect="postgres", overwrite_types=False).is_type("double", "float")


def _epsilon(tree: exp.Expr, columns: dict[str, Column]) -> float:
    types = (columns[each.name].type for each in tree.find_all(exp.Column))
    return REAL_EPSILON if any((each.underlying or each.name) == "real" for each in types) else DOUBLE_EPSILON
