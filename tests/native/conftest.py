import pytest

from tests.native.support import FLAVOURS, StandIn, build_stand_in


@pytest.fixture(scope="session")
def stand_in_library(tmp_path_factory):
    return build_stand_in(tmp_path_factory.mktemp("stand-in"))


@pytest.fixture
def stand_in(stand_in_library, tmp_path_factory, monkeypatch):
    """Makes this process, and those that it starts, take the stand-in for their GPU's libraries."""
    made = StandIn(stand_in_library, tmp_path_factory.mktemp("meeting"))
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    for name, value in made.env.items():
        monkeypatch.setenv(name, value)
    return made


@pytest.fixture(params=FLAVOURS)
def either_stand_in(stand_in, request, monkeypatch):
    monkeypatch.setenv("OTPTORCH_GPU", request.param)
    return stand_in
