"""Taking snapshots, on the main thread and between two steps, where nothing else changes the state."""

import os
import signal
import time
from contextlib import nullcontext

from otptorch.journal.events import Event, SnapshotsPaused, SnapshotsStarted
from otptorch.runtime.link import current_link
from otptorch.training.protocol.snapshots import SlotLabel, SlotTurns, SnapshotName, SnapshotPace, Vote
from otptorch.training.rank import sabotage
from otptorch.training.rank.devices import current_gpu, wait_for_gpu
from otptorch.training.rank.ranks import Ranks
from otptorch.training.rank.vitals import vitals
from otptorch.training.settings import RankSettings
from otptorch.training.state.snapshots.packing import SharePacker
from otptorch.training.state.snapshots.slots import Slots
from otptorch.training.state.state import State
from otptorch.training.state.tensors import local

# After a failure, snapshots pause for the first of these. Each further one doubles that, up to the second.
_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 30.0, 3600.0
# A larger share may take so long to copy that the controller is told, or it could be taken for a hang.
_QUICK_BYTES = 64 << 20
# About what the first snapshot costs, with the making of its slots, for each byte of the weights.
_FIRST_SECONDS_A_BYTE = 2e-9


class SnapshotTaker:
    """One rank's part in taking snapshots. All ranks call the same methods in the same order.

    `SlotTurns` and `SnapshotPace` decide when. This class holds the ranks' votes, and does the copying.
    """

    def __init__(self, settings: RankSettings, state: State, ranks: Ranks) -> None:
        self.turns = SlotTurns(settings.replica)
        self._settings = settings
        self._state = state
        self._ranks = ranks
        self._packer = SharePacker(state)
        self._slots = Slots(settings, ranks.rank)
        self._pace = SnapshotPace()
        self._turn_began: float | None = None
        # Whether we have written our share of the last snapshot that was begun.
        self._has_written = False
        # Why we have just failed, until the other ranks have been told.
        self._failure = ""
        self._pause = _PAUSE_SECONDS
        # After a failure, when we try again. `_pause` is how long the next such pause will be.
        self._paused_until = 0.0
        # What the journal was last told: the quorum, and whether there is a second host.
        self._reported: tuple[int, bool] | None = None
        self._is_doomed = False
        sabotage.ACTIONS["mid-snapshot"] = self._doom

    def before_step(self, quorum: int | None, *, is_alone: bool) -> None:
        """Take a snapshot if one is due."""
        if not self._settings.snapshots:
            return
        was_alone = self.turns.quorum is not None
        is_due = self.turns.is_time_to_meet(quorum, self._state.progress.saved_step, is_alone=is_alone)
        if self.turns.quorum is None:
            if was_alone:
                self._let_go(frees=False)
            return
        if not was_alone:
            self._begin()
        elif self._turn_began:
            self._pace.turn_ended(time.monotonic() - self._turn_began)
        if is_due:
            name = self._meet()
            if name:
                self._take(name)
        self._turn_began = time.monotonic()

    @property
    def _expects_peers(self) -> bool:
        """Whether the job has other replicas, which are away for now."""
        return bool(self._state.progress.place.absent)

    def _begin(self) -> None:
        """The replica has just come to be alone.

        A survivor has just saved, and is seldom alone for long. So even its first snapshot waits for the
        pace.
        """
        self._pace = SnapshotPace()
        if self._expects_peers:
            size = sum(local(each).nbytes for each in self._state.parameters)
            self._pace.taken(size, size * _FIRST_SECONDS_A_BYTE)

    def _meet(self) -> SnapshotName | None:
        """Vote with the other ranks, and return the snapshot that all are to take now, if any."""
        pace = self._pace
        slots = self._slots
        sending = slots.end_sending(waits=pace.is_small)
        # On a CPU, sending takes cores from the steps. Receiving costs as much again.
        if current_gpu() is None:
            pace.spent(2 * sending)
        # A wait for another rank is not counted, since the step's own collectives would have it otherwise.
        began = time.thread_time()
        pause = pace.turns_in(self._paused_until - time.monotonic())
        vote = Vote(
            has_missed=not self._has_written,
            is_sending=slots.is_sending,
            lacks_second=not slots.has_second,
            is_paused=bool(pause or self._failure),
            has_failed=bool(self._failure),
            wait=max(pace.wait, pause),
            interval=pace.interval,
        )
        votes = Vote(*self._ranks.greatest(*vote))
        whole = self.turns.whole
        name = self.turns.decide(votes, self._state.progress.step)
        pace.spent(time.thread_time() - began)
        if votes.has_failed:
            self._pause_all()
        elif self.turns.whole and self.turns.whole != whole:
            self._report(self.turns.whole, has_second=not votes.lacks_second)
        return name

    def _take(self, name: SnapshotName) -> None:
        """Write our share to its slot, and begin to send it. A failure is kept for the next vote."""
        self._has_written = False
        wait_for_gpu()  # The loop may have queued changes to the state on any stream.
        try:
            began = time.monotonic()
            share = self._packer.pack(self._state.progress_to_save(self._settings.replica))
            packing = time.monotonic() - began
            memory = self._slots.memory(name.slot, name.quorum, share.size, waits=not self._expects_peers)
            if memory is None:
                return
            label = SlotLabel(name, self._ranks.rank, share.size)
            began = time.monotonic()
            with vitals.slow(None) if share.size > _QUICK_BYTES else nullcontext():
                share.write(label, memory, self._die_if_doomed)
            self._slots.send(label, memory)
        except Exception as error:  # Training goes on without them, as when an object cannot be pickled.
            self._failure = str(error) if isinstance(error, OSError) else repr(error)
            return
        self._has_written = True
        self._pace.taken(share.size, packing + time.monotonic() - began)

    def _report(self, whole: SnapshotName, *, has_second: bool) -> None:
        """A snapshot is whole. Journal the first of each quorum, and any change in having a second host."""
        self._pause = _PAUSE_SECONDS
        if self._reported != (whole.quorum, has_second):
            self._reported = whole.quorum, has_second
            self._tell(SnapshotsStarted(whole.step, whole.quorum, has_second))

    def _pause_all(self) -> None:
        """Some rank has failed, so all take no snapshots for a while.

        The slots are freed, since the snapshots in them would grow stale and still be resumed from.
        """
        reason = next(filter(None, self._ranks.gather(self._failure)))
        if self._pause == _PAUSE_SECONDS:
            self._tell(SnapshotsPaused(self._state.progress.step, reason))
        self._paused_until = time.monotonic() + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        self._let_go(frees=True)

    def _let_go(self, *, frees: bool) -> None:
        self._slots.let_go(frees=frees)
        self._packer.forget_slots()
        self._has_written = False
        self._failure = ""
        self._reported = None
        self._is_doomed = False

    def _tell(self, event: Event) -> None:
        if self._ranks.is_leader:
            current_link().send(event)

    def _doom(self) -> None:
        """The fault `mid-snapshot`: this rank is to die halfway through its next copy."""
        self._is_doomed = True

    def _die_if_doomed(self) -> None:
        if self._is_doomed:
            os.kill(os.getpid(), signal.SIGKILL)
