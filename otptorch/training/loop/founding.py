"""Founding the job's state when no replica has one: from a snapshot, a checkpoint or what we built."""

import time
from collections.abc import Callable
from typing import NoReturn

import torch

from otptorch.journal.causes import BadCheckpoint, Cause, LostState
from otptorch.journal.events import CheckpointRestored, Restored, SnapshotRestored
from otptorch.runtime.link import Failed, current_link
from otptorch.training.protocol import messages
from otptorch.training.protocol.place import Place
from otptorch.training.protocol.progress import Progress
from otptorch.training.rank.ranks import Ranks
from otptorch.training.rank.roster_client import RosterClient
from otptorch.training.rank.vitals import vitals
from otptorch.training.settings import RankSettings
from otptorch.training.state.checkpoint import contents
from otptorch.training.state.checkpoint.folder import Unusable
from otptorch.training.state.checkpoint.restoring import newest_whole
from otptorch.training.state.checkpoint.saving import Saver
from otptorch.training.state.snapshots.resuming import Resumed, resume
from otptorch.training.state.state import State


def _fail(cause: Cause) -> NoReturn:
    """End this process, and tell the tree why."""
    current_link().send(Failed(cause))
    raise SystemExit(1)


class Founder:
    """Carries out a `Found`. All ranks of the chosen replica do so together."""

    def __init__(
        self, settings: RankSettings, state: State, ranks: Ranks, roster: RosterClient, saver: Saver
    ) -> None:
        # The snapshot that the state was founded on, if any, until the driver has taken note of it.
        self.resumed: Resumed | None = None
        self._settings = settings
        self._state = state
        self._ranks = ranks
        self._roster = roster
        self._saver = saver
        # The seed that the user has given this rank, or that torch has.
        self._own_seed = torch.initial_seed()

    def found(self, order: messages.Found, initialise: Callable[[], int], asked_at: float) -> Progress:
        """Load the newest snapshot or checkpoint or, with neither, call `initialise`. Returns the progress.

        It ends the process if the job cannot go on from what there is. `asked_at` is only for the journal.
        """
        try:
            return self._found(order, initialise, asked_at)
        except Unusable as error:
            _fail(BadCheckpoint(str(error)))

    def _found(self, order: messages.Found, initialise: Callable[[], int], asked_at: float) -> Progress:
        began = time.monotonic()
        with vitals.slow(None):
            # No snapshot is of the state after the last sync, which the code after the loop needs.
            if self._settings.snapshots and order.committed_step and not order.ending:
                self.resumed = resume(self._settings, self._state, self._ranks)
            if self.resumed:
                self._report(SnapshotRestored, self.resumed.progress.step, order, asked_at, began)
                return self.resumed.progress
            checkpoint = newest_whole(self._settings, self._ranks)
            if checkpoint is None:
                if order.committed_step:
                    _fail(LostState(order.committed_step))
                step = initialise()
                self._state.algorithm.reset()
                place = Place(step, per_step=self._settings.first_replicas)
                return Progress(step=step, synced_step=step, place=place, seed=self._own_seed)
            progress = contents.read(self._state, checkpoint, self._ranks, self._own_seed)
        if not order.can_begin_at(progress.synced_step):
            _fail(LostState(order.committed_step))
        if not checkpoint.manifest.is_rescue:
            self._saver.mark_saved(progress)
        self._report(CheckpointRestored, checkpoint.manifest.step, order, asked_at, began)
        return progress

    def _report(
        self, kind: type[Restored], step: int, order: messages.Found, asked_at: float, began: float
    ) -> None:
        """Journal the restore, with the steps that it has lost and the time that it took."""
        phases = {"quorum": began - asked_at, "transfer": time.monotonic() - began}
        self._roster.send(kind(step, max(0, order.committed_step - step), phases))
