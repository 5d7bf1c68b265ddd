"""The controller's part in a job's saves: it owns the checkpoint folder, and tends the rescue folder."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import trio

from otptorch.journal import lock
from otptorch.journal.causes import BadCheckpoint
from otptorch.journal.events import StateRescued
from otptorch.journal.folder import unused_path
from otptorch.runtime.member import Member
from otptorch.training.control.takeover import JobTakeover
from otptorch.training.settings import Checkpoints
from otptorch.training.state.checkpoint.disks import DiskAnswer, DiskCall
from otptorch.training.state.checkpoint.folder import LOCKS, complete
from otptorch.tree.node import Context, Shared


class _RescueFolders:
    """Gives each job of a tree a folder of its own in the run folder, which it keeps if it is restarted."""

    def __init__(self, shared: Shared) -> None:
        self._run_folder = shared.journal.folder
        self._by_job: dict[str, Path] = {}

    def of(self, job_path: str, recorded: str | None) -> Path | None:
        """That job's folder, or None in a run with no folder.

        `recorded` is the one that an earlier controller of this run has given the job.
        """
        if self._run_folder is None:
            return None
        if recorded:
            self._by_job[job_path] = Path(recorded)
        if job_path not in self._by_job:
            # A folder that exists is an earlier run's. It must be neither resumed from unasked, nor
            # overwritten.
            self._by_job[job_path] = unused_path(self._run_folder, "rescue", self._by_job.values())
        return self._by_job[job_path]


class JobFolders:
    """One attempt of a job's hold on the folders that it saves to.

    `needs_rescue_folder` is true for a job of Replicas that has no checkpoints. `rescue` is then its folder.
    """

    def __init__(self, context: Context, takeover: JobTakeover, *, needs_rescue_folder: bool) -> None:
        self.rescue: Path | None = None
        if needs_rescue_folder:
            self.rescue = context.shared.service(_RescueFolders).of(
                context.path, takeover.record.rescue_folder
            )
            takeover.note(rescue_folder=self.rescue and str(self.rescue))
        # A frozen controller of this very job may still hold the checkpoint folder's lock. If we have ousted
        # it, we may break that lock.
        self._ousts = context.is_resumed and takeover.term is not None and takeover.term.ousts
        self._context = context
        self._locks = ExitStack()
        self._is_claimed = False
        # Whether the checkpoint folder had a checkpoint when it was claimed, as seen from this machine.
        self.had_checkpoint = False
        # The calls that are being carried out, each by its rank and number.
        self._serving: set[tuple[Member, int]] = set()

    def claim(self, checkpoints: Checkpoints | None) -> BadCheckpoint | None:
        """Keep other jobs out of this folder until `close`. Returns the refusal if one is there already."""
        if checkpoints is None or self._is_claimed:
            return None
        locks = Path(checkpoints.folder) / LOCKS
        try:
            locks.mkdir(parents=True, exist_ok=True)
            if self._ousts:
                lock.break_open(locks)
            self._locks.enter_context(lock.hold(locks))
            self.had_checkpoint = bool(complete(Path(checkpoints.folder)))
        except BlockingIOError:
            return BadCheckpoint(
                f"another running job saves to {checkpoints.folder}. "
                "Stop that job, or give this one a folder of its own"
            )
        except OSError:  # Only the hosts need mount the folder. If they cannot write there, they will say so.
            pass
        self._is_claimed = True
        return None

    def serve(self, member: Member, call: DiskCall) -> None:
        """Work on the rescue folder for a rank whose host lacks it. See state/checkpoint/disks.py."""
        if (member, call.number) not in self._serving:  # A rank repeats a call that takes long.
            self._serving.add((member, call.number))
            self._context.shared.spawn(self._answer, member, call)

    async def _answer(self, member: Member, call: DiskCall) -> None:
        try:
            answer = DiskAnswer(call.number, await trio.to_thread.run_sync(call.work, abandon_on_cancel=True))
        except Exception as error:  # It is the rank's to handle, as it would be on the rank's own disk.
            answer = DiskAnswer(call.number, error=error)
        self._serving.remove((member, call.number))
        member.tell(answer)

    def close(self, *, has_finished: bool) -> None:
        """Unlock the checkpoint folder. Remove a finished job's rescue, or else tell the user of it."""
        self._locks.close()
        if self.rescue is None:
            return
        if has_finished:
            shutil.rmtree(self.rescue, ignore_errors=True)
            return
        steps = complete(self.rescue)
        if steps:
            self._context.emit(StateRescued(max(steps), str(self.rescue)))
