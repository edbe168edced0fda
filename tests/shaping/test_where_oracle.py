"""`where` lets in the rows that Postgres would select. The rows are the reader's own."""

import random
from itertools import product

from cdc import Change
from tests.shaping.shaping import shape
from tests.values.carrying import afters, fields

SQL = {"gt": ">", "gte": ">=", "lt": "<", "lte": "<=", "eq": "=", "ne": "IS DISTINCT FROM"}
UNORDERED = ("mood", "inet")
COLLATED = ("text", "varchar(9)", "char(5)", "citext")

chance = random.Random(6)


def some(make):
    return [make() for _ in range(12)]


def day():
    year = chance.choice([1, 100, 1582, 1900, 1970, 2000, 2024, 9999, 10000, 200400])
    return f"{year:04}-{chance.randint(1, 12)}-{chance.randint(1, 28):02}"


def clock():
    return f"{chance.randrange(24)}:{chance.randrange(60):02}" + chance.choice(["", ":59", ":07.5", ":00.0000015"])


def zone():
    return chance.choice(["", "Z", " UTC", "+02", "-0330", " +05:45", "-15:59"])


def moment():
    return day() + chance.choice("T ") + clock() + zone()


FLOATS = ["0", "-0", "0.1", "0.10000000001", "16777217", "16777216", "1e-30", "-1E+30", "NaN", "Infinity", "-inf"]
DAYS = ["2024-02-29", "2024-03-01", "0001-12-31 BC", "0044-03-15 BC", "0001-01-01", "infinity", "-Infinity"]
MOMENTS = [*DAYS, "2024-02-29 24:00", "2024-02-29T23:00:00-01:00", "0044-03-15 12:00:00+02 BC", *some(moment)]
WORDS = ["", " ", "a", "A", "a ", " a", "é", "É", "1", "true", "null", 'q"\\', "ΟΔΟΣ", "Z", "a\t", "\ufffd", "😀"]
UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
VALUES = {
    "boolean": ["true", "False", "t", "F", "yes", "no", "ON", "off", "1", "0"],
    "bigint": ["0", "-1", "007", "+7", "10", "9", str(2**53), str(2**53 + 1), str(2**63 - 1), str(-(2**63))],
    "numeric": [*FLOATS, "1.0", "1.00", ".5", "9" * 5000, "9" * 4999 + "8", *(f"0.{'3' * n}" for n in (40, 41))],
    "money": ["0", "-1234567.89", "9.5", "10"],
    "real": [*FLOATS, *some(lambda: repr(chance.uniform(-9, 9)))],
    "double precision": [*FLOATS, "5e-324", "0.1000000000000000001", *some(lambda: repr(chance.uniform(-9, 9)))],
    "date": [*DAYS, "5874897-12-31", "2024-02-29 13:00", *some(day)],
    "timestamp": MOMENTS,
    "timestamptz": MOMENTS,
    "timestamptz(0)": MOMENTS,
    "time(3)": ["00:00", "24:00:00", "12:00", "12:00+02", *some(clock)],
    "timetz": ["12:00", "12:00Z", "13:00+01", "00:30+05", *some(lambda: clock() + zone())],
    "interval": [
        *("1 year", "360 days", "12 months", "1 mon -1 day", "P29D", "PT24H", "1 day", "90 minutes", "1.5h", "01:30"),
        *("1 day -00:00:00.5", "P1Y2M3DT4H5M6.000007S", "-2 weeks", "0s", "0.000001 seconds", "1.5 months"),
    ],
    "uuid": [UUID, UUID.upper(), UUID.replace("-", ""), f"{{{UUID}}}", "0" * 32, "F" * 32],
    "bytea": ["", "a", "\\x61", "\\x00FF", "\\xff", "\\x00"],
    "text": WORDS,
    "varchar(9)": WORDS,
    "char(5)": WORDS,
    "citext": [word for word in WORDS if word.isascii()],  # the rest depends on the server's locale
    "mood": ["sad", "Sad", "ok"],
    "inet": ["10.0.0.1", "10.0.0.0/8"],
}


def test_every_comparison_of_every_type_selects_what_postgres_selects(rig):
    columns = {f"c{number}": name for number, name in enumerate(VALUES)}
    rig.sql(f"""CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('sad', 'Sad', 'ok');
                CREATE TABLE items (id serial PRIMARY KEY, {", ".join(map(" ".join, columns.items()))})""")
    rig.configure(["items"])
    with rig.connect(autocommit=True, options="-c TimeZone=UTC -c lc_monetary=C") as postgres:
        for row in range(max(map(len, VALUES.values())) + 1):
            values = [each[row] if row < len(each) else None for each in VALUES.values()]
            postgres.execute(f"INSERT INTO items VALUES (DEFAULT{', %s' * len(values)})", values)
        rig.start()
        rig.wait()
        schema = rig.pipeline().connectors["store"].check({rig.topic("items")}, set()).schemas[rig.topic("items")]
        changes = [Change(b"{}", 1, row, schema, 0, int(bytes(fields(row)["id"]))) for _, row in afters(rig, "items")]

        def agree(column, test, sql, parameters):
            view = shape(where={column: test})
            assert view.check(schema) == []
            shaped, rejections = view.apply(changes)
            selected = {key for (key,) in postgres.execute(f"SELECT id FROM items WHERE {column} {sql}", parameters)}
            assert ({each.offset for each in shaped if each.row}, rejections) == (selected, []), (columns[column], test)

        for column, name in columns.items():
            for operator, value in product(("eq", "ne") if name in UNORDERED else SQL, VALUES[name]):
                collation = 'COLLATE "C"' * (name in COLLATED)
                agree(column, {operator: value}, f"{collation} {SQL[operator]} %s", [value])
            two = chance.sample(VALUES[name], 2)
            agree(column, None, "IS NULL", [])
            agree(column, {"ne": None}, "IS NOT NULL", [])
            agree(column, [*two, None], f"IN (%s, %s) OR {column} IS NULL", two)
            agree(column, {"not_in": two}, f"NOT IN (%s, %s) OR {column} IS NULL", two)
            agree(column, {"not_in": [*two, None]}, "NOT IN (%s, %s)", two)
