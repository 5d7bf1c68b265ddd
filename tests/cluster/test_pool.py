"""A pool's waits, on a mock clock, under a scheduler that starts no agent."""

from dataclasses import dataclass
from unittest.mock import Mock

import pytest
import trio

from otptorch.cluster import pool
from otptorch.cluster.allocator import Request
from otptorch.journal.journal import Journal
from otptorch.runtime.host import CannotStart
from otptorch.tree.node import Shared
from tests.cluster.standin import StandIn


@dataclass(frozen=True, kw_only=True)
class Preempting(StandIn):
    async def hold(self, order):
        self.submitted.append(order)
        order.preempted()
        await trio.sleep_forever()


async def test_a_quarantine_that_ends_between_two_tries_does_not_make_the_wait_spin(
    nursery, autojump_clock, monkeypatch
):
    waits = []
    wait = pool._Wakeup.wait

    async def counted(wakeup, deadline):
        waits.append(deadline)
        assert len(waits) < 20, "the request does not sleep"
        await wait(wakeup, deadline)

    monkeypatch.setattr(pool._Wakeup, "wait", counted)
    cluster = Preempting(quarantine=0.5, queue_timeout=1.5)
    shared = Shared(Journal(), nursery)
    request = Request("root/held", 2, frozenset(["n1"]), frozenset(), Mock(), shared, Mock())
    with pytest.raises(CannotStart, match="queue_timeout"):
        async with cluster.allocate(request):
            pass
    assert [order.exclude for order in cluster.submitted] == [{"n1"}, set()]
