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
# A busy controller must not be asked often, so the poll slows down while nothing changes.
_FASTEST_POLL, _SLOWEST_POLL = 0.25, 10.0
# What Slurm says when it is unwell, and a later try may pass.
# Not "try again", with which a site's own refusals often end.
_PASSING = re.compile(
    r"unable to contact|timed out|temporarily|sleeping and retrying|zero bytes|in standby"
    r"|(communication \w+|message (send|receive)) failure|connection (refused|reset)|unexpected message",
    re.IGNORECASE,
)
# A user's defaults that would hide our jobs, spare them from scancel, or keep sbatch from answering.
_MEDDLING = re.compile(r"(SQUEUE|SCANCEL|SINFO)_.*|SBATCH_(WAIT|ARRAY_INX)")
# What describes the controller's own job, if it is in one. Not what says how to reach Slurm.
_OF_THE_JOB = re.compile(
    r"SLURM_(?!(CONF|CONF_SERVER|CLUSTERS|JWT)$).*|(SLURMD|SRUN|(CUDA|ROCR|HIP)_VISIBLE|GPU_DEVICE)_.*"
)


class Unwell(AllocationError):
    """Slurm has not answered. What was asked may have happened all the same."""


def outside_any_job() -> dict[str, str]:
    """The environment for Slurm's commands. A new job inherits it."""
    is_in_job = "SLURM_JOB_ID" in os.environ
    env = {
        name: value
        for name, value in os.environ.items()
        if not (_MEDDLING.fullmatch(name) or (is_in_job and _OF_THE_JOB.fullmatch(name)))
    }
    # Only sbatch reads this one, so scancel would look for the job's number on the wrong cluster.
    if cluster := env.pop("SBATCH_CLUSTERS", None):
        env.setdefault("SLURM_CLUSTERS", cluster)
    return env


async def run(*argv: str, stdin: bytes = b"") -> str:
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
        words = " ".join(done.stderr.decode(errors="replace").split())
        raise (Unwell if _PASSING.search(words) else AllocationError)(words)
    raise Unwell(f"{argv[0]} timed out")


@dataclass(frozen=True)
class Row:
    state: str
    nodes: str = ""
    reason: str = ""
    comment: str = ""


async def jobs_named(tag: str) -> dict[str, Row]:
    """Also those that have just ended. Not by --json, which ignores filters; sacct may be absent."""
    text = await run(
        "squeue", "--noheader", "--all", "--states=all", "--me", f"--name={tag}", "--format=%i|%T|%N|%r|%k"
    )
    rows = (line.split("|", 4) for line in text.splitlines())
    return {row[0]: Row(*row[1:]) for row in rows if len(row) == 5}


async def unfolded(nodes: str) -> list[str]:
    """n[1-2] as n1 and n2, or nothing if Slurm does not say."""
    if "[" in nodes:
        with suppress(AllocationError):
            return (await run("scontrol", "show", "hostnames", nodes)).split()
        return []
    return list(filter(None, nodes.split(",")))


class Watch:
    def __init__(self) -> None:
        self.row: Row | None = None
        self.changed = trio.Event()

    async def next(self) -> Row:
        await self.changed.wait()
        self.changed = trio.Event()
        assert self.row is not None
        return self.row


class Queue:
    """A service of the tree."""

    def __init__(self, shared: Shared) -> None:
        self._watches: dict[str, Watch] = {}
        self._tag = ""
        self._pause = _FASTEST_POLL
        self._nap = trio.CancelScope()
        self._gpus: set[str] | None = None
        self._asking = trio.Lock()
        shared.supervise("Slurm poller", self._poll)

    async def has_gpus(self, partitions: Collection[str]) -> bool:
        """Whether any of these has any, or else the default one."""
        async with self._asking:
            if self._gpus is None:
                rows = (line.split("|") for line in (await run("sinfo", "-ha", "-o", "%P|%G")).splitlines())
                self._gpus = {row[0] for row in rows if "gpu" in row[-1]}
        if partitions:
            return any(name.removesuffix("*") in partitions for name in self._gpus)
        return any(name.endswith("*") for name in self._gpus)

    @contextmanager
    def watching(self, tag: str, id: str) -> Iterator[Watch]:
        self._tag, self._pause = tag, _FASTEST_POLL
        self._watches[id] = watch = Watch()
        self._nap.deadline = min(self._nap.deadline, trio.current_time() + _FASTEST_POLL)
        try:
            yield watch
        finally:
            del self._watches[id]

    async def _poll(self) -> None:
        while True:
            with trio.move_on_after(self._pause) as self._nap:
                await trio.sleep_forever()
            self._pause = min(self._pause * 1.3, _SLOWEST_POLL)
            # A copy, since a job that is submitted meanwhile may be missing from the answer.
            if watches := dict(self._watches):
                try:
                    self._tell(watches, await jobs_named(self._tag))
                except (AllocationError, OSError):
                    continue  # No news is not bad news: running jobs have their leases.

    def _tell(self, watches: Mapping[str, Watch], rows: Mapping[str, Row]) -> None:
        for id, watch in watches.items():
            if (row := rows.get(id, Row("GONE"))) != watch.row:
                watch.row, self._pause = row, _FASTEST_POLL
                watch.changed.set()
