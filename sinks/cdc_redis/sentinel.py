"""Follows the primary that Sentinel names."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import SentinelConnectionPool

from cdc import CdcError, FatalError, TransientError
from cdc.interval import Interval
from cdc_redis.failures import classify
from cdc_redis.settings import SentinelSettings

ANSWER_SECONDS = 2
ASK_AGAIN_SECONDS = 5


class Sentinels:
    """In place of the library's class, which tells a wrong password or certificate as a missing primary."""

    def __init__(self, settings: SentinelSettings, tls_options: Mapping[str, Any]) -> None:
        options: dict[str, Any] = {
            "username": settings.user,
            "password": settings.password.get_secret_value() if settings.password else None,
            "socket_timeout": ANSWER_SECONDS,
            "socket_connect_timeout": ANSWER_SECONDS,
            "retry": Retry(NoBackoff(), 0),
            **tls_options,
        }
        self._clients = {f"{host}:{port}": redis.Redis(host, port, **options) for host, port in settings.addresses}
        self._first = ""

    def discover_master(self, name: str) -> tuple[str, int]:
        """From the first that knows, starting with the one that answered last."""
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


class PrimaryPool(SentinelConnectionPool):
    def __init__(self, name: str, sentinels: Sentinels, **options: Any) -> None:
        # No retry, which could take a command to another server unnoticed.
        super().__init__(name, sentinels, **options | {"retry": Retry(NoBackoff(), 0)})  # type: ignore[no-untyped-call]
        self._ask_again = Interval(ASK_AGAIN_SECONDS)
        self._thread = threading.local()

    def get_connection(self, *arguments: Any, **options: Any) -> Any:
        # A deposed primary that Sentinel cannot reach goes on taking writes, and never tells us.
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
