"""Every type, alone and nested, from a table to the topic, Elasticsearch and Redis."""

import json
import random
import re
import struct

from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.connection import PgConnection
from cdc_postgres.values import to_text
from tests.values.carrying import carry
from tests.values.cases import CASES, TEXTS, TYPES, literal, string

# These have no text that Postgres would read, so only its own catalogs and indexes hold them.
INTERNAL = r"pg_(node_tree|ndistinct|dependencies|mcv_list|brin_\w+)|gtsvector"


def assert_json(rig, cases, **options):
    """Each case is a type, an SQL expression, and the JSON that it must become."""
    arrivals = carry(rig, [case[:2] for case in cases], **options)
    wrong = [(*case, each.json) for case, each in zip(cases, arrivals, strict=True) if each.json != case[2]]
    assert not wrong
    return arrivals


def assert_postgres_reads_back(rig, arrivals):
    with PgConnection.connect(rig.url, autocommit=True, client_encoding="UTF8") as connection:
        described = "SELECT attname, atttypid, format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = %s"
        [(table,)] = connection.execute("SELECT 'items'::regclass::oid")
        columns = {name: rest for name, *rest in connection.execute(described, [table])}
        types = TypeCatalog(connection)
        types.load(oid for oid, _ in columns.values())
        for start in range(0, len(arrivals), 200):
            checks = []
            for each in arrivals[start : start + 200]:
                oid, declared = columns[each.column]
                back = literal(to_text(types.get(oid), each.json.encode()), declared)
                checks.append(f"(SELECT ARRAY[{each.column}::text, ({back})::text] FROM items WHERE id = {each.id})")
            stored, read = zip(*connection.execute(f"SELECT {', '.join(checks)}").fetchone(), strict=True)
            assert read == stored


def test_cases_cover_every_built_in_type(rig):
    rig.sql(TYPES)
    uncovered = rig.sql(
        "SELECT typname FROM pg_type WHERE typnamespace = 'pg_catalog'::regnamespace AND typtype NOT IN ('p', 'c') "
        "AND typoutput <> 'array_out'::regproc AND oid <> ALL (%s::text[]::regtype[]::oid[])",
        [list(CASES)],
    )
    assert [name for (name,) in uncovered if not re.fullmatch(INTERNAL, name)] == []


def test_each_type_has_its_documented_json_alone_and_nested(rig):
    statements, cases = [TYPES], []
    for name, listed in CASES.items():
        domain, record = (re.sub(r"\W", "_", name) + suffix for suffix in ("_domain", "_record"))
        statements.append(f"CREATE DOMAIN {domain} AS {name}; CREATE TYPE {record} AS (one {domain}, many {name}[]);")
        for text, expected in listed:
            value, array = literal(text, name), f"{name}[]"
            filled = f"ROW({value}, array_fill({value}, '{{2}}'))::{record}"
            as_record = f'{{"one":{expected},"many":[{expected},{expected}]}}'
            square = f"array_cat(array_fill({value}, '{{1,2}}'), array_fill(NULL::{name}, '{{1,2}}'))"
            cases += [
                (name, value, expected),
                (domain, value, expected),
                (array, square, f"[[{expected},{expected}],[null,null]]"),
                (f"{record}[]", f"ARRAY[{filled}, NULL]", f"[{as_record},null]"),
            ]
        cases += [(name, "NULL", "null"), (array, "'{}'", "[]")]
    rig.sql("".join(statements))
    arrivals = assert_json(rig, cases)

    # JSON cannot tell a list within a value from a second dimension, nor its own null from SQL's.
    def exact(name, expected):
        nested_lists = name.endswith("[]") and expected.startswith(("[[[", "[[{")) and "record" not in name
        return not (expected == "null" or name.startswith("json") or nested_lists)

    assert_postgres_reads_back(rig, [each for case, each in zip(cases, arrivals, strict=True) if exact(*case[::2])])


