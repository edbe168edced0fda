"""Checks the Redis views that are keyed by a unique column and expire, and all those on the Redis Cluster."""

from collections.abc import Callable, Mapping
from typing import Any

import redis

from chaos.checker import expected
from chaos.checker.history import Row
from chaos.checker.stores import Unreadable

TOKEN_PREFIX = "token:"
_TOKENS = """
    SELECT token::text, jsonb_strip_nulls(jsonb_build_object('id', id::text, '(expiry)',
           CASE WHEN isfinite(valid_until) THEN floor(extract(epoch FROM valid_until) * 1000) END))
      FROM sessions WHERE token IS NOT NULL AND valid_until > now() IS NOT FALSE
"""
# These are read before the keys, which may end meanwhile.
_ENDING = "SELECT token::text, 1 FROM sessions WHERE valid_until BETWEEN now() - interval '1 s' AND now() + '1 min'"


class SessionChecker:
    def __init__(self, query: Callable[[str], list[tuple[Any, ...]]], single_url: str, cluster_url: str) -> None:
        self.rows_compared = 0
        self._query = query
        self._single_url = single_url
        self._cluster_url = cluster_url

    def check(self, views: Mapping[str, str]) -> list[str]:
        """The Cluster has the `views` of orders that the single server has."""
        try:
            with (
                redis.Redis.from_url(self._single_url, decode_responses=True, socket_timeout=30) as single,
                redis.RedisCluster.from_url(self._cluster_url, decode_responses=True, socket_timeout=30) as cluster,
            ):
                problems = self._check_tokens("", single) + self._check_tokens("cluster's ", cluster)
                for prefix in ("order:", "spend:"):
                    rows = dict(self._query(views[prefix]))
                    problems += self._compare(f"cluster's {prefix}", _hashes(cluster, prefix), rows)
                return problems
        except (redis.RedisError, redis.exceptions.RedisClusterException) as error:
            raise Unreadable(error) from None

    def _check_tokens(self, place: str, client: Any) -> list[str]:
        ending = dict(self._query(_ENDING))
        rows, found = dict(self._query(_TOKENS)), _hashes(client, TOKEN_PREFIX)
        lasting = [{token: row for token, row in side.items() if token not in ending} for side in (found, rows)]
        return self._compare(place + TOKEN_PREFIX, *lasting)

    def _compare(self, name: str, found: Mapping[str, Row], rows: Mapping[str, Row]) -> list[str]:
        self.rows_compared += len(rows)
        return expected.differences(name, found, rows)


def _hashes(client: Any, prefix: str) -> dict[str, Row]:
    keys, calls = list(client.scan_iter(f"{prefix}*", count=5000)), client.pipeline(transaction=False)
    for key in keys:
        calls.hgetall(key).pexpiretime(key)
    answers = calls.execute()
    return {
        key.removeprefix(prefix): fields | ({} if expiry == -1 else {"(expiry)": expiry})
        for key, fields, expiry in zip(keys, answers[::2], answers[1::2], strict=True)
    }
