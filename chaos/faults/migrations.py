"""Migrations through which most rows stay in Postgres. Each leaves the schema as it found it."""

import time
from random import Random

from chaos.faults.scene import Scene
from chaos.waiting import within
from chaos.workload import PRODUCTS

FINISH_SECONDS = 120

# Each with those that refer to it, which TRUNCATE must take along.
_FAMILIES = [["products"], ["products"], ["lines"], ["orders", "lines"], ["accounts", "orders", "lines"]]
_TRIGGERS = """
    CREATE TRIGGER revise BEFORE INSERT OR UPDATE ON products_copy FOR EACH ROW EXECUTE FUNCTION revise();
    CREATE TRIGGER record AFTER INSERT OR UPDATE OR DELETE ON products_copy
       FOR EACH ROW EXECUTE FUNCTION record('products')
"""
_FOREIGN_KEY = "ALTER TABLE lines_copy ADD FOREIGN KEY (order_id) REFERENCES orders ON DELETE CASCADE ON UPDATE CASCADE"


def truncate_and_reload(scene: Scene, chance: Random) -> bool:
    """In one transaction. A few products are not loaded again."""
    tables = chance.choice(_FAMILIES)
    statements = [f"LOCK {', '.join(tables)}"]
    statements += [f"CREATE TEMP TABLE kept_{table} AS TABLE {table}" for table in tables]
    statements += [_leave_out("kept_products", chance)] if "products" in tables else []
    statements += [f"TRUNCATE {', '.join(tables)}"]
    statements += [f"INSERT INTO {table} TABLE kept_{table}" for table in tables]
    with scene.turns["postgres"]:
        return scene.try_query(";".join(statements)) is not None


def rename_table(scene: Scene, chance: Random) -> bool:
    """Away and back, with changes that its views can learn of only afterwards."""
    table = chance.choice(["products", "accounts", "orders", "lines"])
    changes = "UPDATE away SET id = id WHERE id <= 10; DELETE FROM away WHERE id = " + str(chance.randint(51, 200))
    return _migrate(
        scene, chance, f"ALTER TABLE {table} RENAME TO away; {changes}", f"ALTER TABLE away RENAME TO {table}"
    )


def swap_table(scene: Scene, chance: Random) -> bool:
    """It is dropped, and its copy takes the name in a later transaction."""
    table = chance.choice(["products", "products", "lines"])
    copy = f"{table}_copy"
    statements = [
        f"LOCK {table}",
        f"CREATE TABLE {copy} (LIKE {table} INCLUDING ALL)",
        f"INSERT INTO {copy} TABLE {table}",
    ]
    if table == "products":
        statements += [_leave_out(copy, chance), _TRIGGERS]
    else:
        statements += [_FOREIGN_KEY, f"ALTER TABLE {copy} REPLICA IDENTITY FULL"]
    statements += [f"DROP TABLE {table}", f"ALTER INDEX {copy}_pkey RENAME TO {table}_pkey"]
    return _migrate(scene, chance, ";".join(statements), f"ALTER TABLE {copy} RENAME TO {table}")


def change_key(scene: Scene, chance: Random) -> bool:
    """The Redis view's template then has a unique column, and not the whole key."""
    change = "ALTER TABLE products DROP CONSTRAINT products_pkey, ADD PRIMARY KEY ({})"
    return _migrate(scene, chance, change.format("id, shelf"), change.format("id"), longest=10)


def rename_column(scene: Scene, chance: Random) -> bool:
    """One that a filter uses, or a key template and a join."""
    table, column = chance.choice([("products", "shelf"), ("orders", "account_id")])
    rename = f"ALTER TABLE {table} RENAME {{}} TO {{}}"
    return _migrate(scene, chance, rename.format(column, "renamed"), rename.format("renamed", column))


def _leave_out(table: str, chance: Random) -> str:
    """Of a copy of the products. The journal's `x` says that a row is gone, and that no delete was streamed for it."""
    first = chance.randint(1, PRODUCTS)
    return f"""
        WITH gone AS (DELETE FROM {table} WHERE id BETWEEN {first} AND {first + 3} RETURNING id)
        INSERT INTO journal (xid, relation, op, id) SELECT 0, 'products', 'x', id FROM gone
    """


def _migrate(scene: Scene, chance: Random, begin: str, finish: str, longest: float = 4) -> bool:
    with scene.turns["postgres"]:
        if scene.try_query(begin) is None:
            return False
        scene.had_gap = True  # a refresh brings what changed meanwhile
        time.sleep(chance.choice([0, 1.5, chance.uniform(0, longest)]))
        if not within(FINISH_SECONDS, lambda: scene.try_query(finish) is not None):
            scene.problems.append(f"A migration cannot finish: {finish}")
        scene.cluster.databases.wait_for_standby()  # or a failover could leave it half done
    return True
