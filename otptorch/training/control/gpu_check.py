"""The GPU check before each start of a replica's ranks, so that a bad device costs one try and not all."""

import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakKeyDictionary

import trio

from otptorch.cluster.local import Local, visible_gpus
from otptorch.journal.causes import BadGpu, Cause, Exited, Signalled
from otptorch.journal.events import GpuChecked
from otptorch.native.gpu.check import Demands, Finding, check_gpus
from otptorch.native.gpu.errors import Unavailable
from otptorch.runtime.host import Host
from otptorch.runtime.link import current_link
from otptorch.runtime.member import Member
from otptorch.runtime.placement import hosts_for
from otptorch.runtime.program import Program, pack
from otptorch.training.control.spec import JobSpec
from otptorch.tree.exceptions import unwrapped
from otptorch.tree.node import Context, Shared

# A sick driver can block for ever, so a check that takes longer counts as failed.
ANSWER_SECONDS = 120.0
# A scheduler gives GPUs to one job at a time, so much less than this means that an earlier one has leaked.
_FREE_WHEN_GRANTED = 0.5
# The share of its memory that a device may have lost since it was granted, to a monitor or a display.
_DRIFT = 0.1


@dataclass(frozen=True)
class _Report:
    """From the process that checks: what it found on each device, or else why it could not check."""

    findings: Sequence[Finding] = ()
    skipped: str = ""


class _Baselines(WeakKeyDictionary[Host, dict[str, float]]):
    """For each host, the share of each device that was free at its first check. A tree has one of these."""

    def __init__(self, shared: Shared) -> None:
        super().__init__()


def _check_here(demands: Demands) -> None:
    """The check runs in a process of its own, so that a driver that crashes or blocks harms no other."""
    try:
        current_link().send(_Report(check_gpus(demands)))
    except Unavailable as error:
        current_link().send(_Report(skipped=str(error)))


async def check_hosts(
    context: Context, job: JobSpec, gpus: int | None, fail: Callable[[Member, Cause], None]
) -> None:
    """Check each of the replica's hosts that has GPUs, and call `fail` for any that does not pass."""
    if not job.check_gpus or gpus == 0:
        return
    hosts = [host for host in await hosts_for(context) if host.has_gpu]
    with unwrapped():
        async with trio.open_nursery() as nursery:
            for host in hosts:
                nursery.start_soon(_check_host, context, job, host, gpus or 0, fail)


def demands_for(job: JobSpec, baseline: dict[str, float], granted: int) -> Demands:
    """What a host must show to pass.

    `baseline` is from the host's first check, and is empty before it. `granted` is how many GPUs its
    allocator asked for, or 0 if it named none.
    """
    free_by_device = {device: free - _DRIFT for device, free in baseline.items()}
    if not isinstance(job.on, Local):
        devices = max(job.procs_per_host, granted)
        return Demands(devices, free_by_device, _FREE_WHEN_GRANTED, granted=granted)
    present = len(visible_gpus()[1])
    wanted = job.on.gpus or job.procs_per_host
    demands = Demands(max(job.procs_per_host, granted), granted=granted or min(wanted, present))
    if (job.replicas or 1) * job.hosts_per_replica > max(present // wanted, 1):
        return demands  # Replicas share GPUs, so memory in use need not be a leak.
    return replace(demands, free_by_device=free_by_device)


async def _check_host(
    context: Context, job: JobSpec, host: Host, granted: int, fail: Callable[[Member, Cause], None]
) -> None:
    """Run the check on one host. Journal the result if it passes, and otherwise call `fail`."""
    reports: list[_Report] = []

    def heard(member: Member, message: object) -> None:
        if isinstance(message, _Report):
            reports.append(message)

    baseline = context.shared.service(_Baselines).setdefault(host, {})
    demands = demands_for(job, baseline, granted)
    program = Program(pack("GPU check", partial(_check_here, demands)), echo=False)
    member = Member(context, host, f"{context.path}/gpu-check", None, heard)
    began = trio.current_time()
    try:
        with trio.move_on_after(ANSWER_SECONDS):
            await member.spawn(program, job.program.env, 1)
            await member.ended.wait()  # Its contexts must be gone before the ranks make theirs.
    finally:
        with trio.CancelScope(shield=True):
            await member.stop(0, signal.SIGKILL)
    cause = _verdict(member, reports)
    if cause:
        fail(member, cause)
        return
    for each in reports[0].findings:
        baseline.setdefault(each.device, each.free / each.total)
    free = {each.device: each.free for each in reports[0].findings}
    member.emit(GpuChecked(free, round(trio.current_time() - began, 3), reports[0].skipped))


def _verdict(member: Member, reports: Sequence[_Report]) -> Cause | None:
    """Why the host has not passed, if it has not."""
    match member.cause:
        case Signalled() | Exited() as death:
            member.cause = None  # The driver has killed it, so we blame the device and not the process.
            return BadGpu("driver", f"the process that checked it {death}")
        case None if not reports:
            return BadGpu("driver", f"it did not answer in {ANSWER_SECONDS:g} s")
        case None:
            problems = (BadGpu(each.device, each.problem) for each in reports[0].findings if each.problem)
            return next(problems, None)
        case other:
            return other
