"""The commands that deploy and repair a pipeline: plan, run, refresh, rebuild, destroy and dlq."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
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
    RowKeys,
    TableName,
    Timeout,
    describe_findings,
    load_own,
    print_json,
    print_lines,
    progress_bar,
)
from cdc.errors import ConfigError, FatalError, has_errors
from cdc.health.figures import counted, printable
from cdc.health.observer import Observer
from cdc.health.probes import STALL_SECONDS, InstanceHealth, instance_health
from cdc.health.recorder import recording_failures
from cdc.kafka.checkpoint import Checkpoint
from cdc.operations import dlq, orphans
from cdc.operations.check import check
from cdc.operations.child import children_of
from cdc.operations.deployment import Deployment
from cdc.operations.destroy import destroy, destroy_one, require_no_unsent_rows
from cdc.operations.keys import topic_keys
from cdc.operations.plan import StartPlan, plan
from cdc.operations.rebuild import rebuild, rebuild_stream, roll_back
from cdc.operations.startup import check_at_start
from cdc.operations.wait import Deadline, wait_for_reader
from cdc.pipeline import LoadedPipeline, load
from cdc.reader.ownership import accept_present_sources, require_own_source
from cdc.runtime.memory import release_periodically, use_one_heap
from cdc.runtime.signals import stop_on_signals, unwind_on_signals
from cdc.runtime.supervisor import supervise
from cdc.settings import did_you_mean
from cdc.verify.standing import verifier_children
from cdc.web import DEFAULT_HOST, DEFAULT_PORT

log = structlog.get_logger()


def plan_command(config: File = DEFAULT_FILE, json: Json = False) -> None:
    """Say what starting this file would do. Changes nothing."""
    pipeline = load(config)
    if has_errors(findings := check(pipeline, restarting=True)):
        raise FatalError(describe_findings(pipeline, findings))
    found = plan(pipeline)
    if json:
        print_json(found)
        return
    steps = list(_steps(found))
    print(*found.obstacles, f"Starting {config} would{':' if steps else ' change nothing.'}", sep="\n")
    print_lines(steps, "  ")
    if listed := _orphan_lines(found.orphans):
        print("The file no longer names these. `cdc destroy --orphans` removes them:")
        print_lines(listed, "  ")
    print_lines(orphans.left_alone(*each) for each in found.orphans.unproven)
    print_lines(map(orphans.out_of_reach, found.orphans.components))


def _steps(found: StartPlan) -> Iterator[str]:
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
    yield from map(str, found.deliveries)


def _orphan_lines(found: orphans.Orphans) -> list[str]:
    return [*(orphans.describe_view(*each) for each in found.views), *(f"the topic {name}" for name in found.topics)]


def run_command(
    config: File = DEFAULT_FILE,
    only: Annotated[list[str] | None, typer.Option(help="Run just this connector, stream or sink. Repeatable.")] = None,
    accept_new_database: Annotated[
        bool, typer.Option("--accept-new-database", help="Switch to a different database, and sync every view to it.")
    ] = False,
    rollback: Annotated[
        bool, typer.Option("--rollback", help="Go back to an earlier file, though it shows a hidden column again.")
    ] = False,
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            envvar="CDC_LISTEN",
            help="Serve the status page, probes, metrics and /wait there, or `off`.",
            show_default=f"{DEFAULT_HOST}:{DEFAULT_PORT}, or a free port",
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Serve the page under this host name too. Repeatable.")
    ] = None,
    stall_after: Annotated[
        int, typer.Option(metavar="SECONDS", min=3, help="A step that lasts longer makes /healthz fail.")
    ] = STALL_SECONDS,
    started_descriptor: Annotated[int | None, typer.Option(hidden=True)] = None,  # for `cdc.Pipeline.running`
) -> None:
    """Set up what is missing, then run each connector, stream and sink until stopped."""
    from cdc.web import monitor, server, wait  # no other command needs these

    only, serves = only or [], listen is None or listen.strip().lower() != "off"
    address = server.parse_address(listen) if serves and listen is not None else None
    host_names = [server.parse_host_name(name) for name in allow_host or ()]
    token = wait.token_of(os.environ) if serves else None
    use_one_heap()
    pipeline = load(config)
    _require_known(pipeline, only)
    accepted = accept_present_sources(pipeline, only) if accept_new_database else {}
    children, deployment = children_of(pipeline, only, accepted), Deployment(pipeline, only, rollback)
    children += verifier_children(pipeline, only)

    def health() -> InstanceHealth:
        return instance_health(children, stall_after, deployment.problem)

    @cache  # the port opens once the check has passed, or has to wait
    def serve() -> None:
        if serves:
            client = monitor.MonitorClient(pipeline, only)
            server.serve(address, client.report, health, host_names, client.recent, wait.WaitRoute(pipeline, token))

    if has_errors(findings := check_at_start(pipeline, only, accepted, waiting=serve)):
        raise FatalError(describe_findings(pipeline, findings))
    for finding in (each for each in findings if each.level != "note"):
        log.warning(finding.problem, remedy=finding.remedy, where=pipeline.file.locate(finding.at))
    serve()
    stop = stop_on_signals()
    release_periodically()  # an outage leaves Kafka's former client in a cycle, with its threads
    with deployment.running(), recording_failures(pipeline, health):
        if started_descriptor is not None:
            os.write(started_descriptor, b"\n")
        if not supervise(children, stop):
            raise typer.Exit(1)


def refresh_command(
    table: TableName, config: File = DEFAULT_FILE, key: RowKeys = None, timeout: Timeout = None
) -> None:
    """Snapshot a table again while its changes keep streaming. The refresh continues if this command is stopped."""
    unwind_on_signals()  # the bar hides the cursor
    pipeline, deadline = load(config), Deadline(timeout)
    with progress_bar(f"Refreshing {table}") as show:
        keys = deadline.enforce(partial(_refresh, pipeline, table, key, deadline, show))
    what = f"{counted(len(keys), 'key')} of {table}" if keys else table
    print(f"Refreshed {what}. `cdc wait` returns once its views have caught up.")


def _refresh(
    pipeline: LoadedPipeline, table: str, typed: list[str] | None, deadline: Deadline, show: Callable[[int, int], None]
) -> list[bytes] | None:
    """Returns the keys that it has had read, if some were `typed`."""
    require_own_source(pipeline)
    source = pipeline.source(table)
    with Observer(pipeline) as observer:
        connector, checkpoint = pipeline.connectors[source.connector], observer.checkpoints[source.connector]
        if not checkpoint.catch_up(stable=True).source(source.topic):
            raise FatalError(f"{table} has not been captured yet.", "`cdc run` reads it, or `cdc check` says why not.")
        keys = topic_keys(pipeline, source, checkpoint.source(source.topic), typed) if typed else None
        connector.request_refresh(source.topic, keys)
        if not connector.status().reading:
            log.warning("No reader is running. The refresh begins when `cdc run` does")

        def watch(checkpoint: Checkpoint) -> None:
            if (record := checkpoint.source(source.topic)) and record.refresh:
                show(record.refresh.rows, record.refresh.total)

        wait_for_reader(observer, source.connector, deadline, watch)
        if (record := checkpoint.source(source.topic)) and record.problem:
            raise FatalError(record.problem)
    return keys


def rebuild_command(
    view: Annotated[str, typer.Argument(help="A view's name, sink.name, or a stream's name.")],
    config: File = DEFAULT_FILE,
    rollback: Annotated[
        bool, typer.Option("--rollback", help="Catch the previous generation up instead, and switch back to it.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Switch despite rejected rows, or send a webhook everything again.")
    ] = False,
) -> None:
    """Rebuild a view or a stream with the file's current settings. If stopped, run it again to resume."""
    unwind_on_signals()  # the bar hides the cursor
    pipeline, restart = load_own(config), "Restart any `cdc run` that has other settings for it."
    if stream := pipeline.streams.get(view):
        if rollback:
            raise ConfigError("A stream cannot be rolled back.", "Put its old settings back, and rebuild it again.")
        with progress_bar(f"Rebuilding {view}") as show:
            rebuild_stream(pipeline, stream, show, partial(print, flush=True), force)
        print(restart)
        return
    label = (target := pipeline.view(view)).label
    with progress_bar(f"{'Rolling back' if rollback else 'Rebuilding'} {label}") as show:
        generation = (roll_back if rollback else rebuild)(pipeline, target, show, force)
    print(f"Rolled {label} back to" if rollback else f"Rebuilt {label} as", f"{generation.name}.", restart)


