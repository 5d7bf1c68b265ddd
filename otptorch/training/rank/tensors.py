"""Taking any state apart into a small pickle and raw tensors, and putting it together again."""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch

# (shape, dtype's name, device type)
TensorSpec = tuple[tuple[int, ...], str, str]


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The part of a tensor that is in this process. It shares the tensor's memory."""
    shard: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return shard.detach()


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat uint8 view, or a copy if the tensor is not contiguous."""
    return tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)


def flatten(state: object) -> tuple[bytes, list[torch.Tensor]]:
    """The skeleton, which includes the tensors' specs, and the tensors themselves, uncopied."""
    tensors: list[torch.Tensor] = []
    places: dict[int, int] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            # A Parameter or a DTensor pickles itself around a plain tensor, which then comes here.
            if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_quantized:
                return None
            if id(value) not in places:
                places[id(value)] = len(tensors)
                tensors.append(value)
            return places[id(value)]

    Pickler(body := io.BytesIO(), protocol=5).dump(state)
    specs = [
        (tuple(each.shape), str(each.dtype).removeprefix("torch."), each.device.type) for each in tensors
    ]
    return pickle.dumps((specs, body.getvalue()), protocol=5), tensors


def unflatten(skeleton: bytes, fill: Callable[[Sequence[TensorSpec]], Sequence[torch.Tensor]]) -> Any:
    """`fill` fetches the tensors that the skeleton describes."""
    specs, body = pickle.loads(skeleton)
    tensors = fill(specs)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> torch.Tensor:
            return tensors[place]

    return Unpickler(io.BytesIO(body)).load()


def empty(spec: TensorSpec) -> torch.Tensor:
    return torch.empty(spec[0], dtype=getattr(torch, spec[1]), device="cpu")
