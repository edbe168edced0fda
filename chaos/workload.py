"""The application: two sessions that write to the primary, whichever server that is."""

import itertools
import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psycopg

from chaos.databases import Connection, Databases

# Orders move among the first accounts, which are never deleted.
OWNERS, ACCOUNTS, ORDERS, LINES, PRODUCTS, SESSIONS = 50, 250, 400, 700, 200, 120

_STATEMENTS = {
    "UPDATE accounts SET balance = balance + {number} WHERE id = {account}": 14,
    "UPDATE accounts SET balance = balance - 1 WHERE id BETWEEN {account} AND {account} + 10": 2,
    "UPDATE accounts SET name = 'name {number}' WHERE id = {owner}": 3,
    "INSERT INTO accounts VALUES ({passer_by}, 'new', {number}) ON CONFLICT DO NOTHING": 6,
    "DELETE FROM accounts WHERE id = {passer_by}": 3,
    "UPDATE orders SET amount = {number} / 100.0 WHERE id = {order}": 12,
    "UPDATE orders SET amount = amount + 0.01 WHERE id BETWEEN {order} AND {order} + 10": 2,
    "UPDATE orders SET account_id = {owner} WHERE id = {order}": 5,
    "UPDATE orders SET id = {other_order} WHERE id = {order}": 4,
    "INSERT INTO orders VALUES ({order}, {owner}, {number} / 100.0) ON CONFLICT DO NOTHING": 8,
    "DELETE FROM orders WHERE id = {order}": 3,
    "INSERT INTO lines SELECT {line}, id, {number} FROM orders WHERE id = {order} "
    "ON CONFLICT (id) DO UPDATE SET order_id = excluded.order_id, quantity = excluded.quantity": 10,
    "DELETE FROM lines WHERE id = {line}": 2,
    "UPDATE products SET price = {number} WHERE id = {product}": 6,
    "INSERT INTO products VALUES ({product}, 'new', {product} % 4, {number}, 'secret') ON CONFLICT DO NOTHING": 4,
    "DELETE FROM products WHERE id = {product}": 1,
    "UPDATE sessions SET token = other.token FROM sessions other WHERE sessions.id IN ({session}, {other_session}) "
    "AND other.id = {session} + {other_session} - sessions.id": 5,
    "UPDATE sessions SET valid_until = now() + (ARRAY['-1 h', '1 s', '1 day', NULL])[{number} % 4 + 1]::interval "
    "WHERE id = {session}": 4,
    "INSERT INTO sessions SELECT {session}, {other_session} "
    "WHERE NOT EXISTS (SELECT FROM sessions WHERE id = {session} OR token = {other_session})": 3,
    "DELETE FROM sessions WHERE id = {session}": 1,
}
# The next change of a row would hide a lost one. So these rows take turns, and each then rests for minutes.
RESTING = range(1001, 1401)
_TOUCH_RESTING = """
    INSERT INTO accounts VALUES ({id}, 'resting', 0) ON CONFLICT (id) DO UPDATE SET balance = accounts.balance + 1;
    INSERT INTO orders VALUES ({id}, {id}, 1) ON CONFLICT (id) DO UPDATE SET amount = orders.amount + 1
"""
_MID_MIGRATION = (psycopg.errors.UndefinedTable, psycopg.errors.UndefinedColumn)


class Workload:
    def __init__(self, databases: Databases, seed: int, rate: float) -> None:
        """`rate` is in transactions a second, at most."""
        self._databases = databases
        self._stop = threading.Event()
        self._open = threading.Event()
        self._turns = [threading.Lock(), threading.Lock()]
        self._pause = len(self._turns) / rate
        self._committed = [0] * len(self._turns)
        self._resting = itertools.cycle(RESTING)
        self._threads = [
            threading.Thread(target=self._write, args=(number, random.Random(f"{seed} {number}")), daemon=True)
            for number in range(len(self._turns))
        ]
        for thread in self._threads:
            thread.start()

    @property
    def committed(self) -> int:
        return sum(self._committed)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """No transaction is open once this has ended."""
        self._open.set()
        try:
            yield
        finally:
            self._open.clear()
            with ExitStack() as turns:
                for turn in self._turns:
                    turns.enter_context(turn)

    def close(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _write(self, number: int, chance: random.Random) -> None:
        while not self._stop.wait(0.2):
            try:
                with self._databases.connect() as connection:
                    # One session's commits can be read before they are on disk, and a crash can undo them.
                    connection.execute(f"SET synchronous_commit = {('on', 'off')[number]}".encode())
                    connection.execute("SET deadlock_timeout = '100ms'")
                    while not self._stop.wait(chance.expovariate(1 / self._pause)):
                        with self._turns[number]:
                            self._committed[number] += self._open.is_set() and self._transact(connection, chance)
            except (psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction):
                continue  # the server is away, or has yet to be promoted

    def _transact(self, connection: Connection, chance: random.Random) -> bool:
        statements = chance.choices(list(_STATEMENTS), list(_STATEMENTS.values()), k=chance.randint(1, 4))
        if chance.random() < 0.25:
            statements.append(_TOUCH_RESTING.format(id=next(self._resting)))
        if chance.random() < 0.05:
            statements[1:1] = ["SAVEPOINT undone", chance.choice(list(_STATEMENTS)), "ROLLBACK TO undone"]
        if chance.random() < 0.02:  # the other session's later changes then commit first
            statements.append(f"SELECT pg_sleep({4 * self._pause})")
        ending = "ROLLBACK" if chance.random() < 0.05 else "COMMIT"
        script = ";".join(["BEGIN", *(each.format(**_values(chance)) for each in statements), ending])
        try:
            connection.execute(script.encode())
        except (psycopg.IntegrityError, psycopg.errors.DeadlockDetected, *_MID_MIGRATION):
            connection.execute("ROLLBACK")
            return False
        return ending == "COMMIT"


def _values(chance: random.Random) -> dict[str, int]:
    def skewed(most: int) -> int:
        """Some rows change all the time, and others so seldom that a wrong value would stay."""
        return 1 + int(most * chance.random() ** 2)

    return {
        "number": chance.randint(1, 99_999),
        "account": skewed(ACCOUNTS),
        "owner": chance.randint(1, OWNERS),
        "passer_by": OWNERS + skewed(ACCOUNTS - OWNERS),
        "order": skewed(ORDERS),
        "other_order": skewed(ORDERS),
        "session": skewed(SESSIONS),
        "other_session": chance.randint(1, SESSIONS),
        "line": chance.randint(1, LINES),
        "product": skewed(PRODUCTS),
    }
