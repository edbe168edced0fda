"""The Redis sink."""

from cdc_redis.sink import RedisSink

__all__ = ["RedisSink"]
