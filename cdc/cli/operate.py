"""The commands that change things: run, refresh and destroy."""

import sys
from typing import Annotated

import structlog
import typer

from cdc import destroy as destroying
from cdc.cli.options import DEFAULT_FILE, File, Timeout, describe_findings, load_own, printable
from cdc.cli.plan import orphan_lines
from cdc.cli.progress import progress_bar
from cdc.config.settings import suggest
from cdc.deployment import Deployment
from cdc.errors import ConfigError, FatalError
from cdc.finding import has_errors
from cdc.log.checkpoint import Checkpoint
from cdc.memory import release_by_the_clock, use_one_heap
from cdc.monitor.check import check
from cdc.monitor.observer import Observer
from cdc.monitor.outboxes import require_none_kept
from cdc.monitor.wait import Deadline, wait_for_log
from cdc.orphans import find_orphans, remove_orphans, require_not_outdated
from cdc.ownership import accept_present_sources
from cdc.pipeline import Pipeline, load
from cdc.signals import stop_on_signals, unwind_on_signals
from cdc.supervisor.child import Orders, processes_of
from cdc.supervisor.health import STALL_SECONDS
from cdc.supervisor.parent import Supervisor
from cdc.web.address import DEFAULT_ADDRESS, parse_address, parse_host_name

log = structlog.get_logger()


def run(
    config: File = DEFAULT_FILE,
    only: Annotated[list[str] | None, typer.Option(help="Run just this connector, stream or sink. Repeatable.")] = None,
    accept_new_database: Annotated[
        bool, typer.Option("--accept-new-database", help="Make every view equal to another database than before.")
    ] = False,
    rollback: Annotated[
        bool, typer.Option("--rollback", help="Go back to an earlier file, though it shows a hidden column again.")
    ] = False,
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            envvar="CDC_LISTEN",
            help="Serve the status page, probes and metrics there, or `off`.",
            show_default=f"{DEFAULT_ADDRESS}, or a free port",
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Serve the page under this host name too. Repeatable.")
    ] = None,
    stall_after: Annotated[
        int, typer.Option(metavar="SECONDS", min=3, help="A step that lasts longer makes /healthz fail.")
    ] = STALL_SECONDS,
) -> None:
    """Set up what is missing, then run each connector, stream and sink until stopped."""
    serves = listen is None or listen.strip().lower() != "off"
    address = parse_address(listen) if serves and listen is not None else None
    host_names = [parse_host_name(name) for name in allow_host or ()]
    use_one_heap()
    pipeline = load(config)
    _require_known(pipeline, only or [])
    accepted = accept_present_sources(pipeline, only or ()) if accept_new_database else {}
    findings = check(pipeline, only or (), restarting=True, accepted=accepted)
    if has_errors(findings):
        raise FatalError(describe_findings(pipeline, findings))
    for finding in findings:
        log.warning(finding.problem, remedy=finding.remedy, where=pipeline.document.locate(finding.at))
    orders = Orders(str(config), pipeline.document.content, accepted)
    supervisor = Supervisor(processes_of(pipeline, only or ()), orders, stall_after)
    deployment = Deployment(pipeline, only or (), rollback)
    if serves:
        from cdc.web.monitor_link import MonitorLink  # no other command needs these
        from cdc.web.routes import Routes
        from cdc.web.server import serve

        serve(
            address,
            Routes(MonitorLink(pipeline, only or ()).look, lambda: supervisor.health(deployment.problem)),
            host_names,
        )
    stop = stop_on_signals()
    release_by_the_clock()  # an outage leaves Kafka's former client in a cycle, with its threads
    with deployment.running():
        if not supervisor.run(stop):
            raise typer.Exit(1)


