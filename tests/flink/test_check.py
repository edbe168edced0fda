import re

import pytest

from cdc.cli.terminal import describe_findings
from cdc.errors import ConfigError
from cdc.operations.check import check
from cdc_flink.check import input_schemas
from cdc_flink.compiler import compile_stream
from tests.flink.streaming import IN_SHARED_JVM, PAYMENTS

pytestmark = IN_SHARED_JVM

FILE = """\
name: ${NAME}
kafka: {brokers: "${KAFKA_BROKERS}"}
connectors:
  store: {type: postgres, url: "${DATABASE_URL}", tables: [payments]}
streams:
  spend:
    from: payments
    time: paid_at
    window: {tumbling: 10m}
    by: [user_id]
    compute:
      n: count(*)
      total: sum(amount)
  large:
    inputs:
      p: {from: payments, as: table}
    sql: |
      SELECT id,
             amount
      FROM p
    key: [id]
sinks:
  cache:
    type: redis
    url: ${REDIS_URL}
    views:
      spend: {from: spend, key: "s:{user_id}:{window_start}"}
"""
VERSIONS = "e: {from: payments}\n      p: {from: payments, as: table}"
BOTH_WAYS = "SELECT e.id, e.amount FROM e JOIN p FOR SYSTEM_TIME AS OF e.commit_time v ON v.id = e.id UNION SELECT id,"
TEMPORAL = "FROM (SELECT e.id, v.amount FROM e JOIN p FOR SYSTEM_TIME AS OF e.paid_at v ON v.id = e.id)"
# Edits, and what `check` says of them. They are grouped by the streams that must be compiled, which is slow.
IN_SQL = [
    (
        ["p: {from: payments, as: table}", VERSIONS.replace("{", "{time: paid_at, ", 1), "FROM p", TEMPORAL],
        r":17: streams.large.inputs.p: warning: with no `time`",
    ),
    (["  amount\n", "  amonut\n"], r":19: streams.large.sql: Column 'amonut' not found in any table.\n  In: amonut"),
    (["  amount\n", "  amount AS value\n"], r"(?s):19: .*If value is a name, put it in backticks"),
    (["FROM p", "FROM p; DROP TABLE p"], r":17: streams.large.sql: .*single statement"),
    (["  amount\n", "  NOW() AS t\n"], r":17: .*non-deterministic"),
    (["  amount\n", "  MAP['a', 1] AS m\n"], r":17: .*'m' is of type MAP"),
    (["key: [id]", "key: [ID]"], r":21: streams.large.key: there is no column 'ID'.\n  Did you mean 'id'"),
    (["      p: {", "      q: {from: payments}\n      p: {"], r":16: streams.large.inputs.q: the query does not read"),
    (["p: {from: payments, as: table}", VERSIONS, "SELECT id,", BOTH_WAYS], r":17: .*both FOR SYSTEM_TIME and"),
]
IN_WINDOW = [
    (["sum(amount)", "sum(amonut)"], r":13: streams.spend.compute.total: Column 'amonut' not found"),
    (["sum(amount)", "sum(value)"], r"(?s):13: .*reserved word, such as value, needs backticks"),
    (["sum(amount)", "amount"], r":13: streams.spend.compute.total: .*not being grouped"),
    (["n: count", "window_end: count"], r":12: .*already has a column 'window_end'"),
    (["time: paid_at", "time: note"], r":8: streams.spend.time: the column 'note' is of type text"),
    (["[user_id]", "[user]"], r":10: streams.spend.by: there is no column 'user'.\n  Did you mean 'user_id'"),
    ([":{window_start}", ":{window_begin}"], r":27: sinks.cache.views.spend.key: .*window_begin"),
    (["streams:", "flink: {state: /dev/null/x}\nstreams:"], r"checkpoints cannot go in /dev/null"),
]
IN_BOTH = [
    (
        [
            "payments, as: table",
            "spend, as: events",
            "id,\n",
            "user_id AS id,\n",
            "  amount\n",
            "  window_start\n",
            "[id]",
            "[id, window_start]",
        ],
        r":16: .*results of spend can change",
    ),
]


def write(rig, *edits):
    text = FILE
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in text
        text = text.replace(old, new, 1)
    rig.file.write_text(text)


def has_topics(rig):
    return any(rig.name in name for name in rig.kafka.list_topics(timeout=20).topics)


def test_good_file_has_no_finding(rig):
    rig.sql(PAYMENTS)
    write(rig)
    assert check(rig.pipeline()) == []
    assert not has_topics(rig)


def test_each_mistake_is_found_on_its_line(rig, subtests):
    rig.sql(PAYMENTS)
    for only, mistakes in {("large",): IN_SQL, ("spend", "cache"): IN_WINDOW, ("spend", "large"): IN_BOTH}.items():
        for edits, expected in mistakes:
            with subtests.test(expected):
                write(rig, *edits)
                pipeline = rig.pipeline()
                found = describe_findings(pipeline, check(pipeline, ["store", *only]))
                assert re.search(expected, found), found
    assert not has_topics(rig)


def test_generated_sql_is_printed_without_secrets(rig):
    rig.sql(PAYMENTS)
    login = "security.protocol: sasl_plaintext, sasl.mechanism: PLAIN, sasl.username: u, sasl.password: hunter2"
    write(rig, '"${KAFKA_BROKERS}"', f'"${{KAFKA_BROKERS}}", properties: {{{login}}}')
    [script] = rig.pipeline().stream_engine.scripts("spend")
    assert "`amount` DECIMAL(12, 2)" in script and "SUM(`amount`) AS `total`" in script
    assert "sasl.jaas.config" in script and "hunter2" not in script
    write(rig, "sum(amount)", "sum(")
    with pytest.raises(ConfigError, match=r":13: streams.spend.compute.total"):
        list(rig.pipeline().stream_engine.scripts(None))


def test_state_ttl_is_in_the_plan_that_flink_runs(rig):
    rig.sql(PAYMENTS)
    write(rig, "  amount\n", "  sum(amount) AS total\n", "FROM p", "FROM p GROUP BY id\n    state_ttl: 90s")
    pipeline = rig.pipeline()
    context = pipeline.streams["large"].context
    schemas = input_schemas(context, pipeline.connectors["store"].check((), ()).schemas)
    assert set(re.findall(r'"ttl" ?: ?"([^"]*)"', compile_stream(context, schemas, {}).plan)) == {"90 s"}
