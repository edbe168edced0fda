"""Makes an instance's file the pipeline's current definition, when the other instances allow it."""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress

import structlog
from msgspec.structs import replace

from cdc.errors import CdcError, FatalError, TransientError
from cdc.health.figures import first_few
from cdc.kafka.definitions import (
    Definition,
    DefinitionTopic,
    GroupMembership,
    instance_group_prefix,
    running_definitions,
)
from cdc.pipeline import LoadedPipeline

log = structlog.get_logger()

POLL_SECONDS = 1
RESTART_SECONDS = 20  # an older instance waits this long, in case the newer one is only restarting


class Deployment:
    """Keeps one `cdc run` registered, and makes its file current when due. Until then, its loops are on standby."""

    def __init__(self, pipeline: LoadedPipeline, only: Collection[str] = (), rollback: bool = False) -> None:
        self.problem: str | None = None  # why this instance could not take over
        self._pipeline = pipeline
        self._others = {*pipeline.connectors, *pipeline.sinks} - set(only) if only else set()
        self._rollback = rollback
        self._definitions = DefinitionTopic(pipeline.kafka, pipeline.name)
        self._starting = True
        self._waits_until = 0.0
        self._logged = ""

    def running(self) -> AbstractContextManager[None]:
        """Entering it raises `FatalError` if the file may not start."""
        return _counted_as_running(self._pipeline, self._pipeline.definition, self._poll)

    def _poll(self) -> None:
        definitions, file = self._definitions.read(), self._pipeline.definition
        current, known = definitions.current(), definitions.get(file.id)
        own = replace(file, number=known.number if known else definitions.next_number())
        own = replace(own, inherited=_inherited(own, current, self._others))
        if current and own.id != current.id:
            self._take_over_if_due(own, current)
        else:
            self._take_over(own, current)
        self._starting = False

    def _take_over_if_due(self, own: Definition, current: Definition) -> None:
        is_due = own.is_later_than(current) or self._later_ones_are_gone(own, current)
        if not self._rollback and (refusal := needs_rollback(self._pipeline, self._definitions)):
            if is_due and self._starting:
                raise refusal
            self.problem = str(refusal)
            self._log_once("error", refusal.problem, refusal.remedy)
        elif is_due:
            self._take_over(own, current)
            log.info("This file is now the pipeline's definition", number=own.number, instead_of=current.number)
            if dropped := sorted(current.parts.keys() - own.parts.keys()):
                remedy = "`cdc plan` lists what is left of them, and `cdc destroy --orphans` removes it."
                log.warning(f"The file no longer has {first_few(dropped)}.", remedy=remedy)
        else:
            self.problem = None
            problem = f"A newer file is active (definition {current.number}). Parts that differ are on standby here."
            self._log_once("warning", problem, "Deploy the newer file, or stop its instances to go back to this one.")

    def _later_ones_are_gone(self, own: Definition, current: Definition) -> bool:
        # After a `cdc rebuild` with a later file, that file has yet to be deployed.
        if running_later_than(self._pipeline, self._definitions, own) or not (current.has_run or self._starting):
            self._waits_until = time.monotonic() + RESTART_SECONDS
            return False
        return time.monotonic() >= self._waits_until

    def _take_over(self, own: Definition, current: Definition | None) -> None:
        if current is None or (own.id, own.inherited, own.has_run) != (current.id, current.inherited, current.has_run):
            self._definitions.make_current(own)
        self._waits_until = time.monotonic() + RESTART_SECONDS
        self._rollback = False  # it holds once, or this instance could undo a later exclusion
        self.problem, self._logged = None, ""

    def _log_once(self, level: str, problem: str, remedy: str) -> None:
        if problem != self._logged:
            getattr(log, level)(problem, remedy=remedy)
        self._logged = problem


@contextmanager
def deployed_parts(pipeline: LoadedPipeline, parts: Collection[str]) -> Iterator[None]:
    """Makes these parts of the file current for `cdc rebuild`, so that no instance undoes its work."""
    definitions, own = DefinitionTopic(pipeline.kafka, pipeline.name).read(), pipeline.definition
    current = definitions.current()
    wanted = replace(current, parts={**current.parts, **{part: own.parts[part] for part in parts}}) if current else own
    wanted = replace(wanted, inherited={part: was for part, was in wanted.inherited.items() if part not in parts})
    with _counted_as_running(pipeline, wanted, lambda: None):
        if wanted != current:
            definitions.make_current(replace(wanted, number=definitions.next_number(), has_run=False))
        yield


def needs_rollback(pipeline: LoadedPipeline, definitions: DefinitionTopic) -> FatalError | None:
    """Refuses earlier settings that reveal a hidden column. Settings that never ran are an edit made on purpose."""
    current, columns = definitions.current(), []
    for name, connector in pipeline.connectors.items():
        part = connector.definition or ""
        if current and part != current.parts.get(name) and definitions.knows(name, part):
            columns += connector.reveals(current.hidden.get(name, []))
    if not columns:
        return None
    return FatalError(
        f"This file has earlier settings. They would bring back {first_few(columns)}, which the current ones hide.",
        "Deploy the current file. To show those values again, run `cdc run --rollback`.",
    )


def running_later_than(pipeline: LoadedPipeline, definitions: DefinitionTopic, own: Definition) -> list[Definition]:
    running = map(definitions.get, running_definitions(pipeline.kafka, pipeline.name))
    return [each for each in running if each and each.is_later_than(own)]


def _inherited(own: Definition, current: Definition | None, others: Collection[str]) -> dict[str, str]:
    """Gives the parts that stay in force because only other instances run their connectors and sinks."""
    if current is None:
        return {}
    former = {**current.parts, **current.inherited}
    return {
        part: was for part, was in former.items() if part.partition(".")[0] in others and was != own.parts.get(part)
    }


@contextmanager
def _counted_as_running(pipeline: LoadedPipeline, definition: Definition, poll: Callable[[], None]) -> Iterator[None]:
    """Joins the consumer group of the instances with this definition, and calls `poll` in the background."""
    stop = threading.Event()

    def step() -> None:
        membership.poll()
        poll()

    def keep_stepping() -> None:
        while not stop.wait(POLL_SECONDS):
            try:
                step()
            except TransientError:
                continue  # the reader and the workers report that Kafka is unreachable
            except CdcError as error:
                log.error(error.problem, remedy=error.remedy)
                stop.wait(RESTART_SECONDS)

    group = instance_group_prefix(pipeline.name) + definition.id
    with closing(GroupMembership(pipeline.kafka, pipeline.name, group)) as membership:
        with suppress(TransientError):
            step()
        thread = threading.Thread(target=keep_stepping, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
