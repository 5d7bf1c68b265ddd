"""Looking into a source that the user has built: its samplers, its generators, and what its batches hold."""

import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from otptorch.training.state.tensors import local, sample

# A fingerprint looks at so many items of each container, down to this depth.
_MOST_ITEMS = 64
_DEEPEST = 6
_SAMPLED_CHARACTERS = 4096


def is_stateful(source: object) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def components(source: object) -> list[Any]:
    """The source, and the loaders, samplers and streams that it reads from, however they are nested."""
    found = {id(source): source}
    pending = [source]
    while pending:
        for name, value in getattr(pending.pop(), "__dict__", {}).items():
            items = value[:_MOST_ITEMS] if isinstance(value, list | tuple) else [value]
            for each in items:
                is_known = isinstance(each, DataLoader | IterableDataset | Sampler)
                is_sampler = name.endswith(("sampler", "samplers")) and hasattr(each, "__dict__")
                if id(each) not in found and (is_known or is_sampler or hasattr(type(each), "set_epoch")):
                    found[id(each)] = each
                    pending.append(each)
    return list(found.values())


def generators(parts: list[Any]) -> list[torch.Generator]:
    """The random generators of these components, each once."""
    candidates = (getattr(part, "__dict__", {}).get("generator") for part in parts)
    return list({id(each): each for each in candidates if isinstance(each, torch.Generator)}.values())


def seed_unseeded_samplers(parts: list[Any], seed: int) -> None:
    """Seed torchdata's samplers. With `shuffle=True` they seed themselves, in each process differently."""
    for part in parts:
        if isinstance(part, DataLoader) and part.generator is None:
            samplers = [each for each in components(part) if type(each).__module__.startswith("torchdata.")]
            for generator in generators(samplers):
                generator.manual_seed(seed)


def end_workers(parts: list[Any]) -> None:
    """End persistent workers, which would begin an epoch with other random numbers than new ones do."""
    for part in parts:
        if isinstance(part, DataLoader) and part.persistent_workers:
            part._iterator = None


def _indexed_loaders(parts: list[Any]) -> list[DataLoader[Any]]:
    """The source's DataLoaders, unless one of them reads a stream."""
    loaders = [part for part in parts if isinstance(part, DataLoader)]
    if any(isinstance(loader.dataset, IterableDataset) for loader in loaders):
        return []
    return loaders


def passes_over_dataset(parts: list[Any]) -> bool:
    """Whether an epoch is one pass over indices, so that a shuffle changes only their order."""
    return bool(_indexed_loaders(parts)) and not any(getattr(part, "replacement", False) for part in parts)


def sampling(parts: list[Any], seed: int) -> tuple[object, ...] | None:
    """What fixes the order of indices, beside the generators. None unless all samplers are torch's own.

    With those, the order is known to repeat, even if the batches do not, as under a random augmentation.
    """
    loaders = _indexed_loaders(parts)
    samplers: list[object] = [part for part in parts if isinstance(part, Sampler)]
    for loader in loaders:
        samplers += [each for each in (loader.sampler, loader.batch_sampler) if each is not None]
    are_torchs = all(type(each).__module__.startswith(("torch.", "torchdata.")) for each in samplers)
    if not loaders or not are_torchs:
        return None
    names = ("batch_size", "drop_last", "seed", "shuffle", "rank", "num_replicas")
    settings = [getattr(sampler, name, None) for sampler in samplers for name in names]
    uses_seed = any(getattr(sampler, "generator", True) is None for sampler in samplers)
    return *map(len, loaders), *settings, uses_seed and seed


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor with its values, whether it is nested, sparse or of a subclass."""
    if tensor.is_sparse:
        return tensor._values()
    if tensor.is_nested or tensor.layout != torch.strided:
        return tensor.values()
    return local(tensor).as_subclass(torch.Tensor)


def _contents(value: object, depth: int, reads_gpu: bool) -> Iterator[bytes]:
    """A sample of each tensor, array, text and number that `value` holds."""
    match value:
        case torch.Tensor():
            tensor = _dense(value)
            if tensor.is_cpu or reads_gpu:
                yield sample(tensor)
        case numpy.ndarray() if not value.dtype.hasobject:
            yield value.flat[:: value.size // _SAMPLED_CHARACTERS | 1].tobytes()
        case str() | bytes():
            yield ascii(value[:_SAMPLED_CHARACTERS]).encode()
        case int() | float() | numpy.number():
            yield str(value).encode()
        case _ if depth < _DEEPEST:
            if isinstance(value, list | tuple | numpy.ndarray):
                items: Any = value
            elif isinstance(value, Mapping):
                items = value.values()
            else:
                items = getattr(value, "__dict__", {}).values()
            for item in itertools.islice(items, _MOST_ITEMS):
                yield from _contents(item, depth + 1, reads_gpu)


def fingerprint(batch: object, *, reads_gpu: bool) -> int:
    """A number that is the same for the same batch in any process, or 0 if nothing in it can be read.

    Reading a tensor on a GPU waits for the GPU.
    """
    contents = list(_contents(batch, 0, reads_gpu))
    if not contents:
        return 0
    return zlib.crc32(b"\0".join(contents)) + 1
