"""The sequence of a dataset's samples, epoch after epoch. Any part of it is found in constant time.

A shuffled epoch is not a list, which would take seconds and gigabytes for a large dataset. It is a Feistel
network: a keyed function that maps the numbers below the dataset's size onto themselves, one to one.
Checkpoints store positions in this sequence, so its order must never change.
"""

import math
from collections.abc import Iterable
from functools import lru_cache

import torch

from otptorch.training.loop.data.seeds import derive
from otptorch.training.protocol.place import Span

# The rounds of the network. Changing this, or any constant below, would change the order.
_ROUNDS = 8
_MASK = 2**64 - 1


def _scramble(number: int) -> int:
    """Each bit of the result depends on every bit of the number."""
    number = (number ^ number >> 31) * 0x9E3779B97F4A7C15 & _MASK
    number = (number ^ number >> 29) * 0xD1B54A32D192ED03 & _MASK
    return number >> 24


@lru_cache(maxsize=4)
def _keys(seed: int, epoch: int) -> list[int]:
    return [derive("shuffle", seed, epoch, number) for number in range(_ROUNDS)]


def _shuffled(offset: int, size: int, keys: list[int]) -> int:
    """The index that comes at that offset of an epoch, which is shuffled by these keys."""
    # The network permutes a square that is a little larger than `size`. Repeating it leads back inside.
    side = math.isqrt(size - 1) + 1
    while True:
        row, column = divmod(offset, side)
        for key in keys:
            row, column = column, (row + _scramble(column + key)) % side
        offset = row * side + column
        if offset < size:
            return offset


@lru_cache(maxsize=2)
def _format_1_epoch(size: int, seed: int) -> torch.Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed), device="cpu")


def indices(positions: Iterable[int], size: int, seed: int | None, format_1_epochs: int = 0) -> list[int]:
    """The dataset's index at each position. With no `seed`, each epoch is in order.

    The first `format_1_epochs` were begun by a job that saved in format 1, and keep the order that it had.
    """
    found = []
    for position in positions:
        epoch, offset = divmod(position, size)
        if seed is None:
            found.append(offset)
        elif epoch < format_1_epochs:
            found.append(int(_format_1_epoch(size, seed + epoch)[offset]))
        else:
            found.append(_shuffled(offset, size, _keys(seed, epoch)))
    return found


def share(spans: Iterable[Span], part: int, parts: int) -> list[int]:
    """The positions that fall to one of so many parts.

    No part may be empty, so if there are fewer positions than parts, some positions are in several.
    """
    spans = list(spans)
    total = sum(stop - start for start, stop in spans)
    first = total * part // parts
    wanted = range(first, max(first + 1, total * (part + 1) // parts))
    positions: list[int] = []
    passed = 0
    for start, stop in spans:
        positions += range(start, stop)[max(0, wanted.start - passed) : max(0, wanted.stop - passed)]
        passed += stop - start
    return positions
