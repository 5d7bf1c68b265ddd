"""Telling, during a backward pass, that a parameter's gradient is complete.

Nothing announces the last backward pass of a step, so this is a guess: a gradient is complete when it has
been added to as often as it ever was in one step. A loop that is once seen to change a gradient by other
means, as by clipping it before the average, is never guessed about again. Where sums overwrite the
gradients, that goes for a loop that reads one too.
"""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from otptorch.training.compat.torch_storage import sharers
from otptorch.training.loop.averaging.finite import total_of
from otptorch.training.loop.averaging.tripwire import Tripwire
from otptorch.training.rank.devices import is_capturing, mark_stream
from otptorch.training.state.tensors import local


@dataclass(eq=False)
class Arrival:
    """A gradient as a backward pass has left it."""

    gradient: torch.Tensor
    # This rank's part of it, which we can use and overwrite without being taken for the loop.
    values: torch.Tensor
    version: int
    # The sum of its elements shows a write through `.data`, which leaves the version as it was.
    total: torch.Tensor
    # On a GPU, an event that the device reaches once it has computed the gradient.
    mark: Any
    # Whether it is new in this backward pass, and a sum is to overwrite it.
    is_fresh: bool

    @property
    def is_shared(self) -> bool:
        """Autograd may give a new gradient memory that the earlier layers have yet to read."""
        return self.is_fresh and sharers(self.values) > 1

    def stands(self, parameter: torch.Tensor) -> bool:
        """Whether that parameter's gradient is still this one, as far as its version tells."""
        return parameter.grad is self.gradient and self.gradient._version == self.version


class Arrivals:
    """Owns a hook on each trained parameter, which counts how often autograd has added to its gradient."""

    def __init__(self, parameters: Sequence[torch.nn.Parameter]) -> None:
        # False for good, once the loop has been seen to change or read a gradient before its average.
        self.is_trusted = True
        # Since `begin`: those that may be the last of their parameters, by place, in the order they came.
        self.latest: dict[int, Arrival] = {}
        self._parameters = parameters
        self._hooks: dict[int, Any] = {}
        # The most times that each gradient has been added to in one step.
        self._most: Counter[int] = Counter()
        # The same count for this step. None unless we are between `begin` and `end`.
        self._counts: Counter[int] | None = None
        self._on_complete: Callable[[int, Arrival], None] | None = None
        self._in_place = False
        self._tripwire = Tripwire()
        # The places that had no gradient at `begin`.
        self._fresh: set[int] = set()
        # Autograd has a thread for each device.
        self._lock = threading.Lock()

    def begin(self, on_complete: Callable[[int, Arrival], None] | None, *, in_place: bool) -> None:
        """The backward passes that follow are the last before a sync, whose sums may be `in_place`."""
        self.latest = {}
        if not self.is_trusted:
            return
        self._counts = Counter()
        self._on_complete = on_complete
        self._in_place = in_place
        self._fresh = {place for place, each in enumerate(self._parameters) if each.grad is None}
        for place, parameter in enumerate(self._parameters):
            if parameter.requires_grad and place not in self._hooks:
                hook = partial(self._arrived, place)
                self._hooks[place] = parameter.register_post_accumulate_grad_hook(hook)

    def _arrived(self, place: int, parameter: torch.Tensor) -> None:
        """Autograd's hook. An arrival beyond the expected count is noted, but is not sent again."""
        if self._counts is None or is_capturing():
            return
        with self._lock, torch._C.DisableTorchFunctionSubclass():
            gradient = parameter.grad
            # Adding to a sparse tensor moves its memory, so no other thread may read one meanwhile.
            if gradient is None or gradient.is_sparse:
                return
            self._counts[place] += 1
            if self._counts[place] < self._most[place]:
                return
            on_complete = self._on_complete if self._counts[place] == self._most[place] else None
            is_fresh = on_complete is not None and self._in_place and place in self._fresh
            if is_fresh and isinstance(gradient, DTensor):
                # FSDP keeps many in one buffer, so the sharers of its memory would tell us nothing.
                parameter.grad = gradient = gradient.detach().clone()
            values = local(gradient).data
            self.latest.pop(place, None)  # So that it moves to the end of the order.
            self.latest[place] = Arrival(
                gradient, values, gradient._version, total_of(values), mark_stream(), is_fresh
            )
            if self._in_place:
                self._tripwire.watch(gradient)
            if on_complete:
                on_complete(place, self.latest[place])

    def end(self) -> None:
        """The loop's own code has finished with the backward passes."""
        self._most |= self._counts or Counter()
        self._counts = self._on_complete = None
        self._tripwire.release()
        if self._tripwire.is_tripped:
            self.distrust()

    def distrust(self) -> None:
        """Guess no more about this loop, and spare it the cost of the hooks."""
        self.is_trusted = False
        while self._hooks:
            self._hooks.popitem()[1].remove()
