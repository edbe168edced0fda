"""Runs one connector: its events and its checkpoint go to Kafka in one transaction."""
