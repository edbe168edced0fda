"""A view with a local model, against that model alone on the same texts."""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from more_itertools import chunked

from benchmarks.bench.bench import WAIT_SECONDS, Bench, cdc_run, configure
from benchmarks.bench.clock import watch
from benchmarks.bench.delivery import Expected
from benchmarks.bench.indexes import Indexes
from benchmarks.bench.outcomes import Outcome, Outcomes
from cdc_elasticsearch.embeddings.local import LocalModel
from tests.support.embeddings import MODEL, model_files

TURNS = 6
TEXTS_AT_ONCE = 32  # as sentence-transformers has it

# Each description has 40 to 80 words, and no two are alike.
_ITEMS = """
    CREATE TABLE items (id bigint PRIMARY KEY, name text, description text);
    CREATE TABLE all_items (LIKE items);
    INSERT INTO all_items
    SELECT i, 'Item ' || i, (SELECT string_agg(words[1 + abs(hashtext(i || '.' || n) % cardinality(words))], ' ')
                               FROM generate_series(1, 40 + i % 41) n)
      FROM generate_series(1, {rows}) i,
           string_to_array('a the with for and of steel oak linen glass quiet quick light strong handle lid blade '
                           'kitchen garden table water heat clean keeps holds fits lasts every small large', ' ') words
"""


def measure(bench: Bench) -> Outcomes:
    """In short turns, so that whatever else the machine does slows all contestants alike."""
    rows = bench.scaled(500)
    with bench.rig("elasticsearch") as rig:
        rig.sql(_ITEMS.format(rows=rows * (1 + TURNS)))
        meaning = {"text": "{name}. {description}", "model": MODEL}
        configure(rig, ["items"], search={"items": {"from": "items", "vectors": {"meaning": meaning}}})
        texts = [text for (text,) in rig.sql("SELECT name || '. ' || description FROM all_items ORDER BY id")]
        store = Indexes(rig)

        def headrace(start: int, stop: int) -> float:
            rig.sql("INSERT INTO items SELECT * FROM all_items WHERE id > %s AND id <= %s", [start, stop])
            began = time.monotonic()
            return watch(store.written, lambda written: written >= stop, still_seconds=0)[-1].at - began

        def alone(model: LocalModel, start: int, stop: int) -> float:
            by_length, began = sorted(texts[start:stop], key=len), time.monotonic()
            for some in chunked(by_length, TEXTS_AT_ONCE):
                model.run(some)
            return time.monotonic() - began

        contestants: dict[str, Callable[[int, int], float]] = {
            "headrace": headrace,
            "model alone": partial(alone, LocalModel(MODEL, model_files())),
            "model alone, spinning": partial(alone, _with_library_defaults()),
        }
        seconds = defaultdict(list)
        with cdc_run(rig):
            rig.wait(WAIT_SECONDS)
            for start in range(0, len(texts), rows):
                for name, take_turn in contestants.items():
                    seconds[name].append(take_turn(start, start + rows))
        Expected(rig, "items", "id").require_rows(map(_without_vector, store.rows()))
    timed = rows * TURNS  # the first turn is a warm-up
    return {name: Outcome({"rate": timed / sum(each[1:]), "rows": timed}) for name, each in seconds.items()}


def _with_library_defaults() -> LocalModel:
    """ONNX Runtime's threads then spin while they wait, which is quicker on an idle machine than a worker's setting."""
    model = LocalModel(MODEL, model_files())  # first, since it turns the library's telemetry off
    import onnxruntime

    model._session = onnxruntime.InferenceSession(model_files().graph, providers=["CPUExecutionProvider"])
    return model


def _without_vector(row: dict[str, object]) -> dict[str, object]:
    if not row.pop("meaning", None):
        raise RuntimeError(f"The row {row['id']} has no vector.")
    return row