def destroy_command(
    config: File = DEFAULT_FILE,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    topics: Annotated[bool, typer.Option("--topics", help="Delete the topics too.")] = False,
    views: Annotated[bool, typer.Option("--views", help="Delete the views' indexes and keys too.")] = False,
    only_orphans: Annotated[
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
    """Drop the slot and the publication. Topics and views are deleted only if you ask."""
    unwind_on_signals()
    if only_orphans and (topics or views):
        raise ConfigError("Give either --orphans, or --topics and --views.", "Those two remove the orphans as well.")
    if only and (topics or only_orphans):
        raise ConfigError("--only deletes no topic.", "Take that part out of the file afterwards, and use --orphans.")
    pipeline = load_own(config) if only_orphans else load(config)
    _require_known(pipeline, [only] if only else [])
    if not (yes or sys.stdin.isatty()):
        raise ConfigError("There is no terminal to ask on.", "Pass --yes to destroy without being asked.")
    if only_orphans:
        orphans.require_not_outdated(pipeline)
        found = orphans.find_orphans(pipeline)
        if not discard_unsent:
            require_no_unsent_rows(pipeline, found.topics)
        question = "\n  ".join(map(printable, ["These are orphans:", *_orphan_lines(found)])) + "\nDestroy them?"
        steps = orphans.remove_orphans(pipeline, found) if found else iter(())
    elif only:
        question = f"Destroy the {'views' if only in pipeline.sinks else 'slot and publication'} of {only}?"
        steps = destroy_one(pipeline, only, views, discard_unsent)
    else:
        *others, last = ["slot", "publication", *["topics"] * topics, *["views"] * views]
        question = f"Destroy the {', '.join(others)} and {last} of {pipeline.name}?"
        steps = destroy(pipeline, topics, views, accept_new_database, discard_unsent)
    if not (yes or (only_orphans and not found)):
        typer.confirm(question, abort=True)
    for line in chain([next(steps, "There was nothing to destroy.")], steps):
        print(line, flush=True)


def _require_known(pipeline: LoadedPipeline, names: Iterable[str]) -> None:
    components = [*pipeline.connectors, *pipeline.sinks]
    for name in names:
        if name not in components:
            problem = f"{pipeline.file.filename} has no connector or sink '{name}'."
            raise ConfigError(problem, did_you_mean(name, components))


dlq_commands = typer.Typer(help="Dead letters: rows that Kafka or a store refused.", no_args_is_help=True)

Keys = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY]...", help="Only the dead letters of these ids, or keys as JSON.")
]
Of = Annotated[
    str | None, typer.Option(metavar="PLACE", help="Only dead letters of this view or topic, or of `outbox`.")
]
Reason = Annotated[str | None, typer.Option(metavar="TEXT", help="Only dead letters whose reason contains this text.")]
All = Annotated[bool, typer.Option("--all", help="Select every dead letter, if no key or filter is given.")]


