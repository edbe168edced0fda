"""What `cdc init` writes for a database. Start at pipeline.py."""
