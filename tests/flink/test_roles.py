"""How SQL reads an input that has no `as`, and when writing one takes a rebuild."""

import re

import pytest

from cdc.operations.check import check
from cdc_flink.check import input_schemas
from cdc_flink.compiler import compile_stream
from cdc_flink.inputs import is_built_from
from cdc_flink.settings import StreamSettings
from cdc_flink.sql.rewrites import with_nulls_as_in_postgres
from tests.flink.streaming import IN_SHARED_JVM, PAYMENTS, configure

pytestmark = IN_SHARED_JVM

GROUPED = "SELECT user_id AS id, SUM(amount) AS total FROM p GROUP BY user_id"
RUNNING = "SELECT id, SUM(amount) OVER (ORDER BY paid_at) AS total FROM p"


def stream(sql, **given):
    return {"inputs": {"p": {"from": "payments", "time": "paid_at", **given}}, "sql": sql, "key": "id"}


@pytest.mark.parametrize(("sql", "role"), [(GROUPED, "table"), (RUNNING, "events")])
def test_input_is_a_table_where_a_row_can_be_taken_back_and_only_there_does_as_take_a_rebuild(rig, sql, role):
    rig.sql(PAYMENTS)
    configure(rig, ["payments"], {"s": stream(sql)})
    pipeline = rig.pipeline()
    context = pipeline.streams["s"].context
    compiled = compile_stream(context, input_schemas(context, pipeline.connectors["store"].check((), ()).schemas))
    assert compiled.inputs[0].role == role
    assert is_built_from(compiled, StreamSettings.model_validate(stream(sql, **{"as": "events"}))) == (role == "events")
    assert not is_built_from(compiled, StreamSettings.model_validate(stream(sql, watermark="1m")))


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT ROW_NUMBER() OVER (ORDER BY f(a, b) desc<FIRST>, c[1]<LAST>, d NULLS FIRST) FROM t",
        "SELECT 'ORDER BY a' FROM t /* order by b */ order by `limit`<LAST> -- c\n LIMIT 3",
        "SELECT SUM(a) OVER (ORDER BY t<LAST> ROWS 1 PRECEDING) FROM t MATCH_RECOGNIZE (ORDER BY t, u MEASURES",
    ],
)
def test_sort_key_that_does_not_place_nulls_gets_the_place_that_postgres_gives_them(sql):
    assert with_nulls_as_in_postgres(re.sub(r"<\w+>", "", sql)) == re.sub(r"<(\w+)>", r" NULLS \1", sql)


def test_column_named_like_a_clock_is_followed_and_a_rank_whose_ties_cannot_be_broken_is_warned_of(rig):
    rig.sql(PAYMENTS + "; ALTER TABLE payments ADD current_price int, ADD uuid text")
    ranked = """SELECT id, ROW_NUMBER() OVER (PARTITION BY user_id ORDER BY paid_at) n
                  FROM (SELECT id, user_id, paid_at FROM p)"""
    streams = {"s": stream("SELECT id, current_price, uuid, commit_time FROM p", time="commit")}
    configure(rig, ["payments"], streams | {"first": stream(f"SELECT * FROM ({ranked}) WHERE n = 1")})
    assert "current_rows" in next(rig.pipeline().stream_engine.scripts("s"))
    assert [(each.at[1], each.level, "same paid_at" in each.problem) for each in check(rig.pipeline())] == [
        ("first", "warning", True)
    ]
