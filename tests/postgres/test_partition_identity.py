"""A partition logs old rows by its own replica identity, which it does not inherit."""

from cdc.health.status import status
from tests.postgres.streaming import changes, streaming


def test_partition_that_lacks_its_parents_full_identity_is_refused_and_costs_no_other_its_before(rig):
    ddl = """
        CREATE TABLE items (id int PRIMARY KEY, n int) PARTITION BY LIST (id); ALTER TABLE items REPLICA IDENTITY FULL;
        CREATE TABLE one PARTITION OF items FOR VALUES IN (1); ALTER TABLE one REPLICA IDENTITY FULL;
        INSERT INTO items VALUES (1, 0)"""
    streaming(rig, ddl)
    rig.sql("""CREATE TABLE two PARTITION OF items FOR VALUES IN (2); ALTER TABLE two REPLICA IDENTITY FULL;
               INSERT INTO items VALUES (2, 0); UPDATE items SET n = 1 WHERE id = 2""")
    assert ("u", {"id": 2, "n": 0}, {"id": 2, "n": 1}) in changes(rig)

    rig.sql("CREATE TABLE three PARTITION OF items FOR VALUES IN (3); INSERT INTO items VALUES (3, 0)")
    rig.wait()
    rig.sql("UPDATE three SET n = 2; UPDATE one SET n = 2; DELETE FROM three")
    assert [before for _, before, _ in changes(rig)[-3:]] == [None, {"id": 1, "n": 0}, {"id": 3}]
    statement = "ALTER TABLE public.three REPLICA IDENTITY FULL;"
    [finding] = rig.pipeline().connectors["store"].check((), ()).findings
    assert (finding.level, finding.sql) == ("error", statement)
    assert statement in "".join(status(rig.pipeline()).connectors[0].notes)

    rig.sql(f"{statement} INSERT INTO items VALUES (3, NULL); UPDATE three SET n = 3")
    assert changes(rig)[-1] == ("u", {"id": 3, "n": None}, {"id": 3, "n": 3})
    assert not rig.pipeline().connectors["store"].check((), ()).findings
