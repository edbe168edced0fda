"""Turns a row's text into vectors, with a local model or a service. Nothing here knows of an index."""
