"""The demo's TorchTitan config: the first layers of TorchTitan's debug Llama."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torchtitan.trainer import Trainer

from otptorch.training.compat import titan_releases
from otptorch.training.compat.titan_experiment import convert
from otptorch.training.demo.corpus import VOCABULARY

_LAYERS = 2
_SEQUENCE_LENGTH = 64
_SEQUENCES_IN_A_BATCH = 2

_release = importlib.import_module(f"{__name__}_{titan_releases.installed().suffix}")


def small_llama_config(corpus: Path, outputs: Path, steps: int, seed: int) -> Any:
    """A model small enough for a CPU, which reads the documents and the tokenizer in the folder `corpus`."""
    config, model, schedule = _release.debug_llama(
        corpus / "corpus.json", _SEQUENCE_LENGTH, _SEQUENCES_IN_A_BATCH
    )
    model.layers = model.layers[:_LAYERS]
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = VOCABULARY
    schedule.warmup_steps = min(20, steps)
    schedule.decay_ratio = 0.5
    schedule.min_lr_factor = 0.1
    config.loss.global_vocab_size = VOCABULARY
    config.hf_assets_path = str(corpus)
    config.dump_folder = str(outputs)
    config.debug.seed = seed
    config.metrics.log_freq = 10
    config.metrics.disable_color_printing = True
    config.training.steps = steps
    config.training.disable_cuda_graphs = True
    if not torch.cuda.is_available():
        config.training.mixed_precision_param = "float32"  # Most CPUs only emulate bfloat16.
    return config


def with_hook(config: Any, before_step: Callable[[int], None]) -> Any:
    """The same config, for a trainer that first calls `before_step` with the number of steps done."""

    class HookedTrainer(Trainer):  # type: ignore[misc]
        # TorchTitan finds the class that a config builds through a nested class of exactly this name.
        @dataclass(kw_only=True, slots=True)
        class Config(Trainer.Config):  # type: ignore[misc]
            pass

        def train_step(self, batches: Any) -> None:
            before_step(_release.steps_done(self))
            super().train_step(batches)

    return convert(config, HookedTrainer.Config)
