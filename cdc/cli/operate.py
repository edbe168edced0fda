"""The commands that deploy and repair a pipeline: plan, run, refresh, rebuild, destroy and dlq."""

import sys
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Annotated

import msgspec
import structlog
import typer
from rich.filesize import decimal

from cdc.cli.terminal import (
    DEFAULT_FILE,
    File,
    Json,
    Timeout,
    describe_findings,
    load_own,
    print_json,
    printable,
    progress_bar,
)
from cdc.errors import ConfigError, FatalError, has_errors
from cdc.health.observer import Observer
from cdc.health.probes import STALL_SECONDS
from cdc.kafka.checkpoint import Checkpoint
from cdc.operations import destroy as destroying
from cdc.operations import dlq as letters
from cdc.operations import plan as planning
from cdc.operations import rebuild as rebuilding
from cdc.operations.check import check
from cdc.operations.child import ChildArguments, processes_of
from cdc.operations.deployment import Deployment
from cdc.operations.destroy import require_none_kept
from cdc.operations.orphans import (
    Orphans,
    describe_view,
    find_orphans,
    left_alone,
    out_of_reach,
    remove_orphans,
    require_not_outdated,
)
from cdc.operations.rebuild import roll_back
from cdc.operations.wait import Deadline, wait_for_reader
from cdc.pipeline import LoadedPipeline, load
from cdc.reader.ownership import accept_present_sources
from cdc.runtime.memory import release_periodically, use_one_heap
from cdc.runtime.signals import stop_on_signals, unwind_on_signals
from cdc.runtime.supervisor import Supervisor
from cdc.settings import did_you_mean
from cdc.web.server import DEFAULT_ADDRESS, parse_address, parse_host_name

# JOINED: The command that says what a file would change.


def plan(config: File = DEFAULT_FILE, json: Json = False) -> None:
    """Say what starting this file would do. Changes nothing."""
    pipeline = load(config)
    if has_errors(findings := check(pipeline, restarting=True)):
        raise FatalError(describe_findings(pipeline, findings))
    found = planning.plan(pipeline)
    if json:
        print_json(msgspec.to_builtins(found))
        return
    for obstacle in found.obstacles:
        print(obstacle)
    if steps := list(_steps(found)):
        print(f"Starting {config} would:", *(f"  {printable(step)}" for step in steps), sep="\n")
    else:
        print(f"Starting {config} would change nothing.")
    if found.orphans.views or found.orphans.topics:
        print("The file no longer names these. `cdc destroy --orphans` removes them:")
        print(*(f"  {printable(line)}" for line in orphan_lines(found.orphans)), sep="\n")
    for each in found.orphans.unproven:
        print(printable(left_alone(*each)))
    for component in found.orphans.components:
        print(out_of_reach(component))


def orphan_lines(orphans: Orphans) -> list[str]:
    return [*(describe_view(*each) for each in orphans.views), *(f"the topic {topic}" for topic in orphans.topics)]


def _steps(found: planning.StartPlan) -> Iterator[str]:
    yield from (f"publish {table}" for table in found.published)
    yield from (f"drop {table} from the publication" for table in found.dropped)
    yield from (f"discard the older events of {topic}: kafka.history is lower" for topic in found.shortened)
    for each in found.snapshots:
        size = f" and {decimal(each.size_bytes)}" if each.size_bytes else ""  # 0 if never analysed
        yield f"read {each.name}, about {each.rows:,} rows{size}: {each.reason}"
    for build in found.builds:
        if build.reason is None:
            yield f"fill the new {build.kind} {build.name}"
        elif found.rebuild == "manual":
            yield f"leave the {build.kind} {build.name} to `cdc rebuild`: {build.reason}"
        else:
            yield f"rebuild the {build.kind} {build.name}: {build.reason}"


# JOINED: The commands that change things: run, refresh and destroy.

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
        log.warning(finding.problem, remedy=finding.remedy, where=pipeline.file.locate(finding.at))
    orders = ChildArguments(str(config), pipeline.file.content, accepted)
    supervisor = Supervisor(processes_of(pipeline, only or ()), orders, stall_after)
    deployment = Deployment(pipeline, only or (), rollback)
    if serves:
        from cdc.web.monitor import MonitorClient  # no other command needs these
        from cdc.web.server import HttpRoutes, serve

        serve(
            address,
            HttpRoutes(MonitorClient(pipeline, only or ()).look, lambda: supervisor.health(deployment.problem)),
            host_names,
        )
    stop = stop_on_signals()
    release_periodically()  # an outage leaves Kafka's former client in a cycle, with its threads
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
        if not checkpoint.catch_up(stable=True).source(source.topic):
            raise FatalError(f"{table} has not been captured yet.", "`cdc run` reads it, or `cdc check` says why not.")
        connector = pipeline.connectors[source.connector]
        connector.request_refresh(source.topic)
        if not connector.status().reading:
            log.warning("No reader is running. The refresh begins when `cdc run` does")

        def watch(checkpoint: Checkpoint) -> None:
            if (record := checkpoint.source(source.topic)) and record.refresh:
                show(record.refresh.rows, record.refresh.total)

        wait_for_reader(observer, source.connector, Deadline(timeout), watch)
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


def _require_known(pipeline: LoadedPipeline, names: list[str]) -> None:
    components = [*pipeline.connectors, *pipeline.sinks]
    for name in names:
        if name not in components:
            problem = f"{pipeline.file.filename} has no connector or sink '{name}'."
            raise ConfigError(problem, did_you_mean(name, components))


# JOINED: The command that fills a view or a stream anew.


