"""Averaging a sparse gradient, such as an embedding's. Only the rows that some replica has used are sent."""

import torch

from otptorch.training.rank.peers import Peers
from otptorch.training.state.tensors import widened


def has_sparse_rows(parameter: torch.Tensor) -> bool:
    """Whether its gradient is sparse in the first dimension only, as an embedding's is."""
    gradient = parameter.grad
    return gradient is not None and gradient.is_sparse and gradient.sparse_dim() == 1


def sparse_mean(peers: Peers, parameter: torch.Tensor, factor: float, divisor: float) -> torch.Tensor:
    """The sum of each replica's gradient times its factor, divided."""
    ours = parameter.grad.coalesce() if parameter.grad is not None and factor else None
    users = torch.zeros(len(parameter), dtype=torch.int32, device=parameter.device)
    if ours is not None:
        users[ours.indices()[0]] = 1
    own_rows = users.bool()
    # After a peer's abort the counts may be stale. Our own rows must fit in all the same.
    rows = (peers.sum(users).bool() | own_rows).nonzero()[:, 0]
    values = parameter.new_zeros((len(rows), *parameter.shape[1:]), dtype=widened(parameter.dtype))
    if ours is not None:
        values[own_rows[rows]] = ours.values().to(values.dtype) * factor
    mean = peers.sum(values).div_(divisor).to(parameter.dtype)
    return torch.sparse_coo_tensor(
        rows[None], mean, parameter.shape, is_coalesced=True, check_invariants=False
    )
