"""What `cdc run` serves over HTTP: probes, metrics and the status page."""
