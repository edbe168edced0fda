import pytest

from cdc.streams.flink.jvm import running_jvm


@pytest.fixture(scope="package")
def jvm():
    """Streams that run in the tests' own process share it, so Java starts once."""
    with running_jvm() as running:
        yield running
