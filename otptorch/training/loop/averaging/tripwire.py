"""Noticing that a loop's own code uses a tensor in any way, even if it only reads it.

While a tensor is watched, its class is a subclass of its own, which torch asks before each operation.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch


class Tripwire:
    """`is_tripped` from the first operation on any watched tensor, which also ends the watch on all."""

    def __init__(self) -> None:
        self.is_tripped = False
        self._watched: list[tuple[torch.Tensor, type]] = []
        self._subclasses: dict[type, type] = {}

    def watch(self, tensor: torch.Tensor) -> None:
        kind = type(tensor)
        if kind in self._subclasses.values():
            return
        if kind not in self._subclasses:
            members = {"__slots__": (), "__torch_function__": classmethod(self._used)}
            self._subclasses[kind] = type(kind.__name__, (kind,), members)
        self._watched.append((tensor, kind))
        tensor.__class__ = self._subclasses[kind]

    def _used(
        self,
        _: type,
        operation: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Any = None,
    ) -> Any:
        """The `__torch_function__` of a watched tensor. It notes the use, and then does the operation."""
        self.is_tripped = True
        self.release()
        return operation(*args, **(kwargs or {}))

    def release(self) -> None:
        """Give all tensors their own classes back."""
        while self._watched:
            tensor, kind = self._watched.pop()
            tensor.__class__ = kind
