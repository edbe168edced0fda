"""What `cdc verify` reads from Postgres."""
