"""Computes a stream's windows in Postgres, for `cdc verify`."""
