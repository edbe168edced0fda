"""Each measure takes a `Bench`, and returns an outcome for each of its contestants."""
