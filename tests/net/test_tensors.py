"""The one way in which a tensor becomes bytes, for calls, buffers, syncs and heals."""

import pytest
import torch

from otptorch.actors.transport.packing import pack
from otptorch.net.memory import memory_of
from otptorch.net.tensors import host_view, raw_bytes

GRID = torch.arange(12.0).view(3, 4)


@pytest.mark.parametrize(
    "tensor",
    [GRID, GRID.T, GRID[:1, 1], GRID[1, 1], GRID[:0], GRID.T.cfloat().conj(), GRID.T.cdouble(), GRID.T > 5],
    ids=["plain", "transposed", "one of a column", "scalar", "empty", "conjugate", "16 bytes", "bool"],
)
def test_the_bytes_are_the_elements_in_order(tensor):
    assert host_view(raw_bytes(tensor)).tobytes() == tensor.resolve_conj().numpy().tobytes()


def test_a_contiguous_tensor_is_not_copied():
    assert raw_bytes(torch.nn.Parameter(GRID)[1]).data_ptr() == GRID[1].data_ptr()


@pytest.mark.parametrize("size", [0, 4, 1 << 16])
def test_a_tensor_that_was_sent_or_received_into_can_still_be_resized(size):
    weights = torch.nn.Parameter(torch.ones(size))
    pack(weights, "weights", limit=1 << 20)
    with memory_of(weights).on_host(incoming=True) as view:
        view[:] = bytes(4 * size)
    assert not weights.any()
    weights.untyped_storage().resize_(0)


def test_a_lent_tensor_cannot_be_freed_under_its_users():
    weights = torch.ones(4)
    memory_of(weights, lend=True)
    with pytest.raises(RuntimeError, match="not resizable"):
        weights.untyped_storage().resize_(0)
