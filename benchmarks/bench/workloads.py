"""The tables, and the writes to them, that every contestant is given."""

import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.bench.bench import SIZE_STEP, Bench
from cdc import packages
from tests.support.rig import Rig

ROWS_A_TRANSACTION = SIZE_STEP

NARROW_COLUMNS = """
    id bigint PRIMARY KEY, account int, quantity int, price numeric(10, 2), weight float8, active boolean,
    status text, name text, email text, created_at timestamptz
"""
NARROW_ROW = """
    i, i % 9973, i % 50, i % 100000 / 100.0, i % 977 / 8.0, i % 3 = 0, (ARRAY['new', 'paid', 'sent'])[i % 3 + 1],
    md5(i::text), 'user' || i || '@example.com', clock_timestamp()
"""
_WIDE_COLUMNS = "id bigint PRIMARY KEY, name text, body jsonb"
_WIDE_ROW = """
    i, md5(i::text),
    (SELECT jsonb_build_object('id', i, 'entries', jsonb_agg(jsonb_build_object(
                'n', n, 'sku', md5(i || '.' || n), 'note', 'a "nice" café', 'tags', ARRAY['a', 'b'], 'ok', n % 2 = 0)))
       FROM generate_series(1, 32) n)
"""
_PGBENCH_KEYS = {"pgbench_accounts": "aid", "pgbench_branches": "bid", "pgbench_tellers": "tid"}
_PGBENCH_TELLERS = 10
_PGBENCH_CHANGES = 4  # a transaction


@dataclass(frozen=True)
class Workload:
    keys: dict[str, str]  # each table's key column
    warm_up: int  # the first changes, which are not timed
    changes: int  # all of them
    create: Callable[[Rig], object]
    write: Callable[[Rig], object]

    def write_backlog(self, rig: Rig) -> None:
        self.write(rig)
        settle(rig)


def settle(rig: Rig) -> None:
    """Postgres does its housekeeping now, and not during one contestant's turn."""
    rig.sql("VACUUM ANALYZE")
    rig.sql("CHECKPOINT")


def narrow(warm_up: int, rows: int, tables: int = 1, after: int = 0) -> Workload:
    return _inserts(NARROW_COLUMNS, NARROW_ROW, warm_up, rows, tables, after)


def wide(warm_up: int, rows: int) -> Workload:
    return _inserts(_WIDE_COLUMNS, _WIDE_ROW, warm_up, rows, 1)


def _inserts(columns: str, row: str, warm_up: int, rows: int, tables: int, after: int = 0) -> Workload:
    """Transactions go to the tables in turn. The ids follow `after`."""
    names = ["items", *(f"items_{number}" for number in range(1, tables))]

    def create(rig: Rig) -> None:
        rig.sql("".join(f"CREATE TABLE {name} ({columns});" for name in names))

    def write(rig: Rig) -> None:
        rig.sql(f"""
            DO $$ DECLARE names text[] = '{{{",".join(names)}}}'; BEGIN
                SET synchronous_commit = off;
                FOR t IN 0..{(warm_up + rows) // ROWS_A_TRANSACTION - 1} LOOP
                    EXECUTE 'INSERT INTO ' || names[t % {tables} + 1]
                         || $q$ SELECT {row} FROM generate_series($1 + 1, $1 + {ROWS_A_TRANSACTION}) i $q$
                      USING {after} + t * {ROWS_A_TRANSACTION};
                    COMMIT;
                END LOOP;
            END $$
        """)

    return Workload(dict.fromkeys(names, "id"), warm_up, warm_up + rows, create, write)


def mixed(bench: Bench) -> Workload:
    """pgbench's own TPC-B script. Its tables are filled through the stream, as part of the warm-up."""
    accounts, warm_up, transactions = bench.scaled(100_000), bench.scaled(25_000), bench.scaled(50_000)
    filled = accounts + _PGBENCH_TELLERS + 1

    def create(rig: Rig) -> None:
        _finish(pgbench(rig, "--initialize", "--init-steps=dtp"))
        rig.sql("ALTER TABLE pgbench_history ADD hid bigserial PRIMARY KEY")

    def write(rig: Rig) -> None:
        rig.sql(f"""
            INSERT INTO pgbench_branches VALUES (1, 0);
            INSERT INTO pgbench_tellers SELECT i, 1, 0 FROM generate_series(1, {_PGBENCH_TELLERS}) i;
            INSERT INTO pgbench_accounts SELECT i, 1, 0, '' FROM generate_series(1, {accounts}) i;
        """)
        shown = _finish(pgbench(rig, "--show-script=tpcb-like"))
        script = shown.replace("100000 * :scale", str(accounts))
        _finish(pgbench(rig, f"--transactions={warm_up + transactions}", script=script, durable=False))

    untimed = filled + warm_up * _PGBENCH_CHANGES
    keys = _PGBENCH_KEYS | {"pgbench_history": "hid"}
    return Workload(keys, untimed, untimed + transactions * _PGBENCH_CHANGES, create, write)


def postgres_program(name: str) -> str:
    return str(packages.postgres(packages.POSTGRES_MAJOR) / "bin" / name)


def pgbench(rig: Rig, *options: str, script: str | None = None, durable: bool = True) -> subprocess.Popen[str]:
    if script:
        (file := rig.file.with_suffix(".sql")).write_text(script)
        options = (*options, "--no-vacuum", "--protocol=prepared", f"--file={file}")
    environment = os.environ | ({} if durable else {"PGOPTIONS": "-c synchronous_commit=off"})
    command = [postgres_program("pgbench"), *options, rig.url]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def _finish(process: subprocess.Popen[str]) -> str:
    output, _ = process.communicate()
    if process.returncode:
        raise RuntimeError(f"pgbench failed: {output}")
    return output
