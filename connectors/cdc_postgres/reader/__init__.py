"""A running reader: changes from the stream, rows from refreshes, and the catalog kept in step with both."""
