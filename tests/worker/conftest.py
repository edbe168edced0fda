import pytest
from structlog.testing import capture_logs


@pytest.fixture
def log():
    """The entries that a pipeline in threads has logged."""
    with capture_logs() as entries:
        yield entries
        print(*entries, sep="\n")
