"""Validation that the replicas share, for `Strategy(share_validation=True)`.

Each replica runs `validation_step` on some of the batches, and what that logs and gives to metrics is only
written down. Lightning's own loop then goes over all batches on every replica, and in place of each step,
those calls are made. So its reductions, hooks and loggers see just what they would have without replicas.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities import move_data_to_device
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric, MetricCollection

from otptorch.integrations.common import randomness
from otptorch.integrations.common.batches import FrameworkLoader
from otptorch.integrations.common.evaluation import share_pass
from otptorch.integrations.common.patching import replaced
from otptorch.training.loop.framework import FrameworkReplica

_METRICS = (Metric, MetricCollection)


@dataclass
class _Submodule:
    """Stands for a metric among a call's arguments, by its path in the module."""

    path: str


class _LoggedCall(NamedTuple):
    """A call of `method` on the submodule at `path`, which is empty for the module itself."""

    path: str
    method: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]


@contextmanager
def _writing_down(module: torch.nn.Module, calls: list[_LoggedCall]) -> Iterator[None]:
    """Meanwhile, the module's logging and its metrics' updates go to `calls`, and have no effect."""
    metrics = {path: each for path, each in module.named_modules() if isinstance(each, _METRICS)}
    paths = {id(each): path for path, each in metrics.items()}
    # A metric that is called returns the value of that batch, which a copy works out.
    copies = {path: copy.deepcopy(each) for path, each in metrics.items()}

    def write_down(path: str, method: str, /, *arguments: Any, **options: Any) -> Any:
        named = tree_map_only(_METRICS, lambda each: _Submodule(paths[id(each)]), (arguments, options))
        calls.append(_LoggedCall(path, method, *tree_map_only(torch.Tensor, torch.clone, named)))
        if method != "forward":
            return None
        copies[path].reset()
        return copies[path](*arguments, **options)

    methods = [("", "log"), ("", "log_dict")]
    methods += [(path, method) for path in metrics for method in ("forward", "update")]
    with ExitStack() as undo:
        for path, method in methods:
            undo.enter_context(
                replaced(module.get_submodule(path), method, partial(write_down, path, method))
            )
        yield


class SharedValidation:
    """One run of the validation loop during `fit`."""

    def __init__(self, replica: FrameworkReplica, trainer: Any) -> None:
        self._replica = replica
        self._trainer = trainer
        self._loop = trainer.fit_loop.epoch_loop.val_loop
        # By the loader's number: each batch's calls and output, or None if it is not shared.
        self._outcomes: dict[int, list[Any] | None] = {}
        self._batches_seen: Counter[int] = Counter()

    def step(self, validation_step: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """In place of `validation_step(*arguments)`. A loader's first batch has all of them shared out."""
        loader = self._trainer._results.dataloader_idx or 0
        if loader not in self._outcomes:
            self._outcomes[loader] = self._share(validation_step, loader)
        outcomes = self._outcomes[loader]
        if outcomes is None:
            return validation_step(*arguments)
        module = self._trainer.lightning_module
        calls, output = outcomes[self._batches_seen[loader]]
        self._batches_seen[loader] += 1
        for logged in calls:
            given = move_data_to_device([logged.arguments, logged.options], module.device)
            args, kwargs = tree_map_only(_Submodule, lambda each: module.get_submodule(each.path), given)
            getattr(module.get_submodule(logged.path), logged.method)(*args, **kwargs)
        return move_data_to_device(output, module.device)

    def _share(self, validation_step: Callable[..., Any], loader: int) -> list[Any] | None:
        """Each batch's calls and output, for the loader with that number. None if it cannot be shared."""
        trainer, loop = self._trainer, self._loop
        source = FrameworkLoader(loop._combined_loader.flattened[loader], keeps_workers=True)
        if source.is_stream or not loop._is_sequential:
            return None
        random_state = randomness.capture(source.loader)  # Lightning's own pass has drawn what is due.
        batches = source.open(trainer.current_epoch)
        randomness.restore(random_state, source.loader)
        calls: list[_LoggedCall] = []

        def outcome_of(number: int, batch: Any) -> tuple[list[_LoggedCall], Any]:
            batch = trainer.precision_plugin.convert_input(batch)
            batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader)
            batch = call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=loader)
            dataloader_idx = loader if loop.num_dataloaders > 1 else None
            named = loop._build_kwargs(batch, number, dataloader_idx)
            calls.clear()
            output = validation_step(*loop._build_step_args_from_hook_kwargs(named, "validation_step"))
            return list(calls), output

        purpose = f"validation {loader} after batch {trainer.fit_loop.total_batch_idx}"
        with _writing_down(trainer.lightning_module, calls):
            outcomes = share_pass(self._replica, purpose, batches, loop.max_batches[loader], outcome_of)
        return outcomes[self._replica.rank]
