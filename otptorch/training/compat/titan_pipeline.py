"""torchtitan 0.3.0 on torch 2.13: it gives a pipeline schedule microbatches, which needs a later torch."""

import inspect
from typing import Any

import torch


def adapt(schedule: Any) -> None:
    """Have the schedule's `step` take microbatches, unless it does already."""
    step = schedule.step
    if "arg_mbs" in inspect.signature(step).parameters:
        return

    def step_microbatches(*, arg_mbs: Any, kwarg_mbs: Any, target_mbs: Any, **options: Any) -> Any:
        # The schedule would split one batch into these. It still splits the targets, so those are joined.
        schedule._split_inputs = lambda args, kwargs: (arg_mbs, kwarg_mbs)
        options.pop("target", None)  # eval() passes its default on.
        return step(target=torch.cat(target_mbs) if target_mbs else None, **options)

    schedule.step = step_microbatches
