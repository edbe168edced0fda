"""Runs one sink: a thread for each view applies its topic to the store."""
