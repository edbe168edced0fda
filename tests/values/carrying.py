"""Sends many values through one pipeline, first by snapshot and then by stream, and collects what arrives."""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import count
from urllib.request import urlopen

import msgspec
from msgspec import Raw

fields = msgspec.json.Decoder(dict[str, Raw]).decode

STREAMED = 1_000_000  # added to a row's id, for its copy
VALUES_A_ROW = 20  # so that a row fits a page


@dataclass(frozen=True)
class Arrival:
    id: int
    column: str
    json: str


def afters(rig, table):
    """The op and the unparsed row of each event."""
    events = (fields(record.value) for record in rig.records(rig.topic(table)) if record.value)
    return [(bytes(event["op"])[1:-1].decode(), bytes(event["after"])) for event in events]


def sources(rig, view):
    """Each document's `_source` by id, unparsed, since the client would round its numbers."""
    url = f"{rig.addresses['ELASTICSEARCH_URL']}/{rig.name}-{view}/_search?size=10000"
    with urlopen(url) as answer:
        hits = msgspec.json.decode(fields(fields(answer.read())["hits"])["hits"], type=list[dict[str, Raw]])
    return {msgspec.json.decode(hit["_id"]): bytes(hit["_source"]) for hit in hits}


def carry(rig, values, sinks=True):
    """`values` are pairs of a type and an SQL expression. Asserts that every path gives each value alike."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys(name for name, _ in values))}
    ids, row_ids, places, rows = defaultdict(count), defaultdict(count(1).__next__), [], defaultdict(dict)
    for name, expression in values:
        row, column = row_ids[numbers[name] // VALUES_A_ROW, next(ids[name])], f"c{numbers[name]}"
        rows[row][column] = expression
        places.append((row, column))
    columns = ", ".join(f"c{number}" for number in numbers.values())
    declared = ", ".join(f"c{number} {name}" for name, number in numbers.items())
    rig.sql(f"CREATE TABLE items (id int PRIMARY KEY, {declared})")
    inserts = (
        f"INSERT INTO items (id, {', '.join(row)}) SELECT {n}, {', '.join(row.values())}" for n, row in rows.items()
    )
    rig.sql(";".join(inserts))

    views = {
        "search": {"items": {"from": "items"}},
        "cache": {form: {"from": "items", "as": form, "key": form + ":{id}"} for form in ("hash", "json")},
    }
    rig.configure(["items"], **(views if sinks else {}))
    rig.start()
    rig.wait()
    rig.sql(f"INSERT INTO items SELECT id + {STREAMED}, {columns} FROM items")
    rig.wait()

    whole = {(op, int(bytes(fields(row)["id"]))): row for op, row in afters(rig, "items")}
    assert whole.keys() == {("r", n) for n in rows} | {("c", n + STREAMED) for n in rows}
    for n in rows:
        assert whole["r", n].partition(b",")[2] == whole["c", n + STREAMED].partition(b",")[2]
    parsed = {n: fields(whole["r", n]) for n in rows}
    arrivals = [Arrival(n, column, bytes(parsed[n][column]).decode()) for n, column in places]
    if sinks:
        by_id = {str(n): row for (_, n), row in whole.items()}
        reformed = {f"c{number}" for name, number in numbers.items() if re.search("json|hstore|interval", name)}
        assert _kept(sources(rig, "items"), by_id, reformed) == _kept(by_id, by_id, reformed)
        assert rig.keys("json:") == {n: row.decode() for n, row in by_id.items()}
        hashes = rig.keys("hash:")
        for (name, _), each in zip(values, arrivals, strict=True):
            assert hashes[str(each.id)].get(each.column) == _as_field(name, each.json), name
    return arrivals


def _kept(documents, rows, reformed):
    """Less the values that an index takes in another form, which tests/elasticsearch looks at."""
    others = {
        n: {name for name, value in fields(row).items() if b'infinity"' in bytes(value)} for n, row in rows.items()
    }
    return {
        n: {name: bytes(value) for name, value in fields(document).items() if name not in reformed | others[n]}
        for n, document in documents.items()
    }


def _as_field(type_name, value):
    if value == "null":
        return None
    is_json = type_name.removesuffix("_domain") in ("json", "jsonb")
    return msgspec.json.decode(value) if value.startswith('"') and not is_json else value
