from functools import cache

import pytest

from tests.support.redis_cluster import hidden_shards, running_cluster
from tests.support.rig import Rig


class _RedisRig(Rig):
    """Making and dropping a database would take longer than most of these tests."""

    def create_database(self, options=""):
        pass

    def close(self):
        self._delete_keys()


@cache
def _shared_client(cluster, **options):
    """Making a cluster's client takes longer than many of these tests."""
    return cluster.client(**options)


class _ShardedRig(_RedisRig):
    def __init__(self, stack, directory, cluster):
        super().__init__(stack.addresses() | {"REDIS_URL": cluster.address}, directory)
        self.cluster = cluster

    def connect_to_cache(self, **options):
        return _shared_client(self.cluster, **options)

    def close(self):
        self.cluster.flush()


@pytest.fixture
def rig(stack, tmp_path):
    """For tests that need Redis alone. The others call `make_rig`."""
    rig = _RedisRig(stack.addresses(), tmp_path)
    yield rig
    rig.close()


@pytest.fixture(scope="session")
def redis_cluster(stack):
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def proxied_shards(stack):
    with hidden_shards() as cluster:
        yield cluster


@pytest.fixture
def cluster_rig(stack, tmp_path, redis_cluster):
    rig = _ShardedRig(stack, tmp_path, redis_cluster)
    yield rig
    rig.close()


@pytest.fixture
def proxied_rig(stack, tmp_path, proxied_shards):
    rig = _ShardedRig(stack, tmp_path, proxied_shards)
    yield rig
    rig.close()


@pytest.fixture(params=["rig", "cluster_rig"], ids=["single", "cluster"])
def any_rig(stack, request):
    return request.getfixturevalue(request.param)
