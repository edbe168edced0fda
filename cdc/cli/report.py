"""The commands that report on a pipeline: check, wait, status, tail and verify."""

import json as plain_json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Annotated

import msgspec
import structlog
import typer

from cdc import verify as verifying
from cdc.cli.status import print_status
from cdc.cli.terminal import (
    DEFAULT_FILE,
    LINE_SECONDS,
    File,
    Json,
    Timeout,
    describe_findings,
    load_own,
    print_json,
    printable,
    progress_bar,
)
from cdc.errors import ConfigError, FatalError, Finding, KeyPath, has_errors
from cdc.health import status as statuses
from cdc.operations import check as checking
from cdc.operations import tail as tailing
from cdc.operations import wait as waiting
from cdc.pipeline import ViewPlan, load
from cdc.runtime.signals import unwind_on_signals
from cdc.verify import Drift, Report
from cdc.verify.report import report_lines

# JOINED: `cdc check --sql`: the findings as one script, which a DBA can run as it is.

# A quoted name may hold a semicolon or a line break. A comment after the statement stays with it.
_STATEMENT = re.compile(r"""\s*((?:"[^"]*"|'[^']*'|[^"';])+;(?: *--.*)?)""")


def as_script(findings: Iterable[Finding]) -> str:
    """Each statement once, under the first finding that needs it. What SQL cannot fix is only a comment."""
    written: set[str] = set()
    parts = []
    for finding in findings:
        remark = finding.problem if finding.sql else f"{finding.problem}\n{finding.remedy}"
        statements = [each for each in _STATEMENT.findall(finding.sql) if each not in written]
        written.update(statements)
        parts.append("\n".join([*(f"-- {line}" for line in remark.splitlines()), *statements]))
    return "\n\n".join(parts) or "-- There is nothing for a DBA to do."


# JOINED: The commands that only look: check, wait, status and tail.

log = structlog.get_logger()


def check(
    config: File = DEFAULT_FILE,
    sql: Annotated[bool, typer.Option("--sql", help="Print the fixes as one script for a DBA.")] = False,
    json: Json = False,
) -> None:
    """Test every connection, privilege and table. Changes nothing."""
    if sql and json:
        raise ConfigError("Give either --sql or --json.", "With --json, each finding holds its own `sql`.")
    try:
        pipeline = load(config)
    except ConfigError as error:
        if json:
            _print_findings([Finding.of(error)], lambda _: str(config), notes=[])
        raise
    findings = checking.check(pipeline)
    notes = list(dict.fromkeys(note for connector in pipeline.connectors.values() for note in connector.notes()))
    if json:
        _print_findings(findings, pipeline.file.locate, notes)
    elif sql:
        print(as_script(findings))
    else:
        if findings:
            print(describe_findings(pipeline, findings))
        if not has_errors(findings):
            print(f"{config} is ready to run.", *notes)
    raise typer.Exit(int(has_errors(findings)))


def _print_findings(findings: list[Finding], locate: Callable[[KeyPath], str], notes: list[str]) -> None:
    listed = [{**msgspec.to_builtins(each), "where": locate(each.at)} for each in findings]
    print_json({"ok": not has_errors(findings), "findings": listed, "notes": notes})


def wait(config: File = DEFAULT_FILE, timeout: Timeout = None, json: Json = False) -> None:
    """Return when all that was committed before now is readable in every view."""
    pipeline = load(config)
    try:
        waiting.wait(pipeline, timeout, tell=lambda obstacle: log.info(f"Still waiting. {obstacle}"))
    except FatalError as error:
        if json:
            print_json({"ok": False, "problem": error.problem, "remedy": error.remedy})
        raise
    if json:
        print_json({"ok": True})
    else:
        print("Every view is up to date.")


def status(
    config: File = DEFAULT_FILE,
    json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Go on, with rates and charts, until Ctrl-C.")] = False,
) -> None:
    """Show lag, held WAL, refreshes and dead letters. Exits 1 if something needs attention."""
    if watch:
        from cdc.cli.status import watch_status  # no other command needs it

        unwind_on_signals()  # the display hides the cursor
        watch_status(load_own(config), json)
    report = statuses.status(load(config))
    if json:
        print_json({"ok": report.healthy, **msgspec.to_builtins(report)})
    else:
        print_status(report)
    raise typer.Exit(int(not report.healthy))


def tail(
    source: Annotated[str, typer.Argument(help="A table, as a view's `from` names it.")],
    config: File = DEFAULT_FILE,
    from_beginning: Annotated[bool, typer.Option("--from-beginning", help="Start with the oldest kept.")] = False,
    limit: Annotated[int | None, typer.Option("--limit", "-n", min=1, help="Stop after this many.")] = None,
    json: Json = False,
) -> None:
    """Print a table's events as they pass."""
    pipeline = load_own(config)
    records = tailing.tail(pipeline.kafka, pipeline.source(source).topic, from_beginning)
    try:
        for record in islice(records, limit):
            print(tailing.as_json(record) if json else tailing.as_text(record), flush=True)
    except BrokenPipeError:  # as after `| head`. Python would fail again, flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


# JOINED: The command that compares views with their sources: verify.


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
