"""Streams: windows, joins and patterns on Flink."""

from cdc_flink.stream import FlinkStreams

__all__ = ["FlinkStreams"]
