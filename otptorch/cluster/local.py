"""Allocations on the controller's own machine."""

import os
import socket
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from otptorch.cluster.allocator import Allocator, Request
from otptorch.runtime.host import Host, Unavailable, open_local_host
from otptorch.runtime.placement import Machine
from otptorch.tree.node import Shared


def visible_gpus() -> tuple[str, list[str]]:
    """The variable that selects GPUs here, and the devices that it may name. It needs no driver call."""
    for variable in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        if variable in os.environ:
            return variable, [name for name in os.environ[variable].split(",") if name not in ("", "-1")]
    if "ROCR_VISIBLE_DEVICES" in os.environ:  # HIP counts from 0 within what this leaves.
        count = len([name for name in os.environ["ROCR_VISIBLE_DEVICES"].split(",") if name])
    else:
        nodes = Path("/sys/class/kfd/kfd/topology/nodes").glob("*/gpu_id")
        count = sum(node.read_text().strip() != "0" for node in nodes if os.access(node, os.R_OK))
    if count:
        return "HIP_VISIBLE_DEVICES", [str(number) for number in range(count)]
    return "CUDA_VISIBLE_DEVICES", [str(number) for number, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]


class _Gpus:
    """Hands out the least used of this machine's GPUs, so allocations share one only if they must."""

    def __init__(self, shared: Shared) -> None:
        self._variable, devices = visible_gpus()
        self._users = Counter(dict.fromkeys(devices, 0))

    @contextmanager
    def take(self, count: int, name: str) -> Iterator[dict[str, str]]:
        devices = sorted(self._users, key=self._users.__getitem__)[:count]
        env = {self._variable: ",".join(devices)} if devices else {}
        if any(self._users[device] for device in devices):
            env["NCCL_HOSTID"] = name  # NCCL refuses two ranks of one host on one GPU.
        self._users.update(devices)
        try:
            yield env
        finally:
            self._users.subtract(devices)


@dataclass(frozen=True, kw_only=True)
class Local(Allocator):
    """Each host is a new agent on this machine, with `gpus` of its GPUs if it has any."""

    @asynccontextmanager
    async def allocate(self, request: Request) -> AsyncIterator[Sequence[Host]]:
        machine = request.shared.service(Machine)
        if stuck := machine.banned.get(socket.gethostname()):
            raise Unavailable(stuck)
        async with AsyncExitStack() as stack:
            hosts = []
            for number in range(self.hosts):
                gpus = request.shared.service(_Gpus).take(
                    self.procs if self.gpus is None else self.gpus, f"{request.path}-{number}"
                )
                env = stack.enter_context(gpus)
                host = await stack.enter_async_context(open_local_host(lease=self.lease))
                host.env |= env
                host.warm = partial(host.warm_branch, machine.warm)
                hosts.append(host)
            yield hosts
