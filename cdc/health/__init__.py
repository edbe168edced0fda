"""The state of a pipeline, as `cdc status`, the probes, the metrics and the status page show it."""
