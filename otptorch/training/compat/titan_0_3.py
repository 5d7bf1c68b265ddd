"""torchtitan 0.3.0: where its config and its trainer keep what `titan/trainer.py` needs.

`titan_0_4.py` has the same names for the next release.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchtitan.components import metrics
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optimizer import OptimizersContainer
from torchtitan.distributed import utils as dist_utils
from torchtitan.models.common.attention import FlexAttention, ScaledDotProductAttention, VarlenAttention
from torchtitan.tools.logging import init_logger
from torchtitan.trainer import Trainer

from otptorch.training.compat import (
    titan_bf16_states,
    titan_pipeline,
    titan_spmd,
    titan_tensorboard,
    titan_timeout,
)
from otptorch.training.compat.titan_experiment import convert
from otptorch.training.state.tensors import local


def start_logging() -> None:
    init_logger()


def adapt_config(config: Any) -> Any:
    """The config to train with, on any device."""
    titan_timeout.apply()
    titan_tensorboard.apply(metrics)
    if hasattr(config, "fault_tolerance"):
        optimizer = convert(config.optimizer, OptimizersContainer.Config)
        checkpoint = convert(config.checkpoint, CheckpointManager.Config)
        config = convert(config, Trainer.Config, optimizer=optimizer, checkpoint=checkpoint)
    titan_spmd.adapt_config(config)
    return config


def adapt_config_to_cpu(config: Any) -> None:
    config.training.disable_cuda_graphs = True
    # Checkpoints name the mesh that they were sharded on, and those from a CPU have always had this one.
    config.parallelism.spmd_backend = "partial_dtensor"
    # Neither has a backward pass on the CPU. Attention is then causal across documents, not within each.
    for kind in (FlexAttention.Config, VarlenAttention.Config):
        for _, _, parent, field in list(config.model_spec.model.traverse(kind)):
            setattr(parent, field, ScaledDotProductAttention.Config())


def checkpoint_config(config: Any) -> Any:
    """The section on checkpoints, or None if they are turned off."""
    if config.checkpoint.enable:
        return config.checkpoint
    return None


def only_creates_seed_checkpoint(config: Any) -> bool:
    return bool(config.checkpoint.create_seed_checkpoint)


class Titan03Adapter:
    """A trainer that has been built, and the places where a Replica steps into it."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.device = trainer.device
        self.model_parts = trainer.model_parts
        self.optimizers = trainer.optimizers
        self.parallel_dims = trainer.parallel_dims
        self.has_loss = not self.parallel_dims.pp_enabled or trainer.pp_has_last_stage
        self.stateful = {
            "optimizer": trainer.optimizers,
            "scheduler": trainer.lr_schedulers,
            "trainer": trainer,
        }
        self._load = trainer.checkpointer.load
        self._save = trainer.checkpointer.save
        self._step_optimizers = trainer.optimizers.step
        if self.parallel_dims.pp_enabled:
            titan_pipeline.adapt(trainer.pp_schedule)
        titan_bf16_states.adapt(trainer.config.optimizer, trainer.optimizers)

    @property
    def steps_done(self) -> int:
        """Between steps, how many TorchTitan believes that it has taken."""
        return int(self.trainer.step)

    @steps_done.setter
    def steps_done(self, steps: int) -> None:
        self.trainer.step = steps

    def load_checkpoint(self) -> None:
        """Load what the config names, if anything, with TorchTitan's own checkpointer."""
        self._load(step=self.trainer.config.checkpoint.load_step)

    def export(self, step: int) -> None:
        """Write TorchTitan's own last checkpoint, if the config asks for checkpoints."""
        self._save(step, last_step=True)
        self.trainer.checkpointer.maybe_wait_for_saving()

    def replace_checkpoints(self, load: Callable[[], object]) -> None:
        """The loop calls `load` where it would load a checkpoint, and saves none."""
        self.trainer.checkpointer.load = lambda **_: load()
        self.trainer.checkpointer.save = lambda *args, **kwargs: False

    def replace_reading(self, read: Callable[[Any], Iterator[Any]]) -> None:
        """The loop takes its batches from `read(loader)`."""
        generate = self.trainer.batch_generator
        self.trainer.batch_generator = lambda loader: generate(read(loader))

    def update(self) -> None:
        """Change the weights by the gradients, which have been clipped already."""
        self._step_optimizers()

    def replace_update(
        self, average: Callable[[torch.Tensor], object], step: Callable[[torch.Tensor], object]
    ) -> None:
        """Each step calls `average` before it clips, and then `step`, which calls `update` or skips it.

        Both get this rank's share of the loss.
        """
        forward_backward = self.trainer.forward_backward_step
        train_step = self.trainer.train_step
        clip = dist_utils.clip_grad_norm_
        losses: list[torch.Tensor] = []

        def keep_loss(**inputs: Any) -> torch.Tensor:
            loss: torch.Tensor = forward_backward(**inputs)
            losses.append(local(loss).clone())  # A CUDA graph writes each loss to the same memory.
            return loss

        def average_and_clip(*args: Any, **kwargs: Any) -> Any:
            average(torch.stack(losses).sum())
            return clip(*args, **kwargs)

        def step_and_forget() -> None:
            step(torch.stack(losses).sum())
            losses.clear()

        def tolerant_train_step(batches: Any) -> None:
            losses.clear()
            try:
                train_step(batches)
            except RuntimeError as error:
                # When it logs, TorchTitan stops at a loss that is not finite. By then `step` has skipped
                # that update, and the Replica counts such steps itself.
                if losses or not str(error).startswith("Loss is not finite"):
                    raise

        self.trainer.forward_backward_step = keep_loss
        self.trainer.train_step = tolerant_train_step
        self.optimizers.step = step_and_forget
        dist_utils.clip_grad_norm_ = average_and_clip


def adapt_trainer(trainer: Any) -> Titan03Adapter:
    """Both releases' adapters have the same attributes and methods."""
    return Titan03Adapter(trainer)
