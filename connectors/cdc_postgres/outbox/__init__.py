"""The outbox: rows that an application inserts, sent as messages."""
