"""The protocol of a replica: join, step, sync, save, end.

Heals are applied only at a boundary, the moment between two steps, when the loop's own code has finished
with the state. Every sync has the same shape, whatever each replica came to it for, so a joiner can walk
into any of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from otptorch.journal.events import StepCommitted, StepSkipped
from otptorch.runtime.link import current_link
from otptorch.training.loop.algorithms import Gradients, OuterOptimizer, Weights, algorithm_for
from otptorch.training.loop.data import Cursor
from otptorch.training.loop.exchange import Exchange, Row
from otptorch.training.loop.finite import Streak, is_finite
from otptorch.training.rank.borrower import Borrower
from otptorch.training.rank.founding import heal_or_found
from otptorch.training.rank.lender import Lender
from otptorch.training.rank.native_group import group_for
from otptorch.training.rank.orders import Orders
from otptorch.training.rank.ranks import Ranks
from otptorch.training.rank.standby import park
from otptorch.training.rank.vitals import vitals
from otptorch.training.script.manager import Manager
from otptorch.training.settings import RankSettings
from otptorch.training.state.checkpoints import Checkpointer
from otptorch.training.state.state import OUTER, Position, State
from otptorch.training.state.tensors import local


class _Manager(Manager):
    may_heal_first = True  # Even at the start, from the founder.

    def step_of(self, state: Any) -> int | None:
        progress = state["user"]["default"]["progress"]
        return None if progress["is_fresh"] else int(progress["step"])


@dataclass
class _Round:
    """This replica's part in the steps since the last sync."""

    steps: int = 0  # A joiner counts its donor's too.
    has_work: bool = False
    is_cut_short: bool = False


