"""Slurm's commands, and one poll of its queue for all jobs of a run."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import trio

from otptorch.cluster.allocator import AllocationError
from otptorch.tree.node import Shared

_COMMAND_SECONDS = 120.0
# Slurm's own controller serves the whole cluster, so the poll slows down while nothing changes.
_FASTEST_POLL = 0.25
_SLOWEST_POLL = 10.0
# What Slurm says when it is down or overloaded, so that a later try may succeed.
# "Try again" is not among these, because a site's own refusals often end with it.
_TRANSIENT = re.compile(
    r"unable to contact|timed out|temporarily|sleeping and retrying|zero bytes|in standby"
    r"|(communication \w+|message (send|receive)) failure|connection (refused|reset)|unexpected message",
    re.IGNORECASE,
)
# A user's defaults that would hide our jobs, spare them from scancel, or keep sbatch from answering.
_INTERFERING = re.compile(r"(SQUEUE|SCANCEL|SINFO)_.*|SBATCH_(WAIT|ARRAY_INX)")
# The variables that describe the controller's own job, if it is in one. Those for reaching Slurm are kept.
_OF_THE_JOB = re.compile(
    r"SLURM_(?!(CONF|CONF_SERVER|CLUSTERS|JWT)$).*|(SLURMD|SRUN|(CUDA|ROCR|HIP)_VISIBLE|GPU_DEVICE)_.*"
)


class SlurmUnavailable(AllocationError):
    """Slurm has not answered. What was asked may have happened all the same."""


def outside_any_job() -> dict[str, str]:
    """The environment for Slurm's commands, which a new job inherits.

    It is ours without what describes the controller's own job, since that would pass for the new job's size
    and GPUs.
    """
    is_in_job = "SLURM_JOB_ID" in os.environ
    env = {
        name: value
        for name, value in os.environ.items()
        if not (_INTERFERING.fullmatch(name) or (is_in_job and _OF_THE_JOB.fullmatch(name)))
    }
    # Only sbatch reads this one, so scancel would look for the job's number on the wrong cluster.
    cluster = env.pop("SBATCH_CLUSTERS", None)
    if cluster:
        env.setdefault("SLURM_CLUSTERS", cluster)
    return env


async def run(*argv: str, stdin: bytes = b"") -> str:
    """Run one of Slurm's commands and return its output.

    Raises SlurmUnavailable if another try may succeed, and AllocationError for any other failure.
    """
    with trio.move_on_after(_COMMAND_SECONDS):
        try:
            done = await trio.run_process(
                argv,
                stdin=stdin,
                capture_stdout=True,
                capture_stderr=True,
                check=False,
                env=outside_any_job(),
                start_new_session=True,  # Ctrl-C is for the controller, which then needs scancel to work.
            )
        except FileNotFoundError:
            raise AllocationError(
                f"there is no {argv[0]} on PATH. Start the controller on a login node, or in a job"
            ) from None
        if done.returncode == 0:
            return done.stdout.decode(errors="replace")
        message = " ".join(done.stderr.decode(errors="replace").split())
        if _TRANSIENT.search(message):
            raise SlurmUnavailable(message)
        raise AllocationError(message)
    raise SlurmUnavailable(f"{argv[0]} timed out")


@dataclass(frozen=True)
class JobStatus:
    """One row of squeue."""

    state: str
    nodes: str = ""
    reason: str = ""
    comment: str = ""


async def jobs_named(tag: str) -> dict[str, JobStatus]:
    """The user's jobs with this name, by their id, including those that have just ended.

    It parses squeue's text, because `squeue --json` ignores filters, and a site may have no sacct.
    """
    text = await run(
        "squeue", "--noheader", "--all", "--states=all", "--me", f"--name={tag}", "--format=%i|%T|%N|%r|%k"
    )
    rows = (line.split("|", 4) for line in text.splitlines())
    return {row[0]: JobStatus(*row[1:]) for row in rows if len(row) == 5}


async def expand_nodes(nodes: str) -> list[str]:
    """n[1-2] as n1 and n2, or nothing if Slurm does not say."""
    if "[" in nodes:
        with suppress(AllocationError):
            return (await run("scontrol", "show", "hostnames", nodes)).split()
        return []
    return list(filter(None, nodes.split(",")))


class JobWatch:
    """The latest status of one job."""

    def __init__(self) -> None:
        self.row: JobStatus | None = None
        self.changed = trio.Event()

    async def next(self) -> JobStatus:
        """Wait until the status differs from the one that was last returned."""
        await self.changed.wait()
        self.changed = trio.Event()
        assert self.row is not None
        return self.row


class Queue:
    """A service of the tree. It polls squeue for all the jobs that are being watched."""

    def __init__(self, shared: Shared) -> None:
        self._watches: dict[str, JobWatch] = {}
        self._tag = ""
        self._pause = _FASTEST_POLL
        self._pause_scope = trio.CancelScope()
        self._gpu_partitions: set[str] | None = None
        self._sinfo_lock = trio.Lock()
        shared.supervise("Slurm poller", self._poll)

    async def has_gpus(self, partitions: Collection[str]) -> bool:
        """Whether any of these partitions has GPUs. If none is named, whether the default partition has."""
        async with self._sinfo_lock:
            if self._gpu_partitions is None:
                listing = await run("sinfo", "-ha", "-o", "%P|%G")
                rows = (line.split("|") for line in listing.splitlines())
                self._gpu_partitions = {row[0] for row in rows if "gpu" in row[-1]}
        # sinfo marks the default partition with a star.
        if partitions:
            return any(name.removesuffix("*") in partitions for name in self._gpu_partitions)
        return any(name.endswith("*") for name in self._gpu_partitions)

    @contextmanager
    def watching(self, tag: str, id: str) -> Iterator[JobWatch]:
        """Follow one job's status for the length of the block. A new job makes the poll fast again."""
        self._tag = tag
        self._pause = _FASTEST_POLL
        watch = JobWatch()
        self._watches[id] = watch
        self._pause_scope.deadline = min(self._pause_scope.deadline, trio.current_time() + _FASTEST_POLL)
        try:
            yield watch
        finally:
            del self._watches[id]

    async def _poll(self) -> None:
        while True:
            with trio.move_on_after(self._pause) as self._pause_scope:
                await trio.sleep_forever()
            self._pause = min(self._pause * 1.3, _SLOWEST_POLL)
            # A copy, since a job that is submitted meanwhile may be missing from the answer.
            watches = dict(self._watches)
            if watches:
                try:
                    self._update_watches(watches, await jobs_named(self._tag))
                except (AllocationError, OSError):
                    continue  # A failed poll ends no job. If a host is lost, its agent's lease tells.

    def _update_watches(self, watches: Mapping[str, JobWatch], rows: Mapping[str, JobStatus]) -> None:
        """Wake the watches whose job has changed. A job that squeue no longer lists is GONE."""
        for id, watch in watches.items():
            row = rows.get(id, JobStatus("GONE"))
            if row != watch.row:
                self._pause = _FASTEST_POLL
                watch.row = row
                watch.changed.set()
