"""The command that compares views with their sources: verify."""

import json as plain_json
import sys
import time
from collections.abc import Callable
from typing import Annotated

import msgspec
import typer

from cdc import verify as verifying
from cdc.cli.options import DEFAULT_FILE, File, Json, Timeout, printable
from cdc.cli.progress import LINE_SECONDS, progress_bar
from cdc.errors import ConfigError
from cdc.pipeline import ViewPlan, load
from cdc.signals import unwind_on_signals
from cdc.verify import Drift, Report
from cdc.verify.wording import report_lines


def verify(
    view: Annotated[str | None, typer.Argument(help="A view's name, or sink.name. All, if left out.")] = None,
    config: File = DEFAULT_FILE,
    repair: Annotated[bool, typer.Option("--repair", help="Put right what differs, and verify again.")] = False,
    timeout: Timeout = None,
    json: Json = False,
) -> None:
    """Compare views with Postgres. Exits 1 if anything is missing, extra or different."""
    unwind_on_signals()  # the bar hides the cursor
    pipeline, started = load(config), time.monotonic()
    plans = pipeline.views if view is None else [pipeline.view(view)]
    skipped = {plan.label: why for plan in plans if (why := verifying.why_unverifiable(pipeline, plan))}
    if skipped and view is not None:
        raise ConfigError(f"The view {plans[0].label} cannot be verified. {skipped[plans[0].label]}")

    def run(plan: ViewPlan, each_drift: Callable[[Drift], None] | None) -> Report:
        left = None if timeout is None else timeout - (time.monotonic() - started)
        with progress_bar(f"Verifying {plan.label}", LINE_SECONDS) as show:  # or lines would bury the results
            return verifying.verify(pipeline, plan, repair, left, each_drift, show)

    output = _JsonOutput() if json else _TextOutput()
    passed = [output.view(plan, run).ok for plan in plans if plan.label not in skipped]
    output.finish(all(passed), skipped)
    raise typer.Exit(int(not all(passed)))


_Run = Callable[[ViewPlan, Callable[[Drift], None] | None], Report]


class _TextOutput:
    def view(self, plan: ViewPlan, run: _Run) -> Report:
        report = run(plan, None)
        for line in report_lines(report):
            print(printable(line), flush=True)
        return report

    def finish(self, ok: bool, skipped: dict[str, str]) -> None:
        for label, why in skipped.items():
            print(f"{label}: not verifiable. {why}")


class _JsonOutput:
    """One object, written in pieces, with a line for each drifted item."""

    def __init__(self) -> None:
        self._stream = sys.stdout  # as it is now: the progress bar takes it over
        self._stream.write('{"views":[')
        self._comma = ""

    def view(self, plan: ViewPlan, run: _Run) -> Report:
        self._stream.write(f'{self._comma}{{"view":{_encode(plan.label)},"drift":[')
        self._comma = ""
        report = run(plan, self._write_drift)
        rest = {name: getattr(report, name) for name in report.__struct_fields__ if name not in ("view", "examples")}
        self._stream.write(f"],{_encode({'ok': report.ok, **rest})[1:]}")
        self._comma = ",\n"
        return report

    def finish(self, ok: bool, skipped: dict[str, str]) -> None:
        listed = [{"view": label, "reason": why} for label, why in skipped.items()]
        print(f"],{_encode({'not_verifiable': listed, 'ok': ok})[1:]}", file=self._stream, flush=True)

    def _write_drift(self, drift: Drift) -> None:
        self._stream.write(f"{self._comma}\n{_encode(drift)}")
        self._comma = ","


def _encode(value: object) -> str:
    """Compact, so that whatever is unprintable lies in a string, where it can be escaped."""
    text = msgspec.json.encode(value).decode()
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else plain_json.dumps(each)[1:-1] for each in text)
