"""The replication protocol, and where we are in the stream."""
