"""One process for each connector and sink, and the parent that keeps them running."""
