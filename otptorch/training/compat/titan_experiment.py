"""torchtitan 0.3.0: the trainer in `experiments.torchft` cannot be healed safely.

It registers no state unless checkpoints are on, sends a stale copy of the optimizer's, exports during
FSDP's forward pass, runs a collective to export fused QKV, counts steps that were not committed, and
keeps the data position on disk. So its configs are run by the ordinary trainer, under a Replica.
"""

import dataclasses
from typing import Any

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optimizer import OptimizersContainer
from torchtitan.trainer import Trainer


def _as(kind: Any, config: Any, **changes: Any) -> Any:
    return kind(**{field.name: getattr(config, field.name) for field in dataclasses.fields(kind)} | changes)


def ordinary(config: Any) -> Any:
    if not hasattr(config, "fault_tolerance"):
        return config
    optimizer, checkpoint = (
        _as(OptimizersContainer.Config, config.optimizer),
        _as(CheckpointManager.Config, config.checkpoint),
    )
    return _as(Trainer.Config, config, optimizer=optimizer, checkpoint=checkpoint)
