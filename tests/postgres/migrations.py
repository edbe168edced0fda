"""Migrations that the reader may take a shortcut for, beside those that only look so. Each has a table of its own.

In a statement, {t} is the table and {r} the round, whose columns are its own. Those that start with h are hidden.
"""

from dataclasses import dataclass
from itertools import chain

import psycopg

ROUNDS = 2
ROWS = 6

ADD, USE = "ALTER TABLE {t} ADD c{r} text", "UPDATE {t} SET c{r} = 'written' WHERE id = 1"
ADD_LABEL, RENAME_LABEL = "ALTER TYPE {t}_mood ADD VALUE 'x{r}'", "ALTER TYPE {t}_mood RENAME VALUE 'x{r}' TO 'y{r}'"
USE_LABEL = "UPDATE {t} SET m{r} = 'x{r}' WHERE id = 1"
USE_IN_ARRAY = "UPDATE {t} SET ms{r} = ARRAY['x{r}']::{t}_mood[] WHERE id = 1"
SWAP = "ALTER TABLE {t} RENAME c{r} TO tmp; ALTER TABLE {t} RENAME d{r} TO c{r}; ALTER TABLE {t} RENAME tmp TO d{r}"


@dataclass(frozen=True)
class Migration:
    steps: list[str]
    form: str = "open"  # or "hiding", "listing", "partitioned" or "inherited"
    harmless: bool = False


MIGRATIONS = {
    "nulls": Migration([ADD, USE, "ALTER TABLE {t} ADD d{r} {t}_mood", "UPDATE {t} SET d{r} = 'a'"], harmless=True),
    "null_parted": Migration([ADD, USE], "partitioned", True),
    "wider": Migration(
        ["ALTER TABLE {t} ALTER v{r} TYPE varchar(20)", "ALTER TABLE {t} ALTER v{r} TYPE text"], harmless=True
    ),
    "label": Migration([ADD_LABEL, USE_LABEL, USE_IN_ARRAY], harmless=True),
    "hidden_moves": Migration(["ALTER TABLE {t} RENAME h{r} TO hx{r}", "ALTER TABLE {t} DROP hx{r}"], "hiding", True),
    "hidden_values": Migration(
        ["ALTER TABLE {t} ALTER h{r} TYPE varchar USING h{r} || 1", "ALTER TABLE {t} ADD hy{r} int DEFAULT random()"],
        "hiding",
        True,
    ),
    "defaulted": Migration([ADD + " DEFAULT 'old'", "ALTER TABLE {t} ALTER c{r} DROP DEFAULT"]),
    "default_parted": Migration([ADD + " DEFAULT 'old'"], "partitioned"),
    "default_rewritten": Migration([ADD + " DEFAULT 'old'", "VACUUM FULL {t}"]),
    "from_child": Migration(["ALTER TABLE {t} ADD own{r} text"], "inherited"),
    "added_twice": Migration([ADD, USE, "ALTER TABLE {t} DROP c{r}", ADD]),
    "added_renamed": Migration([ADD, USE, "ALTER TABLE {t} RENAME c{r} TO d{r}"]),
    "added_swapped": Migration([ADD + ", ADD d{r} text", USE, SWAP]),
    "listed_again": Migration([ADD, USE], "listing"),
    "replaced": Migration(["ALTER TABLE {t} DROP v{r}", "ALTER TABLE {t} ADD v{r} varchar(10)"]),
    "converted": Migration(["ALTER TABLE {t} ALTER v{r} TYPE varchar(20) USING v{r} || '!'"]),
    "relabelled": Migration(["ALTER TABLE {t} ALTER net{r} TYPE inet"]),  # with no rewrite, and another text
    "label_renamed": Migration(["ALTER TYPE {t}_mood RENAME VALUE 'old{r}' TO 'new{r}'"]),
    "new_label_renamed": Migration([ADD_LABEL, USE_IN_ARRAY, RENAME_LABEL]),
    "new_label_reused": Migration([ADD_LABEL, USE_LABEL, RENAME_LABEL, ADD_LABEL]),
}
MIXED = {"mixed_open": "open", "mixed_hiding": "hiding"}  # these take several migrations at once
FORMS = {name: each.form for name, each in MIGRATIONS.items()} | MIXED


