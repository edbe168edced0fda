"""Streams: windows, joins and patterns on Flink.

    input topics -> gate -> staged topics -> Flink job -> output topic -> relay -> results topic

`stream.py` is the plugin. `compiler.py` turns settings into a Flink plan, with `inputs.py` and the `sql_*` modules.
`session.py` and `run.py` drive the gate, the job and the relay. `audit.py` compares results with Postgres.
"""

from cdc_flink.stream import FlinkStreams

__all__ = ["FlinkStreams"]
