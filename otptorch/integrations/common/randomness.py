"""The random state from which a loader draws the order of an epoch, in a form that replicas can exchange."""

import pickle

import torch

from otptorch.training.loop.data import sources
from otptorch.training.loop.data.seeds import derive, host_state, seed_host, set_host_state


def _generators(loader: object) -> dict[int, torch.Generator]:
    """The loader's own generators, each by the position of its owner among the loader's parts.

    A list would not do: some samplers make theirs only when used, so replicas may have different ones.
    """
    if loader is None:
        return {}
    owners = enumerate(sources.components(loader))
    return {place: generator for place, part in owners for generator in sources.generators([part])}


def capture(loader: object = None) -> bytes:
    """The generators of Python, NumPy and torch's CPU, and any that the loader or its samplers have."""
    own = {place: each.get_state().numpy() for place, each in _generators(loader).items()}
    return pickle.dumps((*host_state(), own))


def restore(captured: bytes, loader: object = None) -> None:
    """Puts back what `capture` has taken, here or in another replica."""
    *host, own = pickle.loads(captured)
    set_host_state(host)
    for place, generator in _generators(loader).items():
        if place in own:
            generator.set_state(torch.tensor(own[place], device="cpu"))


def seed(number: int, loader: object) -> None:
    """Seed all that `capture` takes."""
    seed_host(number)
    for place, generator in _generators(loader).items():
        generator.manual_seed(derive(number, place))
