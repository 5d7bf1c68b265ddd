"""Allocations inside a Slurm job that the user already holds: each is a step on nodes of its own."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

import trio

from otptorch.cluster.allocator import AllocationError
from otptorch.cluster.booking import Order
from otptorch.cluster.slurm_commands import SlurmUnavailable, expand_nodes, outside_any_job, run
from otptorch.runtime.reaper import KILL_SECONDS
from otptorch.tree.node import Shared

# How long the list of the job's nodes is used before Slurm is asked again.
_FRESH_SECONDS = 5.0
_OUTPUT_BYTES_KEPT = 600


class StepSettings(Protocol):
    """The fields of `Slurm` that shape a step."""

    @property
    def hosts(self) -> int: ...
    @property
    def cpus(self) -> int | None: ...
    @property
    def gpus(self) -> int | str | None: ...
    @property
    def memory(self) -> str | None: ...
    @property
    def options(self) -> Sequence[str]: ...
    @property
    def srun_options(self) -> Sequence[str]: ...


class _Nodes:
    """A service of the tree: the job's nodes, and which of them have a step of ours."""

    def __init__(self, shared: Shared) -> None:
        self.job = os.environ.get("SLURM_JOB_ID")
        self.taken: set[str] = set()
        self._names: list[str] = []
        self._stale_at = 0.0
        self._lock = trio.Lock()

    async def now(self) -> list[str]:
        """The job's nodes. They can change: with --no-kill, Slurm takes a failed node out of the job."""
        if not self.job:
            raise AllocationError(
                "inside=True needs a job to be inside. Start the controller under salloc or sbatch"
            )
        async with self._lock:
            if trio.current_time() >= self._stale_at:
                with suppress(SlurmUnavailable):
                    folded = await run("squeue", "--noheader", f"--jobs={self.job}", "--format=%N")
                    self._names = await expand_nodes(folded.strip()) or self._names
                self._stale_at = trio.current_time() + _FRESH_SECONDS
        return self._names


async def _take(nodes: _Nodes, count: int, order: Order) -> list[str]:
    """Wait until `count` of the job's nodes have no step of ours, and mark them as taken."""
    while True:
        names = await nodes.now()
        if names and len(set(names) - order.exclude) < count:
            raise AllocationError(f"job {nodes.job} has {len(names)} nodes, and {count} are needed")
        unavailable = nodes.taken | order.exclude
        free = [name for name in names if name not in unavailable]
        if len(free) >= count:
            nodes.taken.update(free[:count])
            return free[:count]
        order.waiting(
            f"job {nodes.job} has {len(free)} free nodes that are not suspect, and {count} are needed"
        )
        await trio.sleep(0.2)


async def hold_step(slurm: StepSettings, order: Order) -> str:
    """`Cluster.hold`, for a step in the job that the controller runs in."""
    nodes = order.shared.service(_Nodes)
    names = await _take(nodes, slurm.hosts, order)
    order.hosts = names
    order.is_inside = True
    order.id = f"{nodes.job} on {','.join(names)}"
    settings = {"cpus-per-task": slurm.cpus, "mem": slurm.memory, "gres": slurm.gpus and f"gpu:{slurm.gpus}"}
    argv = [
        *("srun", f"--jobid={nodes.job}", f"--job-name={order.tag}", "--overlap", "--kill-on-bad-exit"),
        "--cpu-bind=none",
        *(f"--nodes={slurm.hosts}", f"--ntasks={slurm.hosts}", f"--nodelist={','.join(names)}"),
        *(f"--{name}={value}" for name, value in settings.items() if value),
        *slurm.options,
        *slurm.srun_options,
        *order.agent_argv("-"),
    ]
    try:
        return await _run_step(argv, order)
    finally:
        nodes.taken.difference_update(names)


async def resume_step(order: Order) -> str:
    """`Cluster.resume`. The step ends with its agents, and its nodes are taken until then."""
    nodes = order.shared.service(_Nodes)
    nodes.taken.update(order.hosts)
    try:
        await trio.sleep_forever()
    finally:
        nodes.taken.difference_update(order.hosts)
    return ""


async def _run_step(argv: list[str], order: Order) -> str:
    """Run srun, with the credentials on its standard input, and return how it has ended."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    step = await trio.lowlevel.open_process(argv, env=outside_any_job(), start_new_session=True, **pipes)  # type: ignore[call-overload]
    output = b""
    try:
        order.started()
        with suppress(trio.BrokenResourceError):
            async with step.stdin:
                await step.stdin.send_all(order.credentials + b"\n")
        async for data in step.stdout:
            output = (output + data)[-_OUTPUT_BYTES_KEPT:]
        await step.wait()
        ending = f"the step of Slurm job {order.id} ended with code {step.returncode}"
        last_output = " ".join(output.decode(errors="replace").split())
        return f"{ending}: {last_output}" if last_output else ending
    finally:
        with trio.CancelScope(shield=True):
            # The agents' connections are closed, so they are ending their processes. Give them time for
            # that before srun is stopped, since the nodes are not free until then.
            for stop in (step.terminate, step.kill):
                with trio.move_on_after(KILL_SECONDS / 3):
                    await step.wait()
                stop()
            await step.wait()
            await step.stdout.aclose()
