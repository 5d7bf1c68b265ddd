"""Telling, during a backward pass, that a parameter's gradient is complete.

Nothing announces the last backward pass of a step, so this is a guess: a gradient is complete when it has
been added to as often as it ever was in one step. A loop that is once seen to change a gradient by other
means, as by clipping it before the average, is never guessed about again.
"""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from otptorch.training.loop.finite import total_of
from otptorch.training.rank.devices import is_capturing, mark_stream
from otptorch.training.state.tensors import local


@dataclass(eq=False)
class Arrival:
    """A gradient as a backward pass has left it."""

    gradient: torch.Tensor
    version: int
    # The sum of its elements shows a write through `.data`, which leaves the version as it was.
    total: torch.Tensor
    # On a GPU, an event that the device reaches once it has computed the gradient.
    mark: Any

    def stands(self, parameter: torch.Tensor) -> bool:
        """Whether that parameter's gradient is still this one, as far as its version tells."""
        return parameter.grad is self.gradient and self.gradient._version == self.version


class Arrivals:
    def __init__(self, parameters: Sequence[torch.nn.Parameter]) -> None:
        self.is_trusted = True
        # Since `begin`: those that may be the last of their parameters, by place, in the order they came.
        self.latest: dict[int, Arrival] = {}
        self._parameters = parameters
        self._hooks: dict[int, Any] = {}
        self._most: Counter[int] = Counter()
        # None unless we are between `begin` and `end`.
        self._counts: Counter[int] | None = None
        self._on_complete: Callable[[int, Arrival], None] | None = None
        # Autograd has a thread for each device.
        self._lock = threading.Lock()

    def begin(self, on_complete: Callable[[int, Arrival], None] | None) -> None:
        """The backward passes that follow are the last before a sync."""
        self.latest = {}
        if not self.is_trusted:
            return
        self._counts, self._on_complete = Counter(), on_complete
        for place, parameter in enumerate(self._parameters):
            if parameter.requires_grad and place not in self._hooks:
                hook = partial(self._arrived, place)
                self._hooks[place] = parameter.register_post_accumulate_grad_hook(hook)

    def _arrived(self, place: int, parameter: torch.Tensor) -> None:
        gradient = parameter.grad
        # Adding to a sparse tensor moves its memory, so no other thread may read one meanwhile.
        if self._counts is None or gradient is None or gradient.is_sparse or is_capturing():
            return
        with self._lock:
            self._counts[place] += 1
            if self._counts[place] < self._most[place]:
                return
            arrival = Arrival(gradient, gradient._version, total_of(local(gradient)), mark_stream())
            self.latest.pop(place, None)
            self.latest[place] = arrival
            if self._on_complete and self._counts[place] == self._most[place]:
                self._on_complete(place, arrival)

    def end(self) -> None:
        self._most |= self._counts or Counter()
        self._counts = self._on_complete = None

    def distrust(self) -> None:
        self.is_trusted = False
        while self._hooks:
            self._hooks.popitem()[1].remove()
