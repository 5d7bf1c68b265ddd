"""One `Trainer.fit` on a Replica.

Lightning's own loops run, and see one batch for each row, so all their counts are as with R times as many
ranks. That batch is one of this replica's microbatches. Any that are left over are computed just before the
optimizer's step, and if there are too few, the other turns are idle. For manual optimization, see manual.py.
"""

import copy
import math
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.precision.amp import _optimizer_handles_unscaling
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities import CombinedLoader, move_data_to_device

from otptorch.integrations.common.batches import FrameworkLoader, InRows
from otptorch.integrations.common.counting import Count
from otptorch.integrations.common.run import EpochPlace, FrameworkRun
from otptorch.integrations.common.step import FrameworkStep
from otptorch.integrations.lightning.manual import ManualStep
from otptorch.integrations.lightning.outputs import Outputs
from otptorch.integrations.lightning.validation import SharedValidation
from otptorch.training.loop.framework import FrameworkReplica
from otptorch.training.protocol.sync import UnfitLoop
from otptorch.training.rank.vitals import vitals

# What a ModelCheckpoint remembers beside its state_dict, which it loads only into the same `dirpath`.
_CHECKPOINT_FIELDS = ("dirpath", "_last_global_step_saved", "_last_checkpoint_saved")


class _StepLost(BaseException):
    """The others have taken this step without us, so its hooks must not run. We heal and go on."""


class _FitOver(BaseException):
    """The job's training has ended, and no further hook of an epoch is to run."""


class _SeveralLoaders:
    """The batches of several training loaders, as Lightning combines them."""

    def __init__(self, combined: Any) -> None:
        self.loaders = [each.loader for each in combined.flattened]
        self._make = partial(CombinedLoader, combined.iterables, combined._mode)

    def __iter__(self) -> Iterator[Any]:
        combined = self._make()
        combined.flattened = self.loaders
        return (batch for batch, _, _ in combined)


def _state_of(callback: Any) -> dict[str, Any]:
    """What a replica must have of a callback, to carry on in the same way as the others."""
    state = {"own": callback.state_dict()}
    if isinstance(callback, ModelCheckpoint):
        state["fields"] = {name: getattr(callback, name) for name in _CHECKPOINT_FIELDS}
    return state


def _load_state(callback: Any, state: dict[str, Any]) -> None:
    vars(callback).update(state.get("fields", {}))
    if state["own"]:
        callback.load_state_dict(copy.deepcopy(state["own"]))


