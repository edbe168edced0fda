"""How SQL reads an input that has no `as`, and when writing one takes a rebuild."""

import pytest

from cdc.config.streams import StreamSettings
from cdc.streams.building import blueprint_of
from cdc.streams.roles import is_built_from
from cdc.streams.survey import input_schemas
from tests.streams.streaming import IN_SHARED_JVM, PAYMENTS, configure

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
    blueprint = blueprint_of(context, input_schemas(context, pipeline.connectors["store"].check((), ()).schemas))
    assert blueprint.inputs[0].role == role
    assert is_built_from(blueprint, StreamSettings.model_validate(stream(sql, **{"as": "events"}))) == (
        role == "events"
    )
    assert not is_built_from(blueprint, StreamSettings.model_validate(stream(sql, watermark="1m")))
