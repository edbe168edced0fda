"""Connects to Redis, and classes its errors."""

from collections.abc import Iterator
from contextlib import contextmanager

import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from cdc import FatalError, TransientError


def connect(url: str) -> redis.Redis:
    # One retry, for a connection that went stale while idle. The worker does all other retrying.
    retry = Retry(NoBackoff(), 1)
    return redis.Redis.from_url(url, socket_timeout=30, socket_connect_timeout=10, socket_keepalive=True, retry=retry)


@contextmanager
def redis_errors(client: redis.Redis) -> Iterator[None]:
    try:
        yield
    except exceptions.RedisError as error:
        address = client.connection_pool.connection_kwargs
        server = f"Redis at {address.get('path') or '{}:{}'.format(address.get('host'), address.get('port', 6379))}"
        # In a pipeline, the client puts the command and its arguments before the server's answer.
        cause = str(error).rpartition(" caused error: ")[2].rstrip(".")
        if isinstance(error, exceptions.AuthenticationError) or "AUTH <password>" in cause:
            raise FatalError(f"{server} refused the user or password.", "Correct them in `url`.") from None
        if isinstance(error, exceptions.NoPermissionError) or "ACL failure" in cause:
            raise FatalError(f"{server} refused us: {cause}.", "Grant what docs/security.md lists.") from None
        if isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError):
            remedy = "Check that it is running, and the host and port in `url`."
            raise TransientError(f"Cannot reach {server}: {cause}.", remedy) from None
        raise TransientError(f"{server} takes no writes: {cause}.") from None
