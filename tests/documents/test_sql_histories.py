"""Generated documents and changes through the whole pipeline, with kills. Each view must end equal to its query."""

import random
import time
from contextlib import closing

import pytest

from tests.documents import generated, shop
from tests.support.forked import ForkedReader
from tests.support.rig import in_order

DOCUMENTS, ROUNDS, STEPS = 5, 2, 40


@pytest.mark.extended
@pytest.mark.parametrize("seed", generated.SEEDS)
def test_generated_documents_end_equal_to_their_queries(rig, seed):
    chance = random.Random(seed)
    rig.sql(generated.schema(chance))
    queries = generated.Queries(chance, rig.sql)
    made = {f"d{number}": queries.document() for number in range(DOCUMENTS)}
    shop.configure(
        rig, search={name: {"from": name} for name in made}, **{name: each for name, (each, _) in made.items()}
    )
    rig.start("search")
    reader = ForkedReader(rig)
    with closing(rig.connect(autocommit=True)) as application:
        application.execute("SET jit = off")
        for _ in range(ROUNDS):
            for _ in range(STEPS):
                with application.transaction(force_rollback=chance.random() < 0.05):
                    for _ in range(chance.choice([1, 1, 2, 6])):
                        application.execute(generated.change(chance)[2])
                if chance.random() < (0.5 if reader.died() else 0.04):
                    reader.close()
                    reader = ForkedReader(rig, (chance.choice(["before", "after"]), chance.randint(1, 8)))
                time.sleep(chance.choice([0, 0, 0.02, 0.15]))  # not a wait: it varies how far behind the reader is
            reader.close()
            reader = ForkedReader(rig)
            rig.wait()
            for name, (_, query) in made.items():
                expected = in_order(row for (row,) in application.execute(f"SELECT to_jsonb(q) FROM ({query}) q"))
                assert in_order(rig.documents(name).values()) == expected, query
    verified = rig.cdc("verify")
    assert verified.returncode == 0, verified.stdout + verified.stderr
