import pytest

from tests.support.rig import Rig


class _RedisRig(Rig):
    """Making and dropping a database would take longer than most of these tests."""

    def create_database(self, options=""):
        pass

    def close(self):
        self._delete_keys()


@pytest.fixture
def rig(stack, tmp_path):
    """For tests that need Redis alone. The others call `make_rig`."""
    rig = _RedisRig(stack.addresses(), tmp_path)
    yield rig
    rig.close()
