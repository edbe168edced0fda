"""Sends a topic's events to a view that holds no state, such as a webhook. Start at delivery.py."""
