"""Connects to Redis, directly or through Sentinel, and classifies its errors as transient or fatal."""

import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.connection import SSLConnection, parse_url
from redis.retry import Retry
from redis.sentinel import SentinelConnectionPool

from cdc import CdcError, FatalError, ServerWait, TransientError
from cdc.retry import Interval
from cdc.tls import tls_refusal
from cdc_redis.settings import RedisSettings, SentinelSettings

ASK_AGAIN_SECONDS = 5
_SENTINEL_ANSWER_SECONDS = 2
_QUOTED_ARGUMENTS = re.compile(r" '.*'(?= key)|, with args beginning with: .*", re.DOTALL)  # which hold rows' values


def connect(settings: RedisSettings, node: tuple[str, int] | None = None) -> redis.Redis:
    """A `node` of a Cluster takes the place of the host and port in `url`."""
    options: dict[str, Any] = {
        "socket_timeout": 30,
        "socket_connect_timeout": 10,
        "socket_keepalive": True,
        # One retry, for a connection that went stale while idle. The worker does all other retrying.
        "retry": Retry(NoBackoff(), 1),
        **parse_url(settings.url.get_secret_value()),  # type: ignore[no-untyped-call]
    }
    if node:
        options["host"], options["port"] = node
    if "path" in options:  # of a Unix socket
        del options["socket_keepalive"]
    if settings.password:
        options["password"] = settings.password.get_secret_value()
    if tls := settings.tls:
        files = {"ssl_ca_certs": tls.ca, "ssl_certfile": tls.certificate, "ssl_keyfile": tls.key}
        options |= {name: str(path) for name, path in files.items() if path}
    if not settings.sentinel:
        return redis.Redis.from_pool((_NodePool if node else redis.ConnectionPool)(**options))
    del options["host"]
    options["ssl"] = options.pop("connection_class", None) is SSLConnection
    tls_options = {name: value for name, value in options.items() if name.startswith("ssl")}
    sentinels = _Sentinels(settings.sentinel, tls_options)
    return redis.Redis.from_pool(_PrimaryPool(settings.primary_name, sentinels, **options))


@contextmanager
def redis_errors(client: redis.Redis) -> Iterator[None]:
    try:
        with ServerWait(_server(client)):
            yield
    except exceptions.RedisError as error:
        if isinstance(error, exceptions.ReadOnlyError):
            # After a failover behind one address, only a new connection leads to the primary.
            client.connection_pool.disconnect(inuse_connections=False)
        raise classify(error, _server(client), is_node=isinstance(client.connection_pool, _NodePool)) from None


def _server(client: redis.Redis) -> str:
    pool, options = client.connection_pool, client.connection_pool.connection_kwargs
    if isinstance(pool, _PrimaryPool):
        return "Redis at {}:{}".format(*pool.master_address or (pool.service_name, "?"))
    address = options.get("path") or f"{options.get('host')}:{options.get('port', 6379)}"
    return f"Redis at {address}"


def classify(error: exceptions.RedisError, server: str, is_sentinel: bool = False, is_node: bool = False) -> CdcError:
    address_key, login_keys = (
        ("`sentinel.hosts`", "`sentinel`") if is_sentinel else ("the host and port in `url`", "`url` or `password`")
    )
    if is_node:
        address_key = "that this address, which the Cluster announces for it, can be reached from here"
    # In a pipeline, the client puts the command and its arguments before the server's answer.
    cause = _QUOTED_ARGUMENTS.sub("", str(error).rpartition(" caused error: ")[2]).rstrip(".")
    if isinstance(error, exceptions.AuthenticationError) or "AUTH <password>" in cause:
        return FatalError(f"{server} refused the user or password.", f"Correct them in {login_keys}.")
    if isinstance(error, exceptions.NoPermissionError) or "ACL failure" in cause:
        return FatalError(f"{server} refused us: {cause}.", "Grant what docs/operations/security.md lists.")
    if isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError):
        # A server that refuses our certificate may hang up before we have read why.
        remedy = f"Check that it is running, and {address_key}. It may want rediss:// or a client certificate."
        return tls_refusal(server, cause) or TransientError(f"Cannot reach {server}: {cause}.", remedy)
    if "unknown command 'SENTINEL'" in cause:
        return FatalError(f"{server} is a Redis, not a Sentinel.", "Correct the port in `sentinel.hosts`.")
    if "SELECT is not allowed" in cause or "DB index is out of range" in cause:
        return FatalError(f"{server} has no such database.", "Correct the number in `url`. In a Cluster it is 0.")
    if isinstance(error, exceptions.ClusterCrossSlotError):
        return FatalError(f"{server} has become sharded.", "Restart Headrace, and give its views `adopt: true`.")
    return TransientError(f"{server} takes no writes: {cause}.")


class _NodePool(redis.ConnectionPool):
    """Connections to a node that a Cluster has named, and `url` has not."""


class _Sentinels:
    """Finds the primary. The library's own class reports a wrong password or certificate as a missing primary."""

    def __init__(self, settings: SentinelSettings, tls_options: Mapping[str, Any]) -> None:
        options: dict[str, Any] = {
            "username": settings.user,
            "password": settings.password.get_secret_value() if settings.password else None,
            "socket_timeout": _SENTINEL_ANSWER_SECONDS,
            "socket_connect_timeout": _SENTINEL_ANSWER_SECONDS,
            "retry": Retry(NoBackoff(), 0),
            **tls_options,
        }
        self._clients = {f"{host}:{port}": redis.Redis(host, port, **options) for host, port in settings.addresses}
        self._first = ""

    def discover_master(self, name: str) -> tuple[str, int]:
        """Asks each Sentinel until one knows the primary, starting with the one that answered last."""
        failures: list[CdcError] = []
        for address in sorted(self._clients, key=lambda address: address != self._first):
            server = f"Sentinel at {address}"
            try:
                primary = self._clients[address].execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", name)  # type: ignore[no-untyped-call]
            except exceptions.RedisError as error:
                failures.append(classify(error, server, is_sentinel=True))
                continue
            if primary:
                self._first = address
                return primary[0].decode(), int(primary[1])
            remedy = "The host in `url` must be the name that `sentinel monitor` gives it."
            failures.append(FatalError(f"{server} knows no primary called '{name}'.", remedy))
        raise next((each for each in failures if isinstance(each, FatalError)), failures[0])


class _PrimaryPool(SentinelConnectionPool):
    """Connections to the primary that Sentinel names, which fail once when it moves."""

    def __init__(self, name: str, sentinels: _Sentinels, **options: Any) -> None:
        # No retry, which could take a command to another server unnoticed.
        super().__init__(name, sentinels, **options | {"retry": Retry(NoBackoff(), 0)})  # type: ignore[no-untyped-call]
        self._ask_again = Interval(ASK_AGAIN_SECONDS)
        self._thread = threading.local()

    def get_connection(self, *arguments: Any, **options: Any) -> Any:
        # A deposed primary that Sentinel cannot reach keeps taking writes, and never tells us.
        if self.master_address and self._ask_again.due():
            with suppress(CdcError):  # the primary serves without its Sentinels
                self.get_master_address()  # type: ignore[no-untyped-call]
            self._ask_again.restart()
        connection = super().get_connection(*arguments, **options)
        address = (connection.host, connection.port)
        former, self._thread.address = getattr(self._thread, "address", address), address
        if address != former or address != self.master_address:
            # A scan's cursor means nothing to another server, so each thread must begin its work again.
            connection.disconnect()  # type: ignore[no-untyped-call]
            self.release(connection)
            raise TransientError(f"Sentinel has moved the primary {self.service_name} to another server.")
        return connection
