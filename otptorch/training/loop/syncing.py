"""Carrying out the actions of a sync: what is offered, averaged and applied, and what went wrong."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from otptorch.training.loop.data import Cursor
from otptorch.training.loop.exchange import Exchange
from otptorch.training.loop.finite import is_finite
from otptorch.training.protocol import actions, messages
from otptorch.training.protocol.sync import Agreement, Header
from otptorch.training.rank.peers import Peers
from otptorch.training.state.state import State
from otptorch.training.state.tensors import fill


class Syncer:
    """The methods that talk to peers give None or False on failure. `report_failure` then says why."""

    def __init__(self, replica: int, state: State, peers: Peers) -> None:
        self._replica = replica
        self._state = state
        self._peers = peers
        self._exchange = Exchange(peers, replica)
        # It is kept from one try to the next, since DiLoCo's takes a pass over the model to make.
        self._offered: list[torch.Tensor] | None = None
        self._loader_snapshot = b""
        self._mean: list[torch.Tensor] | None = None
        self._buffers: list[torch.Tensor] = []
        self._error: Exception | None = None

    @contextmanager
    def _keeping_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = error

    def offer(self) -> bool:
        """Returns whether this round's work is finite."""
        self._offered = self._state.algorithm.offer()
        return is_finite(self._offered)

    def share_headers(
        self, quorum: messages.Train, header: Header, cursor: Cursor | None
    ) -> dict[int, Header] | None:
        self._mean = None
        if cursor:
            batches, self._loader_snapshot = cursor.position()
            header = header._replace(batches=batches, snapshot_bytes=len(self._loader_snapshot))
        with self._keeping_error():
            self._peers.enter(quorum)
            return self._exchange.headers(header)
        return None

    def average(self, agreement: Agreement) -> actions.LoaderSnapshots | None:
        contributors = agreement.contributors
        with self._keeping_error():
            snapshots = self._exchange.snapshots(agreement.headers, self._loader_snapshot)
            if contributors:
                self._offered = self._offered or self._state.algorithm.offer()
                self._mean = self._exchange.mean(self._offered, contributors)
                self._buffers = self._exchange.broadcast(self._state.buffers, contributors[0])
            return snapshots
        return None

    def confirm(self) -> bool:
        with self._keeping_error():
            self._exchange.confirm()
            return True
        return False

    def report_failure(self) -> None:
        error, self._error = self._error, None
        assert error is not None
        self._mean = None
        self._peers.report(error)
        # The process group keeps the error, whose frames would keep this try's copy of the model.
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None

    def apply(self, cursor: Cursor | None) -> None:
        """Put the confirmed average into the gradients or the weights."""
        if cursor and self._loader_snapshot:
            cursor.published()
        if self._mean is None:
            # Nobody had finite work, so all go back to where the round began.
            self._state.algorithm.resume()
        else:
            self._state.algorithm.apply(self._mean)
            fill(self._state.buffers, self._buffers)
        self.forget()

    def forget(self) -> None:
        """Drop the copies of a sync that is over, or that a heal has made pointless."""
        self._offered = None
        self._mean = None
        self._buffers = []
