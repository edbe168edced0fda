"""One process for each connector and sink, one for all streams, and the parent that keeps them running."""