def generators(rng):
    def text():
        pieces = [*"\"\\,;(){}[]=>' \n", *TEXTS, chr(rng.randrange(1, 0xD800)), chr(rng.randrange(0xE000, 0x110000))]
        return "".join(rng.choices(pieces, k=rng.randrange(6)))

    def digits(most):
        return "".join(rng.choices("0123456789", k=rng.randint(1, most)))

    def floating(code):
        return repr(struct.unpack(code, rng.randbytes(struct.calcsize(code)))[0])

    def clock():
        return f"{rng.randrange(24)}:{rng.randrange(60)}:{rng.randrange(60)}.{digits(6)}"

    def moment():
        last, era = rng.choice([(4712, " BC"), (99, " BC"), (99, ""), (9999, ""), (294275, "")])
        day = f"{rng.randint(1, last):04}-{rng.randint(1, 12)}-{rng.randint(1, 28)}"
        return f"{day} {clock()}{rng.randint(-15, 15):+}{era}"

    def document(depth=0):
        many = range(rng.randrange(4))
        if depth > 2:
            return rng.choice([text(), None, True, int(digits(40)), rng.random()])
        return rng.choice([[document(depth + 1) for _ in many], {text(): document(depth + 1) for _ in many}])

    texts = {
        "text": text,
        "int8": lambda: str(rng.randrange(-(2**63), 2**63)),
        "float4": lambda: floating("f"),
        "float8": lambda: floating("d"),
        "numeric": lambda: f"{rng.choice('+-')}{digits(50)}.{digits(50)}e{rng.randint(-400, 400)}",
        "money": lambda: f"{rng.choice('+-')}{digits(16)}.{digits(2)}",
        "bytea": lambda: "\\x" + rng.randbytes(rng.randrange(40)).hex(),
        "date": moment,
        "timestamp": moment,
        "timestamptz": moment,
        "timetz": lambda: f"{clock()}{rng.randint(-15, 15):+}:{rng.randrange(60)}",
        "interval": lambda: f"{rng.randint(-9999, 9999)} mons {rng.randint(-9999, 9999)} days -{clock()}",
        "jsonb": lambda: json.dumps(document()),
    }
    made = {name: lambda name=name, make=make: literal(make(), name) for name, make in texts.items()}
    made["hstore"] = lambda: f"hstore({made['text']()}, {made['text']()}) || hstore({made['text']()}, NULL)"
    return made


def test_postgres_reads_generated_values_back_as_they_were(rig):
    rng = random.Random(4)
    statements, values = [TYPES], []
    for name, make in generators(rng).items():
        statements.append(
            f"CREATE TYPE {name}_span AS RANGE (subtype = {name}, multirange_type_name = {name}_spans);"
            f"CREATE TYPE {name}_inner AS (many {name}[], spans {name}_spans);"
            f"CREATE TYPE {name}_outer AS (one {name}, inners {name}_inner[]);"
        )
        for _ in range(30):
            a, b, c = (f"({make()})" for _ in range(3))
            edges = rng.choice("[(") + rng.choice("])")
            spans = f"{name}_spans({name}_span(least({a}, {b}), greatest({a}, {b}), '{edges}'))"
            nested = f"ROW({c}, ARRAY[ROW(ARRAY[{a}, NULL, {b}], {spans})::{name}_inner])::{name}_outer"
            values += [(name, a), (f"{name}_outer", nested)]
    rig.sql("".join(statements))
    assert_postgres_reads_back(rig, carry(rig, values))


def test_extreme_values_are_kept_whole_by_every_store(rig):
    rig.sql(TYPES)
    widest = "9" * 131072 + "." + "9" * 16383
    documents = [
        "-" + "9" * 500 + "." + "9" * 500,
        string(widest),
        f'{{"{"k" * 60_000}":1}}',
        f'["{"x" * 40_000}"]',
        '{".":{"..":{" ":1,"a.":2}}}',
        '[1,"a",{"a":1},{"a":{"b":2}},[[]]]',
        '{"a":' * 200 + "1" + "}" * 200,
        "[" + ",".join(["[]"] * 300) + "]",
        string("[" * 300),
    ]
    cases = [(name, literal(text, name), text) for name in ("json", "jsonb") for text in documents]
    for text in ("[" * 201 + "]" * 201, "[" * 5000 + "]" * 5000, widest, f'{{"n": [{"9" * 500}.{"9" * 501}]}}'):
        cases += [(name, literal(text, name), string(text)) for name in ("json", "jsonb")]
    for name in ("text", "refcursor", "citext"):
        cases += [(name, literal(text, name), string(text)) for text in ("x" * 40_000, "🙂" * 8191, "日" * 8191)]
    cases += [
        ("json", "'1e999999999999'", "1e999999999999"),
        ("numeric", f"'{widest}'", string(widest)),
        ("hstore", "hstore(repeat('k', 60000), 'v')", f'{{"{"k" * 60_000}":"v"}}'),
        ("bytea", "decode(repeat('000000', 20000), 'hex')", string("AAAA" * 20_000)),
        ("int[]", "'{{{{{{1}}}}}}'", "[[[[[[1]]]]]]"),
        ("int[]", "'[-1:0][5:5]={{1},{2}}'", "[[1],[2]]"),
        ("text[]", "'[0:0]={a=b}'", '["a=b"]'),
        ("vector", "array_fill(1, '{1024}')", "[" + ",".join("1" * 1024) + "]"),
    ]
    if rig.major >= 17:
        cases.append(("interval", "'-infinity'", '"-infinity"'))
    if rig.sql("SELECT to_regtype('halfvec')") != [(None,)]:  # from pgvector 0.7
        cases += [("halfvec", "'[1,0.5]'", "[1,0.5]"), ("sparsevec", "'{1:1.5}/5'", '"{1:1.5}/5"')]
    assert_json(rig, cases)
