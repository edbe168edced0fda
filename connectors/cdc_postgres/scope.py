"""What the settings alone decide: the tables, the names of topics, slot and publication, and the hidden columns.

The columns that a version of the settings hides are stored as strings, so these forms must stay readable:

    public.*.ssn                                               `exclude` or `mask`
    public.users.* except ["id"]                               `columns`
    public.*.* except ["id"] outside ["public.users"]          the same, where other entries come first
    public.users.* except ["id"] in the document orders        a document's own `columns`
"""

import hashlib
import hmac
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from msgspec import Struct
from msgspec.structs import replace

from cdc.topic_names import InternalTopics, topic_name
from cdc_postgres import identifiers
from cdc_postgres.identifiers import PART, TablePattern, display, quote
from cdc_postgres.settings import MaskSettings, PostgresSettings

MAX_NAME_BYTES = 63
MERGE_COLUMNS = ("_schema", "_table")

_COLUMN = re.compile(rf"((?:{PART})\.(?:{PART}))\.({PART})(?: except (.*))?", re.ASCII | re.DOTALL)
_IN_DOCUMENT = " in the document "


class ColumnMask(Struct, frozen=True, omit_defaults=True):
    """A constant or a hash key for a masked column. It is stored, so it holds the key's fingerprint, never the key."""

    constant: str | None = None
    key: str | None = None


class TableRules(Struct, frozen=True, omit_defaults=True):
    """What the settings ask of one table."""

    topic: str
    exclude: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    key: tuple[str, ...] = ()
    mask: dict[str, ColumnMask] = {}
    only: bool = False

    @property
    def hides(self) -> bool:
        return bool(self.exclude or self.columns or self.mask)

    @property
    def hidden(self) -> set[str]:
        """The columns that they exclude or mask."""
        return {*self.exclude, *self.mask}

    def shows(self, column: str) -> bool:
        return column not in self.hidden and (not self.columns or column in self.columns)


class Scope:
    """One connector's settings, with the names and rules that follow from them."""

    def __init__(self, pipeline: str, connector: str, settings: PostgresSettings) -> None:
        self.settings = settings
        self.owner = f"Headrace pipeline {pipeline}, connector {connector}"
        self.reserved_topics = InternalTopics(pipeline, connector).all
        self._prefix = (pipeline, connector)
        name = f"cdc_{pipeline}_{connector}".lower().replace("-", "_")
        if len(name) > MAX_NAME_BYTES:
            name = f"{name[: MAX_NAME_BYTES - 9]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        self.slot = settings.slot or name
        self.publication = settings.publication or name
        self.application_name = name
        self.named = {table.pattern.exact: i for i, table in enumerate(settings.tables) if table.pattern.exact}
        self._wildcards = [(i, table.pattern) for i, table in enumerate(settings.tables) if not table.pattern.exact]
        self.documents = {
            name: document.topic or topic_name(*self._prefix, name) for name, document in settings.documents.items()
        }
        self._document_keys = {
            (self.documents[name], each.table): each.key for name, each in settings.documents.items()
        }
        self.merges = {each.merge: topic_name(*self._prefix, each.merge) for each in settings.tables if each.merge}
        # The tables that documents join, and the outbox, none of which `tables` need list.
        self.other_tables = {name for document in settings.documents.values() for name in document.table_names()}
        self.other_tables |= {settings.outbox.table} if settings.outbox else set()
        self.topic_prefix = topic_name(*self._prefix, "")
        self.outbox_topic = topic_name(*self._prefix, "_outbox")  # holds the rows that could not be sent
        secrets = (mask.hash for table in settings.tables for mask in table.mask.values() if mask.hash)
        self.mask_keys = {_fingerprint(key := secret.get_secret_value().encode()): key for secret in secrets}

    def entries(self, schema: str, table: str) -> list[int]:
        """The indexes in `tables` that match, one that names the table first."""
        matching = [index for index, pattern in self._wildcards if pattern.matches(schema, table)]
        return [self.named[schema, table], *matching] if (schema, table) in self.named else matching

    def rules(self, schema: str, table: str) -> TableRules | None:
        entries = [self.settings.tables[index] for index in self.entries(schema, table)]
        if not entries:
            return None
        # Every matching entry's exclusions hold, so that naming a table never uncovers a column.
        exclude = tuple(sorted({column for entry in entries for column in entry.exclude}))
        masks = {column: _mask(mask) for entry in reversed(entries) for column, mask in entry.mask.items()}
        first = entries[0]
        merged = (member_topic(self.merges[entry.merge], schema, table) for entry in entries if entry.merge)
        topic = first.topic or next(merged, None) or self.topic_of(schema, table)
        return TableRules(topic, exclude, first.columns, first.key, masks, first.only)

    def topic_of(self, schema: str, table: str) -> str:
        """A table's topic, unless its entry names another."""
        return topic_name(*self._prefix, schema, table)

    def member_rules(self, schema: str, table: str, topic: str) -> TableRules:
        """Returns the rules of a table within a document, where all that `tables` hides of it is hidden too."""
        rules = replace(self.rules(schema, table) or TableRules(topic), topic=topic)
        return replace(rules, key=self._document_keys.get((topic, (schema, table))) or rules.key)

    def writes(self, topic: str) -> bool:
        """Whether this connector's events go to that topic, or could come to."""
        named = [table.topic for table in self.settings.tables]
        return topic.startswith(self.topic_prefix) or topic in (*named, *self.documents.values())


