"""Finding a script's learning-rate schedulers, and what they tell of its length."""

import gc
import math
from typing import Any

from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR


def schedulers_of(optimizers: list[Any]) -> list[LRScheduler]:
    """The schedulers of these prepared optimizers, in an order that is the same in every process.

    Many scripts do not give theirs to `prepare`, so we look among all live objects. One that is a part of
    another, as of a SequentialLR, is left out, since that one's state has it.
    """
    # A scheduler may have been made for the prepared optimizer, or for the one inside it.
    positions = {}
    for position, optimizer in enumerate(optimizers):
        positions[id(optimizer)] = position
        positions[id(optimizer.optimizer)] = position
    everywhere = [each for each in gc.get_objects() if issubclass(type(each), LRScheduler)]
    parts = {id(part) for each in everywhere for part in getattr(each, "_schedulers", ())}
    found = []
    for scheduler in everywhere:
        if id(getattr(scheduler, "optimizer", None)) in positions and id(scheduler) not in parts:
            found.append(scheduler)
    return sorted(found, key=lambda each: (positions[id(each.optimizer)], type(each).__name__))


def planned_steps(prepared: list[Any], ranks: int) -> int | None:
    """The step at which the first of these prepared schedulers that knows its end will reach it.

    A script never tells Accelerate when it will stop, so this is the progress bar's best guess. At each
    update, a prepared scheduler is stepped once for each of the `ranks` of all replicas.
    """
    for each in prepared:
        length = _length_of(each.scheduler)
        if each.step_with_optimizer and isinstance(length, int | float) and 0 < length < math.inf:
            return math.ceil(length / ranks)
    return None


def _length_of(scheduler: object) -> object:
    """Only a setting that means the end of training counts. A cosine's `T_max` may be that of one cycle."""
    if isinstance(scheduler, OneCycleLR):
        return scheduler.total_steps
    if isinstance(scheduler, LambdaLR):
        # The schedules of `transformers.get_scheduler` are partial functions with this keyword.
        return getattr(scheduler.lr_lambdas[0], "keywords", {}).get("num_training_steps")
    return None
