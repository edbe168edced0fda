"""An index's settings: ours, and the view's `settings` over them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from cdc.settings import invalid
from cdc_elasticsearch.mappings import MAX_DEPTH, MAX_FIELDS

GC_DELETES = "index.gc_deletes"
EXCLUDE_VECTORS = "index.mapping.exclude_source_vectors"  # which Elasticsearch does by default, from 9.2

_REPLICAS, _AUTO_EXPAND = "index.number_of_replicas", "index.auto_expand_replicas"
_ZONES = re.compile(r"multiple of total awareness attributes \[(\d+)\]")  # as on Amazon's Multi-AZ with Standby
_DEFAULTS = {
    GC_DELETES: "10m",  # well past the lifetime of a batch, and no longer, since remembered deletes take heap
    "index.mapping.total_fields.limit": MAX_FIELDS,
    "index.mapping.depth.limit": MAX_DEPTH,
}
_MIN_GC_SECONDS = 300  # a batch lives for a minute, and its last request may then wait in the server's queues
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_USE_PIPELINE = "name the pipeline in the view's `pipeline`, so that `cdc verify` knows of it."
# Why each is refused, and the values with which it is harmless.
_REFUSED: dict[str, tuple[str, tuple[str, ...]]] = {
    "index.default_pipeline": (_USE_PIPELINE, ("_none",)),
    "index.final_pipeline": (_USE_PIPELINE, ("_none",)),
    "index.routing_partition_size": ("a routing value must lead to one shard.", ("1",)),
    "index.mapping.source.mode": ("`cdc verify` needs each _source as it was written.", ("stored",)),
    "index.derived_source.enabled": ("`cdc verify` needs each _source as it was written.", ("false",)),
    EXCLUDE_VECTORS: ("`cdc verify` needs each _source as it was written.", ("false",)),
    "index.append_only.enabled": ("rows are updated and deleted.", ("false",)),
    "index.mode": ("only a standard index keeps ids and sources as they were written.", ("standard", "lookup")),
}


def normalized(given: Mapping[str, Any]) -> dict[str, Any]:
    """One spelling for each setting, dotted and with `index.`, so that a mere respelling needs no rebuild."""
    settings: dict[str, Any] = {}
    for path, value in _flattened(given):
        name = f"index.{path.removeprefix('index.')}"
        if name in settings:
            raise invalid(f"{name} is given twice.")
        if name in _REFUSED and str(value).lower() not in _REFUSED[name][1]:
            raise invalid(f"{name} cannot be set: {_REFUSED[name][0]}")
        settings[name] = value
    if GC_DELETES in settings and _seconds(str(settings[GC_DELETES])) < _MIN_GC_SECONDS:
        raise invalid("gc_deletes must be 5m or more. With less, a late write could bring a deleted row back.")
    return settings


def with_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    # The server would let this default override a number that the user chose.
    replicas = {} if _REPLICAS in settings else {_AUTO_EXPAND: "0-1"}
    return {**_DEFAULTS, **replicas, **settings}


def adapted(sent: Mapping[str, Any], given: Mapping[str, Any], reason: str) -> dict[str, Any] | None:
    """What to send instead, if the server's reason is about a setting that we chose, and not the view."""
    if f"unknown setting [{EXCLUDE_VECTORS}]" in reason and EXCLUDE_VECTORS in sent:
        return {name: value for name, value in sent.items() if name != EXCLUDE_VECTORS}
    if (zones := _ZONES.search(reason)) and _AUTO_EXPAND in sent and _AUTO_EXPAND not in given:
        return {name: value for name, value in sent.items() if name != _AUTO_EXPAND} | {_REPLICAS: int(zones[1]) - 1}
    return None


def _flattened(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from ((f"{name}.{rest}", inner) for rest, inner in _flattened(value))
        else:
            yield name, value


def _seconds(duration: str) -> float:
    match = re.fullmatch(r"(\d+) *(ms|s|m|h|d)", duration.strip())
    return int(match[1]) * _SECONDS[match[2]] if match else 0
