"""Random numbers that depend on which data is being computed, and not on who computes it or when."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy
import torch

from otptorch.training.protocol.place import HostSeeds


def derive(*parts: object) -> int:
    """A seed of 63 bits that is the same in every process. `repr` must be so for each part."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def present_seeds() -> HostSeeds:
    """A seed from each host generator. Two processes get the same if the user has seeded it alike."""
    numpy_state: Any = numpy.random.get_state()
    return derive(random.getstate()), derive(numpy_state[1].tolist(), numpy_state[2]), torch.initial_seed()


def seed_each(seeds: HostSeeds, *purpose: object) -> None:
    """Seed the generators of Python, NumPy and torch's CPU, each from its own seed."""
    python, numbers, tensors = (derive(seed, *purpose) for seed in seeds)
    random.seed(python)
    numpy.random.seed(numbers >> 32)
    torch.default_generator.manual_seed(tensors)


def seed_host(seed: int) -> None:
    seed_each((seed, seed, seed))


def seed_all(seed: int) -> None:
    """Seed the host's generators, and this rank's GPU too."""
    seed_host(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def host_state() -> tuple[Any, ...]:
    """The state of the generators that `seed_host` seeds. It can be pickled."""
    return random.getstate(), numpy.random.get_state(), torch.get_rng_state().numpy()


def set_host_state(state: Sequence[Any]) -> None:
    python, numbers, tensors = state
    random.setstate(python)
    numpy.random.set_state(numbers)
    torch.set_rng_state(torch.tensor(tensors, device="cpu"))


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """Afterwards, the generators of `seed_host` go on as if this had not happened."""
    state = host_state()
    try:
        yield
    finally:
        set_host_state(state)
