"""The random state from which a loader draws the order of an epoch, in a form that replicas can exchange."""

import pickle
import random

import numpy
import torch

from otptorch.training.loop.data import sources
from otptorch.training.loop.data.seeds import derive, seed_host


def _generators(loader: object) -> dict[int, torch.Generator]:
    """Each by the place of its owner among the loader's parts. Some samplers make theirs only when used."""
    owners = enumerate(sources.components(loader)) if loader is not None else ()
    return {place: generator for place, part in owners for generator in sources.generators([part])}


def capture(loader: object = None) -> bytes:
    """The generators of Python, NumPy and torch's CPU, and any that the loader or its samplers have."""
    own = {place: each.get_state().numpy() for place, each in _generators(loader).items()}
    return pickle.dumps((random.getstate(), numpy.random.get_state(), torch.get_rng_state().numpy(), own))


def restore(captured: bytes, loader: object = None) -> None:
    python, numbers, tensors, own = pickle.loads(captured)
    random.setstate(python)
    numpy.random.set_state(numbers)
    torch.set_rng_state(torch.tensor(tensors, device="cpu"))
    for place, generator in _generators(loader).items():
        if place in own:
            generator.set_state(torch.tensor(own[place], device="cpu"))


def seed(number: int, loader: object) -> None:
    """Seed all that `capture` takes."""
    seed_host(number)
    for place, generator in _generators(loader).items():
        generator.manual_seed(derive(number, place))
