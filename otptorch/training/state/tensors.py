"""Small tools for tensors, and taking any state apart into a small pickle and raw tensors.

That pickle is the state's *skeleton*. The tensors stay out of it, so that they can travel without a copy.
"""

import copy
import io
import pickle
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch

from otptorch.net.tensors import raw_bytes

# A tensor's shape, the name of its dtype, and its type of device. Checkpoints of format 1 hold these as plain
# tuples.
TensorSpec = tuple[tuple[int, ...], str, str]
_NESTED = (torch.Tensor, Mapping, list, tuple)
# About how many bytes `sample` takes.
_SAMPLES = 4096
# The integer type of each width in bytes.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The part of a tensor that is in this process. It shares the tensor's memory."""
    shard: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return shard.detach()


def widened(dtype: torch.dtype) -> torch.dtype:
    """The type to add such numbers in. Half precision would lose the small differences."""
    return torch.promote_types(dtype, torch.float32)


def fill(ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> None:
    """Copy each of `theirs` into the one of `ours` at the same place."""
    if [tensor.shape for tensor in ours] != [tensor.shape for tensor in theirs]:
        raise ValueError("The donor's model has other shapes than ours. Build the same in each.")
    for tensor, value in zip(ours, theirs, strict=True):
        tensor.copy_(value)


def copy_of(leaf: Any) -> Any:
    """A tensor or any other leaf of a state, which stays as it is while training goes on."""
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().clone()
    return copy.deepcopy(leaf)


def sample(tensor: torch.Tensor) -> bytes:
    """Some of the tensor's bytes, at an odd stride, so that they fall on every byte of an element."""
    flat = raw_bytes(tensor)
    # It is copied first, since a tensor whose memory NumPy has seen can never be resized again.
    return flat[:: len(flat) // _SAMPLES | 1].to("cpu", copy=True).numpy().tobytes()


def mark_of(tensor: torch.Tensor) -> tuple[int, bytes]:
    """A cheap value that changes when the tensor does. A write through `.data` shows only if sampled."""
    return tensor._version, sample(local(tensor))


def sum_of_bits(tensor: torch.Tensor) -> torch.Tensor:
    """The sum of its elements read as integers, left on its device.

    It is summed where it lies and at its own width, since a wider sum would make a wider copy.
    """
    data = tensor.detach().resolve_conj().resolve_neg()
    if data.is_complex():
        data = torch.view_as_real(data)
    kind = _INTEGERS[data.element_size()]
    return data.view(kind).sum(dtype=kind)


def checksum(tensor: torch.Tensor) -> int:
    return int(sum_of_bits(tensor))


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    return tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), tensor.device.type


def is_plain(value: object) -> bool:
    """Whether it is an ordinary dense tensor, which its spec and its bytes describe in full."""
    return type(value) is torch.Tensor and value.layout == torch.strided and not value.is_quantized


def identity(tensor: torch.Tensor) -> Hashable:
    """A key that is equal for tied weights, which a state_dict holds as two objects."""
    # All empty tensors have the same address, and are not tied for that.
    if not tensor.data_ptr():
        return id(tensor)
    return tensor.data_ptr(), tensor.stride(), tensor.is_conj(), tensor.is_neg(), spec_of(tensor)


def named_tensors(state: object) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in nested mappings, lists and tuples, each named by its path."""
    seen = set()  # A container may hold itself.
    pending = [("", state)]
    while pending:
        name, value = pending.pop()
        if isinstance(value, torch.Tensor):
            tensor = local(value)
            if is_plain(tensor):
                yield name, tensor
        elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            pending += [(f"{name}/{key!r}", item) for key, item in items if isinstance(item, _NESTED)]


def names_of(tensors: Sequence[torch.Tensor], state: object) -> list[str]:
    """The path of each tensor within `state`, or "?" for one that is not found there."""
    names = {identity(tensor): name for name, tensor in named_tensors(state) if tensor.data_ptr()}
    return [names.get(identity(tensor), "?") for tensor in tensors]


# These two are not defined inside their functions. Such classes are reference cycles, which would keep the
# tensors alive until a garbage collection.
class _Pickler(pickle.Pickler):
    """Writes each plain tensor's place in `tensors`, and not the tensor. Tied ones share a place."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.tensors: list[torch.Tensor] = []
        self._places: dict[Hashable, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        # A Parameter or a DTensor pickles itself around a plain tensor, which then comes here.
        if not is_plain(value):
            return None
        place = self._places.setdefault(identity(value), len(self.tensors))
        if place == len(self.tensors):
            self.tensors.append(value)
        return place


class TensorUnpickler(pickle.Unpickler):
    """Reads a pickle that has keys in the place of tensors, and puts in `tensors[key]` for each."""

    def __init__(self, body: bytes, tensors: Sequence[torch.Tensor] | Mapping[str, torch.Tensor]) -> None:
        super().__init__(io.BytesIO(body))
        self._tensors = tensors

    def persistent_load(self, key: Any) -> torch.Tensor:
        return self._tensors[key]


def flatten(state: object) -> tuple[bytes, list[torch.Tensor]]:
    """The skeleton, which includes the tensors' specs, and the tensors themselves, uncopied."""
    body = io.BytesIO()
    pickler = _Pickler(body)
    pickler.dump(state)
    specs = [spec_of(tensor) for tensor in pickler.tensors]
    return pickle.dumps((specs, body.getvalue()), protocol=5), pickler.tensors


def unflatten(skeleton: bytes, fill: Callable[[Sequence[TensorSpec]], Sequence[torch.Tensor]]) -> Any:
    """The reverse of `flatten`. `fill` fetches the tensors that the skeleton describes."""
    specs, body = pickle.loads(skeleton)
    return TensorUnpickler(body, fill(specs)).load()


def empty(spec: TensorSpec) -> torch.Tensor:
    """Room for such a tensor in host memory, whichever device the spec names."""
    shape, dtype, _ = spec
    return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
