"""The caller's side of sharded tensors: references to DTensors that live in a distributed mesh."""

import secrets
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from otptorch.actors.blocking import under_trio
from otptorch.actors.caller.client import clients_for
from otptorch.actors.caller.route import Route
from otptorch.actors.calls import exchange, own_rank, pack_call
from otptorch.actors.current import current_actor
from otptorch.actors.handle import Actors
from otptorch.actors.shape import Region, TensorLayout
from otptorch.actors.transport.channel import Kind
from otptorch.actors.transport.packing import PackedValue

if TYPE_CHECKING:
    import torch

# For each mesh, the tensors that nobody here refers to any more. They go when it next makes one.
_garbage: defaultdict[str, list[str]] = defaultdict(list)


def _run(name: str, *args: object) -> object:
    """Runs in the actor. Going by name saves the caller from importing torch.distributed."""
    from otptorch.actors.serving import spmd

    return getattr(spmd, name)(*args)


def _reduced(tensor: object, names: Sequence[str]) -> object:
    return _run("reduced", tensor, names)


def _arrive(route: Route, region: Region, key: str, layout: TensorLayout) -> object:
    """Unpickles a Sharded: as the DTensor itself in its own mesh, and as a reference anywhere else."""
    if current_actor.mesh_id == route.id:
        return _run("held", key)
    return Sharded(route, region, key, layout)


async def _send(route: Route, name: str, ranks: Sequence[int], messages: Sequence[PackedValue]) -> Any:
    """Runs a function of spmd.py in those ranks, and returns the first one's value."""
    if own_rank(route) is not None:
        raise RuntimeError(
            f"An actor of {route.path} would wait for itself. Use self.device_mesh and DTensor."
        )
    values = await under_trio(lambda: exchange(name, clients_for(route, ranks), Kind.CALL, messages))
    return values[0]


async def _make(
    route: Route, region: Region, name: str, pack_for_ranks: Callable[[str, list[str]], list[PackedValue]]
) -> "Sharded":
    """Has the mesh make a new DTensor under a new key. The same message frees the mesh's garbage."""
    key = secrets.token_hex(12)
    garbage = _garbage.pop(route.id, [])
    try:
        layout = await _send(route, name, region.ranks, pack_for_ranks(key, garbage))
    except BaseException:
        # The call failed, but some ranks may have stored the tensor, so it must be freed too.
        _garbage[route.id] += [*garbage, key]
        raise
    sharded = Sharded(route, region, key, layout)
    weakref.finalize(sharded, lambda: _garbage[route.id].append(key))
    return sharded


class Sharded:
    """A DTensor that lives in a mesh. In a message to that mesh, this arrives as the DTensor.

    The mesh holds it until this object is dropped or freed, or the mesh restarts. Using it after that raises
    `ActorError`.

    Attributes:
        shape: The shape of the whole tensor.
        dtype: The type of its elements.
        placements: Its placement in each dimension of the mesh, by name.

    Example:
        ```python
        product = await left.apply(torch.matmul, right)
        whole = await product.fetch()
        ```
    """

    def __init__(self, route: Route, region: Region, key: str, layout: TensorLayout) -> None:
        self._route = route
        self._region = region
        self._key = key
        self.shape = layout.shape
        self.dtype = layout.dtype
        self.placements = layout.placements

    def __repr__(self) -> str:
        return f"<Sharded {self.dtype} {self.shape} on {self._route.path} {self.placements}>"

    def __reduce__(self) -> tuple[Any, ...]:
        layout = TensorLayout(self.shape, self.dtype, self.placements)
        return _arrive, (self._route, self._region, self._key, layout)

    def _pack_for_all(self, name: str, function: str, *args: object) -> list[PackedValue]:
        """The same call of a `function` of spmd.py for each rank. Errors speak of it as `name`."""
        return [pack_call(self._route, name, _run, (function, *args), {})] * len(self._region.ranks)

    async def apply(self, fn: Callable[..., object], /, *args: object, **kwargs: object) -> "Sharded":
        """Run `fn(dtensor, *args, **kwargs)` on every actor. The DTensor that it returns stays there."""
        if not callable(fn):
            raise TypeError(f"{fn!r} is not a function. Use, for example, a.apply(torch.matmul, b).")
        for other in (*args, *kwargs.values()):
            if isinstance(other, Sharded) and other._route.id != self._route.id:
                raise ValueError(f"{other!r} is not on {self._route.path}. Fetch it, and shard it there.")

        def pack_for_ranks(key: str, garbage: list[str]) -> list[PackedValue]:
            return self._pack_for_all("apply", "apply", key, garbage, fn, (self, *args), kwargs)

        return await _make(self._route, self._region, "apply", pack_for_ranks)

    async def reduce(self, *dimensions: str) -> "Sharded":
        """Combine the partial results that actors hold along these mesh dimensions, by default all."""
        for name in dimensions:
            self._region.axis(name)  # It raises for a dimension that the mesh lacks.
        return await self.apply(_reduced, dimensions or self._region.names)

    async def fetch(self, /, **coordinates: int) -> "torch.Tensor":
        """The whole tensor or, with coordinates, what that one actor holds."""
        ranks = self._region.slice(coordinates).ranks
        if coordinates and len(ranks) != 1:
            raise ValueError(
                f"A shard is on one actor. Give an index for each of {', '.join(self._region.names)}."
            )
        function = "whole"
        if coordinates:
            function = "piece_of"
        messages = self._pack_for_all("fetch", function, self)[: len(ranks)]
        tensor: torch.Tensor = await _send(self._route, "fetch", ranks, messages)
        return tensor

    async def free(self) -> None:
        """Give its memory back now."""
        messages = self._pack_for_all("free", "forget", [self._key])
        await _send(self._route, "free", self._region.ranks, messages)


