"""The check with which `cdc run` starts, and what becomes of it while a server is away."""

import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

import structlog
from msgspec.structs import replace

from cdc.errors import CdcError, Finding
from cdc.kafka.definitions import DefinitionTopic
from cdc.operations.check import check
from cdc.pipeline import LoadedPipeline
from cdc.reader.ownership import AcceptedDatabase, require_own_source
from cdc.retry import Backoff

log = structlog.get_logger()


def check_at_start(
    pipeline: LoadedPipeline,
    only: Collection[str],
    accepted: Mapping[str, AcceptedDatabase],
    waiting: Callable[[], object],
) -> list[Finding]:
    """Returns the findings. An error among them means that the pipeline may not start.

    A server that is away is such an error only at the very first start, when a wrong address is the likely cause.
    A file that has run before starts without it, so that the other stores are kept current. An edited one waits until
    it can be checked, and calls `waiting` before each new try.
    """
    backoff = Backoff(first=1)
    while True:
        findings = check(pipeline, only, restarting=True, accepted=accepted)
        errors = [each for each in findings if each.level == "error"]
        if not errors or not all(each.transient for each in errors):
            return findings
        definitions = None
        if not any(each.at[:1] == ("kafka",) for each in errors):
            with suppress(CdcError):
                definitions = DefinitionTopic(pipeline.kafka, pipeline.name).read()
        if _is_first_start(pipeline, definitions):
            return findings
        if definitions and definitions.get(pipeline.definition.id):
            with suppress(CdcError):
                require_own_source(pipeline, accepted)
                return [replace(each, level="warning") for each in findings]
        for each in errors:
            log.warning(each.problem, remedy=each.remedy, action="waiting to start")
        waiting()
        time.sleep(backoff.after_failure())


def _is_first_start(pipeline: LoadedPipeline, definitions: DefinitionTopic | None) -> bool:
    """Whether some server answers, and none that does holds a trace of the pipeline."""
    traces = [definitions.current() is not None] if definitions else []
    for connector in (each for each in pipeline.connectors.values() if each.addresses()):
        with suppress(CdcError):
            traces.append(any(traces) or connector.status().held_bytes is not None)
    has_no_server_to_ask = not traces and not any(each.addresses() for each in pipeline.connectors.values())
    return has_no_server_to_ask or (bool(traces) and not any(traces))
