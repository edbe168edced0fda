"""Writes entries as YAML that reads back as the same text, whatever a name holds.

A comment starts with `# `. A line that is commented out has no space there, so deleting one character turns it on.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from cdc.suggestion import Entry

_WORDS = {"true", "false", "null", "yes", "no", "on", "off", "y", "n"}  # the last six, to editors that read YAML 1.1


@dataclass(frozen=True)
class Variable:
    name: str


def as_yaml(sections: Iterable[Entry]) -> str:
    return "\n\n".join("\n".join(_lines(section)) for section in sections) + "\n"


def _lines(entry: Entry) -> Iterator[str]:
    for note in entry.notes:
        yield f"# {_escaped(note)}".rstrip()
    lines = [f"  {line}" for inner in entry.entries for line in _lines(inner)]
    lead = f"{_text(entry.key)}:" if entry.key else "-"
    if entry.value is not None:
        lines.insert(0, f"{lead} {_value(entry.value)}")
    elif entry.key:
        lines.insert(0, lead)
    yield from (f"#{line}" if entry.off else line for line in lines)


def _value(value: object) -> str:
    if isinstance(value, Variable):
        return f"${{{value.name}}}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_text(key)}: {_value(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_value, value)) + "]"
    if isinstance(value, str):
        return _text(value.replace("${", "$${"))  # variables are filled into values, and not into keys
    return str(value)


def _text(text: str) -> str:
    if re.fullmatch(r"[A-Za-z_][\w.-]*", text, re.ASCII) and text.lower() not in _WORDS:
        return text
    if text.isprintable():
        return "'" + text.replace("'", "''") + "'"
    return '"' + _escaped(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _escaped(text: str) -> str:
    """On one line, by escapes that Python and YAML share."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
