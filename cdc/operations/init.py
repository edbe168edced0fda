"""Writes a first pipeline file around what a connector suggests."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from cdc.health.figures import printable
from cdc.suggestion import Suggestion, YamlEntry

CONNECTOR = "store"
MANY_VIEWS = 50  # past this, the default partitions of so many topics would weigh on a small Kafka
CROWDED_VIEWS = 400  # an index and its replica are two shards, and a node takes 1,000
VARIABLES = {
    **dict.fromkeys(("DATABASE_URL", "CDC_DATABASE_URL"), "the URL that you gave, which stays out of the file"),
    "KAFKA_BROKERS": "as host:port",
    "ELASTICSEARCH_URL": "as http://host:9200",
}

_HEADER = (
    "Written by `cdc init`, and yours to edit. Delete what you will not search: each view is a topic and an index.",
    "What is commented out needs the SQL that stands above it. To take it, run that SQL and delete the first #",
    "of its lines. A table or a whole document also has a view to turn on, at the end of the file.",
)
_VERIFY_NOTES = (
    "`cdc run` compares every view with its source this often, at this many reads a second. Each row takes two.",
    "`cdc status` shows what it found. With `repair: true` it also mends what has drifted.",
)
_WORDS = {"true", "false", "null", "yes", "no", "on", "off", "y", "n"}  # the last six, to editors that read YAML 1.1
_LIST_WIDTH = 90


@dataclass(frozen=True)
class _VariableReference:
    """A value that is written as `${NAME}`."""

    name: str


@dataclass(frozen=True)
class PipelineDraft:
    """A pipeline file's text, and what to tell its user."""

    text: str
    unset: Mapping[str, str]  # the variables that it needs and the environment lacks, with what each should hold
    warnings: list[str]


def draft(kind: str, url: str, suggestion: Suggestion, environment: Mapping[str, str]) -> PipelineDraft:
    address = _address(url, suggestion.url_is_secret, environment)
    unset = [name for name in ("KAFKA_BROKERS", "ELASTICSEARCH_URL") if not environment.get(name)]
    if isinstance(address, _VariableReference) and environment.get(address.name) != url:
        unset.insert(0, address.name)

    count = sum(not view.off for view in suggestion.views)
    kafka = [YamlEntry("brokers", _VariableReference("KAFKA_BROKERS"))]
    if count > MANY_VIEWS:
        kafka.append(YamlEntry("partitions", 1, notes=["Per topic. More would let several workers share a view."]))
    connector = [YamlEntry("type", kind), YamlEntry("url", address), *suggestion.settings]
    sections = [
        YamlEntry(notes=_HEADER),
        YamlEntry("name", suggestion.pipeline, notes=["Topics, the slot and the publication are named after it."]),
        YamlEntry("kafka", entries=kafka),
        YamlEntry("verify", {"every": "24h", "rate": 2000, "repair": False}, notes=_VERIFY_NOTES),
        YamlEntry("connectors", entries=[YamlEntry(CONNECTOR, entries=connector)]),
        YamlEntry("sinks", entries=[_search_sink(suggestion)]),
    ]
    crowded = f"{count} views need as many indexes, and a search node takes 1,000 shards. Choose fewer with --table."
    warnings = [crowded] if count > CROWDED_VIEWS else []
    return PipelineDraft(as_yaml(sections), {name: VARIABLES[name] for name in unset}, warnings)


def index_of(suggestion: Suggestion, view: str) -> str:
    """The name has a prefix, since the cluster may well have an index that is named after a table."""
    return f"{suggestion.pipeline.lower()}-{view}"


def _address(url: str, secret: bool, environment: Mapping[str, str]) -> _VariableReference | str:
    usual = environment.get("DATABASE_URL")
    if usual == url or (secret and not usual):
        return _VariableReference("DATABASE_URL")
    return _VariableReference("CDC_DATABASE_URL") if secret else url  # the usual one leads elsewhere


def _search_sink(suggestion: Suggestion) -> YamlEntry:
    views = [
        YamlEntry(view.name, {"from": view.source, "index": index_of(suggestion, view.name)}, off=view.off)
        for view in suggestion.views
    ]
    settings = [
        YamlEntry("type", "elasticsearch", notes=["Or opensearch."]),
        YamlEntry("url", _VariableReference("ELASTICSEARCH_URL")),
        YamlEntry("views", entries=views, notes=["Search each by the name in its `index`."]),
    ]
    return YamlEntry("search", entries=settings)


def as_yaml(sections: Iterable[YamlEntry]) -> str:
    """Writes YAML that reads back as the same text, whatever a name holds.

    A comment starts with `# `. A commented-out line has no space there, so deleting one character turns it on.
    """
    return "\n\n".join("\n".join(_lines(section)) for section in sections) + "\n"


def _lines(entry: YamlEntry) -> Iterator[str]:
    for note in entry.notes:
        yield f"# {printable(note)}".rstrip()
    lines = [f"  {line}" for inner in entry.entries for line in _lines(inner)]
    lead = f"{_text(entry.key)}:" if entry.key else "-"
    if isinstance(entry.value, list | tuple):
        lines[:0] = _wrapped(lead, entry.value)
    elif entry.value is not None:
        lines.insert(0, f"{lead} {_value(entry.value)}")
    elif entry.key:
        lines.insert(0, lead)
    elif lines:
        lines[0] = f"{lead}{lines[0][1:]}"
    yield from (f"#{line}" if entry.off else line for line in lines)


def _wrapped(lead: str, values: Sequence[object]) -> list[str]:
    """Writes a list, and breaks lines only between its items."""
    rows: list[list[str]] = [[]]
    for item in map(_value, values):
        if rows[-1] and len(", ".join([*rows[-1], item])) > _LIST_WIDTH:
            rows.append([])
        rows[-1].append(item)
    indent = " " * len(f"{lead} [")
    return (f"{lead} [" + f",\n{indent}".join(", ".join(row) for row in rows) + "]").split("\n")


def _value(value: object) -> str:
    if isinstance(value, _VariableReference):
        return f"${{{value.name}}}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_text(key)}: {_value(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_value, value)) + "]"
    if isinstance(value, str):
        return _text(value.replace("${", "$${"))  # variables are filled into values, and not into keys
    return str(value).lower() if isinstance(value, bool) else str(value)


def _text(text: str) -> str:
    if re.fullmatch(r"[A-Za-z_][\w.-]*|\d+h", text, re.ASCII) and text.lower() not in _WORDS:
        return text
    if text.isprintable():
        return "'" + text.replace("'", "''") + "'"
    return '"' + printable(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'
