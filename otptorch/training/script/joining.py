"""Failing a script that trains without joining the other replicas, since each would have its own model."""

import importlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from otptorch.journal.causes import BadLoop
from otptorch.runtime.imports import when_imported
from otptorch.runtime.link import Failed, current_link
from otptorch.training.script.reading import imported
from otptorch.training.settings import RankSettings
from otptorch.training.workloads import Script

# Some libraries take a step to create an optimizer's state, before there is any training.
_SET_UP_STEPS = 2
_ALONE = (
    "it steps an optimizer without joining the other replicas, so --replicas would train separate models. "
    "Train through otptorch.integrations.transformers.Trainer, otptorch.integrations.lightning.Strategy, "
    "otptorch.integrations.accelerate.Accelerator or a torchft.Manager, or leave out --replicas"
)

_has_joined = False


def note_joined() -> None:
    """The script has made the object through which it will train with the others."""
    global _has_joined
    _has_joined = True


def fail(message: str) -> NoReturn:
    """End the job. This is for a rank that holds no state of it."""
    current_link().send(Failed(BadLoop(message)))
    raise SystemExit(1)


@contextmanager
def required(script: Script, settings: RankSettings) -> Iterator[None]:
    """Run the script inside this. It fails the job if the script trains by itself.

    A script that imports a way to join may do some training of its own first, and is judged when it ends.
    """
    # How often each optimizer has stepped before the script has joined.
    steps: Counter[int] = Counter()

    def count(optimizer: object, *_: object) -> None:
        if _has_joined:
            return
        steps[id(optimizer)] += 1
        is_training = steps[id(optimizer)] == _SET_UP_STEPS + 1
        if is_training and not imported(script, ["torchft", "otptorch.integrations"]):
            fail(_ALONE)

    def judge() -> None:
        if steps and not _has_joined:
            fail(_ALONE)

    if (settings.replicas or 1) > 1:
        optimizers = "torch.optim.optimizer"
        when_imported(
            "torch", lambda: importlib.import_module(optimizers).register_optimizer_step_pre_hook(count)
        )
    try:
        yield
    except SystemExit as exit:
        if not exit.code:
            judge()
        raise
    judge()
