"""Our own functions for Flink's SQL, whose Java is in this folder."""

_CLASSES = {
    "session_moves": "Sessions$Moves",
    "session_members": "Sessions$Members",
    "exact_numeric": "Exact$Numeric",
    "exact_bigint": "Exact$Bigint",
    "exact_sort_key": "Exact$SortKey",
    "exact_sum": "Exact$Sum",
    "exact_squares": "Exact$Squares",
    "exact_variance": "Exact$Variance",
    "float_sum": "Floats$Sum",
    "float_avg": "Floats$Avg",
    "float_var_pop": "Floats$VarPop",
    "float_var_samp": "Floats$VarSamp",
    "float_stddev_pop": "Floats$StddevPop",
    "float_stddev_samp": "Floats$StddevSamp",
    "event_order": "InOrder$Key",
    "values_by_key": "InOrder$Values",
    "current_rows": "Rows$Current",
    "in_microseconds": "Microseconds",
    "rows_in_order": "Rows$InOrder",
}


def declarations(text: str) -> list[str]:
    """Of those that a statement or a plan names."""
    used = {name: java for name, java in _CLASSES.items() if name in text}
    return [f"CREATE TEMPORARY SYSTEM FUNCTION {name} AS 'cdc.{java}'" for name, java in used.items()]


ALL = declarations(" ".join(_CLASSES))
