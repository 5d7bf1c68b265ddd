"""Receiving a state in place: into the tensors that the joiner already has under the same names."""

import torch

from otptorch.training.state.tensors import TensorSpec, named_tensors, sample, spec_of

# Tensors with fewer bytes are received into new memory. Little would be saved on them, and they include the
# counters and statistics that a forward pass would overwrite before the state is loaded.
_SMALLEST = 256 << 10


class Destination:
    """Chooses where each tensor of a heal is received. With None for `own_state`, all go into new ones."""

    def __init__(self, own_state: object) -> None:
        large = {
            name: tensor
            for name, tensor in named_tensors(own_state)
            if tensor.nbytes >= _SMALLEST
            and tensor.is_contiguous()
            and not (tensor.is_conj() or tensor.is_neg() or tensor.is_meta)
        }
        # Views may overlap, and no byte may be the place of two of the donor's tensors.
        self._free: set[tuple[int, int]] = set()
        end = 0
        for start, size in sorted({(each.data_ptr(), each.nbytes) for each in large.values()}):
            if start >= end:
                self._free.add((start, size))
                end = start + size
        self.bytes = sum(size for _, size in self._free)
        self._tensors = large
        self._used: list[torch.Tensor] = []
        self._samples: list[bytes] = []

    def place(self, name: str, spec: TensorSpec) -> torch.Tensor:
        """Where to receive the donor's tensor of that name: in ours if it fits, or else in a new one."""
        ours = self._tensors.get(name)
        if ours is None or spec_of(ours) != spec or (ours.data_ptr(), ours.nbytes) not in self._free:
            return torch.empty(spec[0], dtype=getattr(torch, spec[1]), device=spec[2])
        self._free.remove((ours.data_ptr(), ours.nbytes))
        self._used.append(ours)
        return ours

    def seal(self) -> None:
        """Note a sample of each tensor that has arrived in place, for `is_intact` to compare with."""
        self._samples = [*map(sample, self._used)]

    @property
    def is_intact(self) -> bool:
        """Whether a sample of what arrived is still there. Code that clears before it loads would lose it."""
        return self._samples == [*map(sample, self._used)]
