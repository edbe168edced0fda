"""Sets Headrace beside its peers and its limits, on real servers. docs/internals/benchmarks.md has the method."""
