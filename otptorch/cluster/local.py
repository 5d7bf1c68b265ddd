"""Allocations on the controller's own machine."""

import os
import re
import socket
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from otptorch.cluster.allocator import Allocator, Request
from otptorch.runtime.host import CannotStart, Host
from otptorch.runtime.local_agent import open_local_host
from otptorch.runtime.placement import Machine
from otptorch.tree.node import Shared

_DEVICES = Path("/dev")
_AMD_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")


def visible_gpus() -> tuple[str, list[str]]:
    """The variable that selects GPUs here, and the devices that it may name. It needs no driver call."""
    granted = os.environ.get("ROCR_VISIBLE_DEVICES")
    is_amd = (_DEVICES / "kfd").exists()
    for variable in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        # Slurm may name the same devices here as for ROCr, but HIP counts from 0 within what ROCr leaves.
        if variable in os.environ and not (is_amd and os.environ[variable] == granted):
            return variable, _names(os.environ[variable])
    if granted is None:
        count = sum(_is_usable_amd_gpu(node) for node in _AMD_TOPOLOGY.glob("*"))
    else:
        count = len(_names(granted))
    if count:
        return "HIP_VISIBLE_DEVICES", [str(number) for number in range(count)]
    count = sum(_may_open(device) for device in _DEVICES.glob("nvidia[0-9]*"))
    return "CUDA_VISIBLE_DEVICES", [str(number) for number in range(count)]


def _names(devices: str) -> list[str]:
    """The devices in a variable such as CUDA_VISIBLE_DEVICES, where -1 stands for none."""
    return [name for name in devices.split(",") if name not in ("", "-1")]


def _may_open(device: Path) -> bool:
    """Whether this GPU is ours. A scheduler's cgroup bars other jobs' GPUs, but leaves them in sight."""
    return os.access(device, os.R_OK | os.W_OK)


def _is_usable_amd_gpu(node: Path) -> bool:
    """As ROCr decides it: the node is a GPU, and both its description and its render device can be opened."""
    try:
        if (node / "gpu_id").read_text().strip() == "0":
            return False
        properties = (node / "properties").read_text()
    except PermissionError:  # For a GPU that was not granted, the file's mode allows a read that then fails.
        return False
    minor = re.search(r"^drm_render_minor (\d+)", properties, re.MULTILINE)
    return minor is not None and _may_open(_DEVICES / f"dri/renderD{minor[1]}")


class _Gpus:
    """Hands out the least used of this machine's GPUs, so allocations share one only if they must."""

    def __init__(self, shared: Shared) -> None:
        self._variable, devices = visible_gpus()
        self._users = Counter(dict.fromkeys(devices, 0))

    def hidden(self) -> dict[str, str]:
        """The environment of a host that is to have no GPU. It says -1, since HIP may take an empty list for
        all.
        """
        if not self._users:
            return {}
        return {self._variable: "-1"}

    @contextmanager
    def take(self, count: int, name: str) -> Iterator[dict[str, str]]:
        """Gives the environment that selects `count` GPUs, for the host with this name."""
        devices = sorted(self._users, key=self._users.__getitem__)[:count]
        env = {self._variable: ",".join(devices)} if devices else {}
        if any(self._users[device] for device in devices):
            # NCCL refuses two ranks of one host on one GPU, so this host must pass for another.
            env["NCCL_HOSTID"] = name
        with self.using(env):
            yield env

    @contextmanager
    def using(self, env: Mapping[str, str]) -> Iterator[None]:
        """Count the GPUs that this environment selects as used."""
        devices = [name for name in _names(env.get(self._variable, "")) if name in self._users]
        self._users.update(devices)
        try:
            yield
        finally:
            self._users.subtract(devices)


@dataclass(frozen=True, kw_only=True)
class Local(Allocator):
    """Hosts that are agents on the controller's own machine. It is the default for a `TrainingJob`.

    It has the settings of `Allocator`. Each host gets the least used of the machine's GPUs, so hosts share
    one only if there are too few. `gpus=0` hides them all.

    Example:
        ```python
        TrainingJob("job", train, replicas=2, on=Local(gpus=0))  # Trains on the CPU.
        ```
    """

    @asynccontextmanager
    async def allocate(self, request: Request) -> AsyncIterator[Sequence[Host]]:
        machine = request.shared.service(Machine)
        ban = machine.banned.get(socket.gethostname())
        if ban:
            raise CannotStart(ban)
        gpus = request.shared.service(_Gpus)
        async with AsyncExitStack() as stack:
            hosts = []
            for number in range(self.hosts):
                if self.gpus == 0:
                    env = gpus.hidden()
                else:
                    env = stack.enter_context(gpus.take(self.gpus or self.procs, f"{request.path}-{number}"))
                host = await stack.enter_async_context(open_local_host(lease=self.lease))
                host.env |= env
                host.warm = partial(host.warm_branch, machine.warm)
                hosts.append(host)
            yield hosts

    @asynccontextmanager
    async def adopt(self, request: Request, hosts: Sequence[Host]) -> AsyncIterator[Sequence[Host]]:
        with ExitStack() as stack:
            for host in hosts:
                stack.enter_context(request.shared.service(_Gpus).using(host.env))
                host.warm = partial(host.warm_branch, request.shared.service(Machine).warm)
            yield hosts
