import pytest

from tests.tree.puppets import Puppets


@pytest.fixture
def puppets():
    return Puppets()
