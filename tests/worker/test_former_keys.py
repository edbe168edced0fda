"""The deletes of a former key never reach a generation of the present one, where the same id may be a live row's."""

import pytest
from msgspec.structs import replace

from cdc.kafka.records import Record
from cdc.worker.feed import newest_changes
from tests.sinks.direct import schema_of


@pytest.mark.parametrize(
    ("kind", "former", "present"),
    [
        ("text", b'{"id":5}', b'{"id":"5"}'),
        ("integer", b'{"id":"5"}', b'{"id":5}'),
        ("boolean", b'{"id":"true"}', b'{"id":true}'),
        ("float", b'{"id":"5"}', b'{"id":"NaN"}'),
        ("integer", b'{"id":5,"day":1}', b'{"id":5}'),
        ("json", b'{"code":5}', b'{"id":"5"}'),
        ("text", b'{"code":"5"}', b'{"id":null}'),
    ],
)
def test_tombstone_of_a_former_key_is_passed_over(kind, former, present):
    schema = replace(schema_of(("id",), id=kind), key_since=10)
    tombstones = [Record(key, None, 0, offset, 20 + offset) for offset, key in enumerate([former, present])]
    changes, _, unreadable = newest_changes(tombstones, schema.key_since, lambda _: schema)
    assert ([change.key for change in changes], unreadable) == ([present], {})
