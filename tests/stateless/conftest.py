from contextlib import closing

import pytest

from tests.support.receiver import Receiver


@pytest.fixture
def receiver():
    with closing(Receiver()) as receiver:
        yield receiver
