"""Rebuilds a stream whose settings have changed, unless its new results would be worse than those it has."""

from collections.abc import Mapping
from concurrent.futures import Executor, Future

import structlog

from cdc.config.digests import digest
from cdc.interval import Interval
from cdc.log import topics
from cdc.log.definitions import Definitions
from cdc.schema import Schema
from cdc.streams.blueprint import Blueprint, Build
from cdc.streams.building import blueprint_of, input_records, settled_schemas
from cdc.streams.context import StreamContext
from cdc.streams.inputs import Mistake
from cdc.streams.position import Declined, Position
from cdc.streams.requests import Requester
from cdc.streams.roles import is_built_from
from cdc.streams.thinning import losses

log = structlog.get_logger()

LOOK_SECONDS = 1


def is_outdated(context: StreamContext, build: Build, position: Position) -> bool:
    """Its settings have changed, or a stream that it reads was rebuilt."""
    if not is_built_from(build.blueprint, context.settings):
        return True
    read = [position.inputs[each.name].topic for each in build.blueprint.inputs if each.from_stream]
    return set(read) != set(topics.describe(context.kafka, {each.name for each in read}).values())


def why_declined(context: StreamContext, position: Position) -> str | None:
    declined = position.declined
    return declined.reason if declined and declined.definition == digest(context.settings.definition) else None


class AutomaticRebuild:
    def __init__(self, context: StreamContext, thread: Executor) -> None:
        self._context = context
        self._thread = thread
        self._definitions = Definitions(context.kafka, context.names.pipeline)
        self._digest = digest(context.settings.definition)
        self._look = Interval(LOOK_SECONDS)
        self._tried: Mapping[str, Schema] | None = None
        self._compiled: Future[Blueprint | str] | None = None

    def step(self, build: Build, position: Position) -> None:
        """Asks for the rebuild as `cdc rebuild` does, or notes in the position why not."""
        if not (self._context.rebuilds_itself and self._look.due() and is_outdated(self._context, build, position)):
            return
        if self._compiled is None:
            if (schemas := self._current_schemas()) and schemas != self._tried:
                self._tried, self._compiled = schemas, self._thread.submit(self._compile, schemas)
        elif self._compiled.done():
            outcome, self._compiled = self._compiled.result(), None
            if isinstance(outcome, str):
                log.error("The stream is not rebuilt", because=outcome)
                position.declined = Declined(self._digest, outcome)
            else:
                log.info("Rebuilding the stream")
                Requester(self._context.kafka, self._context.names).rebuild(outcome)

    def _current_schemas(self) -> dict[str, Schema] | None:
        """Of the inputs, once this definition is the current one and their readers have carried it out."""
        context = self._context
        if self._definitions.read().age_of(context.names.stream, self._digest) != "current":
            return None
        for connector in {each.connector for each in context.upstreams.values() if each.connector.definition}:
            with context.checkpoint(connector.name) as checkpoint:
                head = checkpoint.catch_up(settled=True).head()
            if head is None or self._definitions.age_of(connector.name, head.definition or "") != "current":
                return None
        return settled_schemas(input_records(context))

    def _compile(self, schemas: Mapping[str, Schema]) -> Blueprint | str:
        """Or why not."""
        try:
            blueprint = blueprint_of(self._context, schemas)
        except Mistake as mistake:
            return f"{mistake.problem} {mistake.remedy}".strip()
        return next(iter(losses(self._context, blueprint)), blueprint)
