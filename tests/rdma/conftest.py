import pytest

from tests.rdma.support import HAS_DEVICE


@pytest.fixture(autouse=True)
def known_settings(monkeypatch):
    """Without OTPTORCH_TEST_RDMA the tests expect TCP, whatever NICs this host has."""
    if not HAS_DEVICE:
        monkeypatch.setenv("OTPTORCH_RDMA", "off")
