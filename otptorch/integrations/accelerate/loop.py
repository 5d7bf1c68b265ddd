"""A script's own loop over its training loader, on a Replica.

Each *turn* of that loop gets one microbatch. The turn whose backward pass completes the step is the one with
`sync_gradients`, so to the script, the share of an absent replica is just more accumulation. A *dry* turn
computes nothing: there are some in a step with too few microbatches for this replica, and in a replay.

Only a loop with `accelerator.accumulate` is written for more turns than steps. Any other may count its turns,
so its replicas keep *lockstep*: they wait for one that is away, and each step has one turn.

`steps` is what the script's own variables have counted, and `run.steps_done` is where the job is. A loop is:

    replaying early   It has not joined, and replays up to a step that the controller's history tells of.
    replaying         It has healed, so `steps` is less than the job's. The others wait for it.
    training          The two are equal. It is `catching_up` from a heal until its first step is dealt.
    finished          The script has ended its training, and may take no further step.

A replay can only go forward. If the script's variables are ahead of the job, its process must start again.
"""

import copy
import itertools
import math
import pickle
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from typing import Any, NoReturn

import torch

from otptorch.integrations.accelerate.history import LoopHistory
from otptorch.integrations.accelerate.replay import DryModels, ScriptObjects, recorded, recording
from otptorch.integrations.accelerate.schedulers import planned_steps, schedulers_of
from otptorch.integrations.common.accelerated import share_evaluation, source_of, to_device
from otptorch.integrations.common.counting import Count
from otptorch.integrations.common.run import EpochPlace, FrameworkRun
from otptorch.integrations.common.step import FrameworkStep
from otptorch.journal.causes import NoProgress
from otptorch.runtime.link import Failed, current_link
from otptorch.training.loop.framework import FrameworkReplica
from otptorch.training.protocol.sync import UnfitLoop
from otptorch.training.rank.vitals import vitals

_ONE_OF_EACH = (
    "each turn of the loop over the training loader needs one accelerator.backward(loss), and then "
    "optimizer.step(). To accumulate, use gradient_accumulation_steps and accelerator.accumulate(model), "
    "with accelerator.weigh(loss, count) for a mean over the step's tokens"
)


class _TurnsOfStep:
    """How far the script has come in one step. `step` is None in a replay."""

    def __init__(self, rows: int, step: FrameworkStep | None) -> None:
        self.rows = rows
        self.step = step
        # How many of its turns have had their backward pass.
        self.ended = 0
        # Whether the present turn has had its backward pass, and whether that was the step's last.
        self.has_backward = False
        self.is_complete = False
        # The ids of the optimizers whose `step` the script has called.
        self.stepped: set[int] = set()

    @property
    def is_dry(self) -> bool:
        """Whether we have no microbatch at hand: in a replay, or after the last of our share."""
        return self.step is None or self.step.dealt is None


