"""A script's own loop over its training loader, on a Replica.

Each *turn* of that loop gets one microbatch. The turn whose backward pass completes the step is the one with
`sync_gradients`, so to the script, the share of an absent replica is just more accumulation. A *dry* turn
computes nothing: there are some in a step with too few microbatches for this replica, and in a replay.
"""

import copy
import gc
import itertools
import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from otptorch.integrations.accelerate.replay import DryModels, EvaluationRecord, ScriptObjects
from otptorch.integrations.common.accelerated import source_of, to_device
from otptorch.integrations.common.run import EpochPlace, FrameworkRun
from otptorch.integrations.common.step import FrameworkStep
from otptorch.journal.causes import NoProgress
from otptorch.runtime.link import Failed, current_link
from otptorch.training.loop.replica import Replica
from otptorch.training.protocol.sync import UnfitLoop
from otptorch.training.rank.vitals import vitals

_ONE_OF_EACH = (
    "each turn of the loop over the training loader needs one accelerator.backward(loss), and then "
    "optimizer.step(). To accumulate, use gradient_accumulation_steps and accelerator.accumulate(model)"
)


def _schedulers_of(optimizers: list[Any]) -> list[LRScheduler]:
    """Many scripts do not give theirs to `prepare`. One that is part of another is left to that."""
    found = [each for each in gc.get_objects() if issubclass(type(each), LRScheduler)]
    owners = {id(each) for optimizer in optimizers for each in (optimizer, optimizer.optimizer)}
    parts = {id(part) for each in found for part in getattr(each, "_schedulers", ())}
    found = [
        each for each in found if id(getattr(each, "optimizer", None)) in owners and id(each) not in parts
    ]
    # The collector's order differs between processes.
    place = {id(each): number for number, one in enumerate(optimizers) for each in (one, one.optimizer)}
    return sorted(found, key=lambda each: (place[id(each.optimizer)], type(each).__name__))


class _TurnsOfStep:
    """How far the script has come in one step. `step` is None in a replay."""

    def __init__(self, rows: int, step: FrameworkStep | None) -> None:
        self.rows = rows
        self.step = step
        self.ended = 0
        # Whether the present turn has had its backward pass, and whether that was the step's last.
        self.has_backward = False
        self.is_complete = False
        self.stepped: set[int] = set()

    @property
    def is_dry(self) -> bool:
        return self.step is None or self.step.dealt is None


