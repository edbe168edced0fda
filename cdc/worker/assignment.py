"""Keeps one consumer for each generation of a view that is to be written."""

from collections.abc import Collection, Iterator

import structlog

from cdc.errors import has_errors
from cdc.kafka.topics import Topic
from cdc.sink import Generation
from cdc.worker.consumer import ViewConsumer
from cdc.worker.context import ViewContext
from cdc.worker.deletes import DeleteReplayer
from cdc.worker.feed import FeedDescription
from cdc.worker.generations import fillable, live_generation
from cdc.worker.superseded import SupersededRecords

log = structlog.get_logger()


class GenerationConsumers:
    """The consumers of one view: that of the live generation, and during a rebuild that of its successor."""

    def __init__(self, context: ViewContext) -> None:
        self._context = context
        self._consumers: dict[str, ViewConsumer] = {}  # by generation, like the next
        self._replayers: dict[str, DeleteReplayer] = {}  # these outlast a consumer
        self._stored_context: tuple[str, ViewContext | None] | None = None  # for the live generation with this id

    def __iter__(self) -> Iterator[ViewConsumer]:
        return iter(self._consumers.values())

    def __len__(self) -> int:
        return len(self._consumers)

    def assign(self, generations: list[Generation], topic: Topic, feed: FeedDescription) -> None:
        for gone in self._replayers.keys() - {generation.id for generation in generations}:
            self._replayers.pop(gone).close()
        wanted = dict.fromkeys(fillable(generations, feed.origin), self._context)
        wanted |= self._live_with_stored_settings(live_generation(generations), topic, feed)
        # A live generation whose transform has lost a column gets no writes while its successor is filled.
        wanted = {each: by for each, by in wanted.items() if not by.transform_guard.refusal(each, feed.schema)}
        self.stop(but={generation.id for generation in wanted})
        for generation, context in wanted.items():
            if generation.id not in self._consumers:
                log.info(
                    "Filling a generation", view=context.plan.label, generation=generation.name, live=generation.live
                )
                replayer = self._replayers.setdefault(generation.id, DeleteReplayer(context, topic, generation))
                superseded = _superseded_records(context, topic, generation, live_generation(generations))
                self._consumers[generation.id] = ViewConsumer(context, topic, generation, replayer, superseded)
            self._consumers[generation.id].generation = generation

    def stop(self, but: Collection[str] = ()) -> None:
        """Closes the consumers, until the next `assign`."""
        for gone in self._consumers.keys() - but:
            self._consumers.pop(gone).close()

    def close(self) -> None:
        self.stop()
        for replayer in self._replayers.values():
            replayer.close()
        self._close_stored_context()

    def _live_with_stored_settings(
        self, live: Generation | None, topic: Topic, feed: FeedDescription
    ) -> dict[Generation, ViewContext]:
        """After an edit, the live generation is kept up to date with its old settings until the switch."""
        if live is None or live.as_configured or live.restored or live.origin != feed.origin:
            self._close_stored_context()
            return {}
        if self._stored_context is None or self._stored_context[0] != live.id:
            self._close_stored_context()
            self._stored_context = live.id, self._context.with_stored_settings(live)
        if (context := self._stored_context[1]) is None or has_errors(context.view.check(feed.schema)):
            return {}
        context.feed.describe(topic, [live])  # which loads the schemas that its decoder needs
        return {live: context}

    def _close_stored_context(self) -> None:
        if self._stored_context and self._stored_context[1]:
            self._stored_context[1].close()
        self._stored_context = None


def _superseded_records(
    context: ViewContext, topic: Topic, generation: Generation, live: Generation | None
) -> SupersededRecords | None:
    """Only for a generation that must pass the live one's offsets before anyone reads it."""
    if generation.live or live is None or live.restored or live.origin != generation.origin:
        return None
    return SupersededRecords(context, topic, generation, live) if context.view.has_costly_writes else None
