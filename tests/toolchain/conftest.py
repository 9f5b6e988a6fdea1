import pytest

from tests.toolchain.installation import Installation


@pytest.fixture
def site(tmp_path):
    return Installation(tmp_path)