@dlq_commands.command("list")
def list_letters(config: File = DEFAULT_FILE, json: Json = False) -> None:
    """Show each dead letter's view, key and reason."""
    pipeline = load_own(config)
    entries = chain(dlq.unresolved(pipeline), dlq.late(pipeline))  # one at a time: late events have no limit
    if json:
        print('{"dead_letters":[', end="")
        for number, entry in enumerate(entries):
            fields = {**msgspec.to_builtins(entry.letter), "view": entry.view, "late_for": entry.late_for}
            print("," * bool(number) + msgspec.json.encode(fields).decode(), end="")
        print("]}")
    else:
        print_lines(map(str, chain([next(entries, "There are no dead letters.")], entries)))


@dlq_commands.command()
def show(keys: Keys = None, config: File = DEFAULT_FILE, reason: Reason = None) -> None:
    """Print the row of each outbox message that was not sent, as it was inserted: one line of JSON for each."""
    missing = []
    for entry, row in dlq.unsent_rows(load_own(config), dlq.DeadLetterFilter(keys or (), reason=reason)):
        if row is None:
            missing.append(printable(entry.letter.key))
        else:
            sys.stdout.buffer.write(row + b"\n")
    if missing:
        raise FatalError(f"No row is kept for {counted(len(missing), 'dead letter')}. The first is {missing[0]}.")


@dlq_commands.command()
def retry(
    keys: Keys = None,
    config: File = DEFAULT_FILE,
    of: Of = None,
    reason: Reason = None,
    every: All = False,
    topic: Annotated[str | None, typer.Option(help="Send the outbox's messages to this topic instead.")] = None,
) -> None:
    """Apply each dead letter's row again, and send the outbox's unsent messages."""
    choice = dlq.DeadLetterFilter(keys or (), of, reason)
    if topic is not None:
        _require_chosen(choice, every, "go to that topic")
    pipeline = load_own(config)
    done, late = dlq.retry(pipeline, choice, topic), next(dlq.late(pipeline), None)
    print_lines(f"Not sent: {entry}" for entry in done.unsent)
    if done.sent:
        print(f"Sent {counted(done.sent, 'outbox message')}.")
    if done.asked:
        print(f"Asked for {counted(done.asked, 'row')} to be read again. `cdc wait` tells whether that worked.")
    if done.applied:
        print(f"Tried {counted(done.applied, 'record')} again. `cdc dlq list` shows any that were refused.")
    if done.without_row:
        print(f"There is no row to retry for {counted(len(done.without_row), 'dead letter')}. Use `cdc dlq dismiss`.")
    if late:
        print(f"Late events are not tried again. Allow more lateness, and run `cdc rebuild {late.late_for}`.")
    elif done == dlq.RetryOutcome():
        print(_none(choice))


@dlq_commands.command()
def dismiss(
    keys: Keys = None, config: File = DEFAULT_FILE, of: Of = None, reason: Reason = None, every: All = False
) -> None:
    """Resolve dead letters without delivering them. An outbox's message is then lost permanently."""
    choice = dlq.DeadLetterFilter(keys or (), of, reason)
    _require_chosen(choice, every, "are dismissed")
    print_lines([f"Dismissed {entry}" for entry in dlq.dismiss(load_own(config), choice)] or [_none(choice)])


def _require_chosen(choice: dlq.DeadLetterFilter, every: bool, outcome: str) -> None:
    """What cannot be undone is never done to every dead letter by default."""
    if not (every or choice.keys or choice.place or choice.reason):
        raise ConfigError(f"Say which dead letters {outcome}.", "Give their keys, --of, --reason or --all.")


def _none(choice: dlq.DeadLetterFilter) -> str:
    return "There are no dead letters." if choice == dlq.EVERY else "There are no such dead letters."
