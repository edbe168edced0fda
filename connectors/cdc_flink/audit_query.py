"""What Postgres is asked for a stream, and how its groups compare with the results."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal

import msgspec
import sqlglot
from msgspec import Raw
from msgspec.structs import asdict, replace
from sqlglot import exp, tokens
from sqlglot.dialects.dialect import Dialect
from sqlglot.errors import ErrorLevel, SqlglotError
from sqlglot.optimizer.annotate_types import annotate_types

from cdc import Aggregation, Column, Schema, Uncomputable
from cdc.rows import NULL, decode_row
from cdc_flink.build import CompiledStream, StreamInput
from cdc_flink.inputs import ORDERING_AGGREGATES
from cdc_flink.runner.relay import decode_result, row_converter
from cdc_flink.runner.staging import FlinkRowFormat, UnreadableRow, time_text
from cdc_flink.settings import StreamSettings
from cdc_flink.sql.windows import FINAL
from cdc_flink.tables import BOUNDS

Group = Sequence[bytes]  # as `Connector.aggregate` gives it. The last value is the number of its rows.

DOUBLE_EPSILON, REAL_EPSILON = 2.0**-52, 2.0**-23
ROUNDINGS = 4  # that a float may be off by, where one side's arithmetic is exact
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
_BY_ORDER = (*ORDERING_AGGREGATES, "GROUP_CONCAT")  # which is sqlglot's name for LISTAGG
_UNITS = ("YEAR", "QUARTER", "MONTH", "DAY", "HOUR", "MINUTE")
_CASTS = ("boolean", "smallint", "int", "bigint", "decimal", "float", "double", "date", "timestamp")
_TYPES = {"float": "double", "integer": "bigint", "decimal": "decimal"}
_NUMBERS = ("integer", "decimal", "float")
_encode = msgspec.json.encode


class WindowGrouping:
    """A window as a GROUP BY for Postgres, and the result that each of its groups stands for.

    The constructor may raise `Uncomputable`. `settings` must be those that the stream was compiled from.
    """

    def __init__(self, settings: StreamSettings, compiled: CompiledStream) -> None:
        if why := _why_uncomputable(settings, compiled):
            raise Uncomputable(why)
        source = compiled.inputs[0]
        assert source.clock and source.calendar
        clock, self._calendar, self._by = source.clock, source.calendar, tuple(settings.by)
        self._columns = {each.name: each for each in compiled.columns}
        self._times = FlinkRowFormat(_narrowed(source, clock.column, clock.sent, clock.received))
        self._spellings = {name: _spelling(source, self._columns[name]) for name in self._by}
        self._aggregates = {
            name: TranslatedAggregate(name, text, source.schema) for name, text in settings.compute.items()
        }
        used = [column for each in self._aggregates.values() for column in each.columns]
        used += [each for each in source.schema.columns if each.name in self._by]
        self.inexact = next((each.name for each in used if _is_inexact(each)), None)
        self.aggregation = Aggregation(
            clock.column,
            **asdict(self._calendar),
            correction=(clock.sent, clock.received) if clock.sent and clock.received else None,
            by=self._by,
            aggregates=(*(sql for each in self._aggregates.values() for sql in (each.sql, *each.extremes)), "count(*)"),
            columns=tuple(dict.fromkeys(each.name for each in used)),
        )

    def key(self, group: Group) -> bytes:
        by = {name: spell(value) for (name, spell), value in zip(self._spellings.items(), group, strict=False)}
        return _encode(by | {BOUNDS[0]: Raw(group[len(by)])})

    def keys_of(self, row: bytes) -> list[bytes]:
        """Returns the keys of the results that a row of the table counts in."""
        try:
            windows = self._calendar.windows(self._times.own_time(self._times.values(row), 0) // 1000)
            starts = [time_text(start).rstrip("0").removesuffix(".") for start, _ in windows]
        except (UnreadableRow, OverflowError, ValueError):
            return []
        given = decode_row(row)
        by = {name: spell(bytes(given.get(name, NULL))) for name, spell in self._spellings.items()}
        zone = "Z" * (self._columns[BOUNDS[0]].type.kind == "timestamptz")
        return [_encode(by | {BOUNDS[0]: start + zone}) for start in starts]

    def expected(self, key: bytes, group: Group, result: bytes | None) -> bytes:
        """The row that the stream should have. Each value that agrees keeps the bytes of its result."""
        found, values = decode_row(result or b"{}"), iter(group[len(self._by) + 1 :])
        row = {**decode_row(key), BOUNDS[1]: Raw(next(values)), FINAL: found.get(FINAL, Raw(b"false"))}
        for name, aggregate in self._aggregates.items():
            value, extremes = next(values), [next(values) for _ in aggregate.extremes]
            column = self._columns[name]
            agrees = name in found and _agrees(column, bytes(found[name]), value, extremes, aggregate.epsilon)
            row[name] = found[name] if agrees else _in_form(column, value)
        return _encode({name: row[name] for name in self._columns})


class _FlinkDialect(Dialect):
    """Flink SQL, as far as sqlglot must know it."""

    TYPED_DIVISION = True

    class Tokenizer(tokens.Tokenizer):
        """Reads backticks as identifier quotes."""

        IDENTIFIERS = ["`"]  # noqa: RUF012


class TranslatedAggregate:
    """One entry of `compute` in Postgres's SQL. The constructor may raise `Uncomputable`.

    Only listed kinds of node pass, and the text is regenerated from those. So no subquery, statement or other
    function can reach the source.
    """

    def __init__(self, name: str, text: str, schema: Schema) -> None:
        known = {each.name: each for each in schema.columns}
        try:
            tree = sqlglot.parse_one(text, dialect=_FlinkDialect)
            for node in tree.walk():
                _require_known(name, node, known)
            self.columns = [known[each.name] for each in tree.find_all(exp.Column)]
            self.epsilon = _epsilon(tree, known)
            self.sql = _postgres(tree)
            # The lowest and highest values that summing its floats in another order could give.
            self.extremes = [_postgres(each) for each in _extremes(tree, known)]
        except (SqlglotError, RecursionError):
            raise Uncomputable(f"{name} cannot be translated to Postgres's SQL") from None


def _require_known(name: str, node: exp.Expr, columns: dict[str, Column]) -> None:
    word = (node.name if isinstance(node, exp.Anonymous) else node.sql(_FlinkDialect).partition("(")[0]).upper()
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
        text = node.sql(_FlinkDialect, comments=False)
        raise Uncomputable(f"{text} in {name} cannot be translated to Postgres's SQL")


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
    """Shifts an aggregate by its rounding error bound: an epsilon for each term, times the size of the terms."""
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


def _narrowed(source: StreamInput, *names: str | None) -> StreamInput:
    """Keeps only these columns, so that no other can make a row unreadable."""
    columns = tuple(each for each in source.schema.columns if each.name in names)
    return replace(source, schema=replace(source.schema, columns=columns))


def _spelling(source: StreamInput, column: Column) -> Callable[[bytes], Raw]:
    """A value as it comes out of Flink, which writes 2.50 and 2.5 alike. One that Flink cannot hold stays as it is."""
    row_format = FlinkRowFormat(replace(_narrowed(source, column.name), clock=None))
    convert = row_converter([column])

    def spell(value: bytes) -> Raw:
        try:
            given = row_format.values(_encode({column.name: Raw(value)}))
        except UnreadableRow:
            return Raw(value)
        return Raw(_encode(convert(decode_result(_encode(given)))[column.name]))

    return spell


def _why_uncomputable(settings: StreamSettings, compiled: CompiledStream) -> str | None:
    source, window = compiled.inputs[0], settings.window
    if window is None:
        return "it is written in SQL"
    if not window.is_regular:
        return f"it has {'session' if window.session else 'sliding'} windows"
    if not compiled.follows:
        return "its windows close, and do not follow their table"
    assert source.clock
    if source.from_stream:
        return "its input is a stream"
    if source.clock.kind != "column":
        return f"its time is the {source.clock.kind} time, which no table holds"
    if source.clock.sent and not source.clock.received:
        return "its clock is corrected by the commit time, which no table holds"
    return None


def _is_inexact(column: Column) -> bool:
    """Whether Postgres treats some values with different bytes as equal."""
    comparison, name = column.comparison, column.type.underlying or column.type.name
    return bool(comparison and (comparison.inexact or comparison.lowercasing)) or name == "bpchar"


def _number(value: bytes) -> Decimal | None:
    with suppress(ArithmeticError):
        if (number := Decimal(value.strip(b'"').decode())).is_finite():
            return number
    return None


def _agrees(column: Column, found: bytes, value: bytes, extremes: Sequence[bytes], epsilon: float) -> bool:
    if found == value or column.type.kind not in _NUMBERS:
        return found == value
    if (ours := _number(found)) is None or (theirs := _number(value)) is None:
        return False
    error = sum(abs(each - theirs) for each in map(_number, extremes) if each is not None)
    if column.type.kind == "float":
        error += abs(theirs) * Decimal(ROUNDINGS * epsilon)
    return abs(ours - theirs) <= error


def _in_form(column: Column, value: bytes) -> Raw:
    """Postgres's number may be of another type: its sum of integers is a decimal."""
    if column.type.kind not in _NUMBERS or (number := _number(value)) is None:
        return Raw(value)
    return Raw(_encode(f"{number:f}") if column.type.kind == "decimal" else value.strip(b'"'))
