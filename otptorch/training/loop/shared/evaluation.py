"""`replica.evaluate`: one pass over held-out samples, shared out among the replicas and their ranks."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, NamedTuple

import torch

from otptorch.training.loop.data.loader import SampleLoader
from otptorch.training.loop.data.seeds import derive, keeping_random_state, seed_all
from otptorch.training.loop.driver import Driver
from otptorch.training.loop.numbers import as_floats
from otptorch.training.loop.shared.meetings import Attendee
from otptorch.training.protocol.sums import WeightedSums, merged
from otptorch.training.rank.devices import current_gpu
from otptorch.training.rank.vitals import vitals

# The pass is cut into this many parts, or more in a large job. A death costs one of them again.
_PARTS = 32
_PARTS_FOR_EACH_REPLICA = 2

# The sums of what the user's function returns, by name. A lone number has the name None.
_Sums = WeightedSums[str | None]


class _ReturnedNumber(NamedTuple):
    """One number that the user's function has returned. The value and the weight may be on a GPU."""

    name: str | None
    value: Any
    weight: Any


@contextmanager
def evaluating(parts: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Eval mode, without gradients. Replicas do different shares, so none may leave a trace in training."""
    modes = [(module, module.training) for part in parts for module in part.modules()]
    gpu = current_gpu()
    for part in parts:
        part.eval()
    try:
        with torch.no_grad(), keeping_random_state(), torch.random.fork_rng([] if gpu is None else [gpu]):
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def cut_into_parts(batches: int, replicas: int) -> list[range]:
    """The numbers of the batches in each part of a pass."""
    parts = min(batches, max(_PARTS, _PARTS_FOR_EACH_REPLICA * replicas))
    return [range(part * batches // parts, (part + 1) * batches // parts) for part in range(parts)]


def _terms(result: Any, samples: int) -> Iterator[_ReturnedNumber]:
    """The numbers in what the user's function has returned for a batch of so many samples."""
    numbers = result
    weight = samples
    if isinstance(result, tuple) and len(result) == 2:
        numbers, weight = result
    if not isinstance(numbers, Mapping):
        numbers = {None: numbers}
    for name, value in numbers.items():
        if not (isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.numel() == 1)):
            raise TypeError(
                f"evaluate(): the function gave a {type(value).__name__}. Have it return its batch's mean, "
                "a dict of such means, or either of those with the count that it is a mean over."
            )
        yield _ReturnedNumber(name, value, weight)


def evaluate(
    driver: Driver, attendee: Attendee, loader: SampleLoader, function: Callable[[Any], Any], replicas: int
) -> Any:
    """As `Replica.evaluate`. `replicas` is the number in the job's spec, so that all cut the pass alike."""
    own, width = loader.data_part()
    # A row has a batch for each of a replica's ranks that read different data.
    rows = math.ceil(loader.size / (loader.batch_size * width))
    parts = cut_into_parts(rows, replicas)

    def own_sums(part: int) -> _Sums:
        numbers = [row * width + own for row in parts[part]]
        batches = [range(loader.size)[each * loader.batch_size :][: loader.batch_size] for each in numbers]
        terms: list[_ReturnedNumber] = []
        # A rank that has no batch in the last row still takes part in the model's collectives.
        loaded = loader.read([list(indices or [0]) for indices in batches])
        for number, indices, batch in zip(numbers, batches, loaded, strict=True):
            seed_all(derive("evaluate", number))
            result = function(batch)
            if indices:
                terms += _terms(result, len(indices))
            vitals.progress += 1
        floats = as_floats([each for term in terms for each in (term.value, term.weight)])
        sums: _Sums = WeightedSums()
        for term, value, weight in zip(terms, floats[::2], floats[1::2], strict=True):
            # A mean over nothing may be NaN, which even a weight of 0 would pass on.
            sums.add(term.name, value * weight if weight else 0.0, weight)
        return sums

    def work(part: int) -> _Sums:
        sums = driver.ranks.together(lambda: own_sums(part))
        # Ranks that are tensor-parallel have the same batches, which count once.
        by_data_part = dict(driver.ranks.gather((own, sums)))
        return merged(by_data_part.values())

    with evaluating(driver.state.parts):
        sums: _Sums = merged(attendee.share("evaluate", len(parts), work))
    means = sums.means()
    return means.get(None, means)
