"""What `prepare` returns in a job with replicas."""

from collections.abc import Iterator
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler

from otptorch.integrations.common.batches import whole_rows


class PreparedLoader:
    """Stands for a loader that Accelerate has prepared, and gives each pass over it to our Accelerator.

    `lanes` is 1 unless it is the training loader, whose length is in rows. A pass begins after `skipped`
    batches.
    """

    def __init__(self, accelerator: Any, loader: Any, lanes: int, skipped: int = 0) -> None:
        # Our `__setattr__` would set these on the wrapped loader.
        vars(self).update(_accelerator=accelerator, _loader=loader, _lanes=lanes, _skipped=skipped)

    def __len__(self) -> int:
        return max(0, whole_rows(len(self._loader), self._loader, self._lanes) - self._skipped)

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = self._accelerator._pass_over(self._loader, self._skipped)
        return batches

    @property
    def wrapped(self) -> Any:
        """Accelerate's own prepared loader."""
        return self._loader

    def skipping(self, batches: int) -> "PreparedLoader":
        return PreparedLoader(self._accelerator, self._loader, self._lanes, self._skipped + batches)

    @property
    def total_batch_size(self) -> int:
        size: int = self._loader.total_batch_size * self._lanes
        return size

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._loader, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Scripts and libraries check for a DataLoader, and Accelerate's own wrapper passes for one too."""
        kind: type = self._loader.__class__
        return kind


class PreparedOptimizer(AcceleratedOptimizer):
    """Its `step` only asks for the update, which is made once all optimizers have been asked.

    Until then, `zero_grad` does nothing, or it would clear gradients that have not been used yet.
    """

    accelerator: Any

    def step(self, closure: Any = None) -> None:
        self.accelerator._step_optimizer(self, closure)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if not self.accelerator._is_mid_update:
            super().zero_grad(set_to_none)


class PreparedScheduler(AcceleratedScheduler):
    """Accelerate steps a scheduler once for each rank, and that goes for the ranks of all replicas."""

    accelerator: Any
    lanes: int

    def step(self, *args: Any, **kwargs: Any) -> None:
        self.accelerator._require_whole_update()
        follows_update = self.step_with_optimizer and self.gradient_state.sync_gradients
        for _ in range(self.lanes if follows_update else 1):
            super().step(*args, **kwargs)