def create_tables(rig, chance):
    """Returns the entries of `tables`, and a document for each table."""
    statements = [
        f"CREATE TABLE owners AS SELECT generate_series(1, {ROWS}) id; ALTER TABLE owners ADD PRIMARY KEY (id)"
    ]
    entries = []
    for name, form in FORMS.items():
        statements += _table_sql(name, form)
        if form == "open" and chance.random() < 0.5:
            statements.append(f"ALTER TABLE {name} REPLICA IDENTITY FULL")
        shaping = {"hiding": {"exclude": ["h0", "h1"]}, "listing": {"columns": ["id", "n", "c0", "c1"]}}
        entries.append({"name": name, **shaping.get(form, {})})
    rig.sql(";".join(statements))
    embedding = {name: {"table": "owners", "embed": {"row": {"table": name, "join": {"id": "id"}}}} for name in FORMS}
    return entries, embedding


def _table_sql(name, form):
    columns = ["id int PRIMARY KEY", "n int"]
    for r in range(ROUNDS if form != "listing" else 0):
        columns += [f"h{r} text DEFAULT 'hunter2'"] * (form == "hiding")
        columns += [f"v{r} varchar(10) DEFAULT 'v'", f"net{r} cidr DEFAULT '10.0.0.1/32'"]
        columns += [f"m{r} {name}_mood DEFAULT 'old{r}'", f"ms{r} {name}_mood[]"]
    columns += ["h text", "c0 text", "c1 text"] * (form == "listing")
    yield f"CREATE TYPE {name}_mood AS ENUM ('a', 'old0', 'old1')"
    yield f"CREATE TABLE {name} ({', '.join(columns)})" + " PARTITION BY RANGE (id)" * (form == "partitioned")
    if form == "partitioned":
        yield f"CREATE TABLE {name}_part PARTITION OF {name} DEFAULT"
    if form == "inherited":
        own = "own0 text DEFAULT 'its', own1 text DEFAULT 'own'"
        yield f"CREATE TABLE {name}_part ({own}, PRIMARY KEY (id)) INHERITS ({name})"
    yield f"INSERT INTO {name}{'_part' * (form == 'inherited')} (id, n) SELECT generate_series(1, {ROWS}), 0"


def steps_of_round(number, chance):
    """Each table's statements in their order, with writes between them, and the tables' steps shuffled together."""
    plans = {name: each.steps for name, each in MIGRATIONS.items()}
    if number == 0:  # the reader must have seen that column go, or it refreshes for that
        plans["listed_again"] = ["ALTER TABLE {t} DROP c1"]
    for name, form in MIXED.items():
        fitting = [each.steps for each in MIGRATIONS.values() if _fits(each, form)]
        plans[name] = list(_shuffled_together(chance.sample(fitting, 3), chance))
    return _shuffled_together(
        [list(_with_writes(name, steps, number, chance)) for name, steps in plans.items()], chance
    )


def _fits(migration, form):
    """A table that hides columns would hold back a new one."""
    adds_column = any("TABLE {t} ADD" in step for step in migration.steps)
    return migration.form == form or (migration.form == "open" and not adds_column)


def _with_writes(name, steps, number, chance):
    for step in steps:
        yield name, step.format(t=name, r=number)
        # The last rows are never written, and so show a refresh that is missing. Nor is the first, after its use.
        yield name, f"UPDATE {name} SET n = n + 1 WHERE id = {chance.randint(2, ROWS - 2)}"


def _shuffled_together(lists, chance):
    turns = list(chain.from_iterable([iter(each)] * len(each) for each in lists))
    chance.shuffle(turns)
    return map(next, turns)


def run_step(application, name, statement):
    try:
        application.execute(statement)
    except (psycopg.ProgrammingError, psycopg.DataError):
        if name not in MIXED:  # there, one migration may have undone what another needs
            raise
