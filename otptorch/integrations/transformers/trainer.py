"""The Trainer's methods that act otherwise in a job with replicas."""

from functools import partial
from typing import Any

import torch
import transformers
from transformers.trainer_utils import EvalLoopOutput

from otptorch.integrations.common.accelerated import refuse_engine, require_fit_accelerator, share_evaluation
from otptorch.integrations.common.batches import InRows
from otptorch.integrations.common.run import EpochPlace, job_replica
from otptorch.integrations.transformers.loop import TrainerLoop
from otptorch.training.loop.framework import FrameworkReplica
from otptorch.training.protocol.sync import UnfitLoop
from otptorch.training.rank.vitals import vitals


class Trainer(transformers.Trainer):
    """Use it in place of `transformers.Trainer`. Outside a job with replicas, it is just that.

    It takes the same arguments. To replicate a subclass of `transformers.Trainer`, put this class after it:
    `class Mine(Seq2SeqTrainer, Trainer): ...`

    Example:
        ```python
        from otptorch.integrations.transformers import Trainer

        Trainer(model=model, args=arguments, train_dataset=dataset).train()
        ```
    """

    # These are None outside a job, and the second also until training begins. There is no `__init__` to set
    # them in, so that the Trainer's own signature stays.
    _replica: FrameworkReplica | None = None
    _training: TrainerLoop | None = None
    # True in an evaluation that every replica comes to. One that the script calls may be on one alone.
    _evaluates_together = False

    def create_accelerator_and_postprocess(self) -> None:
        self._replica = job_replica()
        if self._replica and self.args.deepspeed:
            raise refuse_engine("DeepSpeed")
        if self._replica and self.args.auto_find_batch_size:
            raise UnfitLoop("auto_find_batch_size could give each replica another batch size. Leave it out")
        super().create_accelerator_and_postprocess()
        if self._replica:
            require_fit_accelerator(self._replica, self.accelerator, "use_cpu=True in TrainingArguments")

    @property
    def _writes(self) -> bool:
        """Whether this replica may write files now: it is the writer, or is doing a `once` for all."""
        if self._training and self._training.run.is_in_once:
            return True
        return self._replica is None or self._replica.is_writer

    def is_world_process_zero(self) -> bool:
        return super().is_world_process_zero() and self._writes

    def is_local_process_zero(self) -> bool:
        return super().is_local_process_zero() and self._writes

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        if self._replica:
            raise UnfitLoop("hyperparameter_search trains many models. Give each trial its own launch")
        return super().hyperparameter_search(*args, **kwargs)

    def get_total_train_batch_size(self, args: Any) -> int:
        size: int = super().get_total_train_batch_size(args)
        if self._replica:
            return size * self._replica.lanes
        return size

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if self._replica:
            # The steps in an epoch, and so the schedule, follow from its length in rows.
            dataloader = InRows(dataloader, self._replica.lanes)
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        # Where the Trainer's own checkpoint has left off, for `TrainerLoop` to begin at.
        self._resumed_at = EpochPlace(*super()._init_training_state(*args, **kwargs))
        return self._resumed_at

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any
    ) -> Any:
        model, loader = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        if self._replica:
            # The Trainer would do this in its own loop, and we need it before we shuffle.
            if resume_from_checkpoint:
                self._load_rng_state(resume_from_checkpoint)
            self._training = TrainerLoop(self, self._replica, model, loader)
        return model, loader

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        """In a job, the first call runs all epochs, and then tells the Trainer to stop."""
        if self._training is None:
            super()._run_epoch(*args, **kwargs)
        else:
            self._training.run_epochs(kwargs["ignore_keys_for_eval"], kwargs["start_time"])

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if self._training is None:
            return super()._finalize_training(*args, **kwargs)
        self._training.finish()
        limit = self.args.save_total_limit
        if not self.is_world_process_zero():  # With a limit, it would remove checkpoints too.
            self.args.save_total_limit = None
        try:
            return super()._finalize_training(*args, **kwargs)
        finally:
            self.args.save_total_limit = limit

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """This is an evaluation that the Trainer has scheduled, so every replica comes to it."""
        training = self._training
        if training is None:
            return super()._evaluate(*args, **kwargs)
        if training.has_joined_late and training.run.is_mid_step:  # It is `eval_on_start`, which is past.
            return {}
        self._evaluates_together = True
        try:
            return super()._evaluate(*args, **kwargs)
        finally:
            self._evaluates_together = False

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        evaluate_here = vitals.slow(None)(partial(super().evaluation_loop, dataloader, *args, **kwargs))
        if not (self._training and self._evaluates_together):
            return evaluate_here()
        run = self._training.run
        prefix = kwargs.get("metric_key_prefix", "eval")
        if kwargs.get("prediction_loss_only"):
            output = self._share_evaluation(run.replica, dataloader, prefix)
            if output is not None:
                return output
        # What follows from the metrics must be the same everywhere, whatever the kernels' rounding.
        output = evaluate_here()
        return output._replace(metrics=run.once(f"metrics {prefix}", lambda: output.metrics))

    def _share_evaluation(self, replica: FrameworkReplica, dataloader: Any, prefix: str) -> Any:
        """With no predictions to gather, each replica takes a share of the batches. None for a stream."""

        def losses_of(batch: Any) -> torch.Tensor:
            loss, _, _ = self.prediction_step(self.model, batch, prediction_loss_only=True)
            if loss is None:
                return torch.zeros(0)
            each: torch.Tensor = self.accelerator.gather_for_metrics(loss.repeat(self.args.eval_batch_size))
            return each

        self.model.eval()
        self.optimizer.eval()  # A schedule-free optimizer puts its averaged weights in place.
        results = share_evaluation(replica, f"{prefix} at step {replica.steps_done}", dataloader, losses_of)
        if results is None:
            return None
        losses = torch.cat([torch.zeros(0), *results])
        if self.args.logging_nan_inf_filter and losses.isfinite().any():  # As from a batch without a label.
            losses = losses[losses.isfinite()]
        metrics = {f"{prefix}_loss": losses.mean().item()} if len(losses) else {}
        return EvalLoopOutput(None, None, metrics, len(dataloader.dataset))

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        vitals.progress += 1
        return super().prediction_step(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """One replica saves for all. The others learn from it which checkpoint is the best."""
        save = partial(super()._save_checkpoint, *args, **kwargs)
        if self._training is None:
            save()
            return

        def save_and_find_best() -> str | None:
            if self.args.push_to_hub and self.hub_model_id is None:  # Only replica 0 has done this.
                self.init_hf_repo()
            save()
            best: str | None = self.state.best_model_checkpoint
            return best

        self.store_flos()
        self.state.best_model_checkpoint = self._training.run.once("checkpoint", save_and_find_best)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        save = partial(super().save_model, output_dir, _internal_call)
        if self._training:
            self._training.run.write(f"model in {output_dir}", save, on_all_ranks=self.is_fsdp_enabled)
        elif self._writes:
            save()
