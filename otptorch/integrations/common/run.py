"""One run of a framework's training loop on a Replica.

A framework counts epochs, and in each of them the batches of its loader. Here each such batch is a *row* of
microbatches, one for each replica that the job began with. The place in those counts is part of the job's
state, so a heal may move it. An integration drives a run like this, and sets its framework's counters from
`place` whenever `has_moved`:

    while run.begin_step():
        step = run.deal(accumulation)
        while step.take():
            step.weigh(loss_of(step.dealt.batch), accumulation).backward()
        step.update()
        if not run.rows_ahead(1):
            run.next_epoch()
    run.finish()
"""

import copy
import itertools
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch.distributed.fsdp import FullyShardedDataParallel

from otptorch.integrations.common import randomness
from otptorch.integrations.common.batches import EpochBatches, FrameworkLoader, rows_of, whole_rows
from otptorch.integrations.common.feed import Dealt, FrameworkFeed, StepLayout
from otptorch.integrations.common.step import CountUnit, FrameworkStep
from otptorch.training.loop.data.seeds import derive, keeping_random_state
from otptorch.training.loop.framework import FrameworkReplica
from otptorch.training.protocol.sync import UnfitLoop
from otptorch.training.rank.roster_client import report_warnings
from otptorch.training.rank.vitals import vitals
from otptorch.training.script import joining
from otptorch.training.script.integrated import launch

T = TypeVar("T")


class EpochPlace(NamedTuple):
    """Where a run is in its data."""

    epoch: int
    # How many rows of it have been trained on.
    row: int


class _Mark(NamedTuple):
    """The place after `step`, and how many rows the next step has. That is 0 until it has been dealt.

    The state may be copied at any moment after an update, before our own code has run again. From a mark and
    the job's count of steps, the place can be worked out both before and after the update.
    """

    step: int
    place: EpochPlace
    rows: int = 0


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> None: ...


def job_replica() -> FrameworkReplica | None:
    """This rank's replica. It is None under plain Python, where an integration does nothing of its own."""
    replica: FrameworkReplica | None = launch.replica
    if replica is None and launch.has_replicas:
        joining.fail(
            "otptorch found no import of otptorch.integrations in the script, or in a module beside it, when "
            "it started the job. Import the integration in the script itself"
        )
    return replica


def require_no_fsdp1(is_fsdp1: bool) -> None:
    if is_fsdp1:
        raise UnfitLoop("FSDP1 hides its parameters, so they cannot be healed. Use FSDP2")


def require_first_training(is_first: bool) -> None:
    if not is_first:
        raise UnfitLoop("a job trains once, and this script trains again. Give each training its own launch")


def _require_fit(replica: FrameworkReplica, model: torch.nn.Module, optimizers: Sequence[Any]) -> None:
    """Raises UnfitLoop for a model or an optimizer that replicas cannot train."""
    require_first_training(not replica.is_managing)
    require_no_fsdp1(any(isinstance(module, FullyShardedDataParallel) for module in model.modules()))
    for optimizer in optimizers:
        if isinstance(optimizer, torch.optim.LBFGS) or type(optimizer).__name__ in ("Lomo", "AdaLomo"):
            raise UnfitLoop(
                f"{type(optimizer).__name__} computes gradients and steps by itself, so replicas cannot "
                "average them. Use another optimizer"
            )


