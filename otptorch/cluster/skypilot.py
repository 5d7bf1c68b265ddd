"""Hosts from SkyPilot: a cluster for each allocation, whose one job runs the agents."""

import hashlib
import json
import math
import os
import shlex
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import trio

from otptorch.cluster.allocator import AllocationError
from otptorch.cluster.booking import Order
from otptorch.cluster.remote import Cluster
from otptorch.cluster.skypilot_client import Bridge, Bridges
from otptorch.tree.checks import check_count
from otptorch.tree.exceptions import unwrapped
from otptorch.tree.exits import SpecError
from otptorch.tree.node import Shared

# Where the agents' credentials are mounted on each host.
_CREDENTIALS = "~/.otptorch/credentials"
# An upload to a remote API server loses the file's mode.
_MAKE_PRIVATE = f"chmod 600 {_CREDENTIALS}"
# What `task` may not set, and the setting to use in its place.
_TASK_FIELDS = {"num_nodes": "hosts", "setup": "setup", "file_mounts": "file_mounts", "run": "setup"}
_RESOURCE_FIELDS = {
    "infra": "infra",
    "accelerators": "accelerators",
    "cpus": "cpus",
    "memory": "memory",
    "use_spot": "spot",
    "image_id": "image",
    "autostop": "idle_minutes",
}
_CLEAN_UP_SECONDS = 300.0


def cluster_name(order: Order) -> str:
    """The order's name with a hash in front.

    A cloud may keep only the first 16 characters, and two clusters that agree in those would share machines.
    """
    return f"c{hashlib.sha256(order.name.encode()).hexdigest()[:8]}-{order.name}"


def _section(task: dict[str, Any], *path: str) -> dict[str, Any]:
    """The mapping at this path in the task, which is added if it is missing."""
    for depth, key in enumerate(path, 1):
        task = task.setdefault(key, {})
        if not isinstance(task, dict):
            raise SpecError(f"SkyPilot: {'.'.join(path[:depth])} in task is {task!r}. Use a mapping.")
    return task


def _plain(name: str, value: object) -> dict[str, Any]:
    """A deep copy of the setting `name` that is nothing but JSON. Raises SpecError if it cannot be."""
    if isinstance(value, Mapping):
        with suppress(TypeError, ValueError, RecursionError):
            return dict(json.loads(json.dumps(dict(value), default=os.fspath)))
    raise SpecError(f"SkyPilot: {name} must be a mapping of text, numbers, lists and mappings, as in YAML.")


