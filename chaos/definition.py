"""The pipeline file, in each version that an edit gives it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

_BASE = Path(__file__).with_name("pipeline.yaml")
_SHOWN = ("id", "name", "shelf", "price", "rev")
_STATEMENT = """\
SELECT a.id, a.name, a.rev, count(o.id) AS orders, sum(o.amount) AS total,
       sum((SELECT max(quantity) FROM lines WHERE order_id = o.id))::bigint AS largest
  FROM accounts a LEFT JOIN orders o ON o.account_id = a.id
 GROUP BY a.id
"""
_DAYS = {
    "from": "readings",
    "time": "taken_at",
    "window": {"tumbling": "1d"},
    "by": ["sensor"],
    "compute": {"n": "count(*)", "total": "sum(`value`)"},
}
_RULES = """\
def priced(row):
    return {{**row, "gross": row["price"] * {factor}}}
"""


@dataclass(frozen=True)
class Definition:
    """The settings after `embedded` are of the table `products` and its two views."""

    has_products: bool = True  # the soak and the test of backpressure measure the pipeline without them
    has_stateless_views: bool = True  # and without these
    has_sessions: bool = True  # and without this table and the Redis Cluster
    has_bursts: bool = True  # and without their table, its stream, and the document in SQL
    is_verified: bool = True  # and without `verify:`
    embedded: tuple[str, ...] = ("name",)  # an invoice's columns of its account
    name_type: str = "keyword"
    shelves: tuple[int, ...] = (0, 1, 2)  # that pass the filter
    columns: tuple[str, ...] = ()  # all, if there are none
    excluded: tuple[str, ...] = ()
    factor: int = 2  # in the transform's code

    @property
    def sinks(self) -> list[str]:
        return list(self._settings()["sinks"])

    @property
    def verifiable_views(self) -> list[str]:
        sinks = {name: sink["views"] for name, sink in self._settings()["sinks"].items() if sink["type"] != "webhook"}
        return [
            f"{sink}.{name}" for sink in sinks for name, view in sinks[sink].items() if view.get("as") != "invalidate"
        ]

    def write(self, folder: Path) -> Path:
        folder.mkdir(parents=True)
        (folder / "rules.py").write_text(_RULES.format(factor=self.factor))
        file = folder / "pipeline.yaml"
        file.write_text(json.dumps(self._settings(), indent=2))
        return file

    def _settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = YAML(typ="safe").load(_BASE)
        store, sinks = settings["connectors"]["store"], settings["sinks"]
        store["documents"]["invoice"]["embed"]["account"]["columns"] = self.embedded
        if not self.is_verified:
            del settings["verify"]
        if self.has_products:
            # Unlisted, a column that is renamed just before its table is swapped passes for new, and is held back.
            hiding = {"columns": _SHOWN, "exclude": self.excluded} if self.excluded else {}
            store["tables"].append({"name": "products", **hiding})
            shape = {"from": "products", "where": {"shelf": self.shelves}, "transform": "rules:priced"}
            shape |= {"columns": self.columns} if self.columns else {}
            mappings = {"properties": {"name": {"type": self.name_type}}}
            sinks["search"]["views"]["products"] = {**shape, "index": "chaos-products", "mappings": mappings}
            sinks["cache"]["views"]["product"] = {**shape, "as": "hash", "key": "product:{id}"}
        if self.has_sessions:
            store["tables"].append("sessions")
            views = sinks["cache"]["views"]
            views["token"] = {
                "from": "sessions",
                "key": "token:{token}",
                "columns": ["id"],
                "expires_at": "valid_until",
            }
            sharded = {f"sharded_{name}": views[name] for name in ("order", "spend", "token")}
            sinks["shards"] = {"type": "redis", "url": "${REDIS_CLUSTER_URL}", "views": sharded}
        if self.has_stateless_views:
            changes = {"from": "orders", "start": "beginning"}
            solvent = {"from": "accounts", "start": "beginning", "where": {"balance": {"gte": 0}}}
            views = {"changes": changes, "solvent": solvent}
            sinks["hooks"] = {"type": "webhook", "url": "${HOOK_URL}", "secret": "${HOOK_SECRET}", "views": views}
            sinks["cache"]["views"]["pages"] = {"from": "orders", "as": "invalidate", "key": "page:{amount}:{id}"}
        if self.has_bursts:
            store["tables"].append("readings")
            store["documents"]["statement"] = {"sql": _STATEMENT, "key": ["id"]}
            settings |= {"streams": {"days": _DAYS}, "flink": {"state": "${FLINK_STATE}"}}
            for view, source in (("readings", "readings"), ("statements", "statement"), ("daily", "days")):
                sinks["search"]["views"][view] = {"from": source, "index": f"chaos-{view}"}
            sinks["cache"]["views"]["reading"] = {"from": "readings", "as": "hash", "key": "reading:{id}"}
        return settings


BARE = Definition(
    has_products=False, has_stateless_views=False, has_sessions=False, has_bursts=False, is_verified=False
)
