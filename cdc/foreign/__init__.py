"""Reads topics that someone else writes: Debezium's envelopes, or plain keyed JSON."""