class ScriptLoop:
    """`steps` is how many the script has counted already, if it has loaded a checkpoint."""

    def __init__(self, replica: Replica, accelerator: Any, loader: Any, steps: int, first_row: int) -> None:
        # The steps that the script's own variables have counted. The job may be further.
        self.steps = steps
        self.turns: _TurnsOfStep | None = None
        self.reads_sync_gradients = False
        self._accelerator = accelerator
        self._loader = loader
        models, self._optimizers = list(accelerator._models), list(accelerator._optimizers)
        raw_optimizers = [each.optimizer for each in self._optimizers]
        objects = [*_schedulers_of(self._optimizers), *accelerator._custom_objects]
        self._objects = ScriptObjects(objects, raw_optimizers)
        self._evaluations = EvaluationRecord()
        # For a replay: the rows of each step that ended a stream's epoch, and the triggers that have fired.
        self._epoch_ends: dict[int, int] = {}
        self._triggers: set[tuple[int, int]] = set()
        self._trigger_checks: Counter[int] = Counter()
        # From a heal until the script's first turn after it.
        self.is_catching_up = False
        self._has_had_extra_turns = self._has_broken_off = self._has_finished = False
        source = source_of(loader)
        source.epoch_shift = loader.iteration
        self.run = FrameworkRun(
            replica,
            models[0] if len(models) == 1 else torch.nn.ModuleList(models),
            raw_optimizers,
            source,
            scaler=accelerator.scaler,
            stateful={"script": self},
            step=steps,
            place=EpochPlace(0, first_row),
        )
        self._models = models
        self._dry = DryModels(models, replica._driver.state)
        self._spare_batches: dict[int | None, Any] = {}
        # Outside the training loader's loop, a script evaluates and saves, which shows no progress.
        self._patience = ExitStack()

    def state_dict(self) -> dict[str, Any]:
        history = dict(self._epoch_ends), set(self._triggers), dict(self._evaluations.passes)
        return {"history": pickle.dumps(history), "objects": self._objects.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch_ends, self._triggers, self._evaluations.passes = pickle.loads(state["history"])
        self._objects.load_state_dict(state["objects"])
        if self.run.is_mid_step:  # The same state is being loaded again, and the script has caught up.
            self._objects.settle()
        else:
            self.is_catching_up = True

    @property
    def is_replaying(self) -> bool:
        return self.steps < self.run.steps_done

    @property
    def has_gradients(self) -> bool:
        """Whether the gradients are the mean over a whole step, which is now to be clipped and taken."""
        return bool(self.turns and self.turns.is_complete and self.turns.step and not self.run.is_over)

    # Passes over the loaders.

    def training_pass(self, first_row: int) -> Iterator[Any]:
        self._patience.close()
        self._count_again_if_unsure()
        self._end_broken_step()
        self._has_broken_off = True
        iteration, row = self._loader.iteration, first_row
        try:
            while self.turns or self._begin_step(iteration, first_row, row):
                turns = self.turns
                assert turns is not None
                while self.turns is turns:
                    yield self._begin_turn(turns)
                    if self.turns is turns and (turns.is_complete or not turns.has_backward):
                        raise UnfitLoop(_ONE_OF_EACH)
                row += turns.rows
        finally:
            self._patience.enter_context(vitals.slow(None))
        self._loader.set_epoch(iteration + 1)
        self._has_broken_off = False

    def _end_broken_step(self) -> None:
        """The script has left its loop in a step. If that had not begun, it has only looked at a batch."""
        if self.turns and self.turns.is_complete:
            self.run.replica._driver.state.drop_gradients()
            self._update(self.turns)
        elif self.turns and self.turns.ended:
            raise UnfitLoop(
                "it has left an epoch in the middle of a step. Break only if accelerator.sync_gradients"
            )

    def other_pass(self, number: int, loader: Any) -> Iterator[Any]:
        key = self.steps, number
        with vitals.slow(None):
            if not self.is_replaying:
                for batch in self._evaluations.recording(key, self._models, loader):
                    vitals.progress += 1
                    yield batch
                return
            try:
                if key in self._evaluations.passes:
                    self._dry.expect(None, self._evaluations.outputs(key, self._accelerator.device))
                    yield from loader
                    return
                if number not in self._spare_batches:
                    self._spare_batches[number] = list(itertools.islice(loader, 1))
                self._dry.expect(number)
                yield from map(copy.copy, self._spare_batches[number])
            finally:
                self._dry.expect(None)

    # Steps.

    def _begin_step(self, iteration: int, first_row: int, row: int) -> bool:
        """False at the end of the epoch."""
        run, accumulation = self.run, self._accelerator.gradient_accumulation_steps
        if self._has_finished:
            raise UnfitLoop(
                "it trains on after end_training or load_state, which have ended the job's training"
            )
        most = accumulation = accumulation - row % accumulation
        if run.rows_in_epoch is not None:
            most = min(most, run.rows_in_epoch - row)
        elif row > first_row and self.steps in self._epoch_ends:
            return False
        if most <= 0:
            return False
        while not (self.is_replaying or run.is_over):
            run.source.epoch_shift = iteration - run.place.epoch
            if row == first_row != run.place.row:
                run.source.epoch_shift -= 1
                run.next_epoch(first_row)
            if row != run.place.row:
                raise UnfitLoop(
                    f"at step {self.steps} its loop is at batch {row} of an epoch, and the job at batch "
                    f"{run.place.row}. Let all replicas and attempts leave an epoch at the same step"
                )
            if None not in self._spare_batches:
                if not run.rows_ahead(1):
                    return False
                self._spare_batches[None] = to_device(run.spare_batch(), self._loader)
            if run.is_mid_step:
                return self._deal(accumulation)
            self._join_step()
        self.turns = _TurnsOfStep(self._epoch_ends.get(self.steps + 1, most), None)
        return True

    def _join_step(self) -> None:
        self._dry.end()
        self.run.begin_step()
        self.steps = min(self.steps, self.run.steps_done)

    def _deal(self, accumulation: int) -> bool:
        run = self.run
        rows = run.rows_ahead(accumulation + 1)
        if not rows:
            return False
        self._dry.end()
        self._objects.settle()
        if self.is_catching_up:
            self.is_catching_up = False
            run.restore_random_state()
        if rows <= accumulation and run.rows_in_epoch is None:
            self._epoch_ends[self.steps + 1] = rows
        step = run.deal(accumulation)
        self.turns = _TurnsOfStep(step.rows, step)
        if not step.take():
            step.hide_gradients()
        return True

    def _begin_turn(self, turns: _TurnsOfStep) -> Any:
        vitals.progress += turns.is_dry
        turns.has_backward = False
        step = turns.step
        is_last = turns.ended + 1 >= turns.rows and not (step and step.has_more)
        self._accelerator.sync_gradients = is_last  # It is a guess until the backward pass.
        self._accelerator._follow_writer()
        if step:
            self._objects.settle()
        if step and step.dealt:
            step.seed()
            return to_device(step.dealt.batch, self._loader)
        self._dry.begin()
        self._dry.expect("training")
        return copy.copy(self._spare_batches[None])

    def backward(self, loss: torch.Tensor, backward: Callable[[torch.Tensor], None]) -> None:
        turns = self.turns
        if turns is None:
            raise UnfitLoop(
                "accelerator.backward was called outside a loop over the training loader. That is the first "
                "loader that `prepare` was given. Begin each pass over it with the model in training mode"
            )
        if turns.has_backward:
            raise UnfitLoop(_ONE_OF_EACH)
        turns.has_backward = True
        turns.ended += 1
        step = turns.step
        if step and step.dealt:
            accumulation = self._accelerator.gradient_accumulation_steps
            step.show_gradients()
            backward(step.weigh(loss / accumulation, accumulation) * accumulation)
            step.take()
        turns.is_complete = turns.is_dry and turns.ended >= turns.rows
        self._accelerator.sync_gradients = turns.is_complete
        if step and turns.is_complete:
            self._dry.end()
            step.show_gradients()
        elif step:
            step.hide_gradients()
            if turns.ended >= turns.rows:  # Without us, the script would not have had this turn.
                self._has_had_extra_turns = True
                self._objects.hold()

    def step(self, optimizer: Any) -> None:
        """The update is made once the script has asked for that of every optimizer."""
        turns = self.turns
        if turns is None or not turns.has_backward:
            raise UnfitLoop(_ONE_OF_EACH)
        if turns.is_complete:
            turns.stepped.add(id(optimizer))
            if len(turns.stepped) == len(self._optimizers):
                self._update(turns)

    def _update(self, turns: _TurnsOfStep) -> None:
        run = self.run
        self.turns = None
        self.steps += 1
        is_taken = turns.step.update() if turns.step else True
        for optimizer in self._optimizers:
            optimizer._is_overflow = optimizer.scaler is not None and not is_taken
            optimizer._opt_called = optimizer.optimizer._opt_called = True  # Or a scheduler warns.
        if self.steps > run.steps_done and not run.is_over:
            self._join_step()  # The others have taken this step without us, and we heal before going on.
        if self.is_replaying:
            self._dry.begin()
            self._dry.expect(None)
        else:
            self._dry.end()
            if run.is_over:
                self._objects.settle()
        self._accelerator._follow_writer()

    def check_trigger(self, check_ranks: Callable[[], bool]) -> bool:
        """A trigger that any replica has set fires on all, in the last turn of a step."""
        if self.turns and not self.turns.is_complete:
            return False
        step = self.steps + bool(self.turns)
        self._trigger_checks = Counter({step: self._trigger_checks[step] + 1})
        occasion = step, self._trigger_checks[step]
        is_set = check_ranks()
        if self.is_catching_up or self.run.is_over:
            return occasion in self._triggers or step > self.run.steps_done
        if self.run.replica.mean(float(is_set)):
            self._triggers.add(occasion)
        return occasion in self._triggers

    def finish(self) -> None:
        """The script has finished training."""
        run = self.run
        self._patience.close()
        if run.is_over and not run.has_finished:
            return
        if self.turns and self.turns.is_complete and not self.turns.step:
            self._update(self.turns)
        if self.is_replaying:
            raise RuntimeError(
                f"The script has ended at step {self.steps} of a replay, and the job is at step "
                f"{run.steps_done}. To stop on a training loss or on the time, use accelerator.set_trigger()."
            )
        self._dry.end()
        self._objects.settle()
        self._count_again_if_unsure()
        run.finish()
        self._has_finished = True
        self._objects.settle()

    def _count_again_if_unsure(self) -> None:
        """A script that counts turns as steps may have broken off too soon. A replay will count right."""
        may_have_miscounted = self._has_had_extra_turns and not (self.reads_sync_gradients or self._triggers)
        if self.run.is_over or not (may_have_miscounted and self._has_broken_off):
            return
        if not vitals.stepped:  # It has not got through one step, so the next attempt might not either.
            raise UnfitLoop(
                "it breaks off by a count of its loop's turns, of which there are more while a replica is "
                "away. Count steps only if accelerator.sync_gradients, or set --min-replicas to --replicas"
            )
        self.run.replica._driver.save_now()
        advice = "its loop may have taken extra turns for steps. Count them under accelerator.sync_gradients"
        current_link().send(Failed(NoProgress(advice)))
        raise SystemExit(1)
