"""torchtitan 0.4.0: where its config and its trainer keep what `titan/trainer.py` needs.

`titan_0_3.py` has the same names for the release before.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optim import Optim, OptimizersContainer
from torchtitan.observability import metrics
from torchtitan.observability.logging import init_logger
from torchtitan.trainer import Trainer

from otptorch.training.compat import titan_cpu_attention, titan_tensorboard
from otptorch.training.compat.titan_experiment import convert


def start_logging() -> None:
    init_logger()


def adapt_config(config: Any) -> Any:
    """The config to train with, on any device."""
    titan_tensorboard.apply(metrics)
    if hasattr(config, "fault_tolerance"):
        optimizer = convert(config.optim.optimizer, OptimizersContainer.Config)
        optim = convert(config.optim, Optim.Config, optimizer=optimizer)
        checkpointer = config.checkpointer and convert(config.checkpointer, CheckpointManager.Config)
        config = convert(config, Trainer.Config, optim=optim, checkpointer=checkpointer)
    # A heal gives the optimizer new tensors, and a captured graph would go on updating the old ones.
    config.optim.enable_cuda_graph = False
    return config


def adapt_config_to_cpu(config: Any) -> None:
    # These regions are tuned for GPUs, and on a CPU each would need a C++ compiler at run time.
    config.model.local_compile_regions = []
    titan_cpu_attention.adapt_config(config.model)


def checkpoint_config(config: Any) -> Any:
    """The section on checkpoints, or None if they are turned off."""
    return config.checkpointer


def only_creates_seed_checkpoint(config: Any) -> bool:
    return bool(config.create_seed_checkpoint)


class Titan04Adapter:
    """A trainer that has been built, and the places where a Replica steps into it."""

    def __init__(self, trainer: Any) -> None:
        engine = trainer.engine
        self.trainer = trainer
        self.device = engine.device
        self.model_parts = engine.model_parts
        self.optimizers = engine.optim.optimizers
        self.parallel_dims = engine.parallelism_context
        self.has_loss = engine.pp_has_last_stage
        self.stateful = {
            "optimizer": engine.optim.optimizers,
            "scheduler": engine.optim.lr_schedulers,
            "trainer": engine,
        }
        if engine.optim.ema is not None:
            self.stateful["ema"] = engine.optim.ema
        self.batches_per_step = trainer.gradient_accumulation_steps * trainer.num_pp_microbatches
        self._engine = engine
        self._load = engine.load_checkpoint
        self._clip_and_step = engine.optim._run_update
        self._gradient_norm = torch.tensor(math.nan)

    @property
    def steps_done(self) -> int:
        """Between steps, how many TorchTitan believes that it has taken."""
        return int(self._engine.num_completed_steps)

    @steps_done.setter
    def steps_done(self, steps: int) -> None:
        self._engine.num_completed_steps = steps

    def load_checkpoint(self) -> None:
        """Load what the config names, if anything, with TorchTitan's own checkpointer."""
        self._load()

    def export(self, step: int) -> None:
        """Write TorchTitan's own last checkpoint, if the config asks for checkpoints."""
        if self.trainer.config.checkpointer is not None:
            self._engine.checkpointer.save(step, last_step=True)
            self._engine.checkpointer.maybe_wait_for_saving()

    def replace_checkpoints(self, load: Callable[[], object]) -> None:
        """The loop calls `load` where it would load a checkpoint, and saves none."""
        self._engine.load_checkpoint = load
        self._engine.save_checkpoint = lambda **_: False

    def metered(self, batches: list[Any]) -> Iterator[Any]:
        """The batches as `train_step` takes them: through the trainer's generator, which counts tokens."""
        yield from self.trainer.microbatch_generator(batches)

    def update(self) -> None:
        """Clip the gradients, and change the weights by them."""
        self._gradient_norm = self._clip_and_step(torch.zeros((), device=self.device))

    def replace_update(
        self, before_clipping: Callable[[torch.Tensor], None], step: Callable[[], object]
    ) -> None:
        """`before_clipping` gets this rank's share of the loss. `step` calls `update`, or skips it.

        A skipped step also skips TorchTitan's assertion that the gradients are finite, which on a GPU would
        spoil the process for good.
        """

        def run_update(loss: torch.Tensor | None) -> torch.Tensor:
            if loss is not None:
                before_clipping(loss)
            self._gradient_norm = torch.tensor(math.nan)  # What is logged if the step is skipped.
            step()
            return self._gradient_norm

        self._engine.optim._run_update = run_update

    def tolerating_bad_loss(self, train_step: Callable[[], object]) -> None:
        """This release looks at the loss only in its update."""
        train_step()

    def step_without_batch(self) -> None:
        """The end of a `train_step`, for a replica whose gradients have all come from others."""
        self._engine.loss = None
        self._engine.optim_step()


def adapt_trainer(trainer: Any) -> Titan04Adapter:
    """Both releases' adapters have the same attributes and methods."""
    return Titan04Adapter(trainer)
