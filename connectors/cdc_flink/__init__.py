"""Streams: windows, joins and patterns on Flink."""
