import json

from tests.flink.streaming import IN_SHARED_JVM, configure
from tests.support.topics import compacted

pytestmark = IN_SHARED_JVM

COLUMNS = {
    "boolean": ["true", "false"],
    "smallint": ["-32768", "0"],
    "bigint": ["9223372036854775807", "-9223372036854775808"],
    "float8": ["0.1", "100", "1e15", "1.5e-7", "123456789012345", "NaN", "-Infinity", "-0", "1.7976931348623157e308"],
    "real": ["0.1", "3.4e38"],
    "numeric(12, 2)": ["20", "-0.05", "9999999999.99", "0"],
    "numeric(3, 3)": ["0.999"],
    "numeric": ["100", "0", "0.000000000000000001", "-99999999999999999999.5"],
    "money": ["-1234567.89"],
    "text": ["", "naïve 😀 \"quoted\"\n\\ 'x'", "null"],
    "uuid": ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"],
    "bytea": ["\\x00ff10", "\\x"],
    "date": ["2024-02-29", "0001-01-01", "9999-12-31"],
    "timestamp": ["2024-02-29 01:02:03.000004", "1969-12-31 23:59:59.5", "1500-01-01 00:00"],
    "timestamptz": ["2024-02-29 19:32:03.5Z", "2024-01-01 00:00Z", "0001-01-01 00:00Z"],
    "time": ["24:00:00", "01:02:03.4"],
    "interval": ["1 year 2 days 0.5 s"],
    "jsonb": ['{"a": [1, 2.50, {"b": null}], "n": 12345678901234567890123}', '"text"', "1"],
    "int[]": ["{1,NULL,3}", "{}"],
    "numeric(4, 1)[]": ["{1,2.5}"],
    "tstzrange": ["[2024-01-01 00:00Z,)"],
}


def test_every_value_leaves_flink_as_it_came(rig):
    rig.sql(f"CREATE TABLE things (id int PRIMARY KEY, {', '.join(f'c{n} {t}' for n, t in enumerate(COLUMNS))})")
    for row in range(10):
        values = [each[row] if row < len(each) else None for each in COLUMNS.values()]
        rig.sql(f"INSERT INTO things VALUES ({row}, {', '.join(f'%s::{kind}' for kind in COLUMNS)})", values)
    same = {"inputs": {"things": {"from": "things", "as": "table"}}, "sql": "SELECT * FROM things;", "key": "id"}
    configure(rig, ["things"], {"same": same})
    rig.start()
    rig.wait(240)

    def cells(topic):
        """As text, so that 1.0 is not 1."""
        rows = (json.loads(each.value, parse_float=str, parse_int=str)["after"] for each in rig.records(topic))
        return {(row["id"], name): value for row in rows for name, value in row.items()}

    assert len(compacted(rig.records(rig.topic("things")))) == 10
    assert cells(f"{rig.name}.same.results") == cells(rig.topic("things"))
