"""The Trainer's loop over epochs and steps, on a Replica.

The Trainer's own loop cannot be used, since the number of batches in a step varies here, and a heal may move
a replica to another step or epoch. This one takes its place, and so uses the Trainer's private members.
"""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers.optimization import GreedyLR
from transformers.trainer_callback import ExportableState

from otptorch.integrations.common.accelerated import source_of, to_device
from otptorch.integrations.common.patching import replaced
from otptorch.integrations.common.run import FrameworkRun
from otptorch.integrations.common.step import FrameworkStep
from otptorch.integrations.transformers.reporters import Reporters
from otptorch.training.loop.averaging.tripwire import Tripwire
from otptorch.training.loop.framework import FrameworkReplica

# What the Trainer adds up between two of its logs.
_COUNTERS = ("_total_loss_scalar", "_globalstep_last_logged", "current_flos", "_initial_global_step")


class _StepFigures(NamedTuple):
    """What the Trainer logs of a step, beside its loss."""

    grad_norm: Any = None
    learning_rate: float | None = None


class TrainerLoop:
    """One training. It calls the same methods and callbacks as the Trainer's own loop, in the same order.

    Making it joins the job, so that the Trainer's state is the job's by the time of `on_train_begin`.
    """

    def __init__(self, trainer: Any, replica: FrameworkReplica, model: torch.nn.Module, loader: Any) -> None:
        self.replica = replica
        self._trainer = trainer
        self._model = model
        self._loader = loader
        self._first_step = trainer.state.global_step
        # What a heal has brought for the counters, which the Trainer sets to 0 after we have joined.
        self._counters: dict[str, float] = {}
        self._is_looping = False
        # Whether the loss is divided by `num_items_in_batch`, once a microbatch has shown that.
        # Compiled code is not watched for it, and is taken to use it.
        self._uses_count: bool | None = None
        if trainer.args.torch_compile:
            self._uses_count = True
        self.run = FrameworkRun(
            replica,
            model,
            [trainer.optimizer.optimizer],
            source_of(loader),
            scaler=trainer.accelerator.scaler,
            stateful={"scheduler": trainer.lr_scheduler, "trainer": self},
            step=self._first_step,
            place=trainer._resumed_at,
        )
        self.run.last_step = trainer.state.max_steps
        self.run.planned_steps = trainer.state.max_steps
        self._reporters = Reporters(trainer, replica)
        self.run.begin_step()
        self.has_joined_late = self.run.steps_done > self._first_step
        self._count_steps()

    # The Trainer's part of the job's state.

    def _exportable_callbacks(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, ExportableState)]

    def state_dict(self) -> bytes:
        """The Trainer's state, its counters and those of its callbacks that can be exported."""
        trainer = self._trainer
        counters = self._counters
        if self._is_looping:
            counters = {name: getattr(trainer, name) for name in _COUNTERS}
            counters["loss"] = float(trainer._tr_loss)
        # Whether a process is the main one is each replica's own affair.
        state = {name: value for name, value in vars(trainer.state).items() if "process_zero" not in name}
        callbacks = [each.state().get("attributes", {}) for each in self._exportable_callbacks()]
        return pickle.dumps((state, counters, callbacks))

    def load_state_dict(self, saved: bytes) -> None:
        state, self._counters, callbacks = pickle.loads(saved)
        # These follow from the arguments, which a resume may have changed.
        for name in ("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps"):
            del state[name]
        vars(self._trainer.state).update(state)
        for callback, attributes in zip(self._exportable_callbacks(), callbacks, strict=False):
            vars(callback).update(attributes)
        if self._is_looping:  # This may be in the middle of a step, whose loss is then added to them.
            self._take_counters()

    def _take_counters(self) -> None:
        """Gives the Trainer the counters that the last heal has brought, if it has not had them."""
        counters = dict(self._counters)
        self._counters = {}
        if counters:
            self._trainer._tr_loss.fill_(counters.pop("loss"))
            vars(self._trainer).update(counters)

    def _count_steps(self) -> None:
        """Sets the Trainer's step and epoch from the run's, which a step or a heal may have moved."""
        trainer = self._trainer
        epoch, row = self.run.place
        trainer.state.global_step = self.run.steps_done
        rows = self.run.rows_in_epoch or trainer.state.max_steps * trainer.args.gradient_accumulation_steps
        trainer.state.epoch = epoch + row / rows

    # The loop.

    def _tell(self, event: str) -> None:
        """Calls one hook of all callbacks, such as "on_step_end"."""
        trainer = self._trainer
        trainer.control = getattr(trainer.callback_handler, event)(
            trainer.args, trainer.state, trainer.control
        )

    def run_epochs(self, ignore_keys: list[str] | None, start_time: float) -> None:
        """Runs all epochs in one call, since a heal may move us to another.

        The Trainer has called `on_epoch_begin` for the first.
        """
        trainer, run = self._trainer, self.run
        self._take_counters()
        self._is_looping = True
        figures = _StepFigures()

        def log_save_evaluate() -> None:
            self._reporters.follow()
            trainer._maybe_log_save_evaluate(
                trainer._tr_loss,
                figures.grad_norm,
                self._model,
                None,  # There is no trial, since a hyperparameter search is refused.
                run.place.epoch,
                ignore_keys,
                start_time,
                learning_rate=figures.learning_rate,
            )

        while self._begin_step():
            outcome = self._take_step()
            if outcome is None:
                continue
            figures = outcome
            self._tell("on_step_end")
            log_save_evaluate()
            is_stopped = trainer.control.should_epoch_stop or trainer.control.should_training_stop
            if is_stopped or not run.rows_ahead(1):
                self._tell("on_epoch_end")
                log_save_evaluate()
                was_last = run.place.epoch + 1 >= trainer.state.num_train_epochs
                if was_last or trainer.control.should_training_stop:
                    break
                self._tell("on_epoch_begin")
                run.next_epoch()
        trainer.control.should_training_stop = True

    def _begin_step(self) -> bool:
        """False once there is no more to train. It may heal, and so move the Trainer's counts."""
        run = self.run
        goes_on = run.begin_step()
        self._count_steps()
        self._reporters.follow()
        return goes_on and run.steps_done < self._trainer.state.max_steps and run.find_row()

    def _take_step(self) -> _StepFigures | None:
        """Computes our share of one step, and updates. None if the others have taken it without us."""
        trainer, run = self._trainer, self.run
        steps_before = run.steps_done
        self._tell("on_step_begin")
        trainer.optimizer.train()  # After an evaluation, even if we are dealt no microbatch.
        step = run.deal(trainer.args.gradient_accumulation_steps)
        trainer.current_gradient_accumulation_steps = step.rows
        while step.take():
            trainer.accelerator.gradient_state._set_sync_gradients(not step.has_more)
            self._compute(step)
            if step.has_more:
                self._tell("on_substep_end")
        trainer.accelerator.gradient_state._set_sync_gradients(True)
        means = step.means

        grad_norm = None
        if trainer.args.max_grad_norm > 0:
            grad_norm = trainer._clip_grad_norm(self._model)
        grad_norm = trainer._get_grad_norm(self._model, grad_norm=grad_norm)
        self._tell("on_pre_optimizer_step")
        is_taken = step.update()
        if run.steps_done == steps_before:
            return None
        self._tell("on_optimizer_step")
        learning_rate = trainer._get_learning_rate()
        has_overflowed = trainer.accelerator.scaler is not None and not is_taken
        waits_for_metric = isinstance(
            trainer.lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau | GreedyLR
        )
        if not (has_overflowed or waits_for_metric):
            trainer.optimizer._opt_called = True  # Or the scheduler warns that it has come first.
            trainer.lr_scheduler.step()
        self._model.zero_grad()
        self._count_steps()
        self._add_up(means, step.size)
        self._reporters.follow()
        return _StepFigures(grad_norm, learning_rate)

    def _add_up(self, means: dict[str, float], microbatches: int) -> None:
        """Adds the whole job's figures for a step to the Trainer's running totals, so that its logs are
        right.
        """
        trainer = self._trainer
        loss = trainer._tr_loss.new_tensor(means.get("loss", torch.nan))
        if not loss.isfinite() and trainer.args.logging_nan_inf_filter:
            # As the Trainer does, count the mean since the last log in its place.
            loss = trainer._tr_loss / max(1, trainer.state.global_step - 1 - trainer._globalstep_last_logged)
        trainer._tr_loss += loss
        trainer.current_flos += means.get("flos", 0.0) * microbatches
        trainer.state.num_input_tokens_seen += round(means.get("tokens", 0.0) * microbatches)

    def _compute(self, step: FrameworkStep) -> None:
        """One microbatch, through the Trainer's `training_step`, with its loss weighed on the way to
        backward.
        """
        trainer, accelerator = self._trainer, self._trainer.accelerator
        assert step.dealt is not None
        inputs = to_device(step.dealt.batch, self._loader)
        _, count = trainer.get_batch_samples(iter([inputs]), 1, trainer.args.device)
        weight = 0
        if count is not None:
            weight = round(float(count) * trainer.get_tp_size() * trainer.get_cp_size())
            count = torch.as_tensor(count) + (not weight)  # A batch without a label must not make 0 / 0.
        # Many losses are offered the count and ignore it. Those are plain means, as they are without us.
        tripwire = Tripwire()
        if count is not None and self._uses_count is None:
            tripwire.watch(count)
        backward: Callable[..., None] = accelerator.backward

        def weighed_backward(loss: torch.Tensor, **options: Any) -> None:
            tripwire.release()
            if self._uses_count is None:
                self._uses_count = tripwire.is_tripped
            if self._uses_count and count is not None:
                backward(step.weigh_by_count(loss, weight), **options)
            else:
                backward(step.weigh(loss, step.rows), **options)

        with replaced(accelerator, "backward", weighed_backward):
            trainer.training_step(self._model, inputs, count)
        self._measure(inputs)

    def _measure(self, inputs: Any) -> None:
        """Records a microbatch's operations and tokens, for `_add_up` to total over all replicas."""
        trainer = self._trainer
        self.replica.record(flos=float(trainer.floating_point_ops(inputs)))
        if trainer.args.include_num_input_tokens_seen != "no":
            before = trainer.state.num_input_tokens_seen
            trainer._track_num_input_tokens(inputs)
            self.replica.record(tokens=trainer.state.num_input_tokens_seen - before)
            trainer.state.num_input_tokens_seen = before

    def finish(self) -> None:
        self.run.finish()
        self._count_steps()
        self._reporters.follow()
