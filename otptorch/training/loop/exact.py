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

_DIGITS = 3
# A scale is a top as one byte. It is 0 for a tensor to which nothing has been added.
_LOWEST_SCALE = 1
MOST_TERMS = 2**15


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class ExactSum:
    """For tensors like these. `terms` bounds how many are added up in all, here and elsewhere."""

    def __init__(self, like: Sequence[torch.Tensor], terms: int) -> None:
        self.scales = bytearray(len(like))
        self._like = like
        # The three sums, with their carries, must fit into one integer of 64 bits.
        self._width = (63 - (terms - 1).bit_length()) // _DIGITS
        self._sums: list[list[torch.Tensor]] = [[] for _ in like]

    def _exponent(self, scale: int) -> int:
        """That of the top digit's unit. The lowest is one that float32 can still be multiplied by."""
        return self._width * (scale - _LOWEST_SCALE - 126 // self._width)

    def add(self, tensors: Sequence[torch.Tensor | None]) -> bool:
        """Returns False, and adds nothing, if any of them is not finite."""
        terms = {place: _real(each) for place, each in enumerate(tensors) if each is not None}
        peaks = {place: each.abs().max().double() for place, each in terms.items() if each.numel()}
        largest = dict(zip(peaks, torch.stack([*peaks.values()]).tolist() if peaks else (), strict=True))
        if not all(map(math.isfinite, largest.values())):
            return False
        for place, term in terms.items():
            scale = _LOWEST_SCALE
            if largest.get(place):
                bits = math.frexp(largest[place])[1] - self._exponent(_LOWEST_SCALE)
                scale = max(scale, _LOWEST_SCALE - 1 + math.ceil(bits / self._width))
            self._add(place, term, max(scale, self.scales[place]))
        return True

    def _add(self, place: int, term: torch.Tensor, scale: int) -> None:
        rise = min(_DIGITS, scale - self.scales[place]) if self._sums[place] else _DIGITS
        higher = [torch.zeros_like(term, dtype=torch.int32) for _ in range(rise)]
        self._sums[place] = [*higher, *self._sums[place]][:_DIGITS]
        self.scales[place] = scale
        # Each of these operations is exact: they only shift the binary point, and cut at it.
        rest = term.to(torch.promote_types(term.dtype, torch.float32)) * 2.0 ** -self._exponent(scale)
        for total in self._sums[place]:
            total += rest.to(torch.int32)
            rest.frac_().mul_(2.0**self._width)

    def as_integers(self, scales: bytes) -> torch.Tensor:
        """All sums in one flat tensor, at the highest scales that any holder of a part of the sum has."""
        sizes = [_real(each).numel() for each in self._like]
        flat = torch.zeros(sum(sizes), dtype=torch.int64, device=self._like[0].device)
        for place, part in enumerate(flat.split(sizes)):
            kept = max(0, _DIGITS - (scales[place] - self.scales[place]))
            for total in self._sums[place][:kept]:
                part.mul_(2**self._width).add_(total.reshape(-1))
        return flat

    def quotient(self, flat: torch.Tensor, scales: bytes, divisor: float) -> list[torch.Tensor | None]:
        """The sum of several `as_integers`, divided. It is None for a tensor to which nobody has added."""
        results: list[torch.Tensor | None] = []
        parts = flat.split([_real(each).numel() for each in self._like])
        for like, part, scale in zip(self._like, parts, scales, strict=True):
            unit = 2.0 ** (self._exponent(scale) - (_DIGITS - 1) * self._width)
            result = torch.empty_like(like) if scale else None
            if result is not None:
                _real(result).copy_(part.double().mul_(unit / divisor).view(_real(like).shape))
            results.append(result)
        return results
