"""Headrace: change data capture through Kafka. These names run a pipeline, and are what plugins are written against."""

from importlib import import_module
from typing import TYPE_CHECKING

from cdc.connector import (
    Aggregation,
    Connector,
    Emitter,
    FailingWrites,
    KeyScan,
    Log,
    Message,
    Outbox,
    PlannedSnapshot,
    Progress,
    ResumableRows,
    Rows,
    RowSample,
    Session,
    SourceIdentity,
    SourcePlan,
    SourceStatus,
    Survey,
    Uncomputable,
    UnsentRows,
)
from cdc.errors import CdcError, ConfigError, FatalError, Finding, TransientError
from cdc.schema import Column, Kind, Schema, Type
from cdc.settings import ConnectorSettings, Settings
from cdc.silence import ServerWait
from cdc.sink import Batch, Change, Generation, Inspector, Item, Origin, Orphan, Rejection, Sink, View
from cdc.stateless import ChangeEvent, ContentRefused, StatelessView, StatelessViewSettings
from cdc.view_settings import SinkSettings, ViewSettings

if TYPE_CHECKING:
    from cdc.api import Pipeline, Run, VerificationError, load
    from cdc.verify import Report
else:

    def __getattr__(name: str) -> object:
        """Imports the names of `cdc.api` on first use, since they need Kafka's client and the whole framework."""
        if name in __all__:
            return getattr(import_module("cdc.api"), name)
        raise AttributeError(f"module 'cdc' has no attribute {name!r}")


__all__ = [
    "Aggregation",
    "Batch",
    "CdcError",
    "Change",
    "ChangeEvent",
    "Column",
    "ConfigError",
    "Connector",
    "ConnectorSettings",
    "ContentRefused",
    "Emitter",
    "FailingWrites",
    "FatalError",
    "Finding",
    "Generation",
    "Inspector",
    "Item",
    "KeyScan",
    "Kind",
    "Log",
    "Message",
    "Origin",
    "Orphan",
    "Outbox",
    "Pipeline",
    "PlannedSnapshot",
    "Progress",
    "Rejection",
    "Report",
    "ResumableRows",
    "RowSample",
    "Rows",
    "Run",
    "Schema",
    "ServerWait",
    "Session",
    "Settings",
    "Sink",
    "SinkSettings",
    "SourceIdentity",
    "SourcePlan",
    "SourceStatus",
    "StatelessView",
    "StatelessViewSettings",
    "Survey",
    "TransientError",
    "Type",
    "Uncomputable",
    "UnsentRows",
    "VerificationError",
    "View",
    "ViewSettings",
    "load",
]
