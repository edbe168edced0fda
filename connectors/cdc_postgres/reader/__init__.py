"""A running reader: changes from the slot, rows from snapshots, and the catalog kept in step with both."""