def member_topic(merged: str, schema: str, table: str) -> str:
    """What stands for a topic's name where a table is merged with others. No real one has a slash."""
    return f"{merged}/{quote(schema, table)}"


def is_member(topic: str) -> bool:
    return "/" in topic


def merged_topic(topic: str) -> str:
    """The real topic, which is the same one unless this is a member's."""
    return topic.partition("/")[0]


def member_name(topic: str) -> tuple[str, str]:
    pattern = identifiers.parse(topic.partition("/")[2])
    assert pattern and pattern.exact
    return pattern.exact


def _mask(settings: MaskSettings) -> ColumnMask:
    key = _fingerprint(settings.hash.get_secret_value().encode()) if settings.hash else None
    return ColumnMask(settings.constant, key)


def _fingerprint(key: bytes) -> str:
    return hmac.digest(key, b"\0", "sha256")[:8].hex()  # no value's text holds a NUL


def hidden_columns(scope: Scope) -> frozenset[str]:
    """All that the settings keep out of Kafka, in the stored forms."""
    found, entries = set(), scope.settings.tables
    for index, entry in enumerate(entries):
        found |= {f"{entry.pattern}.{display(column)}" for column in entry.hidden}
        if entry.columns:
            rivals = [] if entry.pattern.exact else [*entries[:index], *(e for e in entries if e.pattern.exact)]
            first = {str(each.pattern) for each in rivals if each.pattern.overlaps(entry.pattern)}
            outside = f" outside {_as_list(first)}" if first else ""
            found.add(f"{entry.pattern}.* except {_as_list(entry.columns)}{outside}")
    for name, document in scope.settings.documents.items():
        lists = defaultdict(list)
        for part in document.parts():
            if part.table:
                lists[display(*part.table)].append(part.columns)
        for table, columns in lists.items():
            if all(columns):
                found.add(f"{table}.* except {_as_list(set().union(*columns))}{_IN_DOCUMENT}{name}")
    return frozenset(found)


def revealed_columns(scope: Scope, others: Collection[str]) -> list[str]:
    """Lists the `hidden_columns` of another version that these settings might let through in clear."""
    return sorted(each for each in set(others) - hidden_columns(scope) if _is_revealed(scope, each))


def _is_revealed(scope: Scope, text: str) -> bool:
    match = _COLUMN.fullmatch(text)
    if not (match and (tables := identifiers.parse(match[1]))):
        return True
    captures = _captures(scope, tables)
    if match[3] is None:
        column = identifiers.parse(match[2])
        return not (column and column.exact) or any(rules.shows(column.exact[1]) for rules, _ in captures)
    try:
        listed, end = json.JSONDecoder().raw_decode(match[3])
    except ValueError:
        return True
    _, in_document, document = match[3][end:].partition(_IN_DOCUMENT)
    meant = (rules for rules, within in captures if not in_document or within == document)
    return any(not rules.columns or any(map(rules.shows, set(rules.columns).difference(listed))) for rules in meant)


def _captures(scope: Scope, tables: TablePattern) -> Iterator[tuple[TableRules, str | None]]:
    """The rules by which the settings capture any table that the pattern matches, each with its document if any."""
    entries = scope.settings.tables
    for entry in (each for each in entries if each.pattern.overlaps(tables)):
        if name := entry.pattern.exact or tables.exact:
            yield scope.member_rules(*name, topic=""), None
        else:
            wider = (each for each in entries if each.pattern.covers(entry.pattern) or each.pattern.covers(tables))
            yield TableRules("", tuple(column for each in wider for column in each.hidden), entry.columns), None
    for document, settings in scope.settings.documents.items():
        for part in settings.parts():
            if part.table and tables.matches(*part.table):
                rules = scope.member_rules(*part.table, topic="")
                yield replace(rules, columns=part.columns or rules.columns), document
        if settings.sql or settings.key or settings.sql_texts:  # a query, or a view, may read any table
            wider = (each for each in entries if each.pattern.covers(tables))
            yield TableRules("", tuple(column for each in wider for column in each.hidden)), ""


def _as_list(names: Collection[str]) -> str:
    return json.dumps(sorted(set(names)), ensure_ascii=False)
