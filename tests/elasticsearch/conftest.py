import pytest


@pytest.fixture
def rig(search_rig):
    """Every test here runs on both servers."""
    return search_rig
