"""What keeps a replica's ranks in step, on a real Gloo group of one rank."""

from types import SimpleNamespace

import pytest
import torch.distributed as dist

from otptorch.runtime import link
from otptorch.training import Timeouts
from otptorch.training.rank.ranks import Ranks


class Complaints(Exception):
    """It is false, as any exception is whose length is 0."""

    def __len__(self):
        return 0


@pytest.fixture
def ranks(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(link, "_link", SimpleNamespace(identity=SimpleNamespace(rank=0, size=1)))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    ranks = Ranks(Timeouts())
    ranks.group = dist.group.WORLD  # A lone rank would otherwise do without collectives.
    yield ranks
    dist.destroy_process_group()


def test_the_users_exception_comes_through_even_if_it_is_false(ranks):
    def complain():
        raise Complaints

    with pytest.raises(Complaints):
        ranks.together(complain)
    assert ranks.together(lambda: 7) == 7
