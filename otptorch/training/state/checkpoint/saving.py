"""Making checkpoints. The ranks copy their state to host memory, and threads write it beside training."""

import shutil
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from torch.distributed.checkpoint import CheckpointException

from otptorch.journal.causes import Cause, raised
from otptorch.journal.events import CheckpointFailed
from otptorch.runtime.link import current_link
from otptorch.training.protocol import messages
from otptorch.training.protocol.progress import Progress
from otptorch.training.rank.ranks import Ranks
from otptorch.training.rank.vitals import vitals
from otptorch.training.settings import RankSettings
from otptorch.training.state.checkpoint import contents, folder
from otptorch.training.state.checkpoint.disks import Disk, disk_for
from otptorch.training.state.state import State

T = TypeVar("T")

# A save through the controller gets the job's `shutdown`, or this if that is shorter. Without a bound, a
# state too large for that way would hold up the end of the job.
_LEAST_SECONDS_THROUGH_CONTROLLER = 60.0


class _SaveFailed(Exception):
    """A stage of a save has failed. It is raised on every rank, whichever of them met the error."""

    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class CheckpointWriter:
    """Writes checkpoints, together with the same thread of the replica's other ranks."""

    def __init__(self, settings: RankSettings, ranks: Ranks) -> None:
        self._settings = settings
        self._ranks = ranks
        self._link = current_link()

    def open_disk(self) -> Disk:
        """The way to the job's folder, for one stage of a save."""
        return disk_for(self._settings, max(self._settings.shutdown, _LEAST_SECONDS_THROUGH_CONTROLLER))

    def write(self, own: contents.RankContents, began: float, *, is_last: bool = False) -> Cause | None:
        """Write and publish a checkpoint, and tell the roster. If that fails, all ranks return the same
        cause.

        `began` is when the save began, by the monotonic clock. `is_last` is for the save at the job's end.
        """
        target = self._settings.save_folder
        assert target is not None
        partial = self._ranks.from_leader(folder.new_partial(target, own.step))
        try:
            own_files = self._on_all_ranks(lambda: self._write_files(own, partial))
            files: dict[str, str] = {}
            for of_rank in self._ranks.gather(own_files):
                files |= of_rank
            self._on_all_ranks(lambda: self._publish(own, partial, files, began, is_last))
        except _SaveFailed as failure:
            if self._ranks.is_leader:
                with suppress(OSError):
                    self.open_disk().call(shutil.rmtree, partial, ignore_errors=True)
            return failure.cause
        return None

    def collect(self, work: Callable[[], contents.RankContents]) -> contents.RankContents | Cause:
        """Call `work` for our share. If it fails on any rank, as for what cannot be pickled, all get the
        cause.
        """
        try:
            return self._on_all_ranks(work)
        except _SaveFailed as failure:
            return failure.cause

    def report(self, step: int, cause: Cause) -> None:
        """Have the journal told, once, that this step could not be saved."""
        if self._ranks.is_leader:
            self._link.send(CheckpointFailed(step, cause))

    def _on_all_ranks(self, work: Callable[[], T]) -> T:
        """Do one stage of a save. No rank goes on to the next unless all have got through this one."""
        cause = None
        try:
            result = work()
        except CheckpointException as error:  # This is a BaseException, which wraps each rank's own error.
            cause = raised(next(iter(error.failures.values()))[0])
        except Exception as error:
            cause = raised(error)
        for each in self._ranks.gather(cause):
            if each:
                raise _SaveFailed(each)
        return result

    def _write_files(self, own: contents.RankContents, partial: Path) -> dict[str, str]:
        """Returns the checksums of the files that this rank has written."""
        disk = self.open_disk()
        contents.write(own, disk, partial, self._ranks)
        return disk.call(folder.checksums_of_rank, partial, self._ranks.rank)

    def _publish(
        self, own: contents.RankContents, partial: Path, files: dict[str, str], began: float, is_last: bool
    ) -> None:
        """On rank 0: give the checkpoint its name, and then remove what it has made needless."""
        if not self._ranks.is_leader:
            return
        settings, step = self._settings, own.step
        disk = self.open_disk()
        if own.is_rescue and step in disk.call(folder.complete, partial.parent):
            disk.call(shutil.rmtree, partial)  # An ordinary save of the same step has overtaken it.
            return
        manifest = folder.Manifest(
            folder.FORMAT_VERSION,
            step,
            settings.replicas or 1,
            self._ranks.size,
            settings.job,
            "parameters" if own.is_rescue else "state_dict",
            files,
        )
        final = disk.call(folder.publish, partial, manifest)
        self._link.send(messages.Saved(step, str(final), round(time.monotonic() - began, 3), own.is_rescue))
        keep = settings.checkpoints.keep if settings.checkpoints else 1
        disk.call(folder.prune, partial.parent, step, keep, is_last=is_last)
        # A rescue removes no partial folders, since an ordinary save of an earlier step may be under way.
        if not own.is_rescue:
            # A rescue of this very step may be under way, unless this is the last save.
            disk.call(folder.remove_partials, partial.parent, before=step + is_last)


class Saver:
    """The saves that the main thread asks for, between steps. One is written at a time."""

    def __init__(self, settings: RankSettings, state: State) -> None:
        self._settings = settings
        self._state = state
        self._writer = CheckpointWriter(settings, Ranks(settings.timeouts, in_background=True))
        self._writing: threading.Thread | None = None
        # The round and the step of the last state that this process knows to be on the disk.
        self._saved: tuple[int, int] | None = None

    def mark_saved(self, progress: Progress) -> None:
        """That state is on the disk, so a last save of it can be skipped."""
        self._saved = progress.round, progress.step

    def save(self) -> None:
        """Copy the state, and write it in the background. A failure is reported, and training goes on."""
        began = time.monotonic()
        progress = self._state.progress_to_save(self._settings.replica)
        with vitals.slow(None):
            self.wait()
            own = self._writer.collect(lambda: contents.collect(self._state, progress, {}).on_host())
        if not isinstance(own, contents.RankContents):
            self._writer.report(progress.step, own)
            return
        self._writing = threading.Thread(
            target=self._write, args=[own, progress, began], name="otptorch-save", daemon=True
        )
        self._writing.start()

    def _write(self, own: contents.RankContents, progress: Progress, began: float) -> None:
        cause = self._writer.write(own, began)
        if cause:
            self._writer.report(progress.step, cause)
        else:
            self.mark_saved(progress)

    def save_last(self, owed_steps: Mapping[str, int]) -> bool:
        """Save before this replica goes, and wait. Returns whether the state is now on the disk."""
        began = time.monotonic()
        progress = self._state.progress_to_save(self._settings.replica)
        with vitals.slow(None):
            self.wait()
            if not progress.step or self._saved == (progress.round, progress.step):
                return True
            if self._settings.save_folder is None:
                return False
            # Nothing changes the state meanwhile, so it needs no copy.
            own = self._writer.collect(lambda: contents.collect(self._state, progress, owed_steps))
            if isinstance(own, contents.RankContents):
                cause = self._writer.write(own, began, is_last=progress.ending is not None)
            else:
                cause = own
        # Without checkpoints, a finished state is saved only in case the code after the loop must run again.
        if cause and (self._settings.checkpoints or progress.ending != "finished"):
            self._writer.report(progress.step, cause)
        return cause is None

    def wait(self) -> None:
        """Wait for the save that is being written, if there is one."""
        if self._writing:
            self._writing.join(self._settings.timeouts.startup)
            if self._writing.is_alive():
                raise TimeoutError(
                    f"A save to {self._settings.save_folder} is taking longer than Timeouts.startup allows."
                )