class Fit:
    """Joins Lightning's loops to a `FrameworkRun`, and holds Lightning's part of the job's state.

    To Lightning's loop over an epoch, this is the fetcher of batches. A *turn* of that loop calls `__next__`,
    and the strategy calls `end_step` in place of the optimizer's step.
    """

    def __init__(
        self, replica: FrameworkReplica, trainer: Any, outputs: Outputs, *, shares_validation: bool
    ) -> None:
        self.run: FrameworkRun | None = None
        # Each of these is set only while Lightning is in it.
        self.manual_step: ManualStep | None = None
        self.validation: SharedValidation | None = None
        # Whether there is no microbatch for the present turn.
        self.is_idle = False
        # Lightning reads whether the last batch was the epoch's last, and adds to the count.
        self.done = False
        self.fetched = 0
        self._replica = replica
        self._trainer = trainer
        self._outputs = outputs
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._step: FrameworkStep | None = None
        # How many turns the present step has had.
        self._turns = 0
        self._combined_loader: Any = None
        # The rows of all epochs before the present one.
        self._earlier_rows = 0
        self._shares_validation = shares_validation
        self._is_manual = not trainer.lightning_module.automatic_optimization
        # With manual optimization, `global_step` counts updates. This has it for the job's latest steps.
        self._updates_by_step: dict[int, int] = {}
        self._join_loops()

    def _join_loops(self) -> None:
        """Wraps the methods of this Trainer's loops and checkpoint callbacks for which there is no hook."""
        fit_loop, epoch_loop = self._trainer.fit_loop, self._epoch_loop
        run_epoch = partial(type(epoch_loop).run, epoch_loop, self)
        epoch_loop.run = lambda _: self._run_epoch(run_epoch)
        epoch_loop.val_loop.run = partial(self._validate, epoch_loop.val_loop.run)
        fit_loop.on_run_end = partial(self._finish, partial(type(fit_loop).on_run_end, fit_loop))
        for callback in self._trainer.checkpoint_callbacks:
            for name in ("_save_topk_checkpoint", "_save_last_checkpoint"):
                if isinstance(callback, ModelCheckpoint):
                    setattr(callback, name, partial(self._save_once, callback, name))

    # Lightning's part of the job's state.

    def _callbacks_modules(self) -> dict[str, torch.nn.Module]:
        """The modules that callbacks hold but keep out of their state_dict, such as averaged weights."""
        return {
            f"{callback.state_key}.{name}": value
            for callback in self._trainer.callbacks
            for name, value in vars(callback).items()
            if isinstance(value, torch.nn.Module) and value is not self._trainer.lightning_module
        }

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "callbacks": {each.state_key: _state_of(each) for each in trainer.callbacks},
            "modules": {name: each.state_dict() for name, each in self._callbacks_modules().items()},
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "versions": self._outputs.versions,
            "earlier rows": self._earlier_rows,
            "updates": pickle.dumps(self._updates_by_step),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        for callback in trainer.callbacks:
            if callback.state_key in state["callbacks"]:
                _load_state(callback, state["callbacks"][callback.state_key])
        for name, module in self._callbacks_modules().items():
            if name in state["modules"]:
                module.load_state_dict(state["modules"][name])
        trainer._logger_connector._callback_metrics.update(state["metrics"])
        self._outputs.versions = state["versions"]
        self._earlier_rows = state["earlier rows"]
        self._updates_by_step = pickle.loads(state["updates"])

    # Epochs.

    def _run_epoch(self, run_epoch: Callable[[], None]) -> None:
        """Runs Lightning's loop over an epoch, and enters it again after each step that was lost."""
        if self._step or self.manual_step:
            raise UnfitLoop(
                "on_train_batch_start has ended an epoch with a step begun. Use limit_train_batches"
            )
        while True:
            try:
                return run_epoch()
            except _StepLost:
                continue
            except _FitOver:
                raise StopIteration from None  # This is how Lightning's loop over epochs is left.

    def _validate(self, validate: Callable[[], Any]) -> Any:
        """Runs Lightning's validation loop. That may come in the middle of an accumulated step."""
        if self._shares_validation and self.run:
            self.validation = SharedValidation(self._replica, self._trainer)
        try:
            with vitals.slow(None), self._step.interrupted() if self._step else nullcontext():
                return validate()
        finally:
            self.validation = None

    def _source(self) -> FrameworkLoader:
        """The training loader that Lightning has now. It may make a new one for any epoch."""
        combined = self._trainer.fit_loop._combined_loader
        self._combined_loader = combined
        if isinstance(combined.iterables, InRows):
            return FrameworkLoader(combined.iterables.loader)
        return FrameworkLoader(_SeveralLoaders(combined))

    def _start(self) -> FrameworkRun:
        """Makes the run, at the first batch. Only then has Lightning read where its checkpoint left off."""
        trainer = self._trainer
        batches = self._epoch_loop.batch_progress
        stateful: dict[str, Any] = {"lightning": self}
        for number, config in enumerate(trainer.lr_scheduler_configs):
            stateful[f"scheduler_{number}"] = config.scheduler
        run = FrameworkRun(
            self._replica,
            trainer.lightning_module,
            trainer.optimizers,
            self._source(),
            scaler=getattr(trainer.precision_plugin, "scaler", None),
            stateful=stateful,
            step=batches.total.ready if self._is_manual else trainer.global_step,
            place=EpochPlace(trainer.current_epoch, batches.current.ready),
        )
        self._earlier_rows = batches.total.ready - run.place.row
        self._updates_by_step = {run.steps_done: trainer.global_step}
        if trainer.max_steps >= 0:
            run.last_step = trainer.max_steps
        counts_updates = self._is_manual and trainer.max_steps >= 0  # That is no number of batches.
        if 0 < trainer.estimated_stepping_batches < math.inf and not counts_updates:
            run.planned_steps = int(trainer.estimated_stepping_batches)
        self._replica.keep_lockstep(self._is_manual)
        return run

    def _begin_step(self) -> FrameworkRun:
        """Begins a step, which may heal. Raises StopIteration after an epoch, and _FitOver after the last."""
        trainer, batches = self._trainer, self._epoch_loop.batch_progress
        if self.run is None:
            self.run = self._start()
        run = self.run
        if trainer.current_epoch > run.place.epoch:
            if trainer.fit_loop._combined_loader is not self._combined_loader:
                run.read_from(self._source())
            self._earlier_rows = batches.total.ready
            run.next_epoch()
        run.most_rows = trainer.num_training_batches
        goes_on = run.begin_step()
        if run.has_moved:
            goes_on &= self._move(run, announces=goes_on)
        if not goes_on:
            raise _FitOver
        self._outputs.follow()
        if not run.rows_ahead(1):
            raise StopIteration
        return run

    def _move(self, run: FrameworkRun, *, announces: bool) -> bool:
        """Sets Lightning's counts to where a heal has put us. False if that is past its limits.

        If the heal has put us in another epoch and `announces` is set, that epoch's start hooks are called.
        """
        trainer, epoch_loop = self._trainer, self._epoch_loop
        rows = self._earlier_rows + run.place.row
        run.find_row()
        run.has_moved = False
        epoch, row = run.place
        epoch_before = trainer.current_epoch
        self._earlier_rows = rows - row
        for counts in (trainer.fit_loop.epoch_progress.total, trainer.fit_loop.epoch_progress.current):
            counts.load_state_dict({"ready": epoch + 1, "started": epoch + 1})
            counts.load_state_dict({"processed": epoch, "completed": epoch})
        steps = epoch_loop.automatic_optimization.optim_progress.optimizer.step
        updates = run.steps_done
        if self._is_manual:
            steps = epoch_loop.manual_optimization.optim_step_progress
            updates = self._updates_by_step[run.steps_done]
        batches = epoch_loop.batch_progress
        for counts, number in ((batches.total, rows), (batches.current, row), (steps.total, updates)):
            counts.reset()
            counts.increment_by(number)
        epoch_loop._batches_that_stepped = run.steps_done
        if updates >= run.last_step or 0 <= trainer.max_epochs <= epoch:
            return False
        if epoch != epoch_before and announces:
            trainer.fit_loop.on_iteration_done()  # It is no longer resuming from a checkpoint of its own.
            call._call_callback_hooks(trainer, "on_train_epoch_start")
            call._call_lightning_module_hook(trainer, "on_train_epoch_start")
        return True

    def _finish(self, end_training: Callable[[], None]) -> None:
        """Ends the job's training before Lightning's `on_train_end` hooks run."""
        if self.run:
            self.run.finish()
            self._outputs.follow()
        end_training()

    # Turns.

    def __iter__(self) -> "Fit":
        return self

    def __next__(self) -> tuple[Any, int, int]:
        """One turn's batch, in a fetcher's form. The other two numbers are the batch's and the loader's."""
        if self._is_manual:
            return self._next_manual_batch(), 0, 0
        if self._step is None:
            run = self._begin_step()
            accumulation = self._trainer.accumulate_grad_batches
            # Lightning steps at multiples of the accumulation, and a resume may lie between two.
            self._step = run.deal(accumulation - run.place.row % accumulation)
            self._turns = 0
        assert self.run is not None
        step = self._step
        self.is_idle = True
        # Without one at hand, `take` would average, which must wait for the last turn.
        if step.has_more or not self._turns:
            self.is_idle = not step.take()
            if self.is_idle:
                step.hide_gradients()
        self._turns += 1
        self.done = self.run.rows_ahead(self._turns + 1) == self._turns
        if self.is_idle or step.dealt is None:
            return self.run.spare_batch(), 0, 0
        return step.dealt.batch, 0, 0

    def weigh(self, loss: torch.Tensor, count: Count | None) -> torch.Tensor:
        """What to call backward on. Lightning has divided the loss by its accumulation.

        `count` is what the loss was a mean over, if the module has said so.
        """
        assert self._step is not None
        accumulation = self._trainer.accumulate_grad_batches
        if count is None:
            return self._step.weigh(loss, accumulation)
        return self._step.weigh_by_count(loss * accumulation, count)

    def end_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Computes the microbatches that are left, and then updates as Lightning's precision plugin would."""
        run, step = self.run, self._step
        assert run is not None and step is not None
        self.is_idle = False
        while step.take():
            assert step.dealt is not None
            self._compute(step.dealt.batch, optimizer)
        self._before_update(optimizer)
        steps_before = run.steps_done
        step.update()
        self._step = None
        self._after_step(run, steps_before)

    def _before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """It unscales the gradients, calls the hooks, and clips."""
        plugin = self._trainer.precision_plugin
        scaler = getattr(plugin, "scaler", None)
        if scaler is not None and not (_optimizer_handles_unscaling(optimizer) or self._replica.is_over):
            scaler.unscale_(optimizer)
        plugin._after_closure(self._trainer.lightning_module, optimizer)
        optimizer._opt_called = True  # type: ignore[attr-defined]  # Or a scheduler warns after a skip.

    def _after_step(self, run: FrameworkRun, steps_before: int) -> None:
        """Raises _StepLost if the job has not counted the step as ours."""
        if run.steps_done == steps_before:
            run.has_moved = True  # Lightning has counted this step's batches.
            raise _StepLost
        self._outputs.follow()

    def _compute(self, batch: Any, optimizer: torch.optim.Optimizer) -> None:
        """A microbatch that Lightning has no turn for: its step and backward pass, with no batch hooks."""
        trainer, epoch_loop = self._trainer, self._epoch_loop
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        batch = call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=0)
        arguments = epoch_loop._build_kwargs(OrderedDict(), batch, epoch_loop.batch_idx)
        loss = epoch_loop.automatic_optimization._training_step(arguments).closure_loss
        if loss is not None:
            call._call_strategy_hook(trainer, "backward", loss, optimizer)

    # Manual optimization.

    def _next_manual_batch(self) -> Any:
        """With manual optimization, each turn is a whole step."""
        run = self._begin_step()
        self._updates_by_step = {run.steps_done: self._trainer.global_step}
        self.done = run.rows_ahead(2) == 1
        self.manual_step = ManualStep(run)
        return self.manual_step.dealt.batch

    def update_manually(self, optimizer: torch.optim.Optimizer) -> None:
        """In place of an `optimizer.step()` that the module has called."""
        if self.manual_step is None:
            raise UnfitLoop(
                "it steps an optimizer outside training_step. Do it there, so that all replicas do"
            )
        self.manual_step.average(optimizer)
        self._before_update(optimizer)
        self.manual_step.update(optimizer)

    def end_manual_step(self) -> None:
        """`training_step` has returned."""
        run, step = self.run, self.manual_step
        self.manual_step = None
        assert run is not None and step is not None
        self._updates_by_step[step.number] = self._trainer.global_step
        step.close()
        self._after_step(run, step.number - 1)

    # What one replica does for all.

    @property
    def is_in_once(self) -> bool:
        return bool(self.run and self.run.is_in_once)

    def decide(self, decision: bool) -> bool:
        """One replica's decision stands for all."""
        if self.run is None or self.run.is_over:
            return decision
        return self.run.once("decision", lambda: decision)

    def _save_once(self, callback: Any, method: str, *args: Any) -> None:
        """Runs that method of a ModelCheckpoint on one replica, and gives all its resulting state."""

        def save() -> Any:
            getattr(type(callback), method)(callback, *args)
            return move_data_to_device(_state_of(callback), "cpu")

        purpose = f"{callback.state_key} {method}"
        state = self.run.once(purpose, save) if self.run else save()
        _load_state(callback, state)
