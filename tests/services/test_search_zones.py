"""OpenSearch that wants a copy of each shard in each of three zones, as Amazon's Multi-AZ with Standby does."""

import pytest

from cdc import FatalError
from cdc.dev.servers import OpenSearch
from tests.elasticsearch.looking import index_settings
from tests.sinks.direct import Direct

THREE_ZONES = {
    "node.attr.zone": "a",
    "cluster.routing.allocation.awareness.attributes": "zone",
    "cluster.routing.allocation.awareness.force.zone.values": "a,b,c",
    "cluster.routing.allocation.awareness.balance": "true",
}


def test_index_gets_a_copy_for_each_zone_unless_the_view_says_otherwise(make_rig, own_server):
    rig = make_rig(own_server(OpenSearch, settings=THREE_ZONES))
    for own in ({"number_of_replicas": 1}, {"auto_expand_replicas": "0-1"}):
        with pytest.raises(FatalError, match="multiple of total awareness attributes"):
            Direct(rig, "search", settings=own)
    items = Direct(rig, "search")
    assert index_settings(items)["index.number_of_replicas"] == "2"
    assert items.apply(items.put(1, id=1, name="a")) == []
    assert items.rows() == {"1": {"id": 1, "name": "a"}}
