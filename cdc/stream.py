"""What the framework asks of a stream."""