def refresh(
    table: Annotated[str, typer.Argument(help="A table, as a view's `from` names it.")],
    config: File = DEFAULT_FILE,
    timeout: Timeout = None,
) -> None:
    """Read a table again, beside the stream. It goes on if this command is stopped."""
    unwind_on_signals()  # the bar hides the cursor
    pipeline = load_own(config)
    source = pipeline.source(table)
    with Observer(pipeline) as observer, progress_bar(f"Refreshing {table}") as show:
        checkpoint = observer.checkpoints[source.connector]
        if not checkpoint.catch_up(settled=True).source(source.topic):
            raise FatalError(f"{table} has not been captured yet.", "`cdc run` reads it, or `cdc check` says why not.")
        connector = pipeline.connectors[source.connector]
        connector.request_refresh(source.topic)
        if not connector.status().reading:
            log.warning("No reader is running. The refresh begins when `cdc run` does")

        def watch(checkpoint: Checkpoint) -> None:
            if (record := checkpoint.source(source.topic)) and record.refresh:
                show(record.refresh.rows, record.refresh.total)

        wait_for_log(observer, source.connector, Deadline(timeout), watch)
        if (record := checkpoint.source(source.topic)) and record.problem:
            raise FatalError(record.problem)
    print(f"Refreshed {table}. `cdc wait` returns once its views have caught up.")


def destroy(
    config: File = DEFAULT_FILE,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    topics: Annotated[bool, typer.Option("--topics", help="Delete the topics too.")] = False,
    views: Annotated[bool, typer.Option("--views", help="Delete the views' indexes and keys too.")] = False,
    orphans: Annotated[
        bool, typer.Option("--orphans", help="Delete only the views and topics that the file no longer names.")
    ] = False,
    only: Annotated[
        str | None, typer.Option(metavar="NAME", help="Just this connector's slot, or with --views this sink's views.")
    ] = None,
    accept_new_database: Annotated[
        bool, typer.Option("--accept-new-database", help="Delete them though they were read from another database.")
    ] = False,
    discard_unsent: Annotated[
        bool, typer.Option("--discard-unsent", help="Go ahead though the outbox has messages that were not sent.")
    ] = False,
) -> None:
    """Drop the slot and the publication. Topics and views go only if asked."""
    unwind_on_signals()
    if orphans and (topics or views):
        raise ConfigError("Give either --orphans, or --topics and --views.", "Those two remove the orphans as well.")
    if only and (topics or orphans):
        raise ConfigError("--only deletes no topic.", "Take that part out of the file afterwards, and use --orphans.")
    pipeline = load_own(config) if orphans else load(config)
    _require_known(pipeline, [only] if only else [])
    if not (yes or sys.stdin.isatty()):
        raise ConfigError("There is no terminal to ask on.", "Pass --yes to destroy without being asked.")
    if orphans:
        require_not_outdated(pipeline)
        found = find_orphans(pipeline)
        if not discard_unsent:
            require_none_kept(pipeline, found.topics)
        question = "\n  ".join([*map(printable, ["These are orphans:", *orphan_lines(found)])]) + "\nDestroy them?"
        steps = remove_orphans(pipeline, found) if found else iter(())
    elif only:
        question = f"Destroy the {'views' if only in pipeline.sinks else 'slot and publication'} of {only}?"
        steps = destroying.destroy_one(pipeline, only, views, discard_unsent)
    else:
        *others, last = ["slot", "publication", *["topics"] * topics, *["views"] * views]
        question = f"Destroy the {', '.join(others)} and {last} of {pipeline.name}?"
        steps = destroying.destroy(pipeline, topics, views, accept_new_database, discard_unsent)
    if not (yes or (orphans and not found)):
        typer.confirm(question, abort=True)
    done = 0
    for line in steps:
        print(line, flush=True)
        done += 1
    if not done:
        print("There was nothing to destroy.")


def _require_known(pipeline: Pipeline, names: list[str]) -> None:
    components = [*pipeline.connectors, *pipeline.sinks]
    for name in names:
        if name not in components:
            problem = f"{pipeline.document.filename} has no connector or sink '{name}'."
            raise ConfigError(problem, suggest(name, components))
