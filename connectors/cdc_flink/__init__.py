"""Streams: windows, joins and patterns on Flink.

    input topics -> gate -> staged topics -> Flink job -> output topic -> relay -> results topic

Take one order, in a stream of daily revenue:

1. The gate, a Kafka consumer of ours, reads the order's event. If that is late, or has a value that Flink cannot hold,
   it becomes a dead letter. Otherwise the gate stages it: it writes the row to a topic that only Flink reads.
2. The Flink job adds the order to its day, and commits the new sum to the output topic at its next checkpoint.
3. The relay, another consumer of ours, writes that sum to the results topic, as an event like those of any table.

The gate and the relay commit their offsets in one Kafka transaction with all that they wrote, so a crash neither loses
nor repeats a row. A build is one compiled plan with its own staged topics, output topic and Flink checkpoints. A
rebuild starts a new one, which reads the inputs from their beginning.

`stream.py` is the plugin. `compiler.py` turns settings into a Flink plan, with `inputs.py` and `sql/`.
`runner/` drives the gate, the job and the relay. `audit.py` compares results with Postgres.
"""

from cdc_flink.stream import FlinkStreams

__all__ = ["FlinkStreams"]
