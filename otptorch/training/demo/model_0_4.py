"""The part of the demo's config that is particular to TorchTitan 0.4."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchtitan.components.data import ConcatThenSplitPackingConfig, GrainDataLoader, SingleDatasetConfig
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW
from torchtitan.config import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.llama3 import build_model_config
from torchtitan.trainer import Trainer


@dataclass
class _Documents:
    """The config of a data source, whose `build` reads the demo's corpus into memory."""

    path: str

    def build(self) -> list[dict[str, str]]:
        return [{"text": text} for text in json.loads(Path(self.path).read_bytes())]


def debug_llama(documents: Path, length: int, sequences: int) -> tuple[Any, Any, Any]:
    """A trainer's config, and its sections for the model and for the learning rate's schedule."""
    parallelism = ParallelismConfig()
    # The default, varlen, needs a FlashAttention package of its own on newer GPUs.
    model = build_model_config("debugmodel", parallelism=parallelism, seq_len=length, attn_backend="flex")
    model.local_compile_regions = []  # Compiling would take longer than the training.
    dataset = SingleDatasetConfig(source=_Documents(str(documents)), processor=TextProcessor.Config())
    config = Trainer.Config(
        model=model,
        parallelism=parallelism,
        loss=CrossEntropyLoss.Config(),
        training=TrainingConfig(
            max_context_length=length, num_tokens_per_microbatch_per_dp_rank=sequences * length
        ),
        dataloader=GrainDataLoader.Config(
            dataset=ConcatThenSplitPackingConfig(dataset=dataset), shuffle=False
        ),
        activation_remat=None,
    )
    config.optim.optimizer.optimizers = [AdamW.Config(pattern=".*", lr=8e-4)]
    return config, model, config.optim.lr_scheduler


def steps_done(trainer: Any) -> int:
    return int(trainer.engine.num_completed_steps)
