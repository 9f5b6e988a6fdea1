import pytest

from tests.build.installation import Installation


@pytest.fixture
def site(tmp_path):
    return Installation(tmp_path)
