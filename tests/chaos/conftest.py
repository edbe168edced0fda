from contextlib import closing

import pytest

from chaos.network import Network


@pytest.fixture
def link(make_rig):
    """A proxy that outlives no rig's need of it: it closes first, which frees whatever it holds up."""
    with closing(Network()) as network:
        yield network.link()
