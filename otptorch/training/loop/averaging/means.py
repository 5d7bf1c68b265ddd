"""Averaging a tensor for each trained parameter over the replicas, a bucket at a time.

A parameter is known by its *place* among the trained ones. Only two buckets are on their way at once, so an
average that is written over its terms needs hardly any memory.
"""

import queue
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple

import torch

from otptorch.training.loop.averaging.exact import ExactSum
from otptorch.training.rank.peers import Peers
from otptorch.training.state.tensors import widened

_MIB = 1 << 20
# A bucket is sent once it has so many bytes. NCCL needs larger messages than TCP does to fill its links.
_CPU_BUCKET = 4 * _MIB
_GPU_BUCKET = 32 * _MIB

# One replica's part of the average, for some places. None counts as zeros.
Terms = Mapping[int, torch.Tensor | None]


class Measures(NamedTuple):
    """What a sync's headers show of its average. Sums that begin before those must guess them."""

    divisor: float
    # Those of an exact sum.
    scales: bytes = b""


class BucketMemory:
    """Memory for buckets. One whose sum fails is not used again, since Gloo may yet write to it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: queue.SimpleQueue[torch.Tensor] = queue.SimpleQueue()

    @contextmanager
    def borrow(self, size: int, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        """A flat tensor of so many elements. Its memory is kept for the next, unless the block raises."""
        needed = size * dtype.itemsize
        buffer = torch.empty(0)
        with suppress(queue.Empty):
            buffer = self._free.get_nowait()
        if len(buffer) <= needed:
            # Most buckets are a little over the limit. Rounding up lets one buffer hold any of them.
            buffer = torch.empty((needed // _MIB + 1) * _MIB, dtype=torch.uint8, device=self._device)
        yield buffer[:needed].view(dtype)
        self._free.put(buffer)


class Means:
    """The results of one try at a sync. Each has the shape and type of the tensor at its place in `like`.

    They are written over the terms if they are `in_place`, or else into `room`, or else into new memory.

    `average` does a bucket. Its parts are methods too, so that two threads can take turns on the wire.
    """

    def __init__(
        self,
        peers: Peers,
        memory: BucketMemory,
        like: Sequence[torch.Tensor],
        wire_dtype: object,
        *,
        in_place: bool,
        room: Sequence[torch.Tensor] = (),
    ) -> None:
        self.results: dict[int, torch.Tensor] = {}
        self.in_place = in_place
        # Whether a result has been written over a term, which is then lost should the sync fail.
        self.has_overwritten = False
        self._peers = peers
        self._like = like
        self._room = room
        self._wire_dtype: torch.dtype | None = getattr(torch, str(wire_dtype)) if wire_dtype else None
        self._memory = memory

    def _sent_as(self, place: int) -> torch.dtype:
        """The dtype in which that place's terms are summed."""
        dtype = self._like[place].dtype
        if self._wire_dtype and dtype.is_floating_point:
            return self._wire_dtype
        return widened(dtype)

    def _size(self, place: int) -> int:
        return self._like[place].numel()

    def _parts(self, terms: Terms, flat: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
        """Each place of a bucket, with its slice of the flat tensor."""
        return zip(terms, flat.split([self._size(place) for place in terms]), strict=True)

    def buckets(self, places: Iterable[int]) -> list[list[int]]:
        """Those places in groups of one type, each of which comes as soon as its last member does."""
        limit = _CPU_BUCKET if self._peers.device.type == "cpu" else _GPU_BUCKET
        full = []
        filling: dict[torch.dtype, tuple[list[int], int]] = {}
        for place in places:
            dtype = self._sent_as(place)
            bucket, size = filling.pop(dtype, ([], 0))
            bucket.append(place)
            size += self._size(place) * dtype.itemsize
            if size >= limit:
                full.append(bucket)
            else:
                filling[dtype] = bucket, size
        return full + [bucket for bucket, _ in filling.values()]

    def average(self, terms: Terms, factor: float, divisor: float) -> None:
        """Put the sum of each replica's terms times its factor, divided, into `results`."""
        self.reserve(terms)
        with self.bucket_for(terms) as flat:
            self.pack(terms, flat)
            self.sum(flat if factor == 1 else flat.mul_(factor))
            self.keep(terms, flat, divisor)

    def reserve(self, terms: Terms) -> None:
        """Find memory for the results. Allocators keep it for the thread and the stream that call this."""
        for place, term in terms.items():
            like = self._like[place]
            if self.in_place and term is not None and term.dtype == like.dtype:
                self.results[place] = term
            elif self._room:
                self.results[place] = self._room[place]
            else:
                self.results[place] = torch.empty_like(like)

    def bucket_for(self, terms: Terms) -> AbstractContextManager[torch.Tensor]:
        return self._memory.borrow(sum(map(self._size, terms)), self._sent_as(min(terms)))

    def pack(self, terms: Terms, flat: torch.Tensor) -> None:
        """Copy the terms into the bucket's flat tensor."""
        for place, part in self._parts(terms, flat):
            term = terms[place]
            if term is None:
                part.zero_()
            else:
                part.view(term.shape).copy_(term)

    def sum(self, flat: torch.Tensor) -> None:
        self._peers.sum(flat)

    def keep(self, terms: Terms, flat: torch.Tensor, divisor: float) -> None:
        """Divide the summed bucket, and copy it into the results that `reserve` has made room for."""
        if self.in_place and any(term is not None for term in terms.values()):
            self.has_overwritten = True
        for place, part in self._parts(terms, flat):
            result = self.results[place]
            if result.itemsize <= part.itemsize:  # The division is done in the wider of the two types.
                result.copy_(part.div_(divisor).view(result.shape))
            else:
                result.copy_(part.view(result.shape)).div_(divisor)

    def correct(self, guess: Measures, right: Measures) -> None:
        """The results so far were made on a `guess`. Mend them, or drop those that cannot be mended."""
        if guess.divisor != right.divisor:
            for mean in self.results.values():
                mean.mul_(guess.divisor / right.divisor)


class ExactTotals(Means):
    """The same for an exact sum. Its results are integers at these scales, which have yet to be divided.

    A term is the gradient of the last microbatch, which comes on top of those in `earlier`.
    """

    def __init__(self, peers: Peers, memory: BucketMemory, earlier: ExactSum, scales: bytes) -> None:
        super().__init__(peers, memory, (), None, in_place=False)
        self._earlier = earlier
        self._scales = scales

    def _sent_as(self, place: int) -> torch.dtype:
        return torch.int64

    def _size(self, place: int) -> int:
        return self._earlier.size(place)

    def reserve(self, terms: Terms) -> None:
        for place in terms:
            self.results[place] = torch.empty(self._size(place), dtype=torch.int64, device=self._peers.device)

    def pack(self, terms: Terms, flat: torch.Tensor) -> None:
        for place, part in self._parts(terms, flat):
            self._earlier.write_integers(place, self._scales[place], terms[place], out=part)

    def keep(self, terms: Terms, flat: torch.Tensor, divisor: float) -> None:
        for place, part in self._parts(terms, flat):
            self.results[place].copy_(part)

    def correct(self, guess: Measures, right: Measures) -> None:
        self._scales = right.scales
        for place in [place for place in self.results if guess.scales[place] != right.scales[place]]:
            del self.results[place]
