import pytest

from tests.support import controllers, leaving_nothing


@pytest.fixture
def no_leftovers():
    with leaving_nothing():
        yield


@pytest.fixture
def otptorch(tmp_path):
    with controllers(tmp_path) as start:
        yield start
