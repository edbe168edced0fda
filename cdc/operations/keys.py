"""Turns a key as a person types it into the very bytes that its topic has."""

import re
from collections.abc import Sequence
from contextlib import closing, suppress
from uuid import UUID

import msgspec
import structlog
from msgspec import Raw

from cdc.errors import ConfigError, FatalError, TransientError
from cdc.health.figures import printable
from cdc.kafka.checkpoint import TopicCheckpoint
from cdc.lookup import RowLookup
from cdc.pipeline import CapturedSource, LoadedPipeline
from cdc.rows import NULL, decode_row, text_of
from cdc.schema import Schema, Type

log = structlog.get_logger()

_UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError)
_BOOLEANS = {"true": b"true", "t": b"true", "false": b"false", "f": b"false"}
_PART = re.compile(r"((?:[^:\\]|\\.?)*+):", re.DOTALL)
_ESCAPE = re.compile(r"\\([:\\])")


def topic_keys(
    pipeline: LoadedPipeline, source: CapturedSource, record: TopicCheckpoint | None, texts: Sequence[str]
) -> list[bytes]:
    """While the source cannot be asked, a key must be typed as its events have it."""
    if record is None or record.schema is None:
        raise FatalError(f"Nothing has been written to {source.topic} yet.", "`cdc run` does that.")
    keys = [topic_key(text, record.schema) for text in texts]
    try:
        if lookup := pipeline.connectors[source.connector].look_up(source.topic, bytes(record.state)):
            with closing(lookup):
                keys = [topic_key(text, record.schema, lookup) for text in texts]
    except TransientError as error:
        log.warning("The source cannot say how it spells the keys, so they are taken as typed", because=error.problem)
    return list(dict.fromkeys(keys))


def topic_key(text: str, schema: Schema, lookup: RowLookup | None = None) -> bytes:
    """Takes an id such as `7` or `7:en`, or the key's JSON. Raises `ConfigError` if no row can have such a key."""
    try:
        values = _values_in(text.encode().decode(), schema)
        if lookup and any(values[name] is None and kind != "json" for name, kind in schema.key_kinds):
            raise ValueError("a table's or a document's key has no NULL")
        key = msgspec.json.encode({name: Raw(_json_of(values[name], schema.type_of(name))) for name in schema.key})
        return lookup.spell(key) if lookup else key
    except _UNREADABLE as why:
        columns = ", ".join(f"{name} ({schema.type_of(name).name})" for name in schema.key)
        as_json = ", ".join(f'"{name}": ...' for name in schema.key)
        raise ConfigError(
            f"'{printable(text)}' is not a key of {schema.topic}: {printable(str(why))}.",
            f"The key is {columns}. Write {':'.join(schema.key).upper()}, or '{{{as_json}}}'.",
        ) from None


def _values_in(text: str, schema: Schema) -> dict[str, str | None]:
    """Each key column's value as text."""
    names, kinds = schema.key, [kind for _, kind in schema.key_kinds]
    if text.lstrip().startswith("{"):
        with suppress(*_UNREADABLE):
            if (fields := decode_row(text)).keys() == set(names):
                return {name: text_of(fields[name], kind) for name, kind in schema.key_kinds}
        is_id = len(names) == 1 and ":" not in text  # such as a UUID in braces
        if not is_id and kinds[0] not in ("json", "record", "array"):
            raise ValueError(f"it is not a JSON object of {', '.join(names)}")
    if len(names) == 1:
        return {names[0]: text}
    parts = [_ESCAPE.sub(r"\1", part) for part in _PART.findall(f"{text}:")]
    times = [number for number, kind in enumerate(kinds) if kind.startswith("time")]
    takers = times or [number for number, kind in enumerate(kinds) if kind in ("text", "label")]
    if (surplus := len(parts) - len(names)) > 0 and len(takers) == 1:  # one value has colons of its own
        own = slice(takers[0], takers[0] + surplus + 1)
        parts[own] = [":".join(parts[own])]
    elif len(parts) == 1:
        parts = [part.strip() for part in text.split(",")]
    if len(parts) != len(names):
        raise ValueError(f"it needs {len(names)} values, and has {len(parts)}")
    return dict(zip(names, parts, strict=True))


def _json_of(text: str | None, of: Type) -> bytes:
    if text is None:
        return NULL
    if of.kind == "integer":
        if not re.fullmatch(r"\s*[+-]?[0-9]+\s*", text):
            raise ValueError("a whole number is needed")
        return b"%d" % int(text)
    if of.kind == "boolean":
        if text.lower() not in _BOOLEANS:
            raise ValueError("true or false is needed")
        return _BOOLEANS[text.lower()]
    with suppress(*_UNREADABLE):  # the source may know another spelling
        if of.kind in ("float", "json", "array", "record"):
            return msgspec.json.format(text.encode(), indent=-1)
        if of.name == "uuid":
            text = str(UUID(text.strip()))
    return msgspec.json.encode(text)
