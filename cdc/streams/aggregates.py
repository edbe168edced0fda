"""Postgres's aggregates, written in Flink SQL. Each can take a row back and merge, so it suits every window."""

from dataclasses import dataclass, replace

from cdc.streams import terms
from cdc.streams.flink.types import NUMERIC_TEXT
from cdc.streams.terms import BIGINT, INTEGER, Digits, Term

VARIANCES = ("VARIANCE", "VAR_SAMP", "VAR_POP", "STDDEV", "STDDEV_SAMP", "STDDEV_POP")
FOR_FLOATS = {name: f"float_{name.lower()}" for name in ("SUM", "AVG", *VARIANCES)}
FOR_FLOATS |= {"VARIANCE": "float_var_samp", "STDDEV": "float_stddev_samp"}
_SUM_DIGITS = 12  # what a sum may gain: no window has a trillion events
_EVENT_KEY = "event_order(`$micros`, `$version`)"
_KEY_LENGTH = 32


@dataclass(frozen=True)
class Aggregation:
    """What one call says besides its function and its arguments."""

    distinct: bool
    condition: str  # of its FILTER
    over: str  # the OVER clause of a sliding window

    def call(self, function: str, first: str, *rest: str) -> str:
        """Of a function that skips the rows where its first argument is NULL."""
        tail = f" FILTER (WHERE {self.condition})" if self.condition else ""
        if self.condition and self.over:  # Flink does not take both
            first, tail = f"CASE WHEN {self.condition} THEN {'1' if first == '*' else first} END", ""
        return f"{function}({'DISTINCT ' * self.distinct}{', '.join([first, *rest])}){tail}{self.over}"

    def count(self, value: Term) -> Term:
        counted = value.sort_key if self.distinct and value.is_text else value.sql
        return Term(self.call("COUNT", counted), "bigint", BIGINT)

    def sum(self, value: Term) -> Term:
        text = self._exact_sum("exact_sum", value)
        digits = value.digits and Digits(value.digits.whole + _SUM_DIGITS, value.digits.scale)
        if not (digits and digits.fit):
            return text
        if self.distinct:  # Flink's own fails in a hopping window
            total = Term(f"CAST({text.sql} AS {digits.type})", "numeric", digits, text.sql)
        else:
            total = Term(self.call("SUM", terms.as_decimal(value)), "numeric", digits, value.shown and text.sql)
        if value.type != "integer":
            return total
        if value.digits and value.digits <= INTEGER and not self.distinct:
            return Term(self.call("SUM", terms.as_bigint(value)), "bigint", BIGINT)
        return Term(f"CAST({total.text} AS BIGINT)", "bigint", BIGINT)  # from text it cannot wrap around

    def average(self, value: Term) -> Term:
        return terms.exact("/", self.sum(value), self.count(value))

    def variance(self, function: str, value: Term) -> Term:
        count, total, squares = self.count(value), self.sum(value), self._exact_sum("exact_squares", value)
        return Term(f"exact_variance('{function}', {count.sql}, {total.text}, {squares.sql})", "numeric")

    def of_floats(self, function: str, value: Term) -> Term:
        result = Term(self.call(FOR_FLOATS[function], terms.as_float(value).sql), "double")
        return terms.as_float(result, value.type) if function == "SUM" else result

    def extreme(self, function: str, value: Term) -> Term:
        return terms.extreme([value], lambda values: self.call(function, *values))

    def end_value(self, first: bool, value: Term, flink_type: str) -> Term:
        """The first or the last value that is not NULL."""
        unordered = replace(self, distinct=False)
        if flink_type.startswith(("ARRAY", "MAP", "MULTISET", "ROW", "BYTES", "BINARY", "VARBINARY", "INTERVAL")):
            values = unordered.array(value, with_nulls=False)  # these cannot be cast from text
            return Term(f"({values})[{'1' if first else f'CARDINALITY({values})'}]")
        keyed = unordered.call("MIN" if first else "MAX", f"{_EVENT_KEY} || {value.text}")
        text = f"SUBSTRING({keyed} FROM {_KEY_LENGTH + 1})"
        return replace(value, sql=f"CAST({text} AS {flink_type})", shown=value.shown and text)

    def array(self, value: Term, with_nulls: bool) -> str:
        """In the order of the events. Distinct values are in their own order, as in Postgres."""
        key = _EVENT_KEY if with_nulls else f"CASE WHEN {value.sql} IS NOT NULL THEN {_EVENT_KEY} END"
        element = f"CAST({value.sql} AS {NUMERIC_TEXT})" if value.is_text else value.sql
        if self.distinct and value.is_text:
            key = f"COALESCE({value.sort_key}, 'null')" if with_nulls else value.sort_key
            return self.call("values_by_key", key, f"CAST({terms.exact('trim', value).sql} AS {NUMERIC_TEXT})")
        values = replace(self, distinct=False).call("values_by_key", key, element)
        return f"ARRAY_SORT(ARRAY_DISTINCT({values}), TRUE, FALSE)" if self.distinct else values

    def _exact_sum(self, function: str, value: Term) -> Term:
        one_spelling = self.distinct and (value.is_text or value.shown)
        return Term(self.call(function, (terms.exact("trim", value) if one_spelling else value).text), "numeric")
