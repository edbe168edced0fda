"""Figures that would be slow to bring about: hundreds of tables, and a stream in a given state."""

from cdc.connector import Progress, StreamStatus
from cdc.health.figures import (
    ConnectorStatus,
    Freshness,
    Health,
    PipelineStatus,
    StatusReport,
    TableStatus,
    TrendPoint,
    ViewStatus,
)

NOON_MS = 1_767_268_800_000  # 2026-01-01


def large_look(tables=200):
    names = [f"t{number:03}" for number in range(tables)]
    listed = [TableStatus(f"public.{name}", f"shop.store.public.{name}", None, 0, None, 10) for name in names]
    listed[-2].refresh = Progress(250, 1000)
    listed[-2].health = Health("refreshing", "topic", listed[-2].topic, "It is being refreshed.")
    views = [ViewStatus("search", name, f"shop.store.public.{name}", "g", True, 0, lag_seconds=0) for name in names]
    views[-1].lag, views[-1].lag_seconds = 12_345, 300
    views.append(ViewStatus("search", "spend", "shop.spend", "g", True, 0, lag_seconds=0))
    stream = StreamStatus(
        inputs=["shop.store.public.t000", "clicks"],
        lag=4,
        watermark_ms=NOON_MS - 180_000,
        newest_ms=NOON_MS,
        held_by="clicks[1]",
        counted=1200,
        corrected=7,
        late=31,
        unreadable=2,
        ignored=5,
        checkpoint_ms=NOON_MS - 8000,
    )
    results = TableStatus("spend", "shop.spend", None, 0, None, 3)
    connectors = [
        ConnectorStatus("store", True, 0, 5000, NOON_MS, listed),
        ConnectorStatus("spend", True, checkpoint_ms=NOON_MS, tables=[results], stream=stream, inputs=stream.inputs),
    ]
    parts = [(name, part) for name in ("store", "spend") for part in ("source", "log")] + [("search", "views")]
    freshness = [Freshness(*part, 0, None) for part in parts]
    return StatusReport(
        PipelineStatus("shop", connectors, views), freshness, history=[TrendPoint(NOON_MS, 300, 1, 1, 5000)]
    )


def healthy_look(tables=3):
    look = large_look(tables)
    refreshed, delayed = look.status.connectors[0].tables[-2], look.status.views[-2]
    refreshed.refresh, refreshed.health, delayed.lag, delayed.lag_seconds = None, Health(), 0, 0
    look.writers = {table.topic: each.name for each in look.status.connectors for table in each.tables}
    for table in (table for each in look.status.connectors for table in each.tables):
        table.read_by = [view.label for view in look.status.views if view.topic == table.topic]
    return look


def without_figures(look, health):
    """As when Kafka is away, or has yet to answer: only what the file says is known."""
    connectors = [ConnectorStatus(each.name, inputs=each.inputs, health=health) for each in look.status.connectors]
    views = [ViewStatus(each.sink, each.name, each.topic, health=health) for each in look.status.views]
    freshness = [Freshness(each.component, each.part, 0, health.problem) for each in look.freshness]
    history = [TrendPoint(NOON_MS, None, None, None, None)]
    return StatusReport(PipelineStatus("shop", connectors, views), freshness, history=history, writers=look.writers)