@dataclass(frozen=True, kw_only=True)
class SkyPilot(Cluster):
    """Hosts from SkyPilot. Each allocation is a SkyPilot cluster. The settings of `Cluster` apply too.

    Args:
        infra: As in a SkyPilot task. Name one region, so that all hosts share a network.
        accelerators: A kind, such as `"H100"`, of which each host gets `gpus`; or a kind and a count, such as
            `"H100:8"`.
        cpus: As in a SkyPilot task.
        memory: As in a SkyPilot task.
        spot: The task's `use_spot`.
        image: The task's `image_id`.
        setup: As in a SkyPilot task. Use it to install otptorch on the hosts.
        file_mounts: As in a SkyPilot task.
        task: Any other fields of the task, such as `{"resources": {"disk_size": 512}}`.
        python: The hosts' interpreter. It may start with `~/`. The default is the controller's own path,
            which suits only a shared file system.
        sky_python: The interpreter that has SkyPilot. The default is the one beside `sky` on `PATH`.
        idle_minutes: How long after its agents end a cluster takes itself down. Use `None` on a cloud where
            SkyPilot cannot do that.

    Raises:
        SpecError: A setting cannot work. The message says what to change.

    Example:
        ```python
        SkyPilot(infra="gcp/us-central1", accelerators="H100", python="~/env/bin/python")
        ```
    """

    infra: str | None = None
    accelerators: str | None = None
    cpus: int | str | None = None
    memory: int | str | None = None
    spot: bool = False
    image: str | None = None
    setup: str | None = None
    file_mounts: Mapping[str, Any] = field(default_factory=dict)
    # It may hold secrets.
    task: Mapping[str, Any] = field(default_factory=dict, repr=False)
    idle_minutes: int | None = 2
    sky_python: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_text("infra", "accelerators", "image", "sky_python")
        for name in ("cpus", "memory"):
            if isinstance(getattr(self, name), str | None):
                self.check_text(name)
            else:
                check_count("SkyPilot", name, getattr(self, name), least=1)
        if self.idle_minutes is not None:
            check_count("SkyPilot", "idle_minutes", self.idle_minutes, least=1)
        if not isinstance(self.spot, bool):
            raise SpecError(f"SkyPilot: spot is {self.spot!r}. Use True or False.")
        if not isinstance(self.setup, str | None):
            raise SpecError(f"SkyPilot: setup is {self.setup!r}. Use one string of shell commands.")
        if self.gpus and not self.accelerators:
            raise SpecError("SkyPilot: gpus needs their kind. Add one, such as accelerators='H100'.")
        if self.accelerators and self.gpus is not None and (":" in self.accelerators or not self.gpus):
            raise SpecError(f"SkyPilot: gpus conflicts with {self.accelerators!r}. Leave one of them out.")
        for name in ("file_mounts", "task"):
            object.__setattr__(self, name, _plain(name, getattr(self, name)))
        task = _plain("task", self.task)
        _section(task, "config", "slurm", "sbatch_options")
        _section(task, "envs")
        for given, ours in ((task, _TASK_FIELDS), (_section(task, "resources"), _RESOURCE_FIELDS)):
            for key in given.keys() & ours:
                raise SpecError(f"SkyPilot: otptorch sets {key} itself. Leave it out, and use {ours[key]}=.")

    async def gpus_asked(self, shared: Shared) -> int | None:
        if not self.accelerators:
            return self.gpus
        _, _, count = self.accelerators.partition(":")
        return math.ceil(float(count or self.gpus or self.procs or 1))  # A host may get part of a GPU.

    def task_for(self, order: Order) -> dict[str, Any]:
        """The task, as its YAML would read. The bridge adds the mount of the credentials."""
        task = _plain("task", self.task)
        accelerators = self.accelerators
        if accelerators and ":" not in accelerators:
            accelerators += f":{self.gpus or self.procs or 1}"
        resources: dict[str, object] = {
            "infra": self.infra,
            "accelerators": accelerators,
            "cpus": self.cpus,
            "memory": self.memory,
            "use_spot": self.spot,
            "image_id": self.image,
        }
        if self.idle_minutes:
            # Without `wait_for`, a user's forgotten ssh session would keep the cluster up.
            resources["autostop"] = {"idle_minutes": self.idle_minutes, "down": True, "wait_for": "jobs"}
        _section(task, "resources").update({key: value for key, value in resources.items() if value})
        # Only on Slurm can hosts be excluded. Elsewhere a host's name is made for one cluster, and
        # never recurs.
        if order.exclude and (self.infra or "").lower().partition("/")[0] == "slurm":
            options = _section(task, "config", "slurm", "sbatch_options")
            excluded = [options.get("exclude"), *sorted(order.exclude)]
            options["exclude"] = ",".join(str(nodes) for nodes in excluded if nodes)
        if self.setup:
            task["setup"] = f"{_MAKE_PRIVATE}\n{self.setup}"
        ours = {"num_nodes": self.hosts, "file_mounts": dict(self.file_mounts), "run": self._run(order)}
        return {"name": "otptorch"} | task | ours

    def _run(self, order: Order) -> str:
        """The task's shell script, which starts an agent on each host."""
        python, *arguments = order.agent_argv("-")
        home = "~/" if python.startswith("~/") else ""
        agent = home + shlex.join([python.removeprefix(home), *arguments])
        # SkyPilot silences its own warnings with this, and would silence the user's too.
        unset = [] if "PYTHONWARNINGS" in self.task.get("envs", ()) else ["unset PYTHONWARNINGS"]
        return "\n".join([_MAKE_PRIVATE, *unset, f"exec {agent} <{_CREDENTIALS}"])

    async def hold(self, order: Order) -> str:
        order.id = cluster_name(order)
        with order.shared.service(Bridges).using(self._find_sky_python()) as bridge:
            try:
                return await self._watch(bridge, order)
            finally:
                await self._remove(order)

    async def resume(self, order: Order) -> str:
        try:
            return await super().resume(order)
        finally:
            await self._remove(order)

    async def _remove(self, order: Order) -> None:
        """Take the order's cluster down. If this fails, the reaping at the end of the run tries again."""
        with (
            trio.move_on_after(_CLEAN_UP_SECONDS, shield=True),
            suppress(AllocationError),
            order.shared.service(Bridges).using(self._find_sky_python()) as bridge,
        ):
            await bridge.remove(cluster_name(order))

    async def _watch(self, bridge: Bridge, order: Order) -> str:
        """Launch the cluster, pass its progress on to the order, and return how it has ended."""
        has_started = False
        secret = {_CREDENTIALS: order.credentials.decode()}
        with bridge.asking(
            "launch", name=order.id, task=self.task_for(order), secret_files=secret
        ) as next_reply:
            while True:
                match await next_reply():
                    case "waiting", reason:
                        order.waiting(f"SkyPilot cluster {order.id}: {reason}")
                    case "started", _:
                        has_started = True
                        order.started()
                    case "died", _ if has_started:
                        # Only the bridge has died. The cluster runs on, and the agents' leases tell its end.
                        await trio.sleep_forever()
                    case "lost" | "ended" as kind, message:
                        if kind == "lost" and self.spot:
                            order.preempted()
                        return f"SkyPilot cluster {order.id} {message}"
                    case _, message:
                        raise AllocationError(message)

    def _find_sky_python(self) -> str:
        """The path of the interpreter that has SkyPilot. Raises SpecError if there is none."""
        if self.sky_python:
            found = shutil.which(Path(self.sky_python).expanduser())
            if found:
                return str(Path(found).absolute())  # A virtual environment's is a link, not to be followed.
            raise SpecError(f"SkyPilot: there is no {self.sky_python} to run. Check sky_python.")
        sky = shutil.which("sky")
        if sky:
            return str(Path(sky).resolve().with_name("python3"))
        raise SpecError(
            "SkyPilot: there is no `sky` on PATH. Install SkyPilot in an environment of its own, "
            "and set sky_python= to its interpreter."
        )

    def scope(self) -> dict[str, str]:
        return {"sky_python": self._find_sky_python()}

    @classmethod
    async def reap(cls, tag: str, scope: Mapping[str, str]) -> int:
        bridge = Bridge(scope["sky_python"])
        with unwrapped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(bridge.serve)
                try:
                    count = await bridge.remove(f"*-{tag}-*")
                finally:
                    bridge.close()
        return count
