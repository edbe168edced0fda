"""A window in plain Flink SQL, straight from the table's topic: no gate before it, and no relay after it."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

from cdc_flink.build import StreamNames
from cdc_flink.cluster import embedded_cluster, job_options
from cdc_flink.jvm import Jvm, java_errors
from cdc_flink.planner import FlinkPlanner
from tests.support.rig import Rig

_OPTIONS = {
    "execution.target": "remote",
    "execution.checkpointing.mode": "EXACTLY_ONCE",
    "execution.checkpointing.interval": "1 s",
    "execution.checkpointing.incremental": "true",
    "parallelism.default": "1",
    "restart-strategy.type": "none",
    "state.backend.type": "rocksdb",
    "table.optimizer.agg-phase-strategy": "AUTO",  # Flink's default
}
_AFTER = "`after` ROW<user_id INT, amount DECIMAL(12, 2), paid_at TIMESTAMP_LTZ(3)>, op STRING"
_JSON = "'value.format' = 'json', 'value.json.timestamp-format.standard' = 'ISO-8601'"
_UPSERT = "'connector' = 'upsert-kafka', 'key.format' = 'json', 'key.json.timestamp-format.standard' = 'ISO-8601'"

FOLLOWING = (
    f"""CREATE TEMPORARY TABLE changes (k_id BIGINT, {_AFTER}, PRIMARY KEY (k_id) NOT ENFORCED)
        WITH ({_UPSERT}, 'key.fields-prefix' = 'k_', 'value.fields-include' = 'EXCEPT_KEY', {{}})""",
    """SELECT user_id, FLOOR(paid_at TO HOUR), CAST(SUM(amount) AS STRING), COUNT(*)
       FROM (SELECT `after`.user_id, `after`.amount, `after`.paid_at FROM changes WHERE op <> 'd')
       GROUP BY user_id, FLOOR(paid_at TO HOUR)""",
)
CLOSED = (
    f"""CREATE TEMPORARY TABLE changes (
            {_AFTER}, paid_at AS `after`.paid_at, WATERMARK FOR paid_at AS paid_at - INTERVAL '3' MINUTE)
        WITH ('connector' = 'kafka', 'scan.startup.mode' = 'earliest-offset', {{}})""",
    """WITH events AS (SELECT `after`.user_id, `after`.amount, paid_at FROM changes WHERE op IN ('c', 'r'))
       SELECT user_id, CAST(window_start AS TIMESTAMP_LTZ(3)), CAST(SUM(amount) AS STRING), COUNT(*)
       FROM TABLE(TUMBLE(TABLE events, DESCRIPTOR(paid_at), INTERVAL '1' HOUR))
       GROUP BY user_id, window_start, window_end""",
)


@contextmanager
def running(rig: Rig, form: tuple[str, str], results: str) -> Iterator[psutil.Process]:
    """`form` is the source's DDL and the query."""
    (source, query), names = form, StreamNames(rig.name, "plain")
    common = f"{_JSON}, 'properties.bootstrap.servers' = '{rig.addresses['KAFKA_BROKERS']}'"
    statements = [
        source.format(
            f"{common}, 'topic' = '{rig.topic('payments')}', 'properties.isolation.level' = 'read_committed'"
        ),
        f"""CREATE TEMPORARY TABLE results (
                user_id INT, window_start TIMESTAMP_LTZ(3), total STRING, payments BIGINT,
                PRIMARY KEY (user_id, window_start) NOT ENFORCED)
            WITH ({_UPSERT}, {common}, 'topic' = '{results}', 'sink.delivery-guarantee' = 'exactly-once',
                  'sink.transactional-id-prefix' = '{results}', 'sink.transaction-naming-strategy' = 'POOLING',
                  'properties.transaction.timeout.ms' = '600000')""",
    ]
    with tempfile.TemporaryDirectory(dir=rig.file.parent) as state, closing(Jvm(["-Xmx1g"])) as jvm, java_errors():
        folder = Path(state) / names.prefix
        with embedded_cluster(jvm, names, folder, 1) as cluster:
            own = {"pipeline.name": names.builds, "execution.checkpointing.dir": (folder / "checkpoints").as_uri()}
            planner = FlinkPlanner(jvm, _OPTIONS | own | cluster.client_options | job_options(folder, 1))
            planner.declare(statements)
            planner.submit(planner.compile(f"INSERT INTO results {query}"))
            yield psutil.Process(jvm.java.lang.ProcessHandle.current().pid())
