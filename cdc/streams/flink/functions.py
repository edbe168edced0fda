"""Our own functions for Flink's SQL, whose Java is in this folder."""

_CLASSES = {
    "session_moves": "Sessions$Moves",
    "session_members": "Sessions$Members",
    "current_rows": "Rows$Current",
    "in_microseconds": "Microseconds",
    "rows_in_order": "Rows$InOrder",
}


def declarations(text: str) -> list[str]:
    """Of those that a statement or a plan names."""
    used = {name: java for name, java in _CLASSES.items() if name in text}
    return [f"CREATE TEMPORARY SYSTEM FUNCTION {name} AS 'cdc.{java}'" for name, java in used.items()]


ALL = declarations(" ".join(_CLASSES))
