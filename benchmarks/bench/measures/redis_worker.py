"""The Redis worker with a `hash` view, against its own script calls sent again."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from typing import ClassVar

import hiredis
import redis

from benchmarks.bench import workers, workloads
from benchmarks.bench.bench import Bench
from benchmarks.bench.delivery import Row
from benchmarks.bench.outcomes import Outcomes
from benchmarks.bench.recorder import Recording
from tests.support.rig import Rig

IN_FLIGHT = 16
VIEW = {"from": "items", "as": "hash", "key": "item:{id}"}

_SCRIPT_CALLS = (b"EVAL", b"FCALL")  # how their names start
_KEYS_A_PAGE = 5000


class RedisStore:
    sink, variable = "cache", "REDIS_URL"
    view: ClassVar = VIEW

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._others = rig.cache.dbsize()

    def written(self) -> int:
        """The few keys of the bookkeeping count too."""
        return self._rig.cache.dbsize() - self._others

    def rows(self) -> Iterator[Row]:
        for keys in self._pages(f"{self._rig.name}:item:*"):
            reads = self._rig.cache.pipeline(transaction=False)
            for key in keys:
                reads.hgetall(key)
            yield from reads.execute()

    def clear(self) -> None:
        for keys in self._pages(f"*{self._rig.name}*"):
            self._rig.cache.delete(*keys)  # not `unlink`, whose work would fall into the next turn

    def prebuild(self, recorded: Recording) -> Callable[[], int]:
        calls = [hiredis.pack_command(tuple(command)) for command in _script_calls(recorded)]

        def send() -> int:
            with redis.Redis.from_url(self._rig.addresses[self.variable], socket_timeout=120) as client:
                connection = client.connection_pool.get_connection()
                for number in range(len(calls) + IN_FLIGHT):
                    if number >= IN_FLIGHT:
                        connection.read_response()
                    if number < len(calls):
                        connection.send_packed_command([calls[number]], check_health=False)
            return len(calls)

        return send

    def _pages(self, pattern: str) -> Iterator[list[str]]:
        keys = self._rig.cache.scan_iter(pattern, count=_KEYS_A_PAGE)
        while page := list(islice(keys, _KEYS_A_PAGE)):
            yield page


def _script_calls(recorded: Recording) -> Iterator[list[bytes]]:
    """Those that make the generation too, since the others name it."""
    parsers: dict[int, hiredis.Reader] = defaultdict(hiredis.Reader)
    for connection, chunk in recorded.chunks:
        parsers[connection].feed(chunk)
        while command := parsers[connection].gets():
            if command[0].upper().startswith(_SCRIPT_CALLS):
                yield command


def measure(bench: Bench) -> Outcomes:
    with bench.rig("redis") as rig:
        return workers.race(rig, RedisStore(rig), workloads.narrow(bench.scaled(30_000), bench.scaled(200_000)))
