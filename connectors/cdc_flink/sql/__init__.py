"""Writes, rewrites and reviews a stream's query, so that Flink gives the results that Postgres would."""
