import socket

import pytest


@pytest.fixture
def own_silent_port():
    """Takes connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]
