"""Makes a build's own topics, and removes all that builds leave behind."""

import shutil

from cdc.log import topics
from cdc.log.clients import REQUEST_SECONDS
from cdc.streams.blueprint import Build
from cdc.streams.context import StreamContext
from cdc.streams.flink.embedded import SCRATCH
from cdc.streams.names import BuildNames


def make_topics(context: StreamContext, build: Build) -> list[topics.Topic]:
    names = BuildNames(context.names, build.id)
    wanted = [names.output, names.late, *(names.staged(each.name) for each in build.blueprint.inputs)]
    return list(topics.ensure_passing_topics(context.kafka, wanted).values())


def remove_builds(context: StreamContext, but: str | None = None) -> list[str]:
    """Returns the topics that were deleted."""
    with context.kafka.admin() as admin:
        existing = admin.list_topics(timeout=REQUEST_SECONDS).topics
    for folder in context.folder.glob("*/"):
        if folder.name not in (but, SCRATCH):
            shutil.rmtree(folder, ignore_errors=True)
    kept = f"{BuildNames(context.names, but or '').job}."
    ours = [name for name in existing if name.startswith(context.names.builds) and not name.startswith(kept)]
    return topics.delete(context.kafka, ours)
