"""Lists the indexes of many views at once, to show which of them have changed."""

from collections.abc import Collection
from typing import Any

from more_itertools import constrained_batches

from cdc_elasticsearch.client import SearchClient
from cdc_elasticsearch.indexes import LISTED

_PATH_BYTES = 3000  # the server takes a request line of 4 kB


def indexes_by_alias(client: SearchClient, aliases: Collection[str]) -> dict[str, dict[str, Any]]:
    """For each view's alias, all that `ViewIndexes.all` would be told."""
    found: dict[str, dict[str, Any]] = {alias: {} for alias in aliases}
    patterns = (f"{alias},{alias}-cdc-*" for alias in aliases)
    for some in constrained_batches(patterns, _PATH_BYTES, get_len=_escaped_length, strict=False):
        query = {"ignore_unavailable": "true", "expand_wildcards": "all", "filter_path": LISTED}
        for name, description in client.request("GET", f"/{','.join(some)}", None, (), **query).items():
            for alias in found.keys() & {name, name.rpartition("-cdc-")[0], *description.get("aliases", ())}:
                found[alias][name] = description
    return found


def _escaped_length(pattern: str) -> int:
    return (len(pattern) if pattern.isascii() else 3 * len(pattern.encode())) + 1
