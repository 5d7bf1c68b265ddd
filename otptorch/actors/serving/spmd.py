"""The actor's side of a distributed mesh: its process group, and the DTensors that it holds for callers."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from otptorch.actors.current import current_actor
from otptorch.actors.shape import Region, TensorLayout

# How long the others may stay in a function that has raised here, before they count as stuck.
_AGREEMENT_SECONDS = 10.0

# The DTensors that callers refer to, by the keys that their `Sharded` objects have.
_held: dict[str, DTensor] = {}


class OutOfStep(BaseException):
    """Not an Exception, so that it ends the actor: only a restart brings its mesh back into step."""


def join(device: str, region: Region) -> None:
    """Forms the mesh's process group and its DeviceMesh."""
    size = len(region.ranks)
    backend = "gloo"
    if device == "cuda":
        backend = "nccl"
        needed = int(os.environ["LOCAL_WORLD_SIZE"])
        found = torch.cuda.device_count()
        if found < needed:
            raise RuntimeError(
                f"This host has {found} GPUs for {needed} actors. Use a smaller shape, or distributed='cpu'."
            )
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    current_actor.store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    dist.init_process_group(backend, store=current_actor.store, rank=current_actor.rank, world_size=size)
    current_actor.device_mesh = init_device_mesh(device, region.sizes, mesh_dim_names=region.names)


def leave() -> None:
    """Frees the DTensors and ends the process group."""
    _held.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def held(key: str) -> DTensor:
    """The DTensor that a `Sharded` with this key stands for."""
    if key not in _held:
        raise LookupError("This sharded tensor was freed, or lost when its mesh restarted. Shard it again.")
    return _held[key]


def forget(keys: Sequence[str]) -> None:
    for key in keys:
        _held.pop(key, None)


def _keep(key: str, tensor: DTensor) -> TensorLayout:
    _held[key] = tensor
    placements = dict(zip(current_actor.coordinates, tensor.placements, strict=True))
    return TensorLayout(tuple(tensor.shape), tensor.dtype, placements)


def place(
    key: str, garbage: Sequence[str], piece: torch.Tensor, shape: tuple[int, ...], axes: Mapping[str, int]
) -> TensorLayout:
    """Makes this actor's `piece` its part of a new DTensor, held under `key`."""
    forget(garbage)
    placements: list[Placement] = []
    for name in current_actor.coordinates:
        if name in axes:
            placements.append(Shard(axes[name]))
        else:
            placements.append(Replicate())
    stride = torch.empty(shape, device="meta").stride()
    tensor = DTensor.from_local(
        piece.detach(), current_actor.device_mesh, placements, shape=torch.Size(shape), stride=stride
    )
    tensor.requires_grad_(piece.requires_grad)
    return _keep(key, tensor)


def apply(
    key: str, garbage: Sequence[str], fn: Callable[..., object], args: Any, kwargs: Any
) -> TensorLayout:
    """Holds the DTensor that `fn` returns under `key`."""
    # We free the garbage first, or a function that needs its memory would fail on every try.
    forget(garbage)
    with _in_step():
        result = fn(*args, **kwargs)
    if not isinstance(result, DTensor):
        raise TypeError(
            f"{getattr(fn, '__name__', fn)} returned {type(result).__name__}, and apply needs one DTensor. "
            "For any other result, pass the sharded tensor to an endpoint."
        )
    return _keep(key, result)


@contextmanager
def _in_step() -> Iterator[None]:
    """Lets an exception through only once every rank has left the block, and else raises OutOfStep.

    If some ranks raised while others wait in a collective, the next collective would pair with that one.
    """
    store = current_actor.store
    assert store is not None
    try:
        try:
            yield
        finally:
            # Each rank counts the blocks that it has left, so that a rank that raises can wait for all.
            count = store.add(f"otptorch/applied/{current_actor.rank}", 1)
    except Exception as error:
        deadline = time.monotonic() + _AGREEMENT_SECONDS
        for rank in range(dist.get_world_size()):
            while store.add(f"otptorch/applied/{rank}", 0) < count:
                if time.monotonic() > deadline:
                    raise OutOfStep(f"{error!r} here, while rank {rank} is still in the function.") from error
                time.sleep(0.01)
        raise


def reduced(tensor: DTensor, names: Sequence[str]) -> DTensor:
    """Combines the partial results along the named dimensions of the mesh."""
    placements = list(tensor.placements)
    for axis, name in enumerate(current_actor.coordinates):
        if name in names and placements[axis].is_partial():
            placements[axis] = Replicate()
    return tensor.redistribute(placements=placements)


@torch.no_grad()
def whole(tensor: DTensor) -> torch.Tensor | None:
    """Every rank takes part in gathering the tensor, but only rank 0 sends it back."""
    full = tensor.full_tensor()
    if current_actor.rank != 0:
        return None
    return _plain(full)


@torch.no_grad()
def piece_of(tensor: DTensor) -> torch.Tensor:
    """This actor's own part of the tensor."""
    return _plain(tensor.to_local())


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """An ordinary tensor to send. The result of a collective may be a wrapper that still waits for it."""
    if hasattr(tensor, "wait"):
        tensor = tensor.wait()
    return tensor.detach()
