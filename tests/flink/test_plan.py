import json

from cdc_flink.plan import edit_plan

LONG = "0.1234567890123456789012345"
LIMIT = {
    "id": 1,
    "type": "stream-exec-limit_1",
    "rankStrategy": {"type": "Retract"},
    "rankRange": {"type": "Constant", "start": 1, "end": 3},
    "state": [{"ttl": "0 ms"}],
    "inputProperties": [],
    "outputType": "ROW<`id` BIGINT>",
}


def test_replacing_a_top_n_rounds_no_number_in_the_plan():
    plan = f'{{"nodes":[{json.dumps(LIMIT)},{{"id":2,"type":"stream-exec-calc_1","value":{LONG}}}],"edges":[]}}'
    edited = edit_plan(plan, "SELECT id FROM t LIMIT 3")
    assert "cdc.TopN" in edited and f'"value":{LONG}' in edited
