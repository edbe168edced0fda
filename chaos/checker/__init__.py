"""Checks the pipeline by Postgres alone, through the servers' own clients. It imports nothing of the product."""
