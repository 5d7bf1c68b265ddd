"""A sum of gradients that does not depend on the order of its terms, nor on who added which.

Floating-point addition rounds, so its result depends on the order. Integers do not. Here the binary places
of a number are divided into *digits* of a fixed width, at fixed places. For each tensor, the highest digit
that any term reaches is its *top*, and the three digits from there down are summed, each by itself. When a
larger term raises the top, the lowest sums are dropped, as they would never have been made had that term come
first. So the result is the same in any order, at any scale, and needs no guess of the scale beforehand.

At least two digits lie below a tensor's largest element, which with 64 terms is 38 bits.
"""

import math
from collections.abc import Sequence

import torch

from otptorch.training.state.tensors import widened

_DIGITS = 3
# A scale is a top as one byte. It is 0 for a tensor to which nothing has been added.
_LOWEST_SCALE = 1
# With more terms, the sum of one digit could overflow its 32 bits.
MOST_TERMS = 2**15


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _shift(tensor: torch.Tensor, places: int) -> torch.Tensor:
    """Move the binary point, in place. A power of two that float32 cannot hold takes two steps."""
    first = max(-126, min(126, places))
    tensor.mul_(2.0**first)
    return tensor if first == places else tensor.mul_(2.0 ** (places - first))


class ExactSum:
    """An exact sum for each of some tensors `like` these. `terms` bounds how many all replicas add in all.

    `measure` each term before it is given to `add`, or to `write_integers` as the last one.
    """

    def __init__(self, like: Sequence[torch.Tensor], terms: int) -> None:
        self.scales = bytearray(len(like))
        self._like = like
        # The three sums, with their carries, must fit into one integer of 64 bits.
        self._width = (63 - (terms - 1).bit_length()) // _DIGITS
        self._sums: list[list[torch.Tensor]] = [[] for _ in like]
        self._scales_of_sums = bytearray(len(like))

    def size(self, place: int) -> int:
        return _real(self._like[place]).numel()

    def _exponent(self, scale: int) -> int:
        """The exponent of the top digit's unit. At the lowest scale, float32 can still hold its inverse."""
        return self._width * (scale - _LOWEST_SCALE - 126 // self._width)

    def _unit(self, scale: int) -> int:
        """The exponent of the lowest digit's unit."""
        return self._exponent(scale) - (_DIGITS - 1) * self._width

    def measure(self, tensors: Sequence[torch.Tensor | None]) -> bool:
        """Raise the scales to fit these terms. Returns False, and changes nothing, if any is not finite."""
        terms = {place: _real(each) for place, each in enumerate(tensors) if each is not None}
        ranges = {
            place: torch.stack(each.aminmax()).double() for place, each in terms.items() if each.numel()
        }
        peaks = torch.stack([*ranges.values()]).abs().amax(1).tolist() if ranges else []
        if not all(map(math.isfinite, peaks)):
            return False
        largest = dict(zip(ranges, peaks, strict=True))
        for place in terms:
            scale = _LOWEST_SCALE
            if largest.get(place):
                bits = math.frexp(largest[place])[1] - self._exponent(_LOWEST_SCALE)
                scale = max(scale, _LOWEST_SCALE - 1 + math.ceil(bits / self._width))
            self.scales[place] = max(scale, self.scales[place])
        return True

    def add(self, tensors: Sequence[torch.Tensor | None]) -> None:
        for place, term in enumerate(tensors):
            if term is not None:
                self._add(place, _real(term), self.scales[place])

    def _add(self, place: int, term: torch.Tensor, scale: int) -> None:
        """Cut a term into its digits, and add each to its sum. A higher scale first drops the lowest sums."""
        rise = min(_DIGITS, scale - self._scales_of_sums[place]) if self._sums[place] else _DIGITS
        higher = [torch.zeros_like(term, dtype=torch.int32) for _ in range(rise)]
        self._sums[place] = [*higher, *self._sums[place]][:_DIGITS]
        self._scales_of_sums[place] = scale
        # Each of these operations is exact: they only shift the binary point, and cut at it.
        rest = term.to(widened(term.dtype)) * 2.0 ** -self._exponent(scale)
        for total in self._sums[place]:
            total += rest.to(torch.int32)
            rest.frac_().mul_(2.0**self._width)

    def write_integers(self, place: int, scale: int, last: torch.Tensor | None, *, out: torch.Tensor) -> None:
        """Write that place's sum and one `last` term to `out`, as integers at the `scale` that all use."""
        if last is None:
            out.zero_()
        else:  # Cutting it at the lowest digit gives what its three digits together would.
            term = _real(last)
            out.view(term.shape).copy_(_shift(term.to(widened(term.dtype), copy=True), -self._unit(scale)))
        kept = self._sums[place][: max(0, _DIGITS - (scale - self._scales_of_sums[place]))]
        for digit, total in enumerate(reversed(kept)):
            out.add_(total.reshape(-1).to(out.device), alpha=2 ** (digit * self._width))

    def quotient(self, place: int, scale: int, total: torch.Tensor, divisor: float) -> torch.Tensor:
        """Turn the `total` of all replicas' integers back into a tensor like the terms, and divide it."""
        like = self._like[place]
        real = _shift(total.to(widened(_real(like).dtype)).div_(divisor), self._unit(scale))
        real = real.view(_real(like).shape)
        return (torch.view_as_complex(real) if like.is_complex() else real).to(like)
