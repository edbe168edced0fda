"""For each type, literals and the exact JSON of each. An entry with no JSON is a string of the literal itself."""

import json

TYPES = """
    CREATE EXTENSION hstore; CREATE EXTENSION citext; CREATE EXTENSION vector; CREATE EXTENSION ltree;
    CREATE TYPE mood AS ENUM ('sad', 'NULL', '', 'a "b", {c}');
    CREATE TYPE pair AS (n int, "the %s ""note" text);
    CREATE TYPE nothing AS ();
    CREATE TYPE lone AS (word text);
    CREATE TYPE words AS RANGE (subtype = text, collation = "C", multirange_type_name = many_words);
    CREATE TYPE pairs AS RANGE (subtype = pair, multirange_type_name = many_pairs);
    CREATE DOMAIN positive AS int CHECK (VALUE > 0);
    CREATE DOMAIN temper AS mood;
    CREATE DOMAIN numbers AS int[];
    CREATE DOMAIN frame AS box;
"""


def string(text):
    return json.dumps(text, ensure_ascii=False)


def span(lower, upper, edges="[)"):
    closed = json.dumps(edges[0] == "["), json.dumps(edges[1] == "]")
    return f'{{"lower":{lower},"upper":{upper},"lower_inc":{closed[0]},"upper_inc":{closed[1]},"empty":false}}'


def pair(n, note):
    return f'{{"n":{n},"the %s \\"note":{note}}}'


def same(*literals):
    return [(literal, literal) for literal in literals]


EMPTY = '{"lower":null,"upper":null,"lower_inc":false,"upper_inc":false,"empty":true}'
TEXTS = [
    "",
    " ",
    "NULL",
    "null",
    "\\N",
    "\\.",
    "a\"b\\c'd",
    "{a,b};(c)[d]",
    "\t\n\r\b\f\v\x01\x7f",
    "größe 日本 🙂",
    "%b",
]
UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
NOT_FINITE = ["NaN", "Infinity", "-Infinity"]
ENDLESS = ["infinity", "-infinity"]
JSON = [
    *same("1", '"1"', "null", '"null"', "true", "[]", "{}", '{"":{"a.b":[1,"x",null]},"_id":1}'),
    ('{"n": 12345678901234567890.1234567890123456789000}', '{"n":12345678901234567890.1234567890123456789000}'),
    ('{"a": 1,\n "a": "\\u00e9\\n"}', '{"a":"é\\n"}'),
]

