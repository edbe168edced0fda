"""Real local servers for development, the demo and the tests. Needs the `local` extra."""
