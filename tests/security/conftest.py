import pytest

pytest.register_assert_rewrite("tests.security.logins", "tests.security.site", "tests.security.life")

from tests.support.secured import Authority  # noqa: E402


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)
