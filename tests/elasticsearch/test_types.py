"""With the default mappings, a term, a range and a sort find what the same query finds in Postgres."""

import json

from cdc.verify import verify
from tests.worker.test_foreign_topics import views_of

# Each column's type, the field to ask, and values. One is a literal, or a literal with what to ask the index for.
COLUMNS = {
    "wide": ("numeric(19,0)", "wide", ["9007199254740993", "9007199254740992", "-9007199254740993", "10", "2"]),
    "serial": ("serial_number", "serial", ["9007199254740993", "9007199254740992"]),
    "whole": ("numeric(17)", "whole", ["9007199254740993", "9007199254740992", "-1"]),
    "price": ("numeric(15,2)", "price", ["9999999999999.99", "9999999999999.98", "10.00", "2.50"]),
    "took": (
        "interval",
        "took",
        [
            ("10 days", 864000),
            ("2 days", 172800),
            ("48 hours", 172800),
            ("1 year", 360 * 86400),
            ("362 days", 362 * 86400),
            ("-1 mon +2 days -00:00:00.5", -28 * 86400 - 0.5),
            ("0.000001 s", 0.000001),
            ("0", 0),
        ],
    ),
    "host": ("inet", "host", ["10.0.0.2", "9.0.0.1", "10.0.0.10", "2001:db8::1"]),
    "email": ("address", "email.keyword", ["b", "A", "a", "C"]),
    "until": (
        "timestamptz",
        "until",
        [("infinity", "9999-12-31T23:59:59.999Z"), ("-infinity", "-9999-01-01"), "2030-01-01T00:00:00Z", "1900-01-01"],
    ),
    "day": ("date", "day", [("infinity", "9999-12-31T23:59:59.999Z"), "2030-01-01", "0001-01-01"]),
    "clock": ("time", "clock", ["10:00:00", "09:00:00.5", "09:00:00", "09:00:00.25", "24:00:00"]),
    "big": ("bigint", "big", ["9007199254740993", "9007199254740992", "-9223372036854775808"]),
    "ratio": ("real", "ratio", ["0.1", "1e+15", "-2.5"]),
    "token": ("uuid", "token", ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "00000000-0000-0000-0000-000000000009"]),
    "sold": ("boolean", "sold", ["true", "false"]),
}
TABLES = f"""
    CREATE EXTENSION citext; CREATE DOMAIN address AS citext;
    CREATE DOMAIN wide AS numeric(19,0); CREATE DOMAIN serial_number AS wide; CREATE TYPE pair AS (n numeric(19,0));
    CREATE TABLE items (
        id int PRIMARY KEY, {", ".join(f"{name} {declared}" for name, (declared, _, _) in COLUMNS.items())},
        huge numeric(38,0), wides numeric(19,0)[], doc jsonb, stay daterange, spans int8multirange, amounts numrange,
        spot point, pair pair);
    CREATE TABLE parts (id int PRIMARY KEY, item_id int REFERENCES items, name text, "size.cm" int, lasts interval,
        weight int, "weight.kg" int, " " int, _id int, doc jsonb);
    ALTER TABLE parts REPLICA IDENTITY FULL;
    INSERT INTO items (id) SELECT generate_series(0, 7);
    UPDATE items SET huge = 1e30 + id, wides = ARRAY[9007199254740992 + id], pair = ROW(9007199254740992 + id);
    UPDATE items SET doc = '{{"color": "red", "size": {{"cm": 5}}}}', stay = '[2026-01-01,2026-01-05)',
        spans = '{{[1,3),[7,)}}', amounts = '(1.5,Infinity]', spot = '(13.4,52.5)' WHERE id = 1;
    UPDATE items SET doc = '["red", {{"color": "blue"}}]', stay = '[2026-01-05,infinity)',
        amounts = '[1,1.5]' WHERE id = 2;
    UPDATE items SET doc = '7', stay = 'empty', spans = '{{}}', spot = '(-74,40.7)' WHERE id = 3;
    UPDATE items SET stay = '(,)' WHERE id = 4;
    INSERT INTO parts VALUES (1, 1, 'lid', 12, '2 days', 1, 2, 3, 4, '"tin"'),
        (2, 2, 'pot', 30, '10 days', 5, 6, 7, 8, NULL)
"""
OWN_MAPPINGS = {
    "stay": {"type": "date_range"},
    "spans": {"type": "long_range"},
    "amounts": {"type": "double_range"},
    "spot": {"type": "geo_point"},
}


