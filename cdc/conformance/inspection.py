"""The `Inspector`, where a view has one: `cdc verify` must raise no false alarm, miss no drift, and repair it."""

from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import msgspec

from cdc.conformance.store import Store
from cdc.conformance.topic import Topic, schema_keyed_by
from cdc.conformance.worker import Worker
from cdc.inspection import Inspector, Item
from cdc.sink import View

_decode = msgspec.json.Decoder(dict[str, Any], float_hook=Decimal).decode
_AHEAD = 2**52


class Inspection:
    def test_inspector_finds_just_what_it_expects(self, store: Store) -> None:
        topic = Topic(schema_keyed_by(id="text", part="text"))
        for number in range(1200):
            topic.put((f"a:{number}", "\\ é"), version=1, points=number, team=f"team {number % 700}")
        worker = Worker.of_new_generation(store, topic)
        if (inspector := _inspector(worker)) is None:
            return
        worker.catch_up()
        expected = _expected(inspector, topic)
        assert expected
        assert _scanned(inspector, worker) == expected
        assert _contents(inspector.fetch(list(expected))) == expected

    def test_inspector_fetches_each_write_as_soon_as_it_is_acknowledged(self, store: Store) -> None:
        topic = Topic()
        worker = Worker.of_new_generation(store, topic)
        if (inspector := _inspector(worker)) is None:
            return
        topic.put(1, version=1, points=10)
        topic.put(1, version=2, points=11, team="blue")
        topic.delete(1, version=3)
        states = [_expected(inspector, topic, stop) for stop in (1, 2, 3)]
        assert states[0] != states[1], "a changed row must make a difference"
        for start, expected in enumerate(states):
            worker.apply(topic.batch(start, start + 1))
            assert _contents(inspector.fetch(list(states[0] | states[1]))) == expected
        assert _scanned(inspector, worker) == {}

    def test_mend_and_a_refresh_undo_versions_that_were_pushed_ahead(self, store: Store) -> None:
        topic, truth = Topic(), Topic()
        worker = Worker.of_new_generation(store, topic)
        if (inspector := _inspector(worker)) is None:
            return
        for key, team in enumerate(["changed", "deleted", "untouched"]):
            topic.put(key, version=1, points=10, team=team)
            truth.put(key, version=1, points=10, team=team)
        topic.put(0, version=_AHEAD, points=99, team="moved")
        topic.delete(1, version=_AHEAD)
        topic.put(3, version=_AHEAD, points=99, team="stray")
        worker.catch_up(batch_size=3)

        expected, found = _expected(inspector, truth), _scanned(inspector, worker)
        drifted = [name for name in expected | found if expected.get(name) != found.get(name)]
        fetched = {item.id: item for item in inspector.fetch(drifted)}
        inspector.mend([(name, fetched.get(name)) for name in drifted], newest_version=1)

        topic.put(0, version=2, points=10, team="changed")
        topic.put(1, version=2, points=10, team="deleted")
        topic.delete(3, version=2)
        worker.catch_up()
        worker.assert_holds(truth.rows())
        assert _scanned(inspector, worker) == expected


def _inspector(worker: Worker) -> Inspector | None:
    if type(worker.view).inspect is View.inspect:
        return None
    return worker.view.inspect(worker.generation, worker.topic.schema)


def _contents(items: Iterable[Item]) -> dict[str, Any]:
    return {item.id: _decode(item.content) for item in items}


def _scanned(inspector: Inspector, worker: Worker) -> dict[str, Any]:
    worker.view.make_readable(worker.generation)
    return _contents(item for page in inspector.scan() for item in page)


def _expected(inspector: Inspector, topic: Topic, stop: int | None = None) -> dict[str, Any]:
    upserts = topic.upserts(stop)
    items = inspector.expect(upserts)
    assert len(items) == len(upserts)
    parts = defaultdict(list)
    for item in filter(None, items):
        parts[item.id].append(item.content)
    if inspector.shared:
        return {name: _decode(inspector.combine(contents)) for name, contents in parts.items()}
    assert all(len(contents) == 1 for contents in parts.values()), "two rows have one id, and `shared` is not set"
    return {name: _decode(content) for name, [content] in parts.items()}