class FrameworkRun:
    """Owns the place in the epochs and the open epoch, and hands the framework's objects to the Replica.

    `stateful` is what there is to heal and save beside the model, the optimizers, the `scaler` and the run
    itself. `step` and `place` are where the script begins, which counts only if this replica founds the job.
    """

    def __init__(
        self,
        replica: FrameworkReplica,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        source: FrameworkLoader,
        *,
        scaler: Any,
        stateful: Mapping[str, Stateful],
        step: int,
        place: EpochPlace,
    ) -> None:
        _require_fit(replica, model, optimizers)
        joining.note_joined()
        self.replica = replica
        self.lanes = replica.lanes
        # Whether a heal or a checkpoint has changed the state. The integration sets it back.
        self.has_moved = False
        # Whether this replica is doing, by `once`, something for all of them.
        self.is_in_once = False
        # The most rows that an epoch may have, and the step at which the framework will stop.
        self.most_rows: float = math.inf
        self.last_step: float = math.inf
        # For the console: the step at which training will likely end, if the framework knows it.
        self.planned_steps: int | None = None
        has_scaler = scaler is not None and scaler.is_enabled()
        self._unit: CountUnit | None = None
        scaling = {}
        if has_scaler:
            self._unit = CountUnit()
            scaling = {"scaler": scaler, "count_unit": self._unit}
        replica.manage(model, list(optimizers), run=self, **scaling, **stateful)
        replica.begin_at(step)
        # Until the first `begin_step`, the job's count of steps is not known, and the mark's is used.
        self._has_joined = False
        # The open epochs, by number. Only a round that reaches into another epoch has more than one.
        self._epochs: dict[int, EpochBatches] = {}
        # At most one. It is a list, because a batch may be anything, None too.
        self._spare_batches: list[Any] = []
        self.read_from(source)
        self._mark = _Mark(step, place)
        # What this epoch's order is drawn from, and the script's random state as of the last step.
        self._order_state = b""
        self._random_state = b""
        self._open_epoch(place.epoch)
        block = (getattr(source.loader, "batch_size", None) or 1) * replica.size
        self._feed = FrameworkFeed(self._batches_of, block)
        # A framework's own handlers would end this replica by themselves, before its state is safe.
        report_warnings()

    def read_from(self, source: FrameworkLoader) -> None:
        """Reads from another loader. Call it before `next_epoch`, if the framework has made a new one."""
        if source.is_stream and not self.replica.is_every_step:
            raise UnfitLoop(
                "LocalSGD and DiLoCo need a DataLoader over a dataset with indices, and this loader can be "
                "read only in order. Use --sync every-step, or such a dataset"
            )
        self.rows_in_epoch = rows_of(source.loader, self.lanes)
        if self.rows_in_epoch == 0:
            raise UnfitLoop(f"its loader has no batch for each of {self.lanes} replicas. Use fewer replicas")
        self.source = source
        self._close_epochs()

    # The place.

    @property
    def place(self) -> EpochPlace:
        """Where the next step begins. It moves on at the moment of the update."""
        step, place, rows = self._mark
        if self._has_joined and self.replica.steps_done > step:
            return place._replace(row=place.row + rows)
        return place

    @property
    def steps_done(self) -> int:
        return self.replica.steps_done if self._has_joined else self._mark.step

    @property
    def is_mid_step(self) -> bool:
        return self.replica.is_mid_step

    @property
    def is_over(self) -> bool:
        return self.replica.is_over

    def rows_ahead(self, most: int) -> int:
        """How many rows are left in this epoch, up to `most`."""
        epoch, row = self.place
        batches = self._batches_of(epoch).count(row * self.lanes, (row + most) * self.lanes)
        rows = min(whole_rows(batches, self.source.loader, self.lanes), self.most_rows)
        return max(0, int(rows) - row)

    def find_row(self) -> bool:
        """Whether there is a row to train on, after going on to the next epoch if this one is used up.

        A rescue may have saved the state at the very end of an epoch, before the loop had begun the next.
        """
        if not self.rows_ahead(1) and self.place.row:
            self.next_epoch()
            self.has_moved = True
        return bool(self.rows_ahead(1))

    def next_epoch(self, row: int = 0) -> None:
        """Begins the next epoch, at that row. Under `EveryStep`, all replicas must call it in one step."""
        epoch = self.place.epoch + 1
        self._mark = _Mark(self.steps_done, EpochPlace(epoch, row))
        self._open_epoch(epoch)

    def _open_epoch(self, epoch: int) -> None:
        """Under `EveryStep`, it shuffles now, from the script's own random state, as the loader would."""
        self._close_epochs()
        if self.replica.is_every_step:
            self._order_state = self._common_random_state()
            randomness.restore(self._order_state, self.source.loader)
            self._epochs[epoch] = self.source.open(epoch)
        self._random_state = randomness.capture()

    def _common_random_state(self) -> bytes:
        """One replica's random state, for all to shuffle from.

        Theirs may differ, since code that only one of them has run may have drawn random numbers.
        """
        ours = randomness.capture(self.source.loader)
        # In the first two cases a heal will make, or has just made, the states equal.
        if not self._has_joined or self.is_mid_step or self.is_over:
            return ours
        return self.once("shuffle", lambda: self.replica.gather_ranks(ours))[self.replica.rank]

    def _batches_of(self, epoch: int) -> EpochBatches:
        """That epoch's batches. One that is not open, as after a heal, is shuffled to the same order."""
        if epoch not in self._epochs:
            with keeping_random_state():
                if self.replica.is_every_step:
                    randomness.restore(self._order_state, self.source.loader)
                else:  # A round may reach back into the last epoch, so any order must be within reach.
                    randomness.seed(derive(self.replica.state.progress.seed, epoch), self.source.loader)
                self._epochs[epoch] = self.source.open(epoch)
        return self._epochs[epoch]

    def _close_epochs(self) -> None:
        while self._epochs:
            self._epochs.popitem()[1].close()

    def state_dict(self) -> dict[str, Any]:
        step, place, rows = self._mark
        return {
            "mark": (step, *place, rows),
            "width": self.lanes * self.replica.size,
            "random": pickle.dumps((self._order_state, self._random_state)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A state from the middle of a turn is loaded again in that turn, to undo what our loop has done to it
        # a second time. The place has not moved.
        if self.is_mid_step:
            return
        if state["width"] != self.lanes * self.replica.size:
            raise UnfitLoop(
                f"its checkpoint is of a job with {state['width']} ranks in all replicas, which fixes the "
                "batch and the length of an epoch. Resume with that many, and then use `otptorch scale`"
            )
        step, epoch, row, rows = state["mark"]
        self._close_epochs()
        self._mark = _Mark(step, EpochPlace(epoch, row), rows)
        self._order_state, self._random_state = pickle.loads(state["random"])
        randomness.restore(self._random_state)
        self.has_moved = True

    def restore_random_state(self) -> None:
        """Goes back to the random state that the last heal brought, since a replay has drawn from it."""
        randomness.restore(self._random_state)

    # Steps.

    def begin_step(self) -> bool:
        """Sync, heal and save as is due, unless a step has begun. False if the job's training is over."""
        if self.is_mid_step:
            return True
        self._mark = _Mark(self.steps_done, self.place)
        self._random_state = randomness.capture()
        if not (self._has_joined or self.replica.is_every_step):  # The job's seed was not known yet.
            self._close_epochs()
        goes_on = self.replica.begin_step(self.planned_steps)
        self._has_joined = True
        return goes_on

    def deal(self, accumulation: int) -> FrameworkStep:
        """Deals a step of `accumulation` rows, or fewer if the epoch ends. It must have one left."""
        epoch, row = self.place
        rows = self.rows_ahead(accumulation)
        step = self.steps_done
        self._mark = _Mark(step, EpochPlace(epoch, row), rows)
        batches = self._batches_of(epoch)
        first = row * self.lanes
        layout = StepLayout(step, epoch, first, batches.count(first, first + rows * self.lanes))
        factor_of: Callable[[int], float] = partial(self._factor, batches, layout)
        if not self.replica.is_every_step:
            rows_left = self.rows_ahead(len(self.source.loader))
            size = batches.count(first, first + rows_left * self.lanes)
            layout = layout._replace(full_step=accumulation * self.lanes, epoch_size=size)
            factor_of = lambda _: rows  # noqa: E731
            # What follows an epoch or the last step evaluates and saves, and should see the synced weights.
            end_of_epoch = step + math.ceil(rows_left / accumulation)
            self.replica.end_round_by(int(min(self.last_step, end_of_epoch)))
        self._feed.layout = layout
        microbatches = self.replica.deal(self._feed)
        size = layout.full_step or layout.stop - first
        return FrameworkStep(self.replica, microbatches, rows, size, factor_of, self._unit)

    def take_lane(self) -> tuple[Dealt, float]:
        """In place of `deal`, for a step of one row, of which we compute the batch with our own number.

        Returns that, and what its loss is multiplied by. If the row has none for us, that factor is 0.
        """
        epoch, row = self.place
        step = self.steps_done
        self._mark = _Mark(step, EpochPlace(epoch, row), 1)
        batches = self._batches_of(epoch)
        first = row * self.lanes
        layout = StepLayout(step, epoch, first, batches.count(first, first + self.lanes))
        number = first + self.replica.index
        # Ranks that are tensor-parallel must load the same, so all go by rank 0's seed.
        seed = derive(self.replica.gather_ranks(self.replica.state.progress.seed)[0], epoch)
        if number >= layout.stop:
            return Dealt(self.spare_batch(), epoch, first), 0.0
        batch = batches.read(number, seed, itertools.count(number, self.lanes))
        return Dealt(batch, epoch, number), self._factor(batches, layout, number)

    def _factor(self, batches: EpochBatches, layout: StepLayout, number: int) -> float:
        """What the loss of the batch with that number is multiplied by.

        The job takes the mean over a step's microbatches, and the framework expects the sum of its rows'
        means. The factor turns the one into the other.
        """
        start = number - number % self.lanes
        row = range(start, min(start + self.lanes, layout.stop))
        share = 1 / len(row)
        if batches.count(layout.first, row.stop + 1) == row.stop:  # The epoch's last batch may be smaller.
            share = batches.samples_in(number) / sum(map(batches.samples_in, row))
        return share * (layout.stop - layout.first)

    def spare_batch(self) -> Any:
        """For a turn of the framework's loop in which this replica has no microbatch to compute."""
        if not self._spare_batches:
            epoch, row = self.place
            self._spare_batches.append(self._batches_of(epoch).read(row * self.lanes, 0, None))
        return copy.copy(self._spare_batches[0])

    def finish(self) -> None:
        """End the training of the whole job."""
        self.replica.finish()

    def once(self, purpose: str, function: Callable[[], T]) -> T:
        """As `replica.once`, but calls with different purposes are never taken for one another."""
        if self.is_in_once:
            return function()

        def marked() -> T:
            self.is_in_once = True
            try:
                return function()
            finally:
                self.is_in_once = False

        return self.replica.share(purpose, 1, lambda _: marked())[0]

    def write(self, purpose: str, function: Callable[[], object], *, on_all_ranks: bool) -> None:
        """Have one replica write some files. Unless `on_all_ranks`, a script may call it on rank 0 alone."""
        if self.is_in_once or on_all_ranks or self.replica.size == 1:
            self.once(purpose, function)
        elif self.replica.is_writer:
            with vitals.slow(None):
                function()
