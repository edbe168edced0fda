"""Nested documents: how their joins are found, how they are read, and which of them a change touches."""
