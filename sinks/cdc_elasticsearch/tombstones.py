"""Makes an index forget deletes whose versions were pushed ahead of the log's, and would refuse every write.

No request lowers a version. So the index forgets all of its deletes, for a moment.
"""

import re
from collections.abc import Sequence

from cdc_elasticsearch import bulk
from cdc_elasticsearch.client import SearchClient
from cdc_elasticsearch.documents import DocumentAddress
from cdc_elasticsearch.index_settings import GC_DELETES, with_defaults
from cdc_elasticsearch.indexes import ViewIndex, refresh

FORGET_AT_ONCE = "-1"  # no user's setting can be this, so a worker that finds it knows to put it right

_CURRENT_VERSION = re.compile(r".*current version \[(\d+)\]", re.DOTALL)


def ahead(
    client: SearchClient, index: ViewIndex, places: Sequence[DocumentAddress], newest_version: int
) -> list[DocumentAddress]:
    """Those with a higher version. Only the refusal of a write tells a delete's, and version 0 replaces nothing."""
    results = bulk.delete(client, index.name, [bulk.BulkAction(place, 0) for place in places])
    versions = (_CURRENT_VERSION.match(result.error["reason"]) if result.error else None for result in results)
    return [place for place, held in zip(places, versions, strict=True) if held and int(held[1]) > newest_version]


def forget(client: SearchClient, index: ViewIndex) -> None:
    try:
        _set(client, index, FORGET_AT_ONCE)
        refresh(client, index.name)  # which is when they are dropped
    finally:
        remember(client, index)


def remember(client: SearchClient, index: ViewIndex) -> None:
    _set(client, index, with_defaults(index.meta.definition.get("settings", {}))[GC_DELETES])


def _set(client: SearchClient, index: ViewIndex, duration: str) -> None:
    client.request("PUT", f"/{index.name}/_settings", {GC_DELETES: duration})
