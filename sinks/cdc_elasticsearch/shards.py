"""Asks the server about an index's shards, whose choice by routing is its own affair."""

from cdc_elasticsearch.client import SearchClient


def shards_of(client: SearchClient, index: str, routing: str | None = None) -> set[int]:
    """All of them, or the one that `routing` leads to."""
    if routing is None:
        answer = client.request("GET", f"/{index}/_settings/index.number_of_shards")
        return set(range(int(answer[index]["settings"]["index"]["number_of_shards"])))
    answer = client.request("GET", f"/{index}/_search_shards", routing=routing)
    return {copy["shard"] for copies in answer["shards"] for copy in copies}