def rebuild(
    view: Annotated[str, typer.Argument(help="A view's name, sink.name, or a stream's name.")],
    config: File = DEFAULT_FILE,
    rollback: Annotated[
        bool, typer.Option("--rollback", help="Catch the previous generation up instead, and switch back to it.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Switch even if the new generation rejects rows that readers see now.")
    ] = False,
) -> None:
    """Fill a view or a stream anew, with the file's present settings. If stopped, run it again to resume."""
    unwind_on_signals()  # the bar hides the cursor
    pipeline = load_own(config)
    if stream := pipeline.streams.get(view):
        from cdc.operations.stream_rebuild import rebuild_stream  # most pipelines have none

        if rollback:
            raise ConfigError("A stream cannot be rolled back.", "Put its old settings back, and rebuild it again.")
        with progress_bar(f"Rebuilding {view}") as show:
            rebuild_stream(pipeline, stream, show, partial(print, flush=True), force)
        print("Restart any `cdc run` that has other settings for it.")
        return
    plan = pipeline.view(view)
    with progress_bar(f"{'Rolling back' if rollback else 'Rebuilding'} {plan.label}") as show:
        generation = (roll_back if rollback else rebuilding.rebuild)(pipeline, plan, show, force)
    done = f"Rolled {plan.label} back to" if rollback else f"Rebuilt {plan.label} as"
    print(f"{done} {generation.name}. Restart any `cdc run` that has other settings for it.")


# JOINED: The commands on dead letters.

dlq = typer.Typer(help="Dead letters: rows that Kafka or a store refused.", no_args_is_help=True)

Keys = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY]...", help="Only the letters of these ids, or keys as JSON.")
]
Of = Annotated[
    str | None, typer.Option(metavar="PLACE", help="Only those of this view or topic, as listed, or of `outbox`.")
]
Reason = Annotated[str | None, typer.Option(metavar="TEXT", help="Only those whose reason holds this text.")]
All = Annotated[bool, typer.Option("--all", help="Mean every letter, where nothing else chooses any.")]


@dlq.command("list")
def list_letters(config: File = DEFAULT_FILE, json: Json = False) -> None:
    """Show each dead letter's view, key and reason."""
    pipeline, count = load_own(config), 0
    entries = chain(letters.unresolved(pipeline), letters.late(pipeline))
    if json:
        print('{"dead_letters":[', end="")
    # One at a time, since a stream can have any number of late events.
    for count, entry in enumerate(entries, 1):
        if json:
            fields = {**msgspec.to_builtins(entry.letter), "view": entry.view, "late_for": entry.late_for}
            print("," * (count > 1) + msgspec.json.encode(fields).decode(), end="")
        else:
            print(_describe(entry))
    if json or not count:
        print("]}" if json else "There are no dead letters.")


@dlq.command()
def show(keys: Keys = None, config: File = DEFAULT_FILE, reason: Reason = None) -> None:
    """Print the row of each outbox message that was not sent, as it was inserted: one line of JSON for each."""
    missing = []
    for entry, row in letters.kept_rows(load_own(config), letters.DeadLetterFilter(keys or (), reason=reason)):
        if row is None:
            missing.append(entry.letter.key)
        else:
            sys.stdout.buffer.write(row + b"\n")
    if missing:
        raise FatalError(f"No row is kept for {len(missing)} letter(s). The first is {printable(missing[0])}.")


@dlq.command()
def retry(
    keys: Keys = None,
    config: File = DEFAULT_FILE,
    of: Of = None,
    reason: Reason = None,
    every: All = False,
    topic: Annotated[str | None, typer.Option(help="Send the outbox's messages to this topic instead.")] = None,
) -> None:
    """Have each dead letter's row applied again, and send the outbox's kept messages."""
    choice = letters.DeadLetterFilter(keys or (), of, reason)
    if topic is not None:
        _require_chosen(choice, every, "go to that topic")
    pipeline = load_own(config)
    retried, late = letters.retry(pipeline, choice, topic), next(letters.late(pipeline), None)
    for entry in retried.unsent:
        print(f"Not sent: {_describe(entry)}")
    if retried.sent:
        print(f"Sent {retried.sent} outbox message(s).")
    if retried.asked:
        print(f"Asked for {retried.asked} row(s) to be read again. `cdc wait` tells whether they were taken.")
    if retried.applied:
        print(f"Tried {retried.applied} record(s) again. `cdc dlq list` shows any that were refused.")
    if retried.without_row:
        print(f"{len(retried.without_row)} letter(s) are of records with no row. `cdc dlq dismiss` ends them.")
    if late:
        print(f"Late events are not tried again. Allow more lateness, and run `cdc rebuild {late.late_for}`.")
    elif retried == letters.RetryOutcome():
        print(_none(choice))


@dlq.command()
def dismiss(
    keys: Keys = None, config: File = DEFAULT_FILE, of: Of = None, reason: Reason = None, every: All = False
) -> None:
    """End dead letters with nothing delivered. An outbox's message is then gone for good."""
    choice = letters.DeadLetterFilter(keys or (), of, reason)
    _require_chosen(choice, every, "are dismissed")
    dismissed = letters.dismiss(load_own(config), choice)
    for entry in dismissed:
        print(f"Dismissed {_describe(entry)}")
    if not dismissed:
        print(_none(choice))


def _require_chosen(choice: letters.DeadLetterFilter, every: bool, outcome: str) -> None:
    """What cannot be undone is never done to every letter by default."""
    if not (every or choice.keys or choice.place or choice.reason):
        raise ConfigError(f"Say which letters {outcome}.", "Give their keys, --of, --reason or --all.")


def _none(choice: letters.DeadLetterFilter) -> str:
    return "There are no dead letters." if choice == letters.EVERY else "There are no such dead letters."


def _describe(entry: letters.DeadLetterEntry) -> str:
    return printable(f"{entry.place} {entry.letter.key}: {entry.letter.reason}")