class Rounds:
    def __init__(self, settings: RankSettings, orders: Orders, state: State, optimizer: Any) -> None:
        self.state = state
        self.cursor: Cursor | None = None
        # What the founder does when there is no checkpoint, and what the writer does after the last step.
        self.initialise: Callable[[], None] = lambda: None
        self.export: Callable[[], None] = lambda: None
        # Called before we ask to join, with a number of batches that this replica has likely committed.
        self.read_ahead: Callable[[int], None] = lambda batches: None
        self.is_over = False
        self._settings = settings
        self._orders = orders
        self._optimizer = optimizer
        self._link = current_link()
        self._algorithm = algorithm_for(settings.sync, state.trained)
        if isinstance(self._algorithm, OuterOptimizer):
            state.stateful[OUTER] = self._algorithm
        self._each_step = isinstance(self._algorithm, Gradients)
        self.ranks = Ranks(self._link.identity.size)
        self._checkpointer = Checkpointer(settings, state) if settings.checkpoints else None
        device = local(state.trained[0]).device
        group = group_for(device, settings, lambda: self._manager.epoch)
        _Manager.settings = settings
        self._manager = _Manager(
            group,
            self._receive,
            state.export,
            1,
            False,
            replica_id=f"replica_{settings.replica}",
            init_sync=False,
        )
        self._exchange = Exchange(self._manager, device, settings.replica, settings.replicas or 1)
        self._arrived: dict[str, Any] | None = None
        self._has_joined = self._has_quorum = self.is_mid_step = False
        self._round = _Round()
        self._lender: Lender | None = None
        self._sound_buffers = state.copy_buffers()
        self._synced: dict[int, Row] | None = None  # The last sync, until a boundary has acted on it.
        self._writer = -1
        self._is_sound: bool | None = None  # Of this step's gradients, once they have been looked at.
        self._streak = Streak()
        self._losses: list[float] = []

    def boundary(self, total: int | None) -> bool:
        """Call it between steps. True if there is another step to take; if not, training is over."""
        if self.is_mid_step:  # No step since the last call: gradients are being accumulated.
            return True
        if not self._has_joined:
            self._join()
        while not self.is_over:
            self._adopt()
            if self._synced:
                self._after_sync(self._synced)
            progress = self.state.progress
            if progress.ending or (total is not None and progress.step >= total):
                self.finish()
            elif self._each_step and not self._has_quorum:
                self._quorum()
            elif not self._each_step and (
                self._round.is_cut_short or self._round.steps >= self._settings.sync.every
            ):
                self._sync(contribute=self._round.has_work)
            else:
                if self._lender:
                    self._lender.between_steps(self._round.steps)
                self.is_mid_step = True
                return True
        return False

    def check(self, loss: torch.Tensor | float | None) -> None:
        """Look at this step's gradients, once, and with EveryStep replace them by the replicas' mean."""
        if loss is not None:
            loss = float(local(loss) if isinstance(loss, torch.Tensor) else loss)
        if self._is_sound is not None:
            self._losses += [loss] if loss is not None and not self._losses else []
            return
        self.state.check_gradients()
        gradients = [local(each.grad) for each in self.state.trained if each.grad is not None]
        is_bad = not is_finite([*gradients, torch.tensor(loss or 0.0)])
        bad, total, count, urgent = self.ranks.vote(
            is_bad, loss or 0.0, loss is not None, self._orders.is_urgent
        )
        self._round.is_cut_short |= bool(urgent)
        self._is_sound = not bad
        if bad:
            self._tell(StepSkipped(self.state.progress.step + 1, "the loss or the gradients are not finite"))
            self._set_buffers(self._sound_buffers)  # The forward pass has spoilt any running statistics.
        elif count:
            self._losses.append(total / count)
        self._streak.count(is_bad=bool(bad))
        if self._each_step:
            self._is_sound = self._sync(contribute=not bad)

    def step(self, loss: torch.Tensor | float | None) -> bool:
        self.check(loss)
        is_taken, self._is_sound, self.is_mid_step = bool(self._is_sound), None, False
        if self._lender:
            self._lender.before_update()
        if is_taken:
            self._optimizer.step()
        self.state.progress.is_fresh = False
        vitals.step(unsynced=not self._each_step)
        if not self._each_step:
            self.state.progress.step += 1
            self._round.steps, self._round.has_work = self._round.steps + 1, True
        elif self._synced and not self._arrived and not any(row.finishes for row in self._synced.values()):
            self.state.progress.step += 1
            if is_taken:
                self._announce()
        return is_taken

    def finish(self) -> None:
        """Agree with the others to end, see the last save through, and leave together."""
        if not self._has_joined:
            self._join()
        self._adopt()
        while not self.state.progress.ending:
            self._sync(contribute=self._round.has_work, finishes=True)
            self._adopt()
        # These syncs move nothing. They let stragglers heal, and replace a writer that has died.
        while True:
            if has_saved := self._writer == self._settings.replica:
                self._save_last()
            self._sync(contribute=False, has_saved=has_saved)
            self._adopt()
            if self._synced and any(row.has_saved for row in self._synced.values()):
                break
        self._leave(done=self.state.progress.ending == "finished")

    def _receive(self, state: dict[str, Any]) -> None:
        self._arrived = state
        # It may have come in place, and the Manager checks that it survives the load.
        if not self._has_joined:
            self._adopt()

    def _adopt(self) -> None:
        if self._arrived:
            self._recall()
            self.state.load(self._arrived)
            self._sound_buffers = self.state.copy_buffers()
            self._arrived, self._synced, self._writer = None, None, -1
            self._round, self._losses = _Round(is_cut_short=True), []

    def _recall(self) -> None:
        if self._lender:
            self._lender.recall()

    def _quorum(self) -> None:
        self._manager.start_quorum()
        self._has_quorum = True
        # Only some of our ranks may be donating. The rest wait here, not in a collective that times out.
        if (quorum := self._manager.quorum).max_world_size < quorum.replica_world_size:
            with vitals.waiting():
                self.ranks.vote(0)

    def _commit(self) -> bool:
        self._has_quorum = False
        return self._manager.should_commit()

    def _join(self) -> None:
        self.state.forget_warm_up()
        self.read_ahead(park().batches if self._settings.standby_for else self._settings.batches)
        algorithm, steps = self._algorithm, None
        if not isinstance(algorithm, Gradients):
            steps = Borrower(self._settings, self.state, algorithm, self.ranks, self._manager).borrow()
        if steps is None:
            self._has_quorum = heal_or_found(self._manager, self.state, self._checkpointer, self._initialise)
        self._round = _Round(steps or 0, is_cut_short=steps is None)
        self._has_joined, self._sound_buffers = True, self.state.copy_buffers()
        if not isinstance(algorithm, Gradients) and self._settings.replicas != 1:
            self._lender = Lender(self._settings, self.state, algorithm, self.ranks, self._manager.state_dict)

    def _initialise(self) -> None:
        self.initialise()
        if isinstance(self._algorithm, OuterOptimizer):
            self._algorithm.reset()

    def _sync(self, *, contribute: bool, finishes: bool = False, has_saved: bool = False) -> bool:
        """Sync until it is committed, or until we learn that we are behind. True if a mean was applied."""
        if self._lender:
            self._lender.before_sync()
        offered = self._algorithm.offer() if contribute else None
        is_bad = bool(offered and not self._each_step and not is_finite(offered))
        bad, leaves, stops = map(bool, self.ranks.vote(is_bad, self._orders.leave, self._orders.stop))
        batches, snapshot = self.cursor.position() if self.cursor else (-1, b"")
        ours = Row(self.state.progress.step, contribute and not bad, leaves, stops, finishes, has_saved)
        ours = replace(ours, batches=batches, snapshot_bytes=len(snapshot))
        self._synced = None
        while True:
            if not self._has_quorum:
                self._quorum()
            if self._arrived:
                return False
            rows = self._exchange.rows(ours)
            snapshots = self._exchange.snapshots(rows, snapshot)
            contributors = [replica for replica, row in rows.items() if row.contributes]
            # A replica that has run out of data cannot take this step, so nobody may.
            is_void = self._each_step and any(row.finishes for row in rows.values())
            mean = buffers = None
            if contributors and not is_void:
                offered = offered or self._algorithm.offer()
                mean = self._exchange.mean(
                    offered, contribute=bool(ours.contributes), contributors=len(contributors)
                )
                buffers = self._exchange.broadcast(self.state.buffers, contributors[0])
            if self._commit():
                break
        self._recall()
        self._agree(rows, {} if is_void else rows, snapshots)
        if mean is not None and buffers is not None:
            if not self._each_step:
                self.state.reshard()
            self._algorithm.apply(mean)
            self._set_buffers(buffers)
            self.state.progress.round += 1
            if not self._each_step:
                self._announce()
        elif self._lender and isinstance(self._algorithm, Weights):
            self._algorithm.keep()
        return mean is not None

    def _set_buffers(self, values: list[torch.Tensor]) -> None:
        self._sound_buffers = values
        for buffer, value in zip(self.state.buffers, values, strict=True):
            buffer.copy_(value)

    def _agree(self, rows: dict[int, Row], readers: dict[int, Row], snapshots: dict[int, bytes]) -> None:
        """Every replica draws the same conclusions from a committed sync."""
        progress = self.state.progress
        progress.step = max(row.step for row in rows.values())
        for replica, row in readers.items():
            if row.batches >= 0 and not progress.ending:
                earlier = progress.positions.get(replica, Position()).snapshot
                progress.positions[replica] = Position(row.batches, snapshots.get(replica, earlier))
        if self.cursor and self._settings.replica in snapshots:
            self.cursor.published()
        if any(row.finishes or row.stops for row in rows.values()) and not progress.ending:
            progress.ending = "finished" if any(row.finishes for row in rows.values()) else "stopped"
        self._writer = min(
            rows,
            key=lambda replica: (
                -rows[replica].step,
                rows[replica].leaves,
                not rows[replica].contributes,
                replica,
            ),
        )
        self._synced, self._round = rows, _Round()

    def _announce(self) -> None:
        progress, losses, self._losses = self.state.progress, self._losses, []
        position = progress.positions.get(self._settings.replica)
        loss = sum(losses) / len(losses) if losses else None
        self._tell(StepCommitted(progress.step, progress.round, loss, position.batches if position else None))
        vitals.unsynced_steps = 0

    def _after_sync(self, rows: dict[int, Row]) -> None:
        progress, self._synced = self.state.progress, None
        if progress.ending:
            return
        if self._checkpointer and progress.step > progress.saved_step:
            every = self._checkpointer.every
            if progress.step // every > progress.saved_step // every or any(
                row.leaves for row in rows.values()
            ):
                progress.saved_step = progress.step
                if self._writer == self._settings.replica:
                    self._checkpointer.save()
        if rows[self._settings.replica].leaves:
            self._leave(done=False)

    def _save_last(self) -> None:
        with vitals.slow(None):
            if self._checkpointer and self.state.progress.step:
                self._checkpointer.wait()
                self._checkpointer.save()
                self._checkpointer.wait()
            if self.state.progress.ending == "finished":
                self.export()

    def _leave(self, *, done: bool) -> None:
        self.is_over = True
        if self.cursor and done:
            self._tell(
                self.cursor.report(self.state.progress.positions.get(self._settings.replica, Position()))
            )
        self._manager.leave(done=done)
        if self._checkpointer:
            self._checkpointer.wait()
        if not done:
            raise SystemExit(0)  # The code after the loop is for a model that has finished training.

    def _tell(self, event: object) -> None:
        if self._link.identity.rank == 0:
            self._link.send(event)
