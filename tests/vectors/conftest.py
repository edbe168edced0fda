from contextlib import closing

import pytest

from tests.support.embeddings import Service


@pytest.fixture
def service():
    with closing(Service()) as running:
        yield running