class ScriptLoop:
    """Feeds the script's loop, and turns its calls of `backward` and `step` into the job's steps.

    `steps` is how many the script has counted already, if it has loaded a checkpoint. `first_row` is how many
    batches it skips in its first pass.
    """

    def __init__(
        self, replica: FrameworkReplica, accelerator: Any, loader: Any, steps: int, first_row: int
    ) -> None:
        # The steps that the script's own variables have counted. The job may be further.
        self.steps = steps
        # The step under way, or None between two.
        self.turns: _TurnsOfStep | None = None
        # A script that reads `sync_gradients` is taken to count its steps by that, and not by its turns.
        self.reads_sync_gradients = False
        self._accelerator = accelerator
        self._loader = loader
        models = list(accelerator._models)
        self._optimizers = list(accelerator._optimizers)
        raw_optimizers = [each.optimizer for each in self._optimizers]
        objects = [*schedulers_of(self._optimizers), *accelerator._custom_objects]
        self._objects = ScriptObjects(objects, raw_optimizers)
        self._history = LoopHistory(replica)
        # By kind and step, how often the script has evaluated, checked a trigger, or the like.
        self._occasions: Counter[tuple[str, int]] = Counter()
        # Until we join: the step that the job is known to have come to, and how far behind that we were.
        self._early_goal = 0
        self._early_gap = math.inf
        self._replays_early = False
        self._is_in_lockstep = accelerator.gradient_accumulation_steps == 1 and not replica.has_peers
        # From a heal until the script's first turn after it.
        self.is_catching_up = False
        # By these three, `_count_again_if_unsure` judges whether the script may have miscounted its steps:
        # it has had turns for an absent replica, a trigger has fired, and it has left an epoch by `break`.
        self._has_had_extra_turns = False
        self._has_triggered = False
        self._has_broken_off = False
        self._has_finished = False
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
        self.run.planned_steps = planned_steps(accelerator._schedulers, replica.lanes * replica.size)
        replica.keep_lockstep(self._is_in_lockstep)  # It is a guess until the first backward pass.
        self._replica = replica
        self._models = models
        self._dry = DryModels(models, replica.state)
        # The batches for dry turns: under None the training loader's, and a list for each other loader.
        self._spare_batches: dict[int | None, Any] = {}
        # Outside the training loader's loop, a script evaluates and saves, which shows no progress. Meanwhile
        # this holds a `vitals.slow`, so that the time is not taken for a hang.
        self._patience = ExitStack()

    def state_dict(self) -> dict[str, Any]:
        return {"history": pickle.dumps(dict(self._history.records)), "objects": self._objects.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history.replace(pickle.loads(state["history"]))
        self._objects.load_state_dict(state["objects"])
        if self.run.is_mid_step:  # The same state is being loaded again, and the script has caught up.
            self._objects.settle()
        else:
            self.is_catching_up = True

    @property
    def is_replaying(self) -> bool:
        return self._replays_early or self.steps < self.run.steps_done

    @property
    def has_gradients(self) -> bool:
        """Whether the gradients are the mean over a whole step, which is now to be clipped and taken."""
        return bool(self.turns and self.turns.is_complete and self.turns.step and not self.run.is_over)

    def _occasion(self, kind: str, step: int) -> Hashable:
        """A key for the history, which a replay comes to at the same place in the script."""
        for past in [key for key in self._occasions if key[1] < self.steps]:
            del self._occasions[past]
        self._occasions[kind, step] += 1
        return kind, step, self._occasions[kind, step]

    # Passes over the loaders.

    def training_pass(self, first_row: int) -> Iterator[Any]:
        """The batches of one pass over the training loader, from the row `first_row` on.

        Raises UnfitLoop if a turn lacks its backward pass, or a step its update.
        """
        self._patience.close()
        self._count_again_if_unsure()
        self._end_broken_step()
        # It stays true unless the script lets this pass run to its end.
        self._has_broken_off = True
        iteration = self._loader.iteration
        row = first_row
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
        """Deals with a step in which the script has left its last pass.

        One that was complete gets its update. If none of its turns had ended, the script has only looked at a
        batch, and the step goes on in the new pass.
        """
        if self.turns and self.turns.is_complete:
            self._replica.state.drop_gradients()
            self._update(self.turns)
        elif self.turns and self.turns.ended:
            raise UnfitLoop(
                "it has left an epoch in the middle of a step. Break only if accelerator.sync_gradients"
            )

    def other_pass(self, number: int, loader: Any) -> Iterator[Any]:
        """The batches of a pass that does not train, over the prepared loader with that number.

        The models' outputs go into the history, and a replay gets those back. If the history had no room for
        them, a replay gets only one batch.
        """
        key = self._occasion(f"pass over loader {number}", self.steps)
        with vitals.slow(None):
            if not self.is_replaying:
                for batch in recording(self._history, key, self._models, loader):
                    vitals.progress += 1
                    yield batch
                return
            try:
                if key in self._history.records:
                    self._dry.expect(None, recorded(self._history.records[key], self._accelerator.device))
                    yield from loader
                    return
                if number not in self._spare_batches:
                    self._spare_batches[number] = list(itertools.islice(loader, 1))
                self._dry.expect(number)
                yield from map(copy.copy, self._spare_batches[number])
            finally:
                self._dry.expect(None)

    def evaluate(self, loader: Any, function: Callable[[Any], Any]) -> list[Any] | None:
        """`function(batch)` for each batch, on the CPU. None if the replicas cannot share this pass."""
        key = self._occasion("evaluation", self.steps)
        if key in self._history.records:
            earlier, iteration = pickle.loads(self._history.records[key])
            loader.set_epoch(iteration)
            return list(earlier)
        if self.is_replaying:
            return None
        results = share_evaluation(self._replica, str(key), loader, function)
        if results is not None:
            record = pickle.dumps((results, loader.iteration))
            if len(record) <= self._history.room:
                self._history.records[key] = record
        return results

    # Steps.

    def _begin_step(self, iteration: int, first_row: int, row: int) -> bool:
        """Sets `turns` for the step that begins at `row`, joining the job if that is due. False if none does.

        `iteration` is the loader's own count of its passes, and `first_row` is where this pass began.
        """
        run = self.run
        if self._has_finished:
            raise UnfitLoop(
                "it trains on after end_training or load_state, which have ended the job's training"
            )
        # Steps end at multiples of the accumulation, so one that begins between two has fewer rows.
        accumulation = self._accelerator.gradient_accumulation_steps
        accumulation -= row % accumulation
        most = accumulation
        if run.rows_in_epoch is not None:
            most = min(most, run.rows_in_epoch - row)
        elif row > first_row and ("end of epoch", self.steps) in self._history.records:
            return False
        if most <= 0:
            return False
        if None not in self._spare_batches:
            if not run.rows_ahead(1):
                return False
            self._spare_batches[None] = to_device(run.spare_batch(), self._loader)
        if not self._replica.has_joined and self.steps >= self._early_goal:
            self._replay_on_or_join()
        while not (self.is_replaying or run.is_over):
            run.source.epoch_shift = iteration - run.place.epoch
            # The script has begun a new pass, and the run is still in the last one.
            if row == first_row != run.place.row:
                run.source.epoch_shift -= 1
                run.next_epoch(first_row)
            if row != run.place.row:
                raise UnfitLoop(
                    f"at step {self.steps} its loop is at batch {row} of an epoch, and the job at batch "
                    f"{run.place.row}. Let all replicas and attempts leave an epoch at the same step"
                )
            if run.is_mid_step:
                return self._deal(accumulation)
            self._join_step()
        # A stream's last step may be short, which only the history tells.
        rows = self._history.records.get(("end of epoch", self.steps + 1), most)
        self.turns = _TurnsOfStep(int(rows), None)
        return True

    def _replay_on_or_join(self) -> None:
        """Replays further before joining, for as long as that gains on the job.

        Once we have joined, the others wait for us, so as little as can be should be left to replay then.
        """
        self._replica.await_promotion()
        goal = self._history.fetch()
        if 0 < goal - self.steps < self._early_gap:
            self._early_goal = goal
            self._early_gap = goal - self.steps
            self._replays_early = True
            return
        replayed = self.steps if self._replays_early else 0
        self._replays_early = False
        self._join_step()
        if self.run.steps_done < replayed and not self.run.is_over:
            self._start_again(
                f"it has replayed {replayed} steps, and the job has gone back to an earlier one"
            )

    def _join_step(self) -> None:
        """Begins the job's next step. That may heal, and so put the job's count ahead of the script's."""
        self._dry.end()
        self.run.begin_step()
        self.steps = min(self.steps, self.run.steps_done)

    def _deal(self, accumulation: int) -> bool:
        """Takes our share of a step that has begun, and sets `turns`. False if the epoch has no row left."""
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
            self._history.records["end of epoch", self.steps + 1] = b"%d" % rows
        # A replacement is to run the script's code after the job's last step with that step's weights.
        self._history.tell(self.steps - 1)
        step = run.deal(accumulation)
        self.turns = _TurnsOfStep(step.rows, step)
        if not step.take():
            step.hide_gradients()
        return True

    def _begin_turn(self, turns: _TurnsOfStep) -> Any:
        """The batch for the script's next turn. A dry turn gets a spare one, and computes nothing."""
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

    def backward(
        self,
        loss: torch.Tensor,
        count: Count | None,
        backward: Callable[[torch.Tensor], None],
        *,
        accumulates: bool,
    ) -> None:
        """One turn's backward pass, which also decides whether the turn is the step's last.

        `count` is what the loss is a mean over, if the script has said so. `backward` is Accelerate's own,
        which divides by the accumulation. `accumulates` is whether the script is inside
        `accelerator.accumulate`.
        """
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
        self._is_in_lockstep = not accumulates
        self._replica.keep_lockstep(self._is_in_lockstep)
        step = turns.step
        if step and step.dealt:
            accumulation = self._accelerator.gradient_accumulation_steps
            step.show_gradients()
            if count is None:
                backward(step.weigh(loss / accumulation, accumulation) * accumulation)
            else:
                backward(step.weigh_by_count(loss, count) * accumulation)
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
        """Ends the step. In a replay, that only counts it."""
        run = self.run
        self.turns = None
        self.steps += 1
        is_taken = turns.step.update() if turns.step else True
        for optimizer in self._optimizers:
            optimizer._is_overflow = optimizer.scaler is not None and not is_taken
            optimizer._opt_called = optimizer.optimizer._opt_called = True  # Or a scheduler warns.
        if self.steps > run.steps_done and not (run.is_over or self._replays_early):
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
        occasion = self._occasion("trigger", step)
        records = self._history.records
        is_set = check_ranks()
        if self.run.is_over:
            return occasion in records or step > self.run.steps_done
        if not (self.is_catching_up or self._replays_early) and self._replica.mean(float(is_set)):
            records[occasion] = b""
        self._has_triggered |= occasion in records
        return occasion in records

    def finish(self) -> None:
        """Ends the job's training, because the script has. Raises RuntimeError if that is in a replay."""
        run = self.run
        self._patience.close()
        if run.is_over and not self._replica.has_finished:
            return
        if self.turns and self.turns.is_complete and not self.turns.step:
            self._update(self.turns)
        if self.is_replaying:
            raise RuntimeError(
                f"The script has ended at step {self.steps} of a replay, and the job has gone further. "
                "To stop on a training loss or on the time, use accelerator.set_trigger()."
            )
        self._dry.end()
        self._objects.settle()
        self._count_again_if_unsure()
        self._replica.finish_late()
        self._has_finished = True
        self._objects.settle()

    def _count_again_if_unsure(self) -> None:
        """A script that counts turns as steps may have broken off too soon. A replay will count right."""
        counts_steps = self._has_triggered or (self.reads_sync_gradients and not self._is_in_lockstep)
        if self.run.is_over or counts_steps or not (self._has_had_extra_turns and self._has_broken_off):
            return
        if not vitals.stepped:  # It has not got through one step, so the next attempt might not either.
            raise UnfitLoop(
                "it breaks off by a count of its loop's turns, of which there are more while a replica is "
                "away. Use accelerator.accumulate(model), and count steps only if accelerator.sync_gradients"
            )
        self._start_again(
            "its loop may have taken extra turns for steps. Count them under accelerator.sync_gradients"
        )

    def _start_again(self, reason: str) -> NoReturn:
        """Saves, and fails this attempt. The script's variables are wrong, and only a replay mends them."""
        self._replica.save_now()
        current_link().send(Failed(NoProgress(reason)))
        raise SystemExit(1)
