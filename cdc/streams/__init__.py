"""Windows, joins and patterns. A gate feeds Flink, and a relay turns its results into events like any others."""
