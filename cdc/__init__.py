"""Headrace: change data capture through Kafka. These names run a pipeline, and are what plugins are written against."""

from importlib import import_module
from typing import TYPE_CHECKING

from cdc.config.settings import ConnectorSettings, Settings
from cdc.config.views import SinkSettings, ViewSettings
from cdc.connector import (
    Aggregation,
    Connector,
    Emitter,
    FailingWrites,
    Keeper,
    KeyScan,
    Log,
    Message,
    Outbox,
    Progress,
    Rows,
    Session,
    Snapshot,
    SourceIdentity,
    SourcePlan,
    SourceStatus,
    Survey,
    Uncomputable,
)
from cdc.errors import CdcError, ConfigError, FatalError, TransientError
from cdc.finding import Finding
from cdc.inspection import Inspector, Item
from cdc.schema import Column, Kind, Schema, Type
from cdc.sink import Batch, Change, Generation, Origin, Orphan, Rejection, Sink, View

if TYPE_CHECKING:
    from cdc.api import Pipeline, Run, VerificationError, load
    from cdc.verify import Report
else:

    def __getattr__(name: str) -> object:
        """These need Kafka's client and the whole framework, so they are imported on first use."""
        if name in __all__:
            return getattr(import_module("cdc.api"), name)
        raise AttributeError(f"module 'cdc' has no attribute {name!r}")


__all__ = [
    "Aggregation",
    "Batch",
    "CdcError",
    "Change",
    "Column",
    "ConfigError",
    "Connector",
    "ConnectorSettings",
    "Emitter",
    "FailingWrites",
    "FatalError",
    "Finding",
    "Generation",
    "Inspector",
    "Item",
    "Keeper",
    "KeyScan",
    "Kind",
    "Log",
    "Message",
    "Origin",
    "Orphan",
    "Outbox",
    "Pipeline",
    "Progress",
    "Rejection",
    "Report",
    "Rows",
    "Run",
    "Schema",
    "Session",
    "Settings",
    "Sink",
    "SinkSettings",
    "Snapshot",
    "SourceIdentity",
    "SourcePlan",
    "SourceStatus",
    "Survey",
    "TransientError",
    "Type",
    "Uncomputable",
    "VerificationError",
    "View",
    "ViewSettings",
    "load",
]
