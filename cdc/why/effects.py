"""Works out what a row or an event should make in a view: an item, a rejection, or nothing."""

from collections.abc import Callable

from cdc.errors import TransientError
from cdc.lookup import SourceRow
from cdc.rows import decode_row
from cdc.schema import Schema
from cdc.sink import Change, Inspector
from cdc.view_settings import ShapeSettings
from cdc.why.events import SeenEvent
from cdc.why.hidden import HIDDEN_CONDITION, HIDDEN_FAILURE, HIDDEN_REASON, HiddenValues
from cdc.why.verdicts import RowEffect
from cdc.worker.shaping import RowShaper
from cdc.worker.where import WhereFilter


class RowEffects:
    """Puts a row through the worker's shaping and the sink's own code. No reason quotes a hidden value."""

    def __init__(
        self,
        shape: ShapeSettings,
        shaper: RowShaper,
        hidden: HiddenValues,
        inspector: Callable[[Schema], Inspector | None],
    ) -> None:
        self._shape, self._shaper, self._hidden, self._inspector = shape, shaper, hidden, inspector

    def of_source(self, key: bytes, source: SourceRow, schema: Schema) -> RowEffect | None:
        may_quote = not self._hidden.is_everywhere
        if source.row is not None:
            return self._effect(Change(key, 0, source.row, schema, 0, 0), may_quote)
        if may_quote:
            return RowEffect(left_out=source.left_out, rejected=source.problem)
        return RowEffect(left_out=source.left_out and HIDDEN_CONDITION, rejected=source.problem and HIDDEN_REASON)

    def of_event(self, event: SeenEvent | None) -> RowEffect | None:
        return self._effect(event.change, self._hidden.are_absent_from(event)) if event and event.change else None

    def _effect(self, change: Change, may_quote: bool) -> RowEffect | None:
        if (row := change.row) is None:
            return RowEffect()
        try:
            shaped, rejections = self._shaper.apply([change])
        except TransientError:
            if may_quote:
                raise
            raise TransientError(HIDDEN_FAILURE) from None
        if rejections:
            return RowEffect(row, rejected=rejections[0].reason if may_quote else HIDDEN_REASON)
        if not shaped:
            return None
        if shaped[0].row is None:
            fields, shape = decode_row(row), self._shape
            failed = next((each for each in shape.where if not WhereFilter([each], change.schema).passes(fields)), None)
            by = f"the view's `where: {failed}`" if failed else f"the transform {shape.transform}, which returns None"
            return RowEffect(row, left_out=by)
        if (inspector := self._inspector(change.schema)) is None:
            return RowEffect(row)
        if item := inspector.expect(shaped)[0]:
            return RowEffect(row, item)
        if reason := inspector.why_rejected(shaped[0]):
            return RowEffect(row, rejected=reason if may_quote else HIDDEN_REASON)
        return RowEffect(row, left_out=inspector.why_left_out(shaped[0]))
