"""Postgres's text for a value, as JSON and back."""