def test_searches_find_what_postgres_finds(rig):
    def found(query=None, **more):
        hits = rig.search.search(index=f"{rig.name}-items", query=query, **{"sort": "id", **more})["hits"]["hits"]
        return [int(hit["_id"]) for hit in hits]

    def selected(condition="true", order="id"):
        return [id for (id,) in rig.sql(f"SELECT id FROM items WHERE {condition} ORDER BY {order}")]

    rig.sql(TABLES)
    cases = {name: [(v, v) if isinstance(v, str) else v for v in values] for name, (_, _, values) in COLUMNS.items()}
    for name, values in cases.items():
        rig.sql(";".join(f"UPDATE items SET {name} = '{text}' WHERE id = {id}" for id, (text, _) in enumerate(values)))
    item = {"table": "items", "embed": {"parts": {"table": "parts"}}}
    rig.configure(["parts"], {"items": {"from": "item", "mappings": OWN_MAPPINGS}}, documents={"item": item})
    rig.start()
    rig.wait()

    wrong = []
    for name, (_, field, _) in COLUMNS.items():
        if found({"exists": {"field": field}}, sort=[field, "id"]) != selected(f"{name} IS NOT NULL", f"{name}, id"):
            wrong.append(f"ORDER BY {name}")
        for text, value in cases[name]:
            for operator, query in (("=", {"term": {field: value}}), (">", {"range": {field: {"gt": value}}})):
                if found(query) != selected(condition := f"{name} {operator} '{text}'"):
                    wrong.append(condition)
    in_parts = "id IN (SELECT item_id FROM parts WHERE {})".format
    for query, condition in [
        ({"term": {"huge.keyword": str(10**30 + 1)}}, "huge = 1e30 + 1"),
        ({"term": {"pair.n": 2**53 + 1}}, "(pair).n = 9007199254740993"),
        ({"term": {"wides": 2**53 + 1}}, "9007199254740993 = ANY (wides)"),
        ({"term": {"doc.color": "red"}}, "doc ->> 'color' = 'red'"),
        ({"term": {"doc.color": "blue"}}, """doc @> '[{"color": "blue"}]'"""),
        ({"match": {"doc.size.cm": 5}}, "doc #> '{size,cm}' = '5'"),
        ({"match": {"doc": "red"}}, """doc @? '$.** ? (@ == "red")'"""),
        ({"term": {"doc": 7}}, "doc = '7'"),
        ({"term": {"stay": "2026-01-04T00:00:00Z"}}, "stay @> '2026-01-04'::date"),
        ({"term": {"stay": "2026-01-05T00:00:00Z"}}, "stay @> '2026-01-05'::date"),
        ({"range": {"spans": {"gte": 3, "lt": 8}}}, "spans && '[3,8)'::int8range"),
        ({"term": {"amounts": 1.5}}, "amounts @> 1.5"),
        ({"geo_distance": {"distance": "9km", "spot": {"lon": 13.41, "lat": 52.5}}}, "spot <-> '(13.41,52.5)' < 0.1"),
        ({"match": {"parts.name": "lid"}}, in_parts("name = 'lid'")),
        ({"range": {"parts.size.cm": {"gt": 20}}}, in_parts('"size.cm" > 20')),
        ({"range": {"parts.lasts": {"gt": 3 * 86400}}}, in_parts("lasts > '3 days'")),
        ({"term": {"parts.weight_kg_": 2}}, in_parts('"weight.kg" = 2')),
        ({"term": {"parts._id": 4}}, in_parts("_id = 4")),
        ({"term": {"parts.doc": "tin"}}, in_parts("""doc = '"tin"'""")),
    ]:
        if not found(query) == selected(condition) != []:
            wrong.append(condition)
    assert wrong == []

    source = rig.documents("items")["1"]
    assert (source["doc"], source["took"]) == ({"color": "red", "size": {"cm": 5}}, 172800)
    assert source["stay"] == {"gte": "2026-01-01", "lt": "2026-01-05"}
    events = [json.loads(record.value)["after"] for record in rig.records(f"{rig.name}.store.item")]
    assert [(row["took"], row["stay"]["lower"]) for row in events if row["id"] == 1] == [("P2D", "2026-01-01")]
    pipeline = rig.pipeline()
    assert verify(pipeline, pipeline.views[0]).ok


def test_prices_on_a_topic_with_no_schema_sum_to_their_total(make_rig):
    rig = make_rig()
    theirs = views_of(rig)
    rig.start()
    for id, price in enumerate([10, 10.75]):
        theirs.send((str(id), {"id": id, "price": price}))
        rig.wait()
    answer = rig.search.search(index=f"{rig.name}-items", aggs={"total": {"sum": {"field": "price"}}})
    assert answer["aggregations"]["total"]["value"] == 20.75
