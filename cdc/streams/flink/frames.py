"""Makes LAG and running totals go row by row. In a RANGE frame, the events of a millisecond get one answer."""

from decimal import Decimal

import msgspec

_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_encode = msgspec.json.Encoder(decimal_format="number").encode


def frames_by_rows(plan: str) -> str:
    """In the plan, since SQL may not give LAG a frame."""
    if '"overSpec"' not in plan:
        return plan
    opened = _decode(plan)
    for node in opened["nodes"]:
        for group in node.get("overSpec", {}).get("groups", ()):
            group["isRows"] |= group["lowerBound"]["kind"] == "UNBOUNDED_PRECEDING"
    return _encode(opened).decode()
