"""What a compiled plan says about its query."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from cdc.streams.flink import top_n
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
    description: str = ""

    @property
    def kind(self) -> str:
        if self.description == top_n.DESCRIPTION:
            return "rank"
        return self.type.removeprefix("stream-exec-").rpartition("_")[0]

    @property
    def waits(self) -> bool:
        """For the watermark."""
        if self.kind == "deduplicate":
            return self.output_insert_only  # one that may take a row back has no need to
        return self.kind not in _TIMELESS and "invocation=[current_rows(" not in self.description


class _Edge(Struct):
    source: int
    target: int


class Plan(Struct):
    nodes: list[_Node]
    edges: list[_Edge]

    @property
    def timed(self) -> bool:
        return any(node.waits for node in self.nodes)

    @property
    def updating(self) -> bool:
        return any(node.input_changelog_mode != ["INSERT"] for node in self.nodes if node.kind == "sink")

    def readers_of(self, table: str) -> set[str]:
        """The kinds of operator that do more with its rows than pass them on."""
        return {kind for scan in self._scans(table) for kind in self._after(scan)}

    @property
    def waiting_kinds(self) -> set[str]:
        return {node.kind for node in self.nodes if node.waits}

    def kinds_after(self, table: str) -> set[str]:
        return {node.kind for node in self._downstream(table)}

    def waits_on(self, table: str) -> bool:
        return any(node.waits for node in self._downstream(table))

    def can_retract(self, table: str) -> bool:
        """Whether all that is done with its rows has a form that takes a row back."""
        return not any(node.waits and node.kind != "deduplicate" for node in self._downstream(table))

    def _scans(self, table: str) -> list[_Node]:
        scans = ((node, node.scan_table_source) for node in self.nodes)
        return [node for node, scan in scans if scan and scan.table.identifier.endswith(quoted(table))]

    def _downstream(self, table: str) -> list[_Node]:
        reached = {node.id for node in self._scans(table)}
        while more := {edge.target for edge in self.edges if edge.source in reached} - reached:
            reached |= more
        return [node for node in self.nodes if node.id in reached]

    def _after(self, node: _Node) -> Iterator[str]:
        targets = {edge.target for edge in self.edges if edge.source == node.id}
        for each in self.nodes:
            if each.id in targets:
                yield from self._after(each) if each.kind in _PASSING else [each.kind]


def open_plan(text: str) -> Plan:
    return msgspec.json.decode(text, type=Plan)
