"""Reads documents from Postgres, for the reader, `cdc verify` and `cdc why` alike."""
