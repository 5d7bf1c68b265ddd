"""The one way in which a tensor becomes bytes, for calls, buffers, syncs and heals."""

import pytest
import torch

from otptorch.net.tensors import raw_bytes

GRID = torch.arange(12.0).view(3, 4)


@pytest.mark.parametrize(
    "tensor",
    [GRID, GRID.T, GRID[:1, 1], GRID[1, 1], GRID[:0], GRID.T.cfloat().conj(), GRID.T.cdouble(), GRID.T > 5],
    ids=["plain", "transposed", "one of a column", "scalar", "empty", "conjugate", "16 bytes", "bool"],
)
def test_the_bytes_are_the_elements_in_order(tensor):
    assert raw_bytes(tensor).numpy().tobytes() == tensor.resolve_conj().numpy().tobytes()


def test_a_contiguous_tensor_is_not_copied():
    assert raw_bytes(torch.nn.Parameter(GRID)[1]).data_ptr() == GRID[1].data_ptr()
