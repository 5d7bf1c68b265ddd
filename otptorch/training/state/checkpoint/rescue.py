"""Saving the last whole step from another thread, wherever the main thread is, and with no quorum.

The roster asks for a rescue when this replica is the last that holds the state. The ranks make one by
themselves when they lose the controller. Each rank holds its main thread at a safe moment (see guard.py). If
all are then at the same step, they copy it to host memory, let the main threads go, and write.
"""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import NamedTuple

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from otptorch.journal.causes import Cause, NoProgress, raised
from otptorch.runtime.link import current_link
from otptorch.training.protocol import messages
from otptorch.training.rank.devices import on_this_gpu, side_stream
from otptorch.training.rank.ranks import Ranks
from otptorch.training.settings import RankSettings
from otptorch.training.state.checkpoint import contents, disks, folder
from otptorch.training.state.checkpoint.saving import CheckpointWriter
from otptorch.training.state.guard import Moment, StateGuard
from otptorch.training.state.state import State


class _Try(NamedTuple):
    """Wait so many seconds for the main thread to come to one of these moments."""

    moments: set[Moment]
    seconds: float


# The better moments get their chance first.
_TRIES = [
    _Try({Moment.BETWEEN_STEPS}, 1.0),
    *[_Try({Moment.BETWEEN_STEPS, Moment.COMPUTING}, 0.1)] * 10,
    *[_Try({Moment.BETWEEN_STEPS, Moment.COMPUTING, Moment.AFTER_UPDATE}, 0.1)] * 50,
]
# A main thread that is itself waiting for the save comes to no other moment, so the long first try is
# skipped.
_TRIES_WHILE_WAITED_FOR = [_TRIES[1], *_TRIES[1:]]
# Between two tries, the main threads get this long to catch up with each other.
_PAUSE_SECONDS = 0.02


def _inner(managed: object) -> object:
    """The scheduler to count by. TorchTitan keeps several in a container, which steps them all alike."""
    schedulers = getattr(managed, "schedulers", None)
    return schedulers[0] if isinstance(schedulers, list) and schedulers else managed


class _Schedulers:
    """Learns how often the loop steps each scheduler after an update, to tell when it has yet to.

    A save between `replica.step()` and `scheduler.step()` has new weights and an old schedule. It records the
    steps that are owed, and they are made when it is loaded.
    """

    def __init__(self, state: State) -> None:
        self._schedulers = {
            name: each
            for name, each in state.stateful.items()
            if isinstance(_inner(each), LRScheduler) and not isinstance(_inner(each), ReduceLROnPlateau)
        }
        # Each scheduler's count at this turn's update, and the fewest steps that it has taken after any.
        self._at_update: dict[str, int] = {}
        self._usual: dict[str, int] = {}

    def updated(self) -> None:
        """The optimizer has just stepped."""
        self._at_update = {
            name: getattr(_inner(each), "last_epoch", 0) for name, each in self._schedulers.items()
        }

    def turn_ended(self) -> None:
        for name, steps in self._steps_since_update().items():
            self._usual[name] = min(steps, self._usual.get(name, steps))
        self._at_update = {}

    def owed(self) -> dict[str, int]:
        """How often the loop has yet to step each scheduler in this turn."""
        return {
            name: max(0, self._usual.get(name, 0) - steps)
            for name, steps in self._steps_since_update().items()
        }

    def _steps_since_update(self) -> dict[str, int]:
        return {
            name: getattr(_inner(self._schedulers[name]), "last_epoch", 0) - before
            for name, before in self._at_update.items()
        }


