"""The caller's side of sharded tensors: references to DTensors that live in a distributed mesh."""

import secrets
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from otptorch.actors.calls import exchange, own_rank, seal
from otptorch.actors.channel import Kind
from otptorch.actors.handle import Actors
from otptorch.actors.line import lines_to
from otptorch.actors.parcel import Parcel
from otptorch.actors.place import here
from otptorch.actors.route import Route
from otptorch.actors.shape import Region

if TYPE_CHECKING:
    import torch

    from otptorch.actors.spmd import Summary

# For each mesh, the tensors that nobody here refers to any more. They go when it next makes one.
_garbage: defaultdict[str, list[str]] = defaultdict(list)


def _run(name: str, *args: object) -> object:
    """Runs in the actor. Going by name saves the caller from importing torch.distributed."""
    from otptorch.actors import spmd

    return getattr(spmd, name)(*args)


def _reduced(tensor: object, names: Sequence[str]) -> object:
    return _run("reduced", tensor, names)


def _arrive(route: Route, region: Region, key: str, summary: "Summary") -> object:
    return _run("held", key) if here.mesh_id == route.id else Sharded(route, region, key, summary)


async def _send(route: Route, name: str, ranks: Sequence[int], parcels: Sequence[Parcel]) -> Any:
    if own_rank(route) is not None:
        raise RuntimeError(
            f"An actor of {route.path} would wait for itself. Use self.device_mesh and DTensor."
        )
    return (await exchange(name, lines_to(route, ranks), Kind.CALL, parcels))[0]


async def _make(
    route: Route, region: Region, name: str, parcels_for: Callable[[str, list[str]], list[Parcel]]
) -> "Sharded":
    key, garbage = secrets.token_hex(12), _garbage.pop(route.id, [])
    try:
        summary = await _send(route, name, region.ranks, parcels_for(key, garbage))
    except BaseException:
        _garbage[route.id] += [*garbage, key]  # Some ranks may hold it all the same.
        raise
    sharded = Sharded(route, region, key, summary)
    weakref.finalize(sharded, lambda: _garbage[route.id].append(key))
    return sharded


class Sharded:
    """A DTensor that lives in a mesh. In a message to that mesh, this arrives as the DTensor.

    The mesh holds it until this object is dropped or freed, or the mesh restarts.
    """

    def __init__(self, route: Route, region: Region, key: str, summary: "Summary") -> None:
        self._route = route
        self._region = region
        self._key = key
        self.shape, self.dtype, self.placements = summary

    def __repr__(self) -> str:
        return f"<Sharded {self.dtype} {self.shape} on {self._route.path} {self.placements}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._route, self._region, self._key, (self.shape, self.dtype, self.placements))

    def _parcels(self, name: str, *args: object) -> list[Parcel]:
        return [seal(self._route, name, _run, args, {})] * len(self._region.ranks)

    async def apply(self, fn: Callable[..., object], /, *args: object, **kwargs: object) -> "Sharded":
        """Run `fn(dtensor, *args, **kwargs)` on every actor. The DTensor that it returns stays there."""
        if not callable(fn):
            raise TypeError(f"{fn!r} is not a function. Use, for example, a.apply(torch.matmul, b).")
        for other in (*args, *kwargs.values()):
            if isinstance(other, Sharded) and other._route.id != self._route.id:
                raise ValueError(f"{other!r} is not on {self._route.path}. Fetch it, and shard it there.")
        return await _make(
            self._route,
            self._region,
            "apply",
            lambda key, garbage: self._parcels("apply", "apply", key, garbage, fn, (self, *args), kwargs),
        )

    async def reduce(self, *dimensions: str) -> "Sharded":
        """Combine the partial results that actors hold along these mesh dimensions, by default all."""
        for name in dimensions:
            self._region.axis(name)
        return await self.apply(_reduced, dimensions or self._region.names)

    async def fetch(self, /, **coordinates: int) -> "torch.Tensor":
        """The whole tensor or, with coordinates, what that one actor holds."""
        ranks = self._region.slice(coordinates).ranks
        if coordinates and len(ranks) != 1:
            raise ValueError(
                f"A shard is on one actor. Give an index for each of {', '.join(self._region.names)}."
            )
        parcels = self._parcels("fetch", "piece_of" if coordinates else "whole", self)[: len(ranks)]
        tensor: torch.Tensor = await _send(self._route, "fetch", ranks, parcels)
        return tensor

    async def free(self) -> None:
        """Give its memory back now."""
        await _send(self._route, "free", self._region.ranks, self._parcels("free", "forget", [self._key]))


async def shard(mesh: Actors[Any], tensor: "torch.Tensor", /, **axes: int) -> Sharded:
    """Split `tensor` over a distributed mesh: `gpus=0` splits its axis 0 over the dimension `gpus`.

    It is replicated over the dimensions that are not named. Each actor is sent only its own piece.
    """
    import torch

    if not isinstance(mesh, Actors) or not isinstance(tensor, torch.Tensor):
        raise TypeError("shard takes a mesh's handle and then a tensor, as in otp.shard(mesh, x, gpus=0).")
    route, region = mesh._route, mesh._region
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

    def parcels_for(key: str, garbage: list[str]) -> list[Parcel]:
        parcels: dict[tuple[int, ...], Parcel] = {}
        # Actors that differ only in a replicated dimension get the same parcel.
        cuts = [
            tuple(i * (name in axes) for name, i in zip(region.names, p, strict=True)) for p in region.points
        ]
        for cut in set(cuts):
            order = ("place", key, garbage, _piece(tensor, region, cut, axes), tuple(tensor.shape), axes)
            parcels[cut] = seal(route, "shard", _run, order, {})
        return [parcels[cut] for cut in cuts]

    return await _make(route, region, "shard", parcels_for)


def _piece(
    tensor: "torch.Tensor", region: Region, point: Sequence[int], axes: Mapping[str, int]
) -> "torch.Tensor":
    """DTensor's rule: torch.chunk along each mesh dimension in turn, with empty pieces at the end."""
    for name, size, index in zip(region.names, region.sizes, point, strict=True):
        if name in axes:
            chunks = tensor.chunk(size, axes[name])
            tensor = chunks[index] if index < len(chunks) else tensor.narrow(axes[name], 0, 0)
    return tensor
