"""torchtitan 0.3.0 on torch 2.13: its default way to shard a model, `spmd_types`, needs torch 2.14.

FSDP in torch 2.13 refuses the plain tensors that this backend hands it, on any device, so no replica of
several ranks would start. `partial_dtensor` gives the same parallelisms with DTensors.
"""

from typing import Any

import torch


def adapt_config(config: Any) -> None:
    if torch.__version__ < "2.14" and config.parallelism.spmd_backend == "spmd_types":
        config.parallelism.spmd_backend = "partial_dtensor"
