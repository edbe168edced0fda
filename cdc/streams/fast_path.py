"""Stages a run of plain inserts that are surely on time, in under half the time that judging each one takes.

It stops at any other record, and so decides nothing that `judge.py` would not.
"""

from collections import deque
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, TypedDict

import msgspec

from cdc.event import EventSource
from cdc.log.records import Record
from cdc.streams.blueprint import Input
from cdc.streams.input_values import EARLIEST_MS, Values, plain_type
from cdc.streams.staging import RECORD_BYTES
from cdc.streams.tables import TIME_COUNT


class Inserts(NamedTuple):
    rows: list[Values]
    last: Record
    newest_ms: int
    commit_ms: int


class FastPath:
    @classmethod
    def of(cls, spec: Input) -> "FastPath | None":
        """None unless the rows are staged as they are, with their time as a number."""
        clock, types = spec.clock, {each.name: plain_type(each.type) for each in spec.schema.columns}
        adds_more = spec.calendar or spec.ordered or spec.fine or spec.as_text or spec.from_stream
        if not (spec.role == "events" and spec.exact and clock and clock.kind == "column") or adds_more or clock.sent:
            return None
        return None if None in types.values() else cls(spec, clock.column, clock.delay_ms, types)

    def __init__(self, spec: Input, column: str, delay_ms: int, types: dict[str, Any]) -> None:
        zoned = spec.schema.type_of(column).kind == "timestamptz"
        row = TypedDict("Row", types | {column: datetime})  # type: ignore[misc]
        fields = [("after", row), ("op", Literal["c"]), ("version", int), ("source", EventSource)]
        self._decode = msgspec.json.Decoder(msgspec.defstruct("Insert", fields, gc=False)).decode
        self._time_of: Any = dict.pop if column in spec.gate_only else dict.get
        self._column, self._delay_ms, self._schema = column, delay_ms, spec.schema
        self._epoch = datetime(1970, 1, 1, tzinfo=UTC if zoned else None)

    def take(self, pending: deque[Record], watermark: float, newest_ms: float) -> Inserts | None:
        """From the first record's partition, whose newest event was at `newest_ms`."""
        decode, time_of, column, epoch, delay_ms = (
            self._decode,
            self._time_of,
            self._column,
            self._epoch,
            self._delay_ms,
        )
        partition, schema_id, key_since = pending[0].partition, self._schema.id, self._schema.key_since
        # The partition is awake, so the watermark cannot pass its mark.
        earliest, rows, size, version = int(max(watermark, newest_ms - delay_ms, EARLIEST_MS)), [], 0, 0
        for record in pending:
            if record.partition != partition or (size := size + len(value := record.value or b"")) > RECORD_BYTES:
                break  # events are larger than their rows, so those fit in one record
            try:
                event: Any = decode(value)
                since = time_of(row := event.after, column) - epoch
            except (ValueError, TypeError, msgspec.DecodeError, RecursionError):
                break
            time_ms = since.days * 86_400_000 + since.seconds * 1000 + since.microseconds // 1000  # quicker than //
            if event.source.schema_id != schema_id or event.version < key_since:
                break
            if not earliest <= time_ms <= event.version // 1000:
                break
            if time_ms > newest_ms:
                newest_ms = time_ms
                if time_ms - delay_ms > earliest:
                    earliest = time_ms - delay_ms
            row[TIME_COUNT], version = time_ms, event.version
            rows.append(row)
        taken = [pending.popleft() for _ in rows]
        return Inserts(rows, taken[-1], int(newest_ms), version // 1000) if rows else None