async def shard(mesh: Actors[Any], tensor: "torch.Tensor", /, **axes: int) -> Sharded:
    """Split `tensor` over a distributed mesh: `gpus=0` splits its axis 0 over the dimension `gpus`.

    Each actor is sent only its own piece.

    Args:
        mesh: A handle to the whole of a mesh that was made with `distributed=`.
        tensor: The whole tensor.
        **axes: For each dimension of the mesh, the axis of the tensor to split over it. The tensor is
            replicated over the dimensions that are not named.

    Raises:
        ValueError: The mesh is not distributed, the handle is a slice, or there is no such dimension.
        IndexError: The tensor has no such axis.

    Example:
        ```python
        left = await otp.shard(grid, a, rows=0, inner=1)
        ```
    """
    import torch

    if not isinstance(mesh, Actors) or not isinstance(tensor, torch.Tensor):
        raise TypeError("shard takes a mesh's handle and then a tensor, as in otp.shard(mesh, x, gpus=0).")
    route = mesh._route
    region = mesh._region
    if not route.distributed:
        raise ValueError(f"{route.path} has no DeviceMesh. Add distributed='cpu' or 'cuda' to its otp.Mesh.")
    if not region.is_whole:
        raise ValueError(
            f"A tensor is sharded over all of {route.path}, not over a slice. Pass the whole mesh."
        )
    for name, axis in axes.items():
        region.axis(name)
        if not isinstance(axis, int) or not -tensor.ndim <= axis < tensor.ndim:
            raise IndexError(f"{name}={axis!r} is not an axis of a tensor of shape {tuple(tensor.shape)}.")
    axes = {name: axis % tensor.ndim for name, axis in axes.items()}

    def pack_for_ranks(key: str, garbage: list[str]) -> list[PackedValue]:
        # Actors that differ only in a replicated dimension hold the same piece, which we pack only once.
        by_piece: dict[tuple[int, ...], PackedValue] = {}
        messages = []
        for point in region.points:
            indices = tuple(index for name, index in zip(region.names, point, strict=True) if name in axes)
            if indices not in by_piece:
                piece = _piece(tensor, region, point, axes)
                args = ("place", key, garbage, piece, tuple(tensor.shape), axes)
                by_piece[indices] = pack_call(route, "shard", _run, args, {})
            messages.append(by_piece[indices])
        return messages

    return await _make(route, region, "shard", pack_for_ranks)


def _piece(
    tensor: "torch.Tensor", region: Region, point: Sequence[int], axes: Mapping[str, int]
) -> "torch.Tensor":
    """DTensor's rule: torch.chunk along each mesh dimension in turn, with empty pieces at the end."""
    for name, size, index in zip(region.names, region.sizes, point, strict=True):
        if name in axes:
            chunks = tensor.chunk(size, axes[name])
            empty = tensor.narrow(axes[name], 0, 0)
            padding = [empty] * (size - len(chunks))
            tensor = [*chunks, *padding][index]
    return tensor
