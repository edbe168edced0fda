"""What a compiled plan says about its query."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from cdc.streams.flink.types import quoted

# These never look at the watermark. Any other is taken to, which at worst calls an event late that need not be.
_TIMELESS = {
    "calc",
    "changelog-normalize",
    "correlate",
    "drop-update-before",
    "exchange",
    "expand",
    "group-aggregate",
    "join",
    "limit",
    "rank",
    "sink",
    "sort-limit",
    "table-source-scan",
    "union",
    "values",
    "watermark-assigner",
}
_PASSING = {"calc", "drop-update-before", "exchange", "watermark-assigner"}


class _Table(Struct):
    identifier: str


class _Scan(Struct):
    table: _Table


class _Node(Struct, rename="camel"):
    id: int
    type: str
    scan_table_source: _Scan | None = None
    input_changelog_mode: list[str] = []
    output_insert_only: bool = False

    @property
    def kind(self) -> str:
        return self.type.removeprefix("stream-exec-").rpartition("_")[0]


class _Edge(Struct):
    source: int
    target: int


class Plan(Struct):
    nodes: list[_Node]
    edges: list[_Edge]

    @property
    def timed(self) -> bool:
        # One that may take a row back has no need to wait.
        eager = (node for node in self.nodes if node.kind != "deduplicate" or node.output_insert_only)
        return any(node.kind not in _TIMELESS for node in eager)

    @property
    def updating(self) -> bool:
        return any(node.input_changelog_mode != ["INSERT"] for node in self.nodes if node.kind == "sink")

    def readers_of(self, table: str) -> set[str]:
        """The kinds of operator that do more with its rows than pass them on."""
        scans = (node for node in self.nodes if node.scan_table_source)
        own = (n for n in scans if n.scan_table_source and n.scan_table_source.table.identifier.endswith(quoted(table)))
        return {kind for scan in own for kind in self._after(scan)}

    def _after(self, node: _Node) -> Iterator[str]:
        targets = {edge.target for edge in self.edges if edge.source == node.id}
        for each in self.nodes:
            if each.id in targets:
                yield from self._after(each) if each.kind in _PASSING else [each.kind]


def open_plan(text: str) -> Plan:
    return msgspec.json.decode(text, type=Plan)
