"""Sends each command to the node that has its key: a single server, a Cluster, or shards behind one address."""

import hashlib
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from operator import itemgetter
from typing import Any, Literal, TypeVar, cast

import redis
from more_itertools import chunked
from redis import exceptions
from redis.crc import key_slot

from cdc import TransientError
from cdc.retry import attempts
from cdc_redis.client import connect, redis_errors
from cdc_redis.contributions import BOOKKEEPING_PREFIX, Argument
from cdc_redis.settings import RedisSettings

T = TypeVar("T")
Address = tuple[str, int] | None  # None stands for what `url` names
Command = tuple[int, Sequence[Argument]]  # the hash slot of its keys, and its words
_SlotRange = tuple[int, int, Address]  # the first and last of some slots, and their primary
_Kind = Literal["single", "cluster", "proxy"]

SLOTS = 16_384
MIGRATION_SECONDS = 5  # a slot that is being moved runs no script. After this, the worker's own retry takes over.
_COMMANDS_AT_ONCE = 2000
_CURSORS_AT_ONCE = 100
_KEYS_PER_PAGE = 2000
_ROUNDS_WITHOUT_PAUSE = 3

_first_slot = itemgetter(0)


class RedisDeployment:
    """The Redis that a sink names. It connects when it is first used, and threads may share it."""

    def __init__(self, settings: RedisSettings, pipeline: str) -> None:
        self._settings = settings
        self._pipeline = pipeline
        self._clients: dict[Address, redis.Redis] = {}
        self._lock = threading.Lock()
        self._ranges: list[_SlotRange] = []  # a Cluster's, in order
        self._is_outdated = True
        self._kind: _Kind | None = None

    @property
    def client(self) -> redis.Redis:
        """The server that `url` names. On a Cluster, it has only some of the keys."""
        return self._client_of(None)

    @property
    def is_sharded(self) -> bool:
        """Whether a script's keys must share a hash slot."""
        return self._find_kind() != "single"

    @property
    def is_cluster(self) -> bool:
        """Whether it names its nodes, and leaves it to us to choose one."""
        return self._find_kind() == "cluster"

    def slot_of(self, key: bytes) -> int:
        """A single server has just one slot."""
        return key_slot(key) if self.is_sharded else 0

    def delete(self, keys: Iterable[bytes]) -> None:
        if self.is_sharded:
            self.execute([(key_slot(key), ("UNLINK", key)) for key in keys])
        else:
            self.execute([(0, ("UNLINK", *page)) for page in chunked(keys, _KEYS_PER_PAGE)])

    def execute(self, commands: Sequence[Command], script: str = "", despite: Sequence[str] = ()) -> list[Any]:
        """Pipelines commands to their nodes, and returns the raw answers. An error with a word of `despite` gives None.

        A command that a node turns away is sent again, so it may run after later ones. `script` is the source that
        any EVALSHA among them names.
        """
        pages = chunked(commands, _COMMANDS_AT_ONCE)
        return [answer for page in pages for answer in self._execute_page(page, script, despite)]

    def pages(
        self, slots: Mapping[T, int], ask: Callable[[Mapping[T, bytes]], Iterable[Sequence[Any]]]
    ) -> Iterator[tuple[T, Any]]:
        """Runs a scan of each thing to its end. `ask` takes their cursors, and gives each one's next cursor and page.

        A cursor means nothing to another node, so a scan starts again when its slot has moved.
        """
        for group in chunked(slots, _CURSORS_AT_ONCE):
            cursors = dict.fromkeys(group, b"0")
            owners = {each: self._owner(slots[each]) for each in group}
            while cursors:
                answers, cursors = dict(zip(cursors, ask(cursors), strict=True)), {}
                for each, (cursor, page) in answers.items():
                    yield each, page
                    if (owner := self._owner(slots[each])) != owners[each]:
                        owners[each], cursors[each] = owner, b"0"
                    elif cursor != b"0":
                        cursors[each] = cursor

    def keys_like(self, glob: str) -> Iterator[bytes]:
        """Yields each key at least once. If slots move meanwhile, it looks twice: a key may pass the scan by."""
        for _ in range(2):
            before = self._read_ranges()
            for page in self.key_pages(glob):
                yield from page
            if self._read_ranges() == before:
                return

    def key_pages(self, glob: str) -> Iterator[list[bytes]]:
        """Scans each primary once."""
        for client in self.primaries():
            cursor = None
            while cursor != 0:
                with redis_errors(client):
                    cursor, keys = client.scan(cursor or 0, glob, _KEYS_PER_PAGE)
                yield cast(list[bytes], keys)

    def scan_step(self, glob: str, node: int, cursor: int) -> tuple[list[bytes], int | None, int]:
        """One page of the scan of each primary. Returns its keys, the next node or None, and the next cursor."""
        clients = self.primaries()
        if node >= len(clients):
            return [], None, 0
        with redis_errors(clients[node]):
            cursor, keys = clients[node].scan(cursor, glob, _KEYS_PER_PAGE)
        node += not cursor
        return cast(list[bytes], keys), node if node < len(clients) else None, cursor

    def cursor_scope(self) -> str:
        """A value that changes when cursors lose their meaning: at a restart, a failover or a resharding."""
        if self._find_kind() == "proxy":  # it may answer INFO from any shard
            return ""
        runs = [info.get("run_id") for info in self.infos("server")]
        return hashlib.sha256(repr((runs, self._ranges)).encode()).hexdigest()[:16]

    def primaries(self) -> list[redis.Redis]:
        return [self._client_of(address) for address in _nodes_of(self._read_ranges()) or [None]]

    def infos(self, *section: str) -> list[Mapping[str, Any]]:
        """What INFO says on each primary."""
        found: list[Mapping[str, Any]] = []
        for client in self.primaries():
            with redis_errors(client):
                found.append(client.info(*section))
        return found

    def history(self) -> object:
        """A value that changes when one of a Cluster's primaries is replaced or restarted."""
        return {info.get("master_replid") for info in self.infos("replication")} if self.is_cluster else None

    def _find_kind(self) -> _Kind:
        """Only trying tells, since a proxy may hide its shards. No lock is held, so no thread waits for another."""
        if self._kind is None:
            keys = [f"{BOOKKEEPING_PREFIX}{self._pipeline}:{{{tag}}}" for tag in "ab"]
            with redis_errors(client := self.client):
                try:
                    client.eval("return 1", len(keys), *keys)
                    self._kind = "single"
                except (exceptions.ClusterCrossSlotError, exceptions.ClusterDownError):
                    self._kind = "cluster" if client.info("cluster").get("cluster_enabled") else "proxy"
                except exceptions.ResponseError as error:
                    if "CROSSSLOT" not in str(error):  # some put ERR before it
                        raise
                    self._kind = "proxy"
        return self._kind

    def _execute_page(self, commands: Sequence[Command], script: str, despite: Sequence[str]) -> list[Any]:
        answers: list[Any] = [None] * len(commands)
        waiting: dict[int, Any] = dict.fromkeys(range(len(commands)))  # with the reason, once it has been turned away
        for _ in attempts(MIGRATION_SECONDS):
            for _ in range(_ROUNDS_WITHOUT_PAUSE):
                sent, waiting = self._send_round(commands, waiting, script), {}
                for client, number, answer in sent:
                    if not isinstance(answer, exceptions.ResponseError):
                        answers[number] = answer
                    elif self._is_turned_away(answer):
                        waiting[number] = answer
                    elif not any(word in f"{type(answer).__name__} {answer}" for word in despite):
                        self._is_outdated = True
                        with redis_errors(client):
                            raise answer
                if not waiting:
                    return answers
        raise TransientError(
            f"Redis is still moving the hash slot {commands[min(waiting)][0]} to another node.",
            "If a resharding was cut short, finish it with `redis-cli --cluster fix`.",
        )

    def _is_turned_away(self, error: exceptions.ResponseError) -> bool:
        if isinstance(error, exceptions.MovedError):
            self._is_outdated = True
        redirected = self.is_cluster and isinstance(error, exceptions.AskError)  # which MovedError is too
        return redirected or isinstance(error, exceptions.TryAgainError | exceptions.NoScriptError)

    def _send_round(
        self, commands: Sequence[Command], waiting: Mapping[int, Any], script: str
    ) -> list[tuple[redis.Redis, int, Any]]:
        by_node: dict[Address, list[tuple[int | None, Sequence[Argument]]]] = defaultdict(list)
        loaded: set[Address] = set()
        for number, reason in sorted(waiting.items()):
            slot, words = commands[number]
            node = self._owner(slot)
            if type(reason) is exceptions.AskError:
                node = reason.host or (node[0] if node else ""), reason.port
                by_node[node].append((None, ("ASKING",)))
            elif isinstance(reason, exceptions.NoScriptError) and node not in loaded:
                loaded.add(node)
                words = ("EVAL", script, *words[2:])  # and not SCRIPT LOAD, which a proxy may give to another shard
            by_node[node].append((number, words))
        try:
            return self._exchange({self._client_of(node): each for node, each in by_node.items()})
        except TransientError:
            self._is_outdated = True
            raise

    def _exchange(
        self, by_client: Mapping[redis.Redis, Sequence[tuple[int | None, Sequence[Argument]]]]
    ) -> list[tuple[redis.Redis, int, Any]]:
        """Writes to every node before it reads from any, so that they work at the same time."""
        connections: dict[redis.Redis, Any] = {}
        answers = []
        with ExitStack() as release, ExitStack() as on_error:
            for client, numbered in by_client.items():
                with redis_errors(client):
                    connection: Any = client.connection_pool.get_connection()
                    connections[client] = connection
                    release.callback(client.connection_pool.release, connection)
                    on_error.callback(connection.disconnect)  # it may hold answers
                    connection.send_packed_command(connection.pack_commands([tuple(words) for _, words in numbered]))
            for client, numbered in by_client.items():
                with redis_errors(client):
                    answers += [(client, number, _answer_of(connections[client])) for number, _ in numbered]
            on_error.pop_all()
        return [(client, number, answer) for client, number, answer in answers if number is not None]

    def _owner(self, slot: int) -> Address:
        ranges = self._read_ranges() if self._is_outdated else self._ranges
        return ranges[bisect_right(ranges, slot, key=_first_slot) - 1][2] if ranges else None

    def _read_ranges(self) -> list[_SlotRange]:
        """Asks any node that answers. The result is empty unless this is a Cluster."""
        if not self.is_cluster:
            self._is_outdated = False
            return []
        failures = []
        for node in [*_nodes_of(self._ranges), None]:
            client = self._client_of(node)
            try:
                [(_, _, answer)] = self._exchange({client: [(0, ("CLUSTER", "SLOTS"))]})
                if isinstance(answer, exceptions.RedisError):
                    with redis_errors(client):
                        raise answer
                ranges = _ranges_of(answer, client.connection_pool.connection_kwargs.get("host", ""))
            except TransientError as error:
                failures.append(error)
                continue
            self._ranges, self._is_outdated = ranges, False
            return ranges
        raise failures[0]

    def _client_of(self, address: Address) -> redis.Redis:
        with self._lock:
            if address not in self._clients:
                self._clients[address] = connect(self._settings, address)
            return self._clients[address]


def _answer_of(connection: Any) -> Any:
    try:
        return connection.read_response()
    except exceptions.ResponseError as error:
        return error.with_traceback(None)


def _ranges_of(answer: Sequence[Any], asked_host: str) -> list[_SlotRange]:
    """Reads the answer to CLUSTER SLOTS, where no host means the one that was asked."""
    ranges: list[_SlotRange] = []
    unserved = 0
    for first, last, (host, port, *_), *_ in sorted(answer, key=_first_slot):
        if first == unserved:
            ranges.append((first, last, (host.decode() if host else asked_host, port)))
            unserved = last + 1
    if unserved < SLOTS:
        problem = f"No node of this Redis Cluster serves the hash slot {unserved}."
        raise TransientError(problem, "`redis-cli --cluster check` says why.")
    return ranges


def _nodes_of(ranges: Iterable[_SlotRange]) -> list[Address]:
    return list(dict.fromkeys(node for _, _, node in ranges))
