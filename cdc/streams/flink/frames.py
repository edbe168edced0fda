"""Makes LAG and running totals go row by row. In a RANGE frame, the events of a millisecond get one answer."""

import re
from decimal import Decimal

import msgspec

_RANGE = re.compile(r"\bRANGE\s+(?:BETWEEN\s+)?UNBOUNDED\b", re.IGNORECASE)
_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_encode = msgspec.json.Encoder(decimal_format="number").encode


def frames_by_rows(plan: str, query: str) -> str:
    """In the plan, since SQL may not give LAG a frame. A query that writes RANGE keeps it for its totals."""
    if '"overSpec"' not in plan:
        return plan
    opened, written = _decode(plan), _RANGE.search(query)
    for node in opened["nodes"]:
        for group in node.get("overSpec", {}).get("groups", ()):
            lags = any(call.get("internalName") == "$LAG$1" for call in group["aggCalls"])
            group["isRows"] |= group["lowerBound"]["kind"] == "UNBOUNDED_PRECEDING" and (lags or not written)
    return _encode(opened).decode()
