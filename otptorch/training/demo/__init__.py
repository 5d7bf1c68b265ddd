"""A small Llama that trains anywhere, on text that every Python has, with no download."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from otptorch.runtime.mirror import shipped
from otptorch.training.demo.corpus import prepare
from otptorch.training.workloads import Titan


def _config(
    folder: Path,
    outputs: Path,
    steps: int,
    seed: int,
    adjust: Callable[[Any], None] | None,
    before_step: Callable[[int], None] | None,
) -> Any:
    """Each rank calls this. Only then is TorchTitan imported, which the controller need not do."""
    from otptorch.training.demo.model import small_llama_config, with_hook

    config = small_llama_config(shipped(folder), outputs, steps, seed)
    if adjust:
        adjust(config)
    if before_step:
        config = with_hook(config, before_step)
    return config


def small_llama(
    folder: str | os.PathLike[str],
    *,
    steps: int,
    data: str | os.PathLike[str] | None = None,
    seed: int = 0,
    adjust: Callable[[Any], None] | None = None,
    before_step: Callable[[int], None] | None = None,
) -> Titan:
    """The demo's workload. Its corpus, tokenizer and outputs go under `folder`.

    `data` is a text or JSON Lines file. `adjust` may change the TorchTitan config, in each rank.
    Each rank calls `before_step` with the number of steps done.
    """
    Titan(_config)  # Says what to install, before the tokenizer needs it.
    root = Path(folder).absolute()
    corpus = prepare(root, Path(data) if data else None)
    return Titan(partial(_config, corpus, root / "titan", steps, seed, adjust, before_step), [str(corpus)])
