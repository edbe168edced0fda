"""Headrace: change data capture through Kafka. These names are what connectors and sinks are written against."""

from cdc.config.settings import ConnectorSettings, Settings, SinkSettings, ViewSettings
from cdc.connector import Connector, Emitter, KeyScan, Log, Progress, Session, SourceStatus, Survey
from cdc.errors import CdcError, ConfigError, FatalError, TransientError
from cdc.finding import Finding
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
    "KeyScan",
    "Kind",
    "Log",
    "Origin",
    "Progress",
    "Rejection",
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
