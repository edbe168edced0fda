"""Postgres's logical replication protocol: the slot, pgoutput's messages, and the reader's watermarks."""
