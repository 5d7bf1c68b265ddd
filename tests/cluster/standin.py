"""A stand-in scheduler, for tests that need no root. Its agents, their TLS and their leases are real."""

import os
import subprocess
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import trio

from otptorch.cluster import AllocationError, Cluster


class _Taken(set):
    def __init__(self, shared):
        super().__init__()


@dataclass(frozen=True, kw_only=True)
class StandIn(Cluster):
    """Grants each of `nodes` to one job at a time. A node's value is the argv prefix that enters it.

    A node is down while the working folder has a file `down-NAME`, and `refuse` there is the next refusal.
    """

    nodes: dict = field(default_factory=lambda: {f"n{number}": [] for number in range(1, 9)})
    address: str | None = "127.0.0.1"
    submitted: list = field(default_factory=list, compare=False)

    async def hold(self, order):
        self.submitted.append(order)
        if Path("refuse").exists():
            raise AllocationError(f"{order.name}: {Path('refuse').read_text()}")
        if len(self.nodes.keys() - order.exclude) < self.hosts:
            raise AllocationError("too few nodes")
        taken = order.shared.service(_Taken)

        def free():
            others = taken | order.exclude
            return [name for name in self.nodes if name not in others and not Path(f"down-{name}").exists()]

        while len(free()) < self.hosts:
            order.waiting("Resources")
            await trio.sleep(0.05)
        async with AsyncExitStack() as stack:
            order.hosts = names = free()[: self.hosts]
            taken.update(names)
            stack.callback(taken.difference_update, names)
            agents = [await self._start(stack, order, name) for name in names]
            order.started()
            return f"the stand-in's job ended with {[await agent.wait() for agent in agents]}"

    async def _start(self, stack, order, name):
        agent = await trio.lowlevel.open_process(
            [*self.nodes[name], *order.agent_argv("-")],
            stdin=subprocess.PIPE,
            env=os.environ | {"OTPTORCH_HOST": name},
            start_new_session=True,
        )
        stack.push_async_callback(_outlive, agent)
        with suppress(trio.BrokenResourceError):  # A broken node's agent may have ended already.
            async with agent.stdin:
                await agent.stdin.send_all(order.credentials + b"\n")
        return agent

    def scope(self):
        return {}

    @classmethod
    async def reap(cls, tag, scope):
        return 0


async def _outlive(agent):
    """An agent must end by itself, so it is killed only when it has had ample time."""
    with trio.CancelScope(shield=True):
        with trio.move_on_after(60):
            await agent.wait()
        agent.kill()
        await agent.wait()
