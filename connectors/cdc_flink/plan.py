"""Reads and edits a compiled Flink plan."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Struct

from cdc_flink.build import StreamInput
from cdc_flink.tables import quoted, staged_table

_Json = dict[str, Any]

_TOP_N = "TopN"
_RANKS = ("stream-exec-rank_1", "stream-exec-sort-limit_1", "stream-exec-limit_1")
_CHANGES = ["INSERT", "UPDATE_BEFORE", "UPDATE_AFTER", "DELETE"]
_TEXT = "VARCHAR(2147483647)"
_NESTED = ("ARRAY", "MAP", "MULTISET", "ROW", "RAW", "STRUCTURED")
_TOKEN = re.compile(r"`(?:[^`]|``)*`|'(?:[^']|'')*'|.", re.DOTALL)

_PASSING = {"calc", "drop-update-before", "exchange", "watermark-assigner"}
# These never look at the watermark. Any other is assumed to, which at worst marks an event as late needlessly.
_TIMELESS = _PASSING | {
    "changelog-normalize",
    "correlate",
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
}

_RANGE = re.compile(r"\bRANGE\s+(?:BETWEEN\s+)?UNBOUNDED\b", re.IGNORECASE)
_decode = msgspec.json.Decoder(float_hook=Decimal).decode  # a float would round a long literal
_encode = msgspec.json.Encoder(decimal_format="number").encode


class _PlanNode(Struct, rename="camel"):
    """One operator of a plan."""

    id: int
    type: str
    scan_table_source: _Json | None = None
    input_changelog_mode: list[str] = []
    output_insert_only: bool = False
    description: str = ""

    @property
    def kind(self) -> str:
        if self.description == _TOP_N:
            return "rank"
        return self.type.removeprefix("stream-exec-").rpartition("_")[0]

    @property
    def waits(self) -> bool:
        """Whether this operator waits for the watermark."""
        if self.kind == "deduplicate":
            return self.output_insert_only  # one that may retract rows need not wait
        return self.kind not in _TIMELESS and "invocation=[current_rows(" not in self.description


class _PlanEdge(Struct):
    """The flow of rows from one node to another."""

    source: int
    target: int


class FlinkPlan(Struct):
    """What a compiled plan says about its query."""

    nodes: list[_PlanNode]
    edges: list[_PlanEdge]

    @property
    def updating(self) -> bool:
        return any(node.input_changelog_mode != ["INSERT"] for node in self.nodes if node.kind == "sink")

    def readers_of(self, source: StreamInput) -> set[str]:
        """The kinds of operator that do more with its rows than pass them on."""
        return {kind for scan in self._scans(source) for kind in self._after(scan)}

    @property
    def waiting_kinds(self) -> set[str]:
        """The kinds of its operators that wait for the watermark."""
        return {node.kind for node in self.nodes if node.waits}

    def kinds_after(self, source: StreamInput) -> set[str]:
        return {node.kind for node in self._downstream(source)}

    def waits_on(self, source: StreamInput) -> bool:
        return any(node.waits for node in self._downstream(source))

    def can_retract(self, source: StreamInput) -> bool:
        """Whether every operator that reads this input's rows supports retractions."""
        return not any(node.waits and node.kind != "deduplicate" for node in self._downstream(source))

    def _scans(self, source: StreamInput) -> list[_PlanNode]:
        name, scans = quoted(staged_table(source.name)), ((node, node.scan_table_source) for node in self.nodes)
        return [node for node, scan in scans if scan and scan["table"]["identifier"].endswith(name)]

    def _downstream(self, source: StreamInput) -> list[_PlanNode]:
        reached = {node.id for node in self._scans(source)}
        while more := {edge.target for edge in self.edges if edge.source in reached} - reached:
            reached |= more
        return [node for node in self.nodes if node.id in reached]

    def _after(self, node: _PlanNode) -> Iterator[str]:
        targets = {edge.target for edge in self.edges if edge.source == node.id}
        for each in self.nodes:
            if each.id in targets:
                yield from self._after(each) if each.kind in _PASSING else [each.kind]


open_plan = msgspec.json.Decoder(FlinkPlan).decode


def edit_plan(text: str, query: str) -> str:
    """Changes what SQL cannot ask Flink for."""
    plan = _decode(text)
    _frame_by_rows(plan, query)
    _replace_top_n(plan)
    return text if plan == _decode(text) else _encode(plan).decode()


def _frame_by_rows(plan: _Json, query: str) -> None:
    """Makes LAG and running totals go row by row. In a RANGE frame, the events of a millisecond get one answer.

    SQL may not give LAG a frame. A query that writes RANGE keeps it for its totals.
    """
    for node in plan["nodes"]:
        for group in node.get("overSpec", {}).get("groups", ()):
            lags = any(call.get("internalName") == "$LAG$1" for call in group["aggCalls"])
            if group["lowerBound"]["kind"] == "UNBOUNDED_PRECEDING" and (lags or not _RANGE.search(query)):
                group["isRows"] = True


