"""Headrace: change data capture through Kafka. These names are what connectors and sinks are written against."""

from cdc.config.settings import ConnectorSettings, Settings
from cdc.config.views import SinkSettings, ViewSettings
from cdc.connector import Connector, Emitter, KeyScan, Log, Message, Progress, Rows, Session, SourceStatus, Survey
from cdc.errors import CdcError, ConfigError, FatalError, TransientError
from cdc.finding import Finding
from cdc.inspection import Inspector, Item
from cdc.schema import Column, Kind, Schema, Type
from cdc.sink import Batch, Change, Generation, Origin, Rejection, Sink, View

__all__ = [
    "Batch",
    "CdcError",
    "Change",
    "Column",
    "ConfigError",
    "Connector",
    "ConnectorSettings",
    "Emitter",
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
    "Progress",
    "Rejection",
    "Rows",
    "Schema",
    "Session",
    "Settings",
    "Sink",
    "SinkSettings",
    "SourceStatus",
    "Survey",
    "TransientError",
    "Type",
    "View",
    "ViewSettings",
]
