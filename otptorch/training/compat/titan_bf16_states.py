"""torchtitan 0.3.0: with `fused_opt_states_bf16`, loading a state turns Adam's moments into float32.

A healed replica would then round differently from its donor, and drift away from it.
"""

from typing import Any

import torch


def _narrow(optimizer: torch.optim.Optimizer) -> None:
    for state in optimizer.state.values():
        state.update({name: value.bfloat16() for name, value in state.items() if "exp_avg" in name})


def adapt(config: Any, container: Any) -> None:
    """If that config keeps the moments in bfloat16, turn them back after each load."""
    if config.implementation == "fused_opt_states_bf16":
        for optimizer in container.optimizers:
            optimizer.register_load_state_dict_post_hook(_narrow)
