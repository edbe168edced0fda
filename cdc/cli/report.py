"""The commands that report on a pipeline: check, wait, status, tail, why and verify."""

import faulthandler
import gc
import os
import re
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from itertools import chain, islice, repeat
from json import dumps
from typing import Annotated

import msgspec
import structlog
import typer

from cdc.cli.status import print_status, time_text, watch_status
from cdc.cli.terminal import (
    DEFAULT_FILE,
    LINE_SECONDS,
    File,
    Json,
    RowKeys,
    TableName,
    Timeout,
    describe_findings,
    load_own,
    print_json,
    print_lines,
    progress_bar,
)
from cdc.errors import ConfigError, FatalError, Finding, KeyPath, has_errors
from cdc.health.observer import read_checkpoint
from cdc.health.status import status
from cdc.kafka.verification import VerificationTopic
from cdc.operations.check import check
from cdc.operations.keys import topic_keys
from cdc.operations.tail import as_json, as_text, tail
from cdc.operations.view_wait import ViewWaiter
from cdc.pipeline import LoadedPipeline, ViewPlan, load
from cdc.reader.ownership import require_own_source
from cdc.retry import Interval
from cdc.runtime.memory import collect_seldom
from cdc.runtime.signals import unwind_on_signals
from cdc.verify import Drift, Report, Verifier, why_unverifiable
from cdc.verify.report import report_lines
from cdc.why.inquiry import explain
from cdc.why.report import explanation_lines

log = structlog.get_logger()

HARD_TIMEOUT_SECONDS = 4  # past the time-out of `verify`
_SWITCH_SECONDS = 0.001  # or the thread that reads ahead waits 5 ms for the interpreter after each read of its socket
_YEAR_SECONDS = 365 * 86400

# A quoted name may hold a semicolon or a line break. A comment after the statement stays with it.
_STATEMENT = re.compile(r"""\s*((?:"[^"]*"|'[^']*'|[^"';])+;(?: *--.*)?)""")


def check_command(
    config: File = DEFAULT_FILE,
    sql: Annotated[bool, typer.Option("--sql", help="Print the fixes as one script for a DBA.")] = False,
    json: Json = False,
) -> None:
    """Test every connection, privilege, table and view. Changes nothing that stays."""
    if sql and json:
        raise ConfigError("Give either --sql or --json.", "With --json, each finding holds its own `sql`.")
    try:
        pipeline = load(config)
    except ConfigError as error:
        if json:
            _print_findings([Finding.of(error)], lambda _: str(config), notes=[])
        raise
    findings = check(pipeline, before_trials=unwind_on_signals)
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


def as_script(findings: Iterable[Finding]) -> str:
    """Gives each statement once, under the first finding that needs it. What SQL cannot fix is only a comment."""
    written: set[str] = set()
    parts = []
    for finding in (each for each in findings if each.level != "note"):
        remark = finding.problem if finding.sql else f"{finding.problem}\n{finding.remedy}"
        statements = [each for each in _STATEMENT.findall(finding.sql) if each not in written]
        written.update(statements)
        parts.append("\n".join([*(f"-- {line}" for line in remark.splitlines()), *statements]))
    return "\n\n".join(parts) or "-- There is nothing for a DBA to do."


def wait_command(
    views: Annotated[
        list[str] | None, typer.Argument(metavar="VIEW", help="Wait only for these views, and ignore dead letters.")
    ] = None,
    config: File = DEFAULT_FILE,
    timeout: Timeout = None,
    key: Annotated[
        list[str] | None, typer.Option(help="With a view, fail if this row has a dead letter. Repeatable.")
    ] = None,
    json: Json = False,
) -> None:
    """Return when all that was committed before now is readable in every view, or in those named."""
    pipeline = load(config)
    try:
        with closing(ViewWaiter(pipeline)) as waiter:
            waiter.wait(views or (), key or (), timeout, tell=lambda obstacle: log.info(f"Still waiting. {obstacle}"))
    except FatalError as error:
        if json:
            print_json({"ok": False, "problem": error.problem, "remedy": error.remedy})
        raise
    print('{"ok":true}' if json else f"Up to date: {', '.join(views)}." if views else "Every view is up to date.")


def status_command(
    config: File = DEFAULT_FILE,
    json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep updating, with rates and charts.")] = False,
) -> None:
    """Show lag, held WAL, refreshes and dead letters. Exits 1 if something needs attention."""
    if watch:
        unwind_on_signals()  # the display hides the cursor
        watch_status(load_own(config), json)
    found = status(load(config))
    if json:
        print_json({"ok": found.healthy, **msgspec.to_builtins(found)})
    else:
        print_status(found)
    raise typer.Exit(int(not found.healthy))


def tail_command(
    source: TableName,
    config: File = DEFAULT_FILE,
    from_beginning: Annotated[bool, typer.Option("--from-beginning", help="Start at the oldest event.")] = False,
    limit: Annotated[int | None, typer.Option("--limit", "-n", min=1, help="Stop after this many.")] = None,
    key: RowKeys = None,
    json: Json = False,
) -> None:
    """Print a table's events as they pass."""
    pipeline = load_own(config)
    captured, keys = pipeline.source(source), []
    if key:
        keys = topic_keys(pipeline, captured, read_checkpoint(pipeline, captured.connector).source(captured.topic), key)
    try:
        for record in islice(tail(pipeline.kafka, captured.topic, from_beginning, keys), limit):
            print(as_json(record) if json else as_text(record), flush=True)
    except BrokenPipeError:  # as after `| head`. Python would fail again, flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def why_command(
    view: Annotated[str, typer.Argument(help="A view's name, or sink.name.")],
    key: Annotated[str, typer.Argument(help="The row's id, its key as JSON, or its Redis key.")],
    config: File = DEFAULT_FILE,
    json: Json = False,
) -> None:
    """Follow one row to a view, and say why its item is stale or missing. Exits 0 only if it is right."""
    pipeline = load(config)
    found = explain(pipeline, pipeline.view(view), key)
    gc.freeze()  # collecting the imported modules at exit would take as long as the search
    if json:
        print(_encode(found))
    else:
        print_lines(explanation_lines(found))
    raise typer.Exit(int(not found.ok))


