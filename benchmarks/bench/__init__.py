"""Sets Headrace beside its peers and its limits, on real servers. docs/benchmarks.md has the method."""