def _replace_top_n(plan: _Json) -> None:
    """Puts `TopN.java` in the place of Flink's top-N over changing rows.

    At each change, Flink's own reads and writes one map of all its partition's sort keys. It can also keep rows that
    were deleted, as with an OFFSET, and lose rows that only change places.
    """
    ranks = [node for node in plan["nodes"] if _keeps_every_row(node) and _can_sort(node)]
    for new_id, rank in enumerate(ranks, max(node["id"] for node in plan["nodes"]) + 1):
        common = {"id": rank["id"], "inputProperties": rank["inputProperties"]}
        function, projection = _replacement(rank)
        plan["nodes"][plan["nodes"].index(rank)] = common | (projection or function)
        if projection:
            [edge] = (each for each in plan["edges"] if each["target"] == rank["id"])
            plan["nodes"].append(common | function | {"id": new_id})
            plan["edges"].append(edge | {"source": new_id})
            edge["target"] = new_id


def _keeps_every_row(node: _Json) -> bool:
    """Whether a node is a top-N whose state never expires. A row that expired from a heap would lose its subtree."""
    return (
        node["type"] in _RANKS
        and node["rankStrategy"]["type"] == "Retract"
        and node["rankRange"]["type"] == "Constant"
        and node["rankRange"]["end"] > 0
        and all(state["ttl"] == "0 ms" for state in node["state"])
    )


def _can_sort(rank: _Json) -> bool:
    fields = _field_types(rank["outputType"])
    types = (fields[each["index"]] for each in _sort_fields(rank))
    return not any((each if isinstance(each, str) else each["type"]).startswith(_NESTED) for each in types)


def _sort_fields(rank: _Json) -> list[_Json]:
    return list(rank.get("orderBy", {}).get("fields", []))


def _replacement(rank: _Json) -> tuple[_Json, _Json | None]:
    """The function, and a projection that drops the partition's columns, which Flink puts in front of its rows."""
    fields, numbered = _field_types(rank["outputType"]), rank.get("outputRowNumber", False)
    keys = rank.get("partition", {}).get("fields", [])
    order = ",".join(
        f"{each['index']} {'ASC' if each['isAscending'] else 'DESC'} {'LAST' if each['nullIsLast'] else 'FIRST'}"
        for each in _sort_fields(rank)
    )
    given, output = _row_of(fields[:-1] if numbered else fields), _row_of([*(fields[key] for key in keys), *fields])
    default = {"kind": "CALL", "syntax": "SPECIAL", "internalName": "$DEFAULT$1", "operands": []}
    operands = [
        {"kind": "TABLE_ARG_CALL", "inputIndex": 0, "partitionKeys": keys, "orderKeys": [], "type": given},
        {"kind": "LITERAL", "value": numbered, "type": "BOOLEAN NOT NULL"},
        {"kind": "LITERAL", "value": max(0, rank["rankRange"]["start"] - 1), "type": "BIGINT NOT NULL"},
        {"kind": "LITERAL", "value": rank["rankRange"]["end"], "type": "BIGINT NOT NULL"},
        {"kind": "LITERAL", "value": order, "type": f"{_TEXT} NOT NULL"},
        default | {"type": "DESCRIPTOR"},  # on_time
        default | {"type": _TEXT},  # uid
    ]
    function = {
        "type": "stream-exec-process-table-function_1",
        "description": _TOP_N,
        "uid": f"top-n-{rank['id']}",
        "functionCall": {"kind": "CALL", "class": "cdc.TopN", "operands": operands, "type": output},
        "inputChangelogModes": [_CHANGES],
        "outputChangelogMode": _CHANGES,
        "outputType": output,
    }
    projection = {
        "type": "stream-exec-calc_1",
        "description": "Calc",
        "projection": [
            {"kind": "INPUT_REF", "inputIndex": index, "type": each} for index, each in enumerate(fields, len(keys))
        ],
        "condition": None,
        "outputType": rank["outputType"],
    }
    return function, projection if keys else None


def _row_of(types: list[Any]) -> _Json:
    fields = [{"name": f"f{index}", "fieldType": each} for index, each in enumerate(types)]
    return {"type": "ROW", "nullable": False, "fields": fields}


def _field_types(row_type: Any) -> list[Any]:
    """A plan has a type as SQL text, or as an object where that cannot say it."""
    if not isinstance(row_type, str):
        return [each["fieldType"] for each in row_type["fields"]]
    types, depth = [], 0
    for token in _TOKEN.findall(row_type):
        depth -= token in ">)"
        if depth == 1 and token.startswith("`"):
            types.append("")
        elif depth and types and (depth, token) != (1, ","):
            types[-1] += token
        depth += token in "<("
    return [each.strip() for each in types]
