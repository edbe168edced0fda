"""Kafka's clients, our topics, and the formats of records: ours and others'."""
