"""What `cdc run` serves over HTTP: probes, metrics and the status page."""

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8642
