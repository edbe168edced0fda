"""Kafka: its clients, our topics, and the records that we keep there."""
