"""Makes an instance's file the pipeline's current definition, when the other instances allow it."""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress

import structlog
from msgspec.structs import replace

from cdc.errors import CdcError, FatalError, TransientError
from cdc.kafka.definitions import Definition, DefinitionTopic, InstanceMembership, running_definitions
from cdc.pipeline import LoadedPipeline

log = structlog.get_logger()

LOOK_SECONDS = 1
RESTART_SECONDS = 20  # for which an earlier instance waits, in case the later one is only restarting


def needs_rollback(pipeline: LoadedPipeline, definitions: DefinitionTopic) -> FatalError | None:
    """Settings that a connector has never been started with are an edit made on purpose, whatever they show."""
    current, columns = definitions.current(), []
    for name, connector in pipeline.connectors.items():
        part = connector.definition or ""
        if current and part != current.parts.get(name) and definitions.knows(name, part):
            columns += connector.reveals(current.hidden.get(name, []))
    if not columns:
        return None
    return FatalError(
        f"This file has earlier settings. They would bring back {_some(columns)}, which the current ones hide.",
        "Deploy the current file. To show those values again, run `cdc run --rollback`.",
    )


def running_later_than(pipeline: LoadedPipeline, definitions: DefinitionTopic, own: Definition) -> list[Definition]:
    running = map(definitions.get, running_definitions(pipeline.kafka, pipeline.name))
    return [each for each in running if each and each.is_later_than(own)]


def carried(own: Definition, current: Definition | None, others: Collection[str]) -> dict[str, str]:
    """What stays in force of the connectors and sinks that only other instances run."""
    if current is None:
        return {}
    former = {**current.parts, **current.carried}
    return {
        part: was for part, was in former.items() if part.partition(".")[0] in others and was != own.parts.get(part)
    }


class Deployment:
    """One `cdc run`. Its reader and workers look at the current definition themselves, and step back from there."""

    def __init__(self, pipeline: LoadedPipeline, only: Collection[str] = (), rollback: bool = False) -> None:
        self.problem: str | None = None  # why this instance could not take over
        self._pipeline = pipeline
        self._others = {*pipeline.connectors, *pipeline.sinks} - set(only) if only else set()
        self._rollback = rollback
        self._definitions = DefinitionTopic(pipeline.kafka, pipeline.name)
        self._starting = True
        self._waits_until = 0.0
        self._told = ""

    def running(self) -> AbstractContextManager[None]:
        """Entering it raises `FatalError` if the file may not start."""
        return _counted_as_running(self._pipeline, self._pipeline.definition, self._look)

    def _look(self) -> None:
        definitions, file = self._definitions.read(), self._pipeline.definition
        current, known = definitions.current(), definitions.get(file.id)
        own = replace(file, number=known.number if known else definitions.next_number())
        own = replace(own, carried=carried(own, current, self._others))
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
            self._tell("error", refusal.problem, refusal.remedy)
        elif is_due:
            self._take_over(own, current)
            log.info("This file is now the pipeline's definition", number=own.number, instead_of=current.number)
            if dropped := sorted(current.parts.keys() - own.parts.keys()):
                remedy = "`cdc plan` lists what is left of them, and `cdc destroy --orphans` removes it."
                log.warning(f"The file no longer has {_some(dropped)}.", remedy=remedy)
        else:
            self.problem = None
            problem = f"This file is definition {own.number}, and {current.number} is current. What differs stands by."
            self._tell("warning", problem, "Deploy the later file, or stop its instances to go back to this one.")

    def _later_ones_are_gone(self, own: Definition, current: Definition) -> bool:
        # After a `cdc rebuild` with a later file, that file has yet to be deployed.
        if running_later_than(self._pipeline, self._definitions, own) or not (current.has_run or self._starting):
            self._waits_until = time.monotonic() + RESTART_SECONDS
            return False
        return time.monotonic() >= self._waits_until

    def _take_over(self, own: Definition, current: Definition | None) -> None:
        if current is None or (own.id, own.carried, own.has_run) != (current.id, current.carried, current.has_run):
            self._definitions.make_current(own)
        self._waits_until = time.monotonic() + RESTART_SECONDS
        self._rollback = False  # it holds once, or this instance could undo a later exclusion
        self.problem, self._told = None, ""

    def _tell(self, level: str, problem: str, remedy: str) -> None:
        if problem != self._told:
            getattr(log, level)(problem, remedy=remedy)
        self._told = problem


@contextmanager
def deployed_parts(pipeline: LoadedPipeline, parts: Collection[str]) -> Iterator[None]:
    """For `cdc rebuild`: these parts of the file become current, so that no instance undoes its work."""
    definitions, own = DefinitionTopic(pipeline.kafka, pipeline.name).read(), pipeline.definition
    current = definitions.current()
    wanted = replace(current, parts={**current.parts, **{part: own.parts[part] for part in parts}}) if current else own
    wanted = replace(wanted, carried={part: was for part, was in wanted.carried.items() if part not in parts})
    with _counted_as_running(pipeline, wanted, lambda: None):
        if wanted != current:
            definitions.make_current(replace(wanted, number=definitions.next_number(), has_run=False))
        yield


@contextmanager
def _counted_as_running(pipeline: LoadedPipeline, definition: Definition, look: Callable[[], None]) -> Iterator[None]:
    stop = threading.Event()

    def step() -> None:
        membership.poll()
        look()

    def keep_stepping() -> None:
        while not stop.wait(LOOK_SECONDS):
            try:
                step()
            except TransientError:
                continue  # the reader and the workers report that Kafka is away
            except CdcError as error:
                log.error(error.problem, remedy=error.remedy)
                stop.wait(RESTART_SECONDS)

    with closing(InstanceMembership(pipeline.kafka, pipeline.name, definition.id)) as membership:
        with suppress(TransientError):
            step()
        thread = threading.Thread(target=keep_stepping, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


def _some(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
