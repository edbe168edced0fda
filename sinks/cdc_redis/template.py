"""Key templates such as `product:{id}`."""

from collections.abc import Mapping
from string import Formatter

from cdc.rows import escape


class Template:
    """Different values never give the same text. Raises `ValueError`, with the reason, for a bad template."""

    def __init__(self, text: str) -> None:
        self._literals = [""]
        self.columns: list[str] = []
        try:
            pieces = list(Formatter().parse(text))
        except ValueError:
            raise ValueError("a brace has no partner. Write {column}, or {{ and }} for literal braces.") from None
        for literal, column, format_spec, conversion in pieces:
            self._literals[-1] += literal
            if column is None:
                continue
            if not column or format_spec or conversion:
                raise ValueError("braces must hold a column's name, and nothing else.")
            if self.columns and self._literals[-1][:1] in ("", "\\"):
                raise ValueError("put a separator such as ':' between two columns, or two rows could share a key.")
            self.columns.append(column)
            self._literals.append("")

    def fill(self, values: Mapping[str, str | None]) -> str | None:
        """None if a column is NULL. In each value but the last, the separator that follows it is escaped."""
        text = self._literals[0]
        for number, column in enumerate(self.columns, 1):
            if (value := values.get(column)) is None:
                return None
            following = self._literals[number]
            text += (value if number == len(self.columns) else escape(value, following[0])) + following
        return text

    @property
    def literals(self) -> tuple[str, ...]:
        return tuple(self._literals)
