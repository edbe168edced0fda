"""Key templates such as `product:{id}`."""

import re
from collections.abc import Mapping
from functools import cached_property

from cdc.rows import escape

_PIECE = re.compile(r"""(?P<literal>[^{}]+|\{\{|\}\})|\{(?:"(?P<quoted>(?:[^"]|"")+)"|(?P<bare>[^{}]*))\}|[{}]""")
_ESCAPED = re.compile(r"\\(.)", re.DOTALL)


class KeyTemplate:
    """Different values never give the same text. Raises `ValueError`, with the reason, for a bad template."""

    def __init__(self, text: str) -> None:
        self._literals = [""]
        self.columns: list[str] = []
        for piece in _PIECE.finditer(text):
            literal, quoted, bare = piece.groups()
            if literal:
                self._literals[-1] += literal[0] if literal in ("{{", "}}") else literal
                continue
            if quoted is None and bare is None:
                raise ValueError("a brace has no partner. Write {column}, or {{ and }} for literal braces.")
            if not quoted and not re.fullmatch(r"[^:!]+", bare):
                raise ValueError('braces must hold a column\'s name, and nothing else. Quote an odd one: {"a:b"}.')
            if self.columns and self._literals[-1][:1] in ("", "\\"):
                raise ValueError("put a separator such as ':' between two columns, or two rows could share a key.")
            self.columns.append(quoted.replace('""', '"') if quoted else bare)
            self._literals.append("")

    def fill(self, values: Mapping[str, str | None]) -> str | None:
        """None if a column is NULL. In each value but the last, the separator that follows it is escaped."""
        text = self._literals[0]
        if len(self.columns) == 1:
            value = values.get(self.columns[0])
            return None if value is None else text + value + self._literals[1]
        for number, column in enumerate(self.columns, 1):
            if (value := values.get(column)) is None:
                return None
            following = self._literals[number]
            text += (value if number == len(self.columns) else escape(value, following[0])) + following
        return text

    def parse(self, text: str) -> dict[str, str] | None:
        """The values that `fill` makes this text from, if there are any."""
        if not (match := self._pattern.fullmatch(text)):
            return None
        values: dict[str, str] = {}
        for number, (column, value) in enumerate(zip(self.columns, match.groups(), strict=True), 1):
            plain = _ESCAPED.sub(r"\1", value) if "\\" in value and number < len(self.columns) else value
            if values.setdefault(column, plain) != plain:
                return None
        return values

    @property
    def literals(self) -> tuple[str, ...]:
        return tuple(self._literals)

    @property
    def glob(self) -> str:
        """For SCAN: matches all that the template makes, and more."""
        return "*".join(re.sub(r"[][*?\\]", r"\\\g<0>", literal) for literal in self._literals)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        pattern = re.escape(self._literals[0])
        for number, following in enumerate(self._literals[1:], 1):
            special = re.escape("\\" + following[:1])
            pattern += "(.*)" if number == len(self.columns) else rf"((?:[^{special}]|\\[{special}])*+)"
            pattern += re.escape(following)
        return re.compile(pattern, re.DOTALL)
