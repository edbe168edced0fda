"""Makes a row's text from a template, and splits a long text into passages."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Raw

from cdc.rows import decode_row, text_of

MAX_TEXT_BYTES = 1_000_000

_PIECE = re.compile(r"""(?P<literal>[^{}]+|\{\{|\}\})|\{(?:"(?P<quoted>(?:[^"]|"")+)"|(?P<path>[^{}]*))\}|[{}]""")
_PATH = re.compile(r"[^.:!]+(\.[^.:!]+)*")
# Where to cut, best first: after a paragraph, a sentence, a line or a word.
_BREAKS = [re.compile(each) for each in (r"\n\s*\n", r"[.!?]\s|[\u3002\uff01\uff1f]", r"\n", r"\s")]
_decode_array = msgspec.json.Decoder(list[Raw]).decode


class TextRefused(Exception):
    """One text can have no vector. The reason may quote it, and so goes only into a dead letter."""


class _Placeholder(NamedTuple):
    """A pair of braces in a template, with the literal text before it."""

    before: str
    path: tuple[str, ...]


class TextTemplate:
    """A template such as `{name}. {category.name}`. A dot leads into a record or JSON, and through any arrays."""

    def __init__(self, text: str) -> None:
        """Raises `ValueError`, with the reason, for a bad template."""
        self._placeholders: list[_Placeholder] = []
        self._ending = ""
        for piece in _PIECE.finditer(text):
            literal, quoted, path = piece.groups()
            if literal:
                self._ending += literal[0] if literal in ("{{", "}}") else literal
                continue
            if quoted is None and path is None:
                raise ValueError("a brace has no partner. Write {column}, or {{ and }} for literal braces.")
            if not (quoted or _PATH.fullmatch(path)):
                raise ValueError('braces must hold a column\'s name, or a path into it. Quote an odd one: {"a:b"}.')
            steps = (quoted.replace('""', '"'),) if quoted else tuple(path.split("."))
            self._placeholders.append(_Placeholder(self._ending, steps))
            self._ending = ""
        if not self._placeholders:
            raise ValueError('name a column in braces, as in "{name}. {description}".')

    @property
    def paths(self) -> list[tuple[str, ...]]:
        return [each.path for each in self._placeholders]

    def fill(self, row: Mapping[str, Raw]) -> str:
        """Returns "" if every column is NULL or blank, whatever stands between them. Raises `TextRefused`."""
        try:
            values = [", ".join(_texts(row.get(path[0]), path[1:])) for path in self.paths]
        except (ValueError, RecursionError, msgspec.DecodeError):
            raise TextRefused("its text is not valid Unicode, or is nested too deeply.") from None
        if not any(values):
            return ""
        text = "".join(each.before + value for each, value in zip(self._placeholders, values, strict=True))
        text = (text + self._ending).strip()
        if (size := len(text.encode())) > MAX_TEXT_BYTES:
            raise TextRefused(f"its text has {size:,} bytes, and the most is {MAX_TEXT_BYTES:,}.")
        return text


def _texts(value: Raw | None, path: Sequence[str]) -> Iterator[str]:
    """The scalars at that path and below it, without those that are NULL or blank."""
    if value is None:
        return
    data = bytes(value)
    if data.startswith(b"["):
        for element in _decode_array(data):
            yield from _texts(element, path)
    elif data.startswith(b"{"):
        members = decode_row(data)
        for member in [members.get(path[0])] if path else members.values():
            yield from _texts(member, path[1:])
    elif not path and (text := text_of(value, "text")) and text.strip():
        yield text


def passages(text: str, fits: Callable[[str], bool]) -> list[str]:
    """Halves a text until each part fits. Only the white space at the cuts is left out."""
    if len(text) < 2 or fits(text):
        return [text]
    return [passage for half in halves(text) for passage in passages(half, fits)]


def halves(text: str) -> list[str]:
    """Cuts at the best break in the middle third, or else at the very middle."""
    middle, third = len(text) // 2, len(text) // 3
    for pattern in _BREAKS:
        ends = (each.end() for each in pattern.finditer(text, third, len(text) - third))
        if cut := min((end for end in ends if end < len(text)), key=lambda end: abs(end - middle), default=0):
            break
    else:
        cut = middle
    return [half for half in (text[:cut].strip(), text[cut:].strip()) if half]
