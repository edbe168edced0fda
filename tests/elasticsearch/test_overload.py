"""A server that is short of disk or memory is waited out."""

import pytest

from cdc import TransientError
from cdc.dev.servers import Elasticsearch
from tests.elasticsearch.looking import index_settings
from tests.sinks.direct import Direct
from tests.support.waiting import eventually

DISK = "cluster.routing.allocation.disk"
BLOCK = "index.blocks.read_only_allow_delete"


@pytest.mark.extended
def test_full_disk_and_overload_reject_no_row(make_rig, own_server):
    settings = {"indexing_pressure.memory.limit": "100kb", "cluster.info.update.interval": "10s"}
    rig = make_rig(own_server(Elasticsearch, settings=settings))
    items = Direct(rig, "search")
    with pytest.raises(TransientError, match=r"429.*rejected_execution"):
        items.apply(*(items.put(1, id=n, name="x " * 5000) for n in range(20)))

    changes = [items.put(2, id=1, name="a"), items.delete(2, id=2)]
    more_than_is_free = {f"{DISK}.watermark.{level}": "900tb" for level in ("low", "high", "flood_stage")}
    rig.search.cluster.put_settings(persistent={f"{DISK}.threshold_enabled": True, **more_than_is_free})
    eventually(lambda: BLOCK in index_settings(items))
    with pytest.raises(TransientError, match="flood-stage watermark"):
        items.apply(*changes)
    rig.search.cluster.put_settings(persistent=dict.fromkeys(more_than_is_free, "1b"))
    rig.search.indices.put_settings(index=items.generation.name, settings={BLOCK: None})  # as it would in 10 s
    assert (items.apply(*changes), set(items.rows())) == ([], {"1"})
