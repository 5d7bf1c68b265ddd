"""The demo's TorchTitan config: the first layers of TorchTitan's debug Llama."""

import json
from pathlib import Path
from typing import Any

import datasets
import torch
from torchtitan.hf_datasets import DatasetConfig
from torchtitan.hf_datasets.text_datasets import DATASETS
from torchtitan.models.llama3.config_registry import llama3_debugmodel_ce_loss

from otptorch.training.demo.corpus import VOCABULARY

_LAYERS = 2


def _load(path: str) -> Any:
    # In memory: load_dataset would keep a cache in the home folder, and report the use to the Hub.
    return datasets.Dataset.from_dict({"text": json.loads(Path(path).read_bytes())})


def small_llama_config(corpus: Path, outputs: Path, steps: int, seed: int) -> Any:
    DATASETS["demo"] = DatasetConfig(str(corpus / "corpus.json"), _load, lambda sample: sample["text"])
    config = llama3_debugmodel_ce_loss()
    model = config.model_spec.model
    model.layers = model.layers[:_LAYERS]
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = VOCABULARY
    config.loss.global_vocab_size = VOCABULARY
    config.hf_assets_path, config.dump_folder = str(corpus), str(outputs)
    config.dataloader.dataset = "demo"
    config.activation_checkpoint = None
    config.debug.seed = seed
    config.metrics.log_freq, config.metrics.disable_color_printing = 10, True
    config.lr_scheduler.warmup_steps, config.lr_scheduler.min_lr_factor = min(20, steps), 0.1
    config.lr_scheduler.decay_ratio = 0.5
    config.training.steps, config.training.seq_len, config.training.local_batch_size = steps, 64, 2
    config.training.disable_cuda_graphs = True
    if not torch.cuda.is_available():
        config.training.mixed_precision_param = "float32"  # Most CPUs only emulate bfloat16.
    return config
