"""Reads Postgres's catalog: which tables exist, which of them can be captured, and the publication that lists those."""
