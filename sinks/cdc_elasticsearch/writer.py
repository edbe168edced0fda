"""Applies a batch to an index, and leaves each row in one place at most."""

from collections.abc import Sequence
from itertools import count

from cdc import Batch, Change, Generation, Rejection
from cdc_elasticsearch import bulk
from cdc_elasticsearch.bulk import Outcome
from cdc_elasticsearch.client import Client, describe
from cdc_elasticsearch.documents import Documents, Place
from cdc_elasticsearch.indexes import write_alias
from cdc_elasticsearch.ingest import Pipeline, is_missing_pipeline
from cdc_elasticsearch.shards import shards_of

_DELETES_A_REQUEST = 10_000


class Writer:
    def __init__(self, client: Client, documents: Documents, pipeline: str | None) -> None:
        self._client = client
        self._documents = documents
        self._pipeline = Pipeline(client, pipeline) if pipeline else None
        self._routings: dict[str, list[str]] = {}

    def write(self, generation: Generation, batch: Batch) -> list[Rejection]:
        index, changes = generation.name, batch.changes
        places = [self._documents.place(change) for change in changes]
        sources = [change.row and self._documents.source(change.schema, change.row) for change in changes]
        if self._pipeline:
            self._pipeline.try_out(write_alias(index), zip(places, sources, strict=True))
        operations = list(map(bulk.operation, places, (change.version for change in changes), sources))
        pipeline = self._pipeline and self._pipeline.name
        results = bulk.send(self._client, index, operations, batch.require_fresh, pipeline)

        rejections, deletes = [], []
        for change, place, result in zip(changes, places, results, strict=True):
            if self._pipeline and change.row:
                self._require_undiverted(self._pipeline, index, change, place, result)
            outcome = bulk.settle(self._client, index, result)
            if outcome is Outcome.REJECTED:
                rejections.append(Rejection(change, describe(result.error)))
            elif self._documents.can_move(change.schema) and len(routings := self._one_routing_a_shard(generation)) > 1:
                # Each shard gets each version, as the row or as a delete, and so converges by itself. The row's
                # own shard has this version by now, and refuses the delete.
                deletes += [bulk.operation(Place(place.id, routing), change.version, None) for routing in routings]
            elif outcome is Outcome.DROPPED:
                deletes.append(bulk.operation(place, change.version, None))
        self._delete(index, deletes, batch)
        return rejections

    def _delete(self, index: str, deletes: Sequence[bytes], batch: Batch) -> None:
        for start in range(0, len(deletes), _DELETES_A_REQUEST):
            bulk.delete(self._client, index, deletes[start : start + _DELETES_A_REQUEST], batch.require_fresh)

    @staticmethod
    def _require_undiverted(pipeline: Pipeline, index: str, change: Change, place: Place, result: bulk.Result) -> None:
        if result.error and is_missing_pipeline(result.error):
            raise pipeline.missing(describe(result.error))
        if result.index not in (None, index, write_alias(index)):
            raise pipeline.diverts("_index")
        if result.id not in (None, place.id):
            raise pipeline.diverts("_id")
        if result.outcome is Outcome.APPLIED and result.version != change.version:
            raise pipeline.diverts("_version")

    def _one_routing_a_shard(self, generation: Generation) -> list[str]:
        if generation.id not in self._routings:
            unmet, routings = shards_of(self._client, generation.name), []
            for routing in map(str, count()):
                if met := unmet & shards_of(self._client, generation.name, routing=routing):
                    routings.append(routing)
                    unmet -= met
                if not unmet:
                    break
            self._routings[generation.id] = routings
        return self._routings[generation.id]
