"""Replaces Flink's top-N over changing rows, in a compiled plan, with `TopN.java`.

At each change, Flink's own reads and writes one map of all its partition's sort keys. It can also keep rows that
were deleted, as with an OFFSET, and lose rows that only change places.
"""

import re
from typing import Any

import msgspec

_Json = dict[str, Any]

DESCRIPTION = "TopN"
_RANKS = ("stream-exec-rank_1", "stream-exec-sort-limit_1", "stream-exec-limit_1")
_CHANGES = ["INSERT", "UPDATE_BEFORE", "UPDATE_AFTER", "DELETE"]
_TEXT = "VARCHAR(2147483647)"
_NESTED = ("ARRAY", "MAP", "MULTISET", "ROW", "RAW", "STRUCTURED")
_TOKEN = re.compile(r"`(?:[^`]|``)*`|'(?:[^']|'')*'|.", re.DOTALL)


def with_own_top_n(text: str) -> str:
    plan = msgspec.json.decode(text)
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
    return msgspec.json.encode(plan).decode() if ranks else text


def _keeps_every_row(node: _Json) -> bool:
    """For good, that is. A row that expired from the middle of a heap would take those below it along."""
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
        "description": DESCRIPTION,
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
