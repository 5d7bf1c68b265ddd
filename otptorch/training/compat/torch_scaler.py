"""What a GradScaler remembers of each optimizer between two calls of its `update`. torch 2.11 to 2.16.

It has no public way to ask what it found, or to let an optimizer step again before the scale changes.
"""

from typing import Any


def forget(scaler: Any, optimizer: Any) -> bool:
    """Let it unscale and step that optimizer anew. Returns whether it had found an overflow there."""
    memory = scaler._per_optimizer_states.pop(id(optimizer), None)
    return memory is not None and any(memory["found_inf_per_device"].values())
