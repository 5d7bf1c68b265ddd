"""The part of the demo's config that is particular to TorchTitan 0.3."""

import json
from pathlib import Path
from typing import Any

import datasets
from torchtitan.hf_datasets import DatasetConfig
from torchtitan.hf_datasets.text_datasets import DATASETS
from torchtitan.models.llama3.config_registry import llama3_debugmodel_ce_loss


def _load(path: str) -> Any:
    # In memory: load_dataset would keep a cache in the home folder, and report the use to the Hub.
    return datasets.Dataset.from_dict({"text": json.loads(Path(path).read_bytes())})


def debug_llama(documents: Path, length: int, sequences: int) -> tuple[Any, Any, Any]:
    """A trainer's config, and its sections for the model and for the learning rate's schedule."""
    DATASETS["demo"] = DatasetConfig(str(documents), _load, lambda sample: sample["text"])
    config = llama3_debugmodel_ce_loss()
    config.dataloader.dataset = "demo"
    config.activation_checkpoint = None
    config.training.seq_len = length
    config.training.local_batch_size = sequences
    return config, config.model_spec.model, config.lr_scheduler


def steps_done(trainer: Any) -> int:
    """Call it inside a step. This release has counted that step already."""
    return int(trainer.step) - 1