_CASES = {
    "bool": [("t", "true"), ("f", "false")],
    "int2": same("-32768", "0", "32767"),
    "int4": same("-2147483648", "0", "2147483647"),
    "int8": same("-9223372036854775808", "9007199254740993", "9223372036854775807"),
    "oid": same("0", "4294967295"),
    "float4": [*same("0.1", "-0", "1e-45", "3.4028235e+38"), *NOT_FINITE],
    "float8": [*same("0.30000000000000004", "-0", "5e-324", "1.7976931348623157e+308", "1e+15"), *NOT_FINITE],
    "numeric": ["130.00", "-0.000000000000000000001", ("1e400", string("1" + "0" * 400)), *NOT_FINITE],
    "money": ["0.00", "-1234567.89", "92233720368547758.07", "-92233720368547758.08"],
    "text": TEXTS,
    "varchar": TEXTS,
    "bpchar": ["a  ", "", "b"],
    "char(3)": [("a", '"a  "'), ("", '"   "'), "abc"],
    "name": TEXTS,
    '"char"': ["a", "", "\\", '"'],
    "bytea": [("", '""'), ("\\x00ff10", '"AP8Q"'), ("\\xfbff", '"+/8="')],
    "date": [
        "2024-02-29",
        "0001-01-01",
        "9999-12-31",
        ("0001-12-31 BC", '"+0000-12-31"'),
        ("4714-11-24 BC", '"-4713-11-24"'),
        ("5874897-12-31", '"+5874897-12-31"'),
        *ENDLESS,
    ],
    "timestamp": [
        "2024-02-29T01:02:03.000004",
        ("0044-03-15 12:00 BC", '"-0043-03-15T12:00:00"'),
        ("294276-12-31 23:59:59.999999", '"+294276-12-31T23:59:59.999999"'),
        *ENDLESS,
    ],
    "timestamptz": [
        ("2024-03-01 01:02:03.5+05:30", '"2024-02-29T19:32:03.5Z"'),
        ("4714-11-24 00:00+00 BC", '"-4713-11-24T00:00:00Z"'),
        ("294276-12-31 23:59:59.999999+00", '"+294276-12-31T23:59:59.999999Z"'),
        *ENDLESS,
    ],
    "time": ["00:00:00", "23:59:59.999999", "24:00:00"],
    "timetz": ["12:00:00+00", "24:00:00-15:59", "01:02:03.4+05:30:15"],
    "interval": [
        ("0", '"PT0S"'),
        ("1 year 2 mons 3 days 04:05:06.000007", '"P1Y2M3DT4H5M6.000007S"'),
        ("-1 mon +2 days -00:00:00.5", '"P-1M2DT-0.5S"'),
        ("178000000 years", '"P178000000Y"'),
    ],
    "json": [*JSON, *same('{"b":1E+400,"a":-0}', '"\\u0000"'), ('["\\ud800"]', string('["\\ud800"]'))],
    "jsonb": JSON,
    "jsonpath": ['$."a"[*]?(@ > 1)'],
    "xml": ['<a b="c">\n</a>', "text"],
    "uuid": [UUID, "00000000-0000-0000-0000-000000000000"],
    "inet": ["192.0.2.1", "192.0.2.1/24", "2001:db8::1"],
    "cidr": ["192.0.2.0/24", "2001:db8::/32"],
    "macaddr": ["08:00:2b:01:02:03"],
    "macaddr8": ["08:00:2b:01:02:03:04:05"],
    "bit(3)": ["101", "000", "100"],
    "varbit": ["", "0", "00", "10101"],
    "point": ["(0.30000000000000004,-2)", "(NaN,Infinity)"],
    "line": ["{1,-1,0}"],
    "lseg": ["[(0,0),(1,1)]"],
    "box": ["(1,1),(0,0)", "(3,4),(1,2)"],
    "path": ["[(0,0),(1,1)]", "((0,0),(1,1))"],
    "polygon": ["((0,0),(1,1),(1,0))"],
    "circle": ["<(0,0),1.5>"],
    "tsvector": ["'a':1A 'it''s':2", ""],
    "tsquery": ["'a' & !'b':*", "'c'"],
    "pg_lsn": ["0/0", "FFFFFFFF/FFFFFFFF"],
    "pg_snapshot": ["10:20:10,14"],
    "txid_snapshot": ["10:20:"],
    "tid": ["(0,1)", "(4294967295,65535)"],
    "xid": ["4294967295"],
    "xid8": ["7", "18446744073709551615"],
    "cid": ["7"],
    "aclitem": ["postgres=r/postgres"],
    "refcursor": ["a cursor"],
    "int2vector": ["1 2", ""],
    "oidvector": ["1 2", "3"],
    "regclass": ["pg_class", "public.pair"],
    "regcollation": ['"C"'],
    "regconfig": ["english"],
    "regdictionary": ["simple"],
    "regnamespace": ["public"],
    "regoper": ["||/"],
    "regoperator": ["+(integer,integer)"],
    "regproc": ["now"],
    "regprocedure": ["abs(integer)"],
    "regrole": ["postgres"],
    "regtype": ["integer", "public.mood"],
    "int4range": [("[1,5]", span(1, 6)), ("empty", EMPTY), ("(,)", span("null", "null", "()"))],
    "int8range": [("(,9223372036854775807)", span("null", 9223372036854775807, "()"))],
    "numrange": [("(1.50,NaN]", span('"1.50"', '"NaN"', "(]"))],
    "daterange": [("[0002-01-01 BC,infinity)", span('"-0001-01-01"', '"infinity"'))],
    "tsrange": [("[2024-01-01,)", span('"2024-01-01T00:00:00"', "null"))],
    "tstzrange": [("[-infinity,2024-01-01 00:00+01]", span('"-infinity"', '"2023-12-31T23:00:00Z"', "[]"))],
    "int4multirange": [("{}", "[]"), ("{[1,2],[5,)}", f"[{span(1, 3)},{span(5, 'null')}]")],
    "int8multirange": [("{[1,2)}", f"[{span(1, 2)}]")],
    "nummultirange": [("{[1.0,2)}", "[" + span('"1.0"', '"2"') + "]")],
    "datemultirange": [("{[2024-01-01,)}", "[" + span('"2024-01-01"', "null") + "]")],
    "tsmultirange": [("{[2024-01-01,)}", "[" + span('"2024-01-01T00:00:00"', "null") + "]")],
    "tstzmultirange": [("{[2024-01-01 00:00Z,)}", "[" + span('"2024-01-01T00:00:00Z"', "null") + "]")],
    "hstore": [("", "{}"), ('""=>NULL, a.b=>"NULL", "\\"=>"=>"\\\\"', '{"":null,"\\"=>":"\\\\","a.b":"NULL"}')],
    "citext": ["a", "B", "c", "D", "e", "Größe"],
    "vector": same("[1,-0.5,0]", "[2,0.25,3]"),
    "ltree": ["a.b", "a", ""],
    "mood": ["sad", "NULL", "", 'a "b", {c}'],
    "temper": ["sad", "NULL", ""],
    "positive": same("1", "2"),
    "frame": ["(1,1),(0,0)"],
    "numbers": [("{1,NULL}", "[1,null]"), ("{}", "[]"), ("{{1},{2}}", "[[1],[2]]")],
    "pair": [("(,)", pair("null", "null")), ('(1,"")', pair(1, '""')), ('(2,"a"",\\\\)")', pair(2, '"a\\",\\\\)"'))],
    "nothing": [("()", "{}")],
    "lone": [("()", '{"word":null}'), ('("")', '{"word":""}')],
    "words": [('["","a,]""")', span('""', '"a,]\\""')), ("(,NULL)", span("null", '"NULL"', "()"))],
    "many_words": [('{["(",")"],[a,"b]")}', "[" + span('"("', '")"', "[]") + "," + span('"a"', '"b]"') + "]")],
    "many_pairs": [('{["(1,a)","(2,)")}', "[" + span(pair(1, '"a"'), pair(2, "null")) + "]")],
}

CASES = {
    name: [(case, string(case)) if isinstance(case, str) else case for case in cases] for name, cases in _CASES.items()
}


def literal(text, type_name):
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + f"'::{type_name}"
