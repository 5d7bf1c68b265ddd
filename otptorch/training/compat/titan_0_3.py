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
        self.batches_per_step = (
            trainer.gradient_accumulation_steps * trainer.num_pipeline_parallel_microbatches
        )
        self._clip = dist_utils.clip_grad_norm_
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

    def metered(self, batches: list[Any]) -> Iterator[Any]:
        """The batches as `train_step` takes them: through the trainer's generator, which counts tokens."""
        yield from self.trainer.batch_generator(batches)

    def update(self) -> None:
        """Change the weights by the gradients, which have been clipped already."""
        self._step_optimizers()

    def replace_update(
        self, before_clipping: Callable[[torch.Tensor], None], step: Callable[[], object]
    ) -> None:
        """`before_clipping` gets this rank's share of the loss. `step` calls `update`, or skips it."""
        forward_backward = self.trainer.forward_backward_step
        losses: list[torch.Tensor] = []

        def keep_loss(**inputs: Any) -> torch.Tensor:
            loss: torch.Tensor = forward_backward(**inputs)
            losses.append(local(loss).clone())  # A CUDA graph writes each loss to the same memory.
            return loss

        def clip_later(*args: Any, **kwargs: Any) -> Any:
            loss = torch.stack(losses).sum()
            losses.clear()
            before_clipping(loss)
            return self._clip(*args, **kwargs)

        self.trainer.forward_backward_step = keep_loss
        self.optimizers.step = step
        dist_utils.clip_grad_norm_ = clip_later

    def tolerating_bad_loss(self, train_step: Callable[[], object]) -> None:
        """Call `train_step`. When it logs, it would stop at a loss that is not finite, whose update we have
        skipped.
        """
        try:
            train_step()
        except RuntimeError as error:
            if not str(error).startswith("Loss is not finite"):
                raise

    def step_without_batch(self) -> None:
        """The end of a `train_step`, for a replica whose gradients have all come from others."""
        self._clip(
            [parameter for part in self.model_parts for parameter in part.parameters()],
            self.trainer.config.training.max_norm,
            foreach=True,
            pp_mesh=self.parallel_dims.get_optional_mesh("pp"),
            ep_enabled=self.parallel_dims.ep_enabled,
        )
        self.optimizers.step()
        self.trainer.lr_schedulers.step()


def adapt_trainer(trainer: Any) -> Titan03Adapter:
    """Both releases' adapters have the same attributes and methods."""
    return Titan03Adapter(trainer)
