"""Looks at a pipeline from outside: `check`, `status` and `wait`."""
