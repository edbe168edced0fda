"""A view with a local model, against that model alone on the same texts."""

import time

from benchmarks.bench.bench import Bench, catch_up, cdc_run, configure
from benchmarks.bench.clock import timed, watch
from benchmarks.bench.delivery import Expected
from benchmarks.bench.indexes import Indexes
from benchmarks.bench.outcomes import Outcome, Outcomes, in_turn
from cdc_elasticsearch.embeddings.local import LocalModel
from tests.support.embeddings import MODEL, model_files

WARM_UP_ROWS = 500
TEXTS_AT_ONCE = 32  # as sentence-transformers has it

# Each description has 40 to 80 words, and no two are alike.
_ITEMS = """
    CREATE TABLE items (id bigint PRIMARY KEY, name text, description text);
    INSERT INTO items
    SELECT i, 'Item ' || i, (SELECT string_agg(words[1 + abs(hashtext(i || '.' || n) % cardinality(words))], ' ')
                               FROM generate_series(1, 40 + i % 41) n)
      FROM generate_series(1, {rows}) i,
           string_to_array('a the with for and of steel oak linen glass quiet quick light strong handle lid blade '
                           'kitchen garden table water heat clean keeps holds fits lasts every small large', ' ') words
"""


def measure(bench: Bench) -> Outcomes:
    rows = WARM_UP_ROWS + bench.scaled(3000)
    with bench.rig("elasticsearch") as rig:
        rig.sql(_ITEMS.format(rows=rows))
        configure(rig, ["items"])
        catch_up(rig)
        texts = [text for (text,) in rig.sql("SELECT name || '. ' || description FROM items ORDER BY id")]
        store = Indexes(rig)

        def alone() -> Outcome:
            model = _with_library_defaults()
            model.run(texts[:TEXTS_AT_ONCE])
            by_length, began = sorted(texts[WARM_UP_ROWS:], key=len), time.monotonic()
            for at in range(0, len(by_length), TEXTS_AT_ONCE):
                model.run(by_length[at : at + TEXTS_AT_ONCE])
            return Outcome({"rate": len(by_length) / (time.monotonic() - began)})

        def headrace() -> Outcome:
            meaning = {"text": "{name}. {description}", "model": MODEL}
            configure(rig, ["items"], search={"items": {"from": "items", "vectors": {"meaning": meaning}}})
            with cdc_run(rig, "search") as running:
                samples = watch(store.written, lambda written: written >= rows, running.child("search"))
            Expected(rig, "items", "id").require_rows(map(_without_vector, store.rows()))
            return timed(samples, lambda written: min(written, rows), WARM_UP_ROWS)

        return in_turn({"headrace": headrace, "model alone": alone})


def _with_library_defaults() -> LocalModel:
    """ONNX Runtime's threads then keep the cores to themselves, which is quicker than a worker's setting."""
    model = LocalModel(MODEL, model_files())  # first, since it turns the library's telemetry off
    import onnxruntime

    model._session = onnxruntime.InferenceSession(model_files().graph, providers=["CPUExecutionProvider"])
    return model


def _without_vector(row: dict[str, object]) -> dict[str, object]:
    if not row.pop("meaning", None):
        raise RuntimeError(f"The row {row['id']} has no vector.")
    return row
