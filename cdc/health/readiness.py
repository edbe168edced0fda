"""Decides what /readyz answers.

It fails for all that is broken on the way to what this instance runs. But it also paces rolling deploys, so it must
not fail for what lasts by design, nor for what only the rest of the deploy can mend. Those are listed, and pass:

- A fill, a refresh, a rebuild, or the wait for one.
- Dead letters, and drift.
- The failure of another instance's worker.
- A delay, or trouble with a reader or stream for which this instance is the standby, until it has seen that current.
"""

from typing import NamedTuple

from msgspec.structs import replace

from cdc.health.figures import State, StatusReport
from cdc.health.model import BROKEN, assess
from cdc.health.probes import InstanceHealth

_UNREADY: tuple[State, ...] = (*BROKEN, "unknown", "starting")


class ReadinessAnswer(NamedTuple):
    """Whether an instance is ready, and a line for each loop and step that is not as it should be."""

    ready: bool
    reasons: list[str]  # only names and states, since an error's text may quote a row

    @property
    def text(self) -> str:
        verdict = "not ready" if not self.ready else "ready, but not current" if self.reasons else "ready"
        return "\n".join([verdict, *self.reasons])


class Readiness:
    """One instance's readiness over its life. Any thread may ask."""

    def __init__(self) -> None:
        self._caught_up: set[str] = set()

    def answer(self, measured: StatusReport | None, instance: InstanceHealth) -> ReadinessAnswer:
        """`measured` may be left out if the instance's own loops have settled the answer."""
        ready, reasons = not instance.unready, [f"{loop.name}: {loop.state}" for loop in instance.unready]
        if measured is None:
            return ReadinessAnswer(False, reasons)
        own = {loop.name for loop in instance.loops}
        readers = {connector.name for connector in measured.status.connectors}
        of_readers = [failure for failure in measured.failures if failure.loop in readers]
        status = assess(replace(measured, failures=of_readers), instance.loops).status
        behind = (each for each in status.causes if each.state not in ("incomplete", "drifted"))
        self._caught_up |= own - {name for each in behind for name in each.affects}
        on_standby = {loop.name for loop in instance.loops if loop.state == "standby"}
        for cause in status.causes:
            # The first part that a cause affects is the one at which it arises.
            may_be_inherited = cause.state == "delayed" or (cause.state in BROKEN and cause.affects[0] in on_standby)
            if may_be_inherited or cause.state in _UNREADY:
                ready &= (self._caught_up if may_be_inherited else own).isdisjoint(cause.affects)
        causes = assess(measured, instance.loops).status.causes if measured.failures else status.causes
        reasons += (f"{each.step} {each.at}: {each.state}" if each.step else each.state for each in causes)
        return ReadinessAnswer(ready, list(dict.fromkeys(reasons)))
