"""Splits SQL into tokens as Postgres does, for the checks that must hold even where sqlglot cannot parse it."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_TOKEN = re.compile(
    r"""(?P<space> [ \t\n\r\f\v]+ | --[^\n\r]* )
      | (?P<comment> /\* )
      | (?P<string> [eE]'(?:[^'\\]|\\.|'')*+' | '(?:[^']|'')*+' | \$(?P<tag>(?:[^\W\d]\w*)?)\$.*?\$(?P=tag)\$ )
      | (?P<quoted> "(?:[^"]|"")*+" )
      | (?P<word> [A-Za-z_\x80-\U0010ffff][\w$\x80-\U0010ffff]* )
      | (?P<sign> :: | . )""",
    re.VERBOSE | re.DOTALL,
)
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_ENDS_OF_FROM = ("select", "where", "group", "order", "window", "into")
_ENDS_OF_CONDITIONS = ("group", "window", "order", "limit", "offset", "fetch", "for", "union", "intersect", "except")


class SqlToken(NamedTuple):
    """A token. A name's `text` is as the catalog has it, and a string's is what stands between its quotes."""

    kind: str  # word, quoted, string or sign
    text: str
    start: int
    end: int

    @property
    def is_name(self) -> bool:
        return self.kind in ("word", "quoted")

    def is_sign(self, *signs: str) -> bool:
        return self.kind == "sign" and self.text in signs

    def is_word(self, *words: str) -> bool:
        return self.kind == "word" and self.text in words


_NOTHING = SqlToken("sign", "", 0, 0)


class FunctionCall(NamedTuple):
    """A name before a parenthesis, which may also be a keyword, a type or an alias."""

    schema: str | None
    name: str
    arguments: int
    start: int


def fold(word: str) -> str:
    return word.encode().lower().decode()  # Postgres folds only ASCII letters


def tokenize(text: str) -> list[SqlToken]:
    tokens, position = [], 0
    while match := _TOKEN.match(text, position):
        kind, found, position = str(match.lastgroup), match[0], match.end()
        if kind == "comment":
            position = _end_of_comment(text, match.start())
        elif kind != "space":
            tokens.append(SqlToken(kind, _content(kind, found), match.start(), position))
    return tokens


def with_neighbours(tokens: Sequence[SqlToken]) -> Iterator[tuple[SqlToken, SqlToken, SqlToken]]:
    """Each token, between the one before it and the one after."""
    return zip([_NOTHING, *tokens], tokens, [*tokens[1:], _NOTHING], strict=False)


def calls(tokens: Sequence[SqlToken]) -> Iterator[FunctionCall]:
    for index, (before, token, after) in enumerate(with_neighbours(tokens)):
        if token.is_name and after.is_sign("(") and not (before.is_sign("::") or before.is_word("as")):
            schema = tokens[index - 2].text if before.is_sign(".") else None
            yield FunctionCall(schema, token.text, _count_arguments(tokens, index + 1), token.start)


def attributes(tokens: Sequence[SqlToken]) -> Iterator[FunctionCall]:
    """Each `row.name`, which Postgres reads as `name(row)` if there is no such column."""
    for before, token, after in with_neighbours(tokens):
        if token.is_name and before.is_sign(".") and not after.is_sign("(", "."):
            yield FunctionCall(None, token.text, 1, token.start)


def from_names(tokens: Sequence[SqlToken]) -> Iterator[tuple[str | None, str]]:
    """The schema and name with which each item of each FROM begins."""
    in_from, is_expected = [False], False  # the first by depth of parentheses
    for index, (before, token, _) in enumerate(with_neighbours(tokens)):
        is_label = before.is_sign(".") or before.is_word("as")  # which may be any keyword
        compares = before.is_word("distinct") and tokens[index - 2].is_word("is", "not")
        if token.is_word("from", "join", "table") and not (compares or is_label):
            in_from[-1] = is_expected = True
        elif token.is_sign("(", "["):
            in_from.append(is_expected)
        elif (token.is_word(*_ENDS_OF_FROM) and not is_label) or token.is_sign(";"):
            in_from[-1] = is_expected = False
        elif not token.is_word("only"):
            if is_expected and token.is_name:
                last = index
                while last + 2 < len(tokens) and tokens[last + 1].is_sign("."):
                    last += 2
                yield tokens[last - 2].text if last > index else None, tokens[last].text
            if token.is_sign(")", "]") and in_from[1:]:
                in_from.pop()
            is_expected = in_from[-1] and token.is_sign(",")


def conditions(tokens: Sequence[SqlToken]) -> Iterator[Sequence[SqlToken]]:
    """What AND joins in each WHERE and HAVING of a query, but for those within parentheses."""
    clauses: list[list[list[SqlToken]]] = []
    depth, is_open, has_or, in_between = 0, False, False, False
    for before, token, _ in with_neighbours(tokens):
        word = token.text if token.kind == "word" and not (before.is_sign(".") or before.is_word("as")) else ""
        depth += (token.is_sign("(", "[") or word == "case") - (token.is_sign(")", "]") or word == "end")
        word = "" if depth or before.is_word("within") else word
        if word in ("where", "having"):
            clauses.append([[]])
            is_open, has_or = True, False
        elif word in _ENDS_OF_CONDITIONS:
            is_open = False
        elif is_open:
            parts = clauses[-1]
            if word == "or":  # which binds less tightly, so the clause is one condition
                parts[:], has_or = [[each for part in parts for each in part]], True
            elif word == "and" and not (has_or or in_between):
                parts.append([])
            in_between = word == "between" or (in_between and word != "and")
            parts[-1].append(token)
    return (part[part[0].is_word("and") :] for parts in clauses for part in parts)


def stray_sign(tokens: Sequence[SqlToken]) -> SqlToken | None:
    """A semicolon or a closing parenthesis by which the text would reach out of the parentheses that we put it in."""
    depth = 0
    for token in tokens:
        depth += token.is_sign("(") - token.is_sign(")")
        if depth < 0 or token.is_sign(";"):
            return token
    return None


def without_final_semicolon(text: str) -> str:
    tokens = tokenize(text)
    return text[: tokens[-1].start] if tokens and tokens[-1].is_sign(";") else text


def _content(kind: str, text: str) -> str:
    if kind == "quoted":
        return text[1:-1].replace('""', '"')
    if kind == "string":
        return text.split("$", 2)[2].rsplit("$", 2)[0] if text.startswith("$") else text.partition("'")[2][:-1]
    return fold(text)


def _end_of_comment(text: str, start: int) -> int:
    depth = 0
    for edge in _COMMENT_EDGE.finditer(text, start):
        if not (depth := depth + (1 if edge[0] == "/*" else -1)):
            return edge.end()
    return len(text)


def _count_arguments(tokens: Sequence[SqlToken], opening: int) -> int:
    depth = commas = 0
    for index in range(opening, len(tokens)):
        token = tokens[index]
        if not (depth := depth + token.is_sign("(", "[") - token.is_sign(")", "]")):
            return commas + (index > opening + 1)
        commas += depth == 1 and token.is_sign(",")
    return commas + 1