def verify_command(
    view: Annotated[str | None, typer.Argument(help="A view's name, or sink.name. All, if left out.")] = None,
    config: File = DEFAULT_FILE,
    repair: Annotated[bool, typer.Option("--repair", help="Repair what differs, and verify again.")] = False,
    history: Annotated[bool, typer.Option("--history", help="Only list what `cdc run` has repaired.")] = False,
    timeout: Timeout = None,
    json: Json = False,
) -> None:
    """Compare views with Postgres. Exits 1 if anything is missing, extra or different."""
    unwind_on_signals()  # the bar hides the cursor
    pipeline = load(config)
    write = partial(print, end="", file=sys.stdout)  # the file as it is now, before a progress bar takes it over
    plans = pipeline.views if view is None else [pipeline.view(view)]
    if history:
        if repair:
            raise ConfigError("Give either --history or --repair.", "With --history, no view is compared.")
        _print_repairs(pipeline, plans, json)
        return
    skipped = {plan.label: why for plan in plans if (why := why_unverifiable(pipeline, plan))}
    if skipped and view is not None:
        raise ConfigError(f"The view {plans[0].label} cannot be verified. {skipped[plans[0].label]}")
    plans = [plan for plan in plans if plan.label not in skipped]

    collect_seldom()
    sys.setswitchinterval(_SWITCH_SECONDS)
    verifier, hard_timeout = Verifier(pipeline, timeout, plans), _HardTimeout(timeout)

    def run(plan: ViewPlan, each_drift: Callable[[Drift], None] | None) -> Report:
        with progress_bar(f"Verifying {plan.label}", LINE_SECONDS) as show:  # or lines would bury the results
            return verifier.verify(plan, repair, each_drift, show)

    def run_as_text(plan: ViewPlan) -> bool:
        print_lines(report_lines(report := run(plan, None)))
        return report.ok

    def run_as_json(plan: ViewPlan) -> bool:
        """Writes each drifted item as it is found, since there may be millions."""
        write(("" if plan == plans[0] else ",\n") + f'{{"view":{_encode(plan.label)},"drift":[')
        commas = chain([""], repeat(","))

        def write_drift(drift: Drift) -> None:
            hard_timeout.postpone()
            write(f"{next(commas)}\n{_encode(drift)}")

        report = run(plan, write_drift)
        rest = {name: getattr(report, name) for name in report.__struct_fields__ if name not in ("view", "examples")}
        write(f"],{_encode({'ok': report.ok, **rest})[1:]}")
        return report.ok

    try:
        with verifier:
            if json:
                write('{"views":[')
                passed = [run_as_json(plan) for plan in plans]
                listed = [{"view": label, "reason": why} for label, why in skipped.items()]
                print(f"],{_encode({'not_verifiable': listed, 'ok': all(passed)})[1:]}", flush=True)
            else:
                passed = [run_as_text(plan) for plan in plans]
                print_lines(f"{label}: not verifiable. {why}" for label, why in skipped.items())
    except KeyboardInterrupt:
        if verifier.has_abandoned_work:
            os._exit(130)
        raise
    if verifier.has_abandoned_work:
        os._exit(1)  # Python would wait for any thread that the work has started
    raise typer.Exit(int(not all(passed)))


def _print_repairs(pipeline: LoadedPipeline, plans: Iterable[ViewPlan], json: bool) -> None:
    require_own_source(pipeline)
    with VerificationTopic(pipeline.kafka, pipeline.name) as topic:
        topic.catch_up(stable=True)
        found = sorted(
            ((plan.label, each) for plan in plans for each in topic.repairs(plan.label)), key=lambda x: x[1].ts_ms
        )
    if json:
        listed = (
            {"view": label, "ts_ms": each.ts_ms, **msgspec.to_builtins(each.item), "confirmed": each.confirmed}
            for label, each in found
        )
        print(_encode({"repairs": list(listed)}))
        return
    lines = [f"{time_text(x.ts_ms)} {label}: {x.item}{'' if x.confirmed else ', not confirmed'}" for label, x in found]
    print_lines(lines or ["No repair is on record."])


class _HardTimeout:
    """Ends the process with status 1 and each thread's stack, soon after a time-out that went unheeded.

    That takes a transform which keeps the interpreter to itself, as a runaway regular expression does.
    """

    def __init__(self, timeout: float | None) -> None:
        self._expires = None if timeout is None else time.monotonic() + min(timeout, _YEAR_SECONDS)
        self._pace = Interval(1)
        self.postpone()

    def postpone(self) -> None:
        """A long report is written to its end."""
        if self._expires is not None and self._pace.due():
            seconds = max(0, self._expires - time.monotonic()) + HARD_TIMEOUT_SECONDS
            faulthandler.dump_traceback_later(seconds, exit=True, file=2)


def _encode(value: object) -> str:
    """The JSON is compact, so whatever is unprintable lies in a string, where it can be escaped."""
    text = msgspec.json.encode(value).decode()
    return text if text.isprintable() else "".join(each if each.isprintable() else dumps(each)[1:-1] for each in text)
