"""Random schemas, queries over them, and changes to their rows. Values are few, so that joins find rows."""

import os
from itertools import count

FIRST_SEED = int(os.environ.get("CDC_TEST_FIRST_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("CDC_TEST_SEEDS", 1)))

TABLES = ["t0", "t1", "t2", "t3"]
VALUES, IDS = 9, 12
COLUMNS = "id, a, b, v, list, name"


def schema(chance):
    statements = []
    for table in TABLES:
        integer, text = chance.choice(["int", "bigint"]), chance.choice(["text", "varchar(9)"])
        key = (
            chance.choice(["PRIMARY KEY (id)", "PRIMARY KEY (id)", "UNIQUE (id)"])
            if table != "t0"
            else "PRIMARY KEY (id)"
        )
        statements += [
            f"CREATE TABLE {table} (id {integer} NOT NULL, a int, b bigint, v int, list int[], name {text}, {key})",
            f"ALTER TABLE {table} REPLICA IDENTITY FULL",
            *(f"INSERT INTO {table} VALUES ({n}, {_values(chance)})" for n in chance.sample(range(1, IDS), 8)),
        ]
    return ";\n".join(statements)


def change(chance):
    """A table, one of its ids, and a statement that changes at most that row and breaks no constraint."""
    table, row, other = chance.choice(TABLES), chance.randint(1, IDS), chance.randint(1, IDS)
    column = chance.choice(["a", "a", "b", "b", "v", "v", "list", "name"])
    update = f"UPDATE {table} SET {column} = {_value(chance, column)} WHERE id = {row}"
    statements = [
        *[update] * 4,
        *[f"INSERT INTO {table} VALUES ({row}, {_values(chance)}) ON CONFLICT DO NOTHING"] * 2,
        f"DELETE FROM {table} WHERE id = {row}",
        f"UPDATE {table} SET id = {other} WHERE id = {row} AND {other} NOT IN (SELECT id FROM {table})",
    ]
    return table, row, chance.choice(statements)


def _value(chance, column):
    if chance.random() < 0.1:
        return "NULL"
    if column == "list":
        return "'{" + ",".join(_value(chance, "a") for _ in range(chance.randint(0, 3))) + "}'"
    return f"'{chance.randint(1, VALUES)}'" if column == "name" else str(chance.randint(1, VALUES))


def _values(chance):
    return ", ".join(_value(chance, column) for column in ("a", "b", "v", "list", "name"))


def _totals(rows):
    return f"count(*) AS n, sum(y)::int8 AS y, sum(y * z + z)::int8 AS z FROM ({rows}) q WHERE x IS NOT NULL GROUP BY x"


class Queries:
    """Makes queries whose integer columns are x, y and z. Most joins use x, so that most tables have a path."""

    def __init__(self, chance, sql):
        self._chance, self._sql, self._numbers = chance, sql, count()

    def document(self):
        """The settings of a document, and the one query that gives its rows as (key, values...)."""
        chance = self._chance
        form = chance.choice(["sql", "sql", "sql", "kinds", "text", "view", "fields", "embed"])
        if form == "fields":
            field = self._field("t0")
            return {"table": "t0", "columns": "v", "fields": {"f": field}}, f"SELECT id, v, ({field}) AS f FROM t0"
        if form == "embed":
            field = self._field("t0")
            embed = {"table": "t0", "columns": "id", "join": {"a": "b"}, "fields": {"f": field}}
            rows = f"SELECT jsonb_build_object('id', id, 'f', ({field})) FROM t0 WHERE b = root.a ORDER BY id"
            query = f"SELECT id, to_jsonb(ARRAY({rows})) AS e FROM t0 root"
            return {"table": "t0", "columns": "id", "embed": {"e": embed}}, query
        one, other, key = _totals(self.rows(2)), _totals(self.rows(2)), ["id"]
        query = f"SELECT x AS id, {one}"
        if form == "kinds":
            query, key = f"SELECT 'a' AS kind, x AS id, {one} UNION ALL SELECT 'b', x, {other}", ["kind", "id"]
        elif form == "text":
            query = f"SELECT 'a-' || x AS id, {one} UNION ALL SELECT 'b-' || x, {other}"
        return ({"table": self._view(query)} if form == "view" else {"sql": query}) | {"key": key}, query

    def misleading(self):
        """Documents with an equality that looks like a path and is none. Chance seldom leaves one exposed."""
        root, kept, nullable = self._chance.sample(TABLES, 3)
        windows = self._windows(f"SELECT id AS x, a % 3 AS y, v AS z FROM {root}", "y")
        for rows in (*self._outer_joins(root, kept, nullable), *windows):
            query = f"SELECT x AS id, {_totals(rows)}"
            yield {"sql": query, "key": ["id"]}, query

    def rows(self, depth):
        if depth == 0:
            return self._table()
        makers = (
            [self._join] * 4 + [self._filtered] * 2 + [self._grouped, self._windowed, self._limited, self._combined]
        )
        makers += [self._computed, self._lateral, self._by_array, self._named, self._by_text, self._preserved]
        return self._chance.choice(makers)(depth - 1)

    def _field(self, table):
        rows, column = self._alias(), self._chance.choice(["id", "a"])
        condition = self._chance.choice([f"= {table}.{column}"] * 3 + [f"= ANY ({table}.list)"])
        return f"SELECT sum(y * 10 + z)::int8 FROM ({self.rows(self._chance.randint(1, 2))}) {rows} WHERE x {condition}"

    def _alias(self):
        return f"r{next(self._numbers)}"

    def _view(self, query):
        self._sql(f"CREATE VIEW {(name := self._alias())} AS {query}")
        return name

    def _column(self):
        return self._chance.choice("xxxxyz")

    def _some(self, depth):
        return self.rows(self._chance.randint(0, depth))

    def _table(self):
        x, y, z = self._chance.sample(["id", "a", "b", "v"], 3)
        return f"SELECT {x} AS x, {y} AS y, {z} AS z FROM {self._chance.choice(TABLES)}"

    def _join(self, depth):
        chance, one, other, third = self._chance, self._alias(), self._alias(), self._alias()
        kind = chance.choice(["", "", "LEFT", "LEFT", "RIGHT", "FULL"])
        left, right = f"({self._some(depth)}) {one}", f"({self._some(depth)}) {other}"
        if chance.random() < 0.2:
            return f"SELECT x, {one}.y, {other}.z FROM {left} {kind} JOIN {right} USING (x)"
        on = f"{one}.{chance.choice('xyz')} = {other}.{self._column()}"
        extras = ["", "", "", f" AND {one}.z = {other}.y", f" AND {other}.z > 2", f" OR {one}.y = {other}.y"]
        on += chance.choice(extras[:-1] if kind == "FULL" else extras)
        joins, last = f"{left} {kind} JOIN {right} ON {on}", other
        if chance.random() < 0.3:
            on = f"{third}.x = {chance.choice([one, other])}.{chance.choice('xyz')}"
            joins, last = (
                f"{joins} {chance.choice(['', 'LEFT', 'RIGHT'])} JOIN ({self._table()}) {third} ON {on}",
                third,
            )
        return f"SELECT {chance.choice([one, one, one, other])}.x, {one}.y, {last}.z FROM {joins}"

    def _filtered(self, depth):
        outer, inner = self._alias(), self._alias()
        rows, column = f"({self._some(depth)}) {inner}", f"{outer}.{self._chance.choice('xyz')}"
        condition = self._chance.choice(
            [
                f"{column} IN (SELECT x FROM {rows})",
                f"{column} NOT IN (SELECT x FROM {rows} WHERE z = 1)",
                f"({column} IN (SELECT x FROM {rows} WHERE z = 1)) IS NOT FALSE",
                f"({column}, y) IN (SELECT x, y FROM {rows})",
                f"EXISTS (SELECT * FROM {rows} WHERE x = {column})",
                f"NOT EXISTS (SELECT FROM {rows} WHERE x = {column})",
                f"EXISTS (SELECT count(*) FROM {rows} WHERE x = {column})",
                f"(z > 6 OR EXISTS (SELECT FROM {rows} WHERE x = {column}))",
                f"y = (SELECT max(y) FROM {rows} WHERE x = {column})",
            ]
        )
        return f"SELECT * FROM ({self._some(depth)}) {outer} WHERE {condition}"

    def _grouped(self, depth):
        rows = f"({self.rows(depth)}) {self._alias()}"
        return self._chance.choice(
            [
                f"SELECT x, min(y) AS y, max(y) AS z FROM {rows} GROUP BY 1",
                f"SELECT max(x) AS x, y, count(*) AS z FROM {rows} GROUP BY y",
                f"SELECT x, y, count(*) AS z FROM {rows} GROUP BY ROLLUP (y, x)",
                f"SELECT DISTINCT x, y, 1 AS z FROM {rows}",
            ]
        )

    def _windowed(self, depth):
        return self._chance.choice(self._windows(self.rows(depth), self._column()))

    def _windows(self, query, by):
        rows = f"({query}) {self._alias()}"
        return [
            f"SELECT x, y, rank() OVER (PARTITION BY {by} ORDER BY z) AS z FROM {rows}",
            f"SELECT x, y, count(*) OVER w AS z FROM {rows} WINDOW w AS (PARTITION BY {by})",
            f"SELECT x, y, count(*) OVER () AS z FROM {rows}",
            f"SELECT DISTINCT ON ({by}) * FROM {rows} ORDER BY {by}, z, y, x",
        ]

    def _preserved(self, _):
        return self._chance.choice(self._outer_joins(*self._chance.choices(TABLES, k=3)))

    def _outer_joins(self, root, kept, nullable):
        """The rows of `kept` count whether or not they meet the condition, which ties them to the root."""
        both, on = f"({root} r CROSS JOIN {kept} k)", "k.a = r.id AND n.id = k.b"
        joins = [f"{both} LEFT JOIN {nullable} n", f"{nullable} n RIGHT JOIN {both}", f"{both} FULL JOIN {nullable} n"]
        return [f"SELECT r.id AS x, k.v AS y, coalesce(n.v, 1) AS z FROM {each} ON {on}" for each in joins]

    def _limited(self, depth):
        limit = self._chance.choice(["LIMIT 4", "OFFSET 2", "FETCH FIRST 3 ROWS ONLY"])
        rows = self._chance.choice([f"SELECT * FROM ({self.rows(depth)}) {self._alias()}", self._combined(0)])
        return f"{rows} ORDER BY z, y, x {limit}"

    def _combined(self, depth):
        operator = self._chance.choice(["UNION ALL", "UNION ALL", "UNION", "EXCEPT"])
        return f"({self._some(depth)}) {operator} {self._table()}"

    def _computed(self, depth):
        outer, inner = self._alias(), self._alias()
        rows = f"FROM ({self._some(depth)}) {inner} WHERE {self._column()} = {outer}.{self._chance.choice('xyz')}"
        value = self._chance.choice([f"count(*) {rows}", f"{inner}.z {rows} ORDER BY y, z LIMIT 1"])
        return f"SELECT x, y, (SELECT {value}) AS z FROM ({self._some(depth)}) {outer}"

    def _lateral(self, depth):
        outer, inner = self._alias(), self._alias()
        top = f"SELECT {outer}.y AS x, y, z FROM ({self._some(depth)}) q WHERE x = {outer}.{self._column()}"
        join = self._chance.choice(
            [", LATERAL {}", " LEFT JOIN LATERAL {} ON true", f" LEFT JOIN LATERAL {{}} ON {inner}.x = {inner}.z"]
        )
        joined = join.format(f"({top} ORDER BY z, y LIMIT 2) {inner}")
        return f"SELECT {outer}.x, {inner}.y, {inner}.z FROM ({self._some(depth)}) {outer}{joined}"

    def _by_array(self, depth):
        owner, other = self._alias(), self._alias()
        table, rows = f"{self._chance.choice(TABLES)} {owner}", f"({self._some(depth)}) {other}"
        joins = self._chance.choice(
            [
                f"{table} JOIN {rows} ON {other}.x = ANY ({owner}.list)",
                f"{table} LEFT JOIN {rows} ON {other}.x = ANY ({owner}.list)",
                f"{table} JOIN {rows} ON {owner}.list @> ARRAY[{other}.x::int]",
                f"{table}, unnest(list) WITH ORDINALITY e (item, place) JOIN {rows} ON x = item",
            ]
        )
        return f"SELECT {self._chance.choice([f'{owner}.id', f'{other}.x'])} AS x, {owner}.v AS y, z FROM {joins}"

    def _by_text(self, depth):
        one, other = self._alias(), self._alias()
        on = self._chance.choice([f"{other}.name", f"{other}.a::text", f"lower({other}.name)"])
        tables = f"{self._chance.choice(TABLES)} {one} LEFT JOIN {self._chance.choice(TABLES)} {other}"
        return f"SELECT {one}.id AS x, {one}.v AS y, {other}.v AS z FROM {tables} ON {one}.name = {on}"

    def _named(self, depth):
        name, rows = self._alias(), self.rows(depth)
        if (form := self._chance.choice(["view", "view", "cte", "twice", "recursive"])) == "view":
            return f"SELECT * FROM {self._view(rows)}"
        if form == "recursive":
            step = f"SELECT x, a::int8, z FROM {name} JOIN {self._chance.choice(TABLES)} ON id = y"
            first = f"SELECT x, y::int8, z FROM ({rows}) q"
            return f"SELECT * FROM (WITH RECURSIVE {name} AS ({first} UNION {step}) SELECT * FROM {name}) q"
        use = f"* FROM {name}" if form == "cte" else f"p.x, p.y, q.z FROM {name} p JOIN {name} q ON q.x = p.y"
        return f"SELECT * FROM (WITH {name} AS ({rows}) SELECT {use}) q"