class Rescuer:
    """Owns one rank's rescue thread, and that thread's own group of the replica's ranks.

    Rescues run one at a time and in the same order on every rank, as their collectives need.
    """

    def __init__(self, settings: RankSettings, state: State, guard: StateGuard) -> None:
        self.schedulers = _Schedulers(state)
        self._settings = settings
        self._state = state
        self._guard = guard
        self._ranks = Ranks(settings.timeouts, in_background=True)
        self._writer = CheckpointWriter(settings, self._ranks)
        self._thread = ThreadPoolExecutor(1, "otptorch-rescue")
        self._rescue = on_this_gpu(self._save)
        self._changed = threading.Condition()
        # How many rescues the roster has ordered, and how many of those have ended.
        self._ordered = 0
        self._ended = 0
        self._link = current_link()
        self._link.on(messages.Rescue, self._hear_order)
        self._link.on_lost(self._save_and_exit)

    def close(self, main_ranks: Ranks) -> None:
        """The roster has let this replica go. Finish the rescues that it ordered before that."""
        # Rank 0 has had all of those orders, but another rank's may still be on its way.
        ordered = main_ranks.from_leader(self._ordered)
        with self._changed:
            self._changed.wait_for(lambda: self._ended >= ordered, self._settings.shutdown)
        self._link.on_lost(lambda: os._exit(1))

    def save_now(self) -> None:
        """Make a rescue that nobody has ordered, and wait for it.

        All ranks call this alike, on their main threads, before they compute.
        """
        self._thread.submit(self._rescue, _TRIES_WHILE_WAITED_FOR).result(self._settings.timeouts.startup)

    def _hear_order(self, _: messages.Rescue) -> None:
        self._ordered += 1
        with suppress(RuntimeError):  # The interpreter is shutting down.
            self._thread.submit(self._obey)

    def _obey(self) -> None:
        """Make a rescue that the roster has ordered, and tell the roster when it is over, however it has
        ended.
        """
        try:
            self._rescue()
        finally:
            self._tell(messages.RescueEnded())
            with self._changed:
                self._ended += 1
                self._changed.notify_all()

    def _save_and_exit(self) -> None:
        """The controller is gone. It may have started this replica elsewhere, so we must not train on."""
        try:
            self._guard.halt()
            disks.controller_is_lost()
            self._thread.submit(self._rescue).result(self._settings.shutdown)
        finally:
            os._exit(1)

    def _tell(self, message: object) -> None:
        if self._ranks.is_leader:
            self._link.send(message)

    def _save(self, tries: list[_Try] = _TRIES) -> None:
        """Copy a whole step and write it, unless the folder has one as new. A failure is only reported."""
        target = self._settings.save_folder
        if target is None or not self._ranks.all(self._state.progress.step > 0):
            return
        began = time.monotonic()
        host_copy = self._copy_whole_step(tries)
        if not isinstance(host_copy, contents.RankContents):
            self._writer.report(self._state.progress.step, host_copy)
            return
        with ExitStack() as stack:
            is_needed = False
            if self._ranks.is_leader:
                # When the controller is lost, all replicas come here, and one save is enough.
                disk = self._writer.open_disk()
                stack.enter_context(disk.rescue_lock(target, self._settings.shutdown / 2))
                saved_step = 0
                with suppress(OSError):  # The write will meet the same error, and report it on all ranks.
                    saved_step = max(disk.call(folder.complete, target), default=0)
                is_needed = saved_step < host_copy.step
            if self._ranks.from_leader(is_needed):
                cause = self._writer.write(host_copy, began)
                if cause:
                    self._writer.report(host_copy.step, cause)

    def _copy_whole_step(self, tries: list[_Try]) -> contents.RankContents | Cause:
        """Hold all main threads at one step, and copy the state. All ranks succeed, or all get a cause."""
        cause: Cause = NoProgress("its ranks were never all outside an update, at the same step")
        for moments, seconds in tries:
            try:
                is_held = self._guard.hold(moments, seconds)
                progress = self._state.progress
                places = self._ranks.gather((is_held, progress.version, progress.step, self._state.changes))
                if is_held and len(set(places)) == 1:
                    self._tell(messages.RescueBegun())
                    host_copy = self._copy()
                    own_error = None if isinstance(host_copy, contents.RankContents) else host_copy
                    errors = self._ranks.gather(own_error)
                    if not any(errors):
                        return host_copy
                    cause = next(filter(None, errors))
            finally:
                self._guard.release()
            time.sleep(_PAUSE_SECONDS)
        return cause

    def _copy(self) -> contents.RankContents | Cause:
        """Our share in host memory. Call it only while the main thread is held."""
        progress = self._state.progress_to_save(self._settings.replica)
        try:
            owed = self.schedulers.owed()
            with side_stream(after=self._guard.device_mark):
                host_copy = contents.collect(self._state, progress, owed, is_rescue=True).on_host()
            if owed != self.schedulers.owed():
                raise RuntimeError("the loop stepped a scheduler while the state was being copied")
        except Exception as error:  # The loop's own code runs on, and may have changed an object under us.
            return raised(error)
        return host_copy
